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
use super::workspaces::{Answer, Created, named};
use super::{App, By};
use crate::Shared;
use crate::error::{Error, Result};
use crate::store::listing::List;

type PolicyPath = Path<(String, String)>;

async fn all(app: &Shared, id: &str) -> Result<List<PolicySpec>> {
    let items = serde_json::from_value(app.store.workspace(id).await?.policies).map_err(|why| {
        Error::Internal(format!(
            "this release cannot read the policies of `{id}`: {why}"
        ))
    })?;
    Ok(List {
        items,
        next_cursor: None,
    })
}

async fn one(app: &Shared, id: &str, name: &str) -> Result<PolicySpec> {
    let found = all(app, id)
        .await?
        .items
        .into_iter()
        .find(|policy| policy.id == name);
    found.ok_or_else(|| Error::not_in(id, "policy", name))
}

async fn change<T>(
    (app, by, id, params): (&Shared, &By, &str, Params),
    alter: impl FnOnce(&mut Vec<PolicySpec>) -> Result<()>,
    answer: impl Future<Output = Result<T>>,
) -> Answer<T> {
    let (wait, mut edit) = (
        Wait::read(params, true)?,
        app.store.edit_workspace(by, id).await?,
    );
    let mut policies = edit.policies(id).await?;
    alter(&mut policies)?;
    let spec = WorkspaceSpec {
        policies: Some(policies),
        ..WorkspaceSpec::named(id.into())
    };
    check(app, slice::from_ref(&spec))?;
    edit.apply(&spec, false).await?;
    wait.commit(&app.store, edit, answer).await
}

pub async fn list(
    State(app): App,
    Path(id): Path<String>,
    params: Params,
) -> Result<Json<List<PolicySpec>>> {
    params.only_paging()?;
    all(&app, &id).await.map(Json)
}

pub async fn show(State(app): App, Path((id, name)): PolicyPath) -> Result<Json<PolicySpec>> {
    one(&app, &id, &name).await.map(Json)
}

/// Takes the rules as an array, or as `list` gives them.
pub async fn replace(
    State(app): App,
    by: By,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> Answer<List<PolicySpec>> {
    let mut body: Value = input::json(&body)?;
    let items = body.get_mut("items").map(Value::take);
    let alter =
        |policies: &mut _| input::typed(items.unwrap_or(body)).map(|given| *policies = given);
    change((&app, &by, &id, params), alter, all(&app, &id)).await
}

/// The new rule comes last.
pub async fn create(
    State(app): App,
    by: By,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> Created<PolicySpec> {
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
    Ok((
        StatusCode::CREATED,
        change((&app, &by, &id, params), append, one(&app, &id, &policy.id)).await?,
    ))
}

pub async fn update(
    State(app): App,
    by: By,
    Path((id, name)): PolicyPath,
    params: Params,
    body: Bytes,
) -> Answer<PolicySpec> {
    let policy: PolicySpec = named(&body, "id", &name)?;
    let put = |policies: &mut Vec<PolicySpec>| {
        match policies.iter_mut().find(|other| other.id == name) {
            Some(old) => *old = policy,
            None => policies.push(policy),
        }
        Ok(())
    };
    change((&app, &by, &id, params), put, one(&app, &id, &name)).await
}

pub async fn delete(
    State(app): App,
    by: By,
    Path((id, name)): PolicyPath,
    params: Params,
) -> Answer<List<PolicySpec>> {
    let remove = |policies: &mut Vec<PolicySpec>| {
        let removed = policies.extract_if(.., |policy| policy.id == name).next();
        removed
            .map(drop)
            .ok_or_else(|| Error::not_in(&id, "policy", &name))
    };
    change((&app, &by, &id, params), remove, all(&app, &id)).await
}
