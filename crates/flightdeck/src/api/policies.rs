//! A workspace's ordered list of rules.

use std::slice;

use arrestor_rules::fleet::WorkspaceSpec;
use arrestor_rules::policy::PolicySpec;
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::Value;

use super::config::check;
use super::confirm::Wait;
use super::input::{self, Params};
use super::workspaces::{ChangeResult, CreateResult, read_update};
use super::{App, Caller};
use crate::Shared;
use crate::error::{Error, Result};
use crate::store::listing::List;

type PolicyPath = Path<(String, String)>;

async fn all_policies(app: &Shared, id: &str) -> Result<List<PolicySpec>> {
    let workspace = app.store.workspace(id).await?;
    let items = serde_json::from_value(workspace.policies).map_err(|why| {
        Error::Internal(format!(
            "this release cannot read the policies of `{id}`: {why}"
        ))
    })?;
    Ok(List {
        items,
        next_cursor: None,
    })
}

async fn find_policy(app: &Shared, id: &str, name: &str) -> Result<PolicySpec> {
    let policies = all_policies(app, id).await?.items;
    let found = policies.into_iter().find(|policy| policy.id == name);
    found.ok_or_else(|| Error::not_in(id, "policy", name))
}

/// Applies `alter` to a workspace's rules and commits them. It responds with what `read_back` reads
/// after the commit.
async fn change<T>(
    app: &Shared,
    caller: &Caller,
    id: &str,
    params: Params,
    alter: impl FnOnce(&mut Vec<PolicySpec>) -> Result<()>,
    read_back: impl Future<Output = Result<T>>,
) -> ChangeResult<T> {
    let wait = Wait::read(params, true)?;
    let mut edit = app.store.edit_workspace(caller, id).await?;
    let mut policies = edit.policies(id).await?;
    alter(&mut policies)?;

    let spec = WorkspaceSpec {
        policies: Some(policies),
        ..WorkspaceSpec::named(id.into())
    };
    check(app, slice::from_ref(&spec))?;
    edit.apply(&spec, false).await?;
    wait.commit(&app.store, edit, read_back).await
}

pub async fn list(
    State(app): App,
    Path(id): Path<String>,
    params: Params,
) -> Result<Json<List<PolicySpec>>> {
    params.only_paging()?;
    all_policies(&app, &id).await.map(Json)
}

#[derive(serde::Serialize, schemars::JsonSchema)]
pub struct IdleRule {
    /// Which rule it is, and why it cannot match.
    note: String,
}

pub async fn list_idle(
    State(app): App,
    Path(id): Path<String>,
    params: Params,
) -> Result<Json<List<IdleRule>>> {
    params.only_paging()?;
    let notes = app.store.idle_rules(&id).await?;
    Ok(Json(List {
        items: notes.into_iter().map(|note| IdleRule { note }).collect(),
        next_cursor: None,
    }))
}

pub async fn show(State(app): App, Path((id, name)): PolicyPath) -> Result<Json<PolicySpec>> {
    find_policy(&app, &id, &name).await.map(Json)
}

/// Replaces all rules. It takes them as an array, or in the form that `list` gives them.
pub async fn replace(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> ChangeResult<List<PolicySpec>> {
    let mut body: Value = input::json(&body)?;
    let items = body.get_mut("items").map(Value::take);
    let rules = items.unwrap_or(body);
    let replace_all = |policies: &mut Vec<PolicySpec>| -> Result<()> {
        *policies = input::typed(rules)?;
        Ok(())
    };
    let read_back = all_policies(&app, &id);
    change(&app, &caller, &id, params, replace_all, read_back).await
}

/// Adds a rule at the end of the list.
pub async fn create(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> CreateResult<PolicySpec> {
    let policy: PolicySpec = input::json(&body)?;
    let append = |policies: &mut Vec<PolicySpec>| {
        if policies.iter().any(|other| other.id == policy.id) {
            return Err(Error::Conflict(format!(
                "workspace `{id}` already has a policy `{}`",
                policy.id
            )));
        }
        policies.push(policy.clone());
        Ok(())
    };
    let read_back = find_policy(&app, &id, &policy.id);
    let created = change(&app, &caller, &id, params, append, read_back).await?;
    Ok((StatusCode::CREATED, created))
}

pub async fn update(
    State(app): App,
    caller: Caller,
    Path((id, name)): PolicyPath,
    params: Params,
    body: Bytes,
) -> ChangeResult<PolicySpec> {
    let policy: PolicySpec = read_update(&body, "id", &name)?;
    let put = |policies: &mut Vec<PolicySpec>| {
        match policies.iter_mut().find(|other| other.id == name) {
            Some(old) => *old = policy,
            None => policies.push(policy),
        }
        Ok(())
    };
    let read_back = find_policy(&app, &id, &name);
    change(&app, &caller, &id, params, put, read_back).await
}

pub async fn delete(
    State(app): App,
    caller: Caller,
    Path((id, name)): PolicyPath,
    params: Params,
) -> ChangeResult<List<PolicySpec>> {
    let remove = |policies: &mut Vec<PolicySpec>| {
        let Some(index) = policies.iter().position(|policy| policy.id == name) else {
            return Err(Error::not_in(&id, "policy", &name));
        };
        policies.remove(index);
        Ok(())
    };
    change(&app, &caller, &id, params, remove, all_policies(&app, &id)).await
}
