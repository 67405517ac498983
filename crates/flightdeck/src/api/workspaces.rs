//! Workspaces and their settings.

use std::slice;

use arrestor_rules::fleet::WorkspaceSpec;
use arrestor_rules::settings::Overrides;
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::config::check;
use super::confirm::{Changed, Wait};
use super::input::{self, Params};
use super::{App, Caller};
use crate::Shared;
use crate::error::{Error, Result};
use crate::store::edit::{Edit, Report};
use crate::store::listing::List;
use crate::store::workspaces::Workspace;

/// The result of a route that changes something.
pub type ChangeResult<T> = Result<Json<Changed<T>>>;
/// The result of a route that creates something.
pub type CreateResult<T> = Result<(StatusCode, Json<Changed<T>>)>;

/// Checks a part of a fleet file, and begins an edit of its workspace, which must exist.
pub async fn begin_edit<'a>(
    app: &'a Shared,
    caller: &'a Caller,
    spec: &WorkspaceSpec,
) -> Result<Edit<'a>> {
    check(app, slice::from_ref(spec))?;
    app.store.edit_workspace(caller, &spec.id).await
}

/// Reads the body of an update, which need not repeat the `field` that the path gives.
pub fn read_update<T: DeserializeOwned>(body: &[u8], field: &str, name: &str) -> Result<T> {
    let mut fields: Map<String, Value> = input::json(body)?;
    let given = fields.insert(field.into(), name.into());
    if given.is_some_and(|given| given != name) {
        return Err(Error::Invalid(format!(
            "`{field}` cannot change from `{name}`"
        )));
    }
    input::typed(fields.into())
}

pub async fn list(State(app): App, mut params: Params) -> Result<Json<List<Workspace>>> {
    let only = params.workspace(&app.store).await?;
    let paging = params.only_paging()?;
    app.store.workspaces(only, &paging).await.map(Json)
}

pub async fn show(State(app): App, Path(id): Path<String>) -> Result<Json<Workspace>> {
    app.store.workspace(&id).await.map(Json)
}

pub async fn create(
    State(app): App,
    caller: Caller,
    params: Params,
    body: Bytes,
) -> CreateResult<Workspace> {
    let wait = Wait::read(params, true)?;
    let spec: WorkspaceSpec = input::json(&body)?;
    check(&app, slice::from_ref(&spec))?;

    let mut edit = app.store.edit(&caller, &[&spec.id]).await?;
    let exists = edit.is_disabled(&spec.id).await?.is_some();
    if exists {
        return Err(Error::Conflict(format!(
            "workspace `{}` already exists",
            spec.id
        )));
    }
    edit.apply(&spec, false).await?;

    let read_back = app.store.workspace(&spec.id);
    let created = wait.commit(&app.store, edit, read_back).await?;
    Ok((StatusCode::CREATED, created))
}

pub async fn update(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> ChangeResult<Workspace> {
    merge(&app, &caller, params, read_update(&body, "id", &id)?).await
}

/// Applies `spec` to a workspace that exists.
async fn merge(
    app: &Shared,
    caller: &Caller,
    params: Params,
    spec: WorkspaceSpec,
) -> ChangeResult<Workspace> {
    let wait = Wait::read(params, true)?;
    let mut edit = begin_edit(app, caller, &spec).await?;
    edit.apply(&spec, false).await?;
    wait.commit(&app.store, edit, app.store.workspace(&spec.id))
        .await
}

pub async fn delete(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    params: Params,
) -> ChangeResult<Report> {
    let wait = Wait::read(params, true)?;
    let edit = app.store.delete_workspace(&caller, &id).await?;
    let (report, versions) = edit.commit().await?;
    wait.respond(&app.store, versions, report).await
}

pub async fn disable(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    params: Params,
) -> ChangeResult<Workspace> {
    set_disabled(&app, &caller, &id, params, true).await
}

pub async fn enable(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    params: Params,
) -> ChangeResult<Workspace> {
    set_disabled(&app, &caller, &id, params, false).await
}

async fn set_disabled(
    app: &Shared,
    caller: &Caller,
    id: &str,
    params: Params,
    disabled: bool,
) -> ChangeResult<Workspace> {
    let wait = Wait::read(params, true)?;
    let mut edit = app.store.edit_workspace(caller, id).await?;
    edit.set_disabled(id, disabled).await?;
    wait.commit(&app.store, edit, app.store.workspace(id)).await
}

pub async fn settings(State(app): App, Path(id): Path<String>) -> Result<Json<Overrides>> {
    Ok(Json(app.store.workspace(&id).await?.settings))
}

pub async fn merge_settings(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> ChangeResult<Workspace> {
    let spec = WorkspaceSpec {
        settings: input::json(&body)?,
        ..WorkspaceSpec::named(id)
    };
    merge(&app, &caller, params, spec).await
}

pub async fn unset_setting(
    State(app): App,
    caller: Caller,
    Path((id, key)): Path<(String, String)>,
    params: Params,
) -> ChangeResult<Workspace> {
    let settings = Map::from_iter([(key, Value::Null)]);
    let spec = WorkspaceSpec {
        settings,
        ..WorkspaceSpec::named(id)
    };
    merge(&app, &caller, params, spec).await
}
