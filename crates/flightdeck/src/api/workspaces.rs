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
use super::{App, By};
use crate::Shared;
use crate::error::{Error, Result};
use crate::store::edit::{Edit, Report};
use crate::store::listing::List;
use crate::store::workspaces::Workspace;

pub type Answer<T> = Result<Json<Changed<T>>>;
pub type Created<T> = Result<(StatusCode, Json<Changed<T>>)>;

/// Checks a part of a fleet file, and begins an edit of its workspace, which must exist.
pub async fn edit<'a>(app: &'a Shared, by: &'a By, spec: &WorkspaceSpec) -> Result<Edit<'a>> {
    check(app, slice::from_ref(spec))?;
    app.store.edit_workspace(by, &spec.id).await
}

/// Reads the body of an update, which need not repeat the `field` that the path gives.
pub fn named<T: DeserializeOwned>(body: &[u8], field: &str, name: &str) -> Result<T> {
    let mut fields: Map<String, Value> = input::json(body)?;
    if fields
        .insert(field.into(), name.into())
        .is_some_and(|given| given != name)
    {
        return Err(Error::Invalid(format!(
            "`{field}` cannot change from `{name}`"
        )));
    }
    input::typed(fields.into())
}

pub async fn list(State(app): App, mut params: Params) -> Result<Json<List<Workspace>>> {
    let only = params.workspace(&app.store).await?;
    app.store
        .workspaces(only, &params.only_paging()?)
        .await
        .map(Json)
}

pub async fn show(State(app): App, Path(id): Path<String>) -> Result<Json<Workspace>> {
    app.store.workspace(&id).await.map(Json)
}

pub async fn create(State(app): App, by: By, params: Params, body: Bytes) -> Created<Workspace> {
    let (wait, spec): (_, WorkspaceSpec) = (Wait::read(params, true)?, input::json(&body)?);
    check(&app, slice::from_ref(&spec))?;
    let mut edit = app.store.edit(&by, &[&spec.id]).await?;
    if edit.is_disabled(&spec.id).await?.is_some() {
        return Err(Error::Conflict(format!(
            "workspace `{}` already exists",
            spec.id
        )));
    }
    edit.apply(&spec, false).await?;
    Ok((
        StatusCode::CREATED,
        wait.commit(&app.store, edit, app.store.workspace(&spec.id))
            .await?,
    ))
}

pub async fn update(
    State(app): App,
    by: By,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> Answer<Workspace> {
    merge(&app, &by, params, named(&body, "id", &id)?).await
}

async fn merge(app: &Shared, by: &By, params: Params, spec: WorkspaceSpec) -> Answer<Workspace> {
    let wait = Wait::read(params, true)?;
    let mut edit = edit(app, by, &spec).await?;
    edit.apply(&spec, false).await?;
    wait.commit(&app.store, edit, app.store.workspace(&spec.id))
        .await
}

pub async fn delete(
    State(app): App,
    by: By,
    Path(id): Path<String>,
    params: Params,
) -> Answer<Report> {
    let wait = Wait::read(params, true)?;
    let (report, versions) = app.store.delete_workspace(&by, &id).await?.commit().await?;
    wait.answer(&app.store, versions, report).await
}

pub async fn disable(
    State(app): App,
    by: By,
    Path(id): Path<String>,
    params: Params,
) -> Answer<Workspace> {
    switch(&app, &by, &id, params, true).await
}

pub async fn enable(
    State(app): App,
    by: By,
    Path(id): Path<String>,
    params: Params,
) -> Answer<Workspace> {
    switch(&app, &by, &id, params, false).await
}

async fn switch(
    app: &Shared,
    by: &By,
    id: &str,
    params: Params,
    disabled: bool,
) -> Answer<Workspace> {
    let wait = Wait::read(params, true)?;
    let mut edit = app.store.edit_workspace(by, id).await?;
    edit.set_disabled(id, disabled).await?;
    wait.commit(&app.store, edit, app.store.workspace(id)).await
}

pub async fn settings(State(app): App, Path(id): Path<String>) -> Result<Json<Overrides>> {
    Ok(Json(app.store.workspace(&id).await?.settings))
}

pub async fn merge_settings(
    State(app): App,
    by: By,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> Answer<Workspace> {
    merge(
        &app,
        &by,
        params,
        WorkspaceSpec {
            settings: input::json(&body)?,
            ..WorkspaceSpec::named(id)
        },
    )
    .await
}

pub async fn unset_setting(
    State(app): App,
    by: By,
    Path((id, key)): Path<(String, String)>,
    params: Params,
) -> Answer<Workspace> {
    let settings = Map::from_iter([(key, Value::Null)]);
    merge(
        &app,
        &by,
        params,
        WorkspaceSpec {
            settings,
            ..WorkspaceSpec::named(id)
        },
    )
    .await
}
