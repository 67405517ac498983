//! A workspace's issuers of tokens.

use arrestor_rules::fleet::WorkspaceSpec;
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;

use super::confirm::Wait;
use super::input::{self, Params};
use super::workspaces::{ChangeResult, CreateResult, begin_edit, read_update};
use super::{App, Caller};
use crate::error::{Error, Result};
use crate::store::edit::Report;
use crate::store::issuers::Issuer;
use crate::store::listing::List;

type IssuerPath = Path<(String, String)>;

pub async fn list(
    State(app): App,
    Path(id): Path<String>,
    params: Params,
) -> Result<Json<List<Issuer>>> {
    app.store.workspace(&id).await?;
    app.store
        .issuers(&id, &params.only_paging()?)
        .await
        .map(Json)
}

pub async fn show(State(app): App, Path((id, name)): IssuerPath) -> Result<Json<Issuer>> {
    app.store.issuer(&id, &name).await.map(Json)
}

pub async fn create(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> CreateResult<Issuer> {
    let wait = Wait::read(params, true)?;
    let spec = WorkspaceSpec {
        issuers: vec![input::json(&body)?],
        ..WorkspaceSpec::named(id)
    };
    let id = &spec.id;
    let name = &spec.issuers[0].id;
    let mut edit = begin_edit(&app, &caller, &spec).await?;
    if edit.issuer_ids(id).await?.contains(name) {
        return Err(Error::Conflict(format!(
            "workspace `{id}` already has an issuer `{name}`"
        )));
    }
    edit.apply(&spec, false).await?;
    let created = wait
        .commit(&app.store, edit, app.store.issuer(id, name))
        .await?;
    Ok((StatusCode::CREATED, created))
}

pub async fn update(
    State(app): App,
    caller: Caller,
    Path((id, name)): IssuerPath,
    params: Params,
    body: Bytes,
) -> ChangeResult<Issuer> {
    let wait = Wait::read(params, true)?;
    let spec = WorkspaceSpec {
        issuers: vec![read_update(&body, "id", &name)?],
        ..WorkspaceSpec::named(id)
    };
    let mut edit = begin_edit(&app, &caller, &spec).await?;
    edit.apply(&spec, false).await?;
    wait.commit(&app.store, edit, app.store.issuer(&spec.id, &name))
        .await
}

pub async fn delete(
    State(app): App,
    caller: Caller,
    Path((id, name)): IssuerPath,
    params: Params,
) -> ChangeResult<Report> {
    let wait = Wait::read(params, true)?;
    let mut edit = app.store.edit_workspace(&caller, &id).await?;
    edit.delete_issuer(&id, &name).await?;
    let (report, versions) = edit.commit().await?;
    wait.respond(&app.store, versions, report).await
}
