//! A workspace's MCP servers, providers and agents. The route says which of them is meant.

use arrestor_rules::call::Plane;
use arrestor_rules::fleet::WorkspaceSpec;
use arrestor_rules::upstream::UpstreamSpec;
use axum::Extension;
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;

use super::confirm::Wait;
use super::input::{self, Params};
use super::workspaces::{ChangeResult, CreateResult, begin_edit, read_update};
use super::{App, Caller, RoutePlane};
use crate::error::{Error, Result};
use crate::store::edit::Report;
use crate::store::listing::List;
use crate::store::workspaces::Upstream;

type UpstreamPath = Path<(String, String)>;

/// Builds the part of a fleet file that holds only this upstream.
fn spec_with_upstream(workspace_id: String, plane: Plane, upstream: UpstreamSpec) -> WorkspaceSpec {
    let mut spec = WorkspaceSpec::named(workspace_id);
    spec.upstreams_mut(plane).push(upstream);
    spec
}

pub async fn list(
    State(app): App,
    Extension(plane): RoutePlane,
    Path(id): Path<String>,
    params: Params,
) -> Result<Json<List<Upstream>>> {
    app.store.workspace(&id).await?;
    let paging = params.only_paging()?;
    app.store.upstreams(&id, plane, &paging).await.map(Json)
}

pub async fn show(
    State(app): App,
    Extension(plane): RoutePlane,
    Path((id, name)): UpstreamPath,
) -> Result<Json<Upstream>> {
    app.store.upstream(&id, plane, &name).await.map(Json)
}

pub async fn create(
    State(app): App,
    caller: Caller,
    Extension(plane): RoutePlane,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> CreateResult<Upstream> {
    let wait = Wait::read(params, true)?;
    let spec = spec_with_upstream(id, plane, input::json(&body)?);
    let id = &spec.id;
    let name = &spec.upstreams(plane)[0].id;

    let mut edit = begin_edit(&app, &caller, &spec).await?;
    if edit.upstream_ids(id, plane).await?.contains(name) {
        return Err(Error::Conflict(format!(
            "workspace `{id}` already has the {} `{name}`",
            plane.noun()
        )));
    }
    edit.apply(&spec, false).await?;

    let read_back = app.store.upstream(id, plane, name);
    let created = wait.commit(&app.store, edit, read_back).await?;
    Ok((StatusCode::CREATED, created))
}

pub async fn update(
    State(app): App,
    caller: Caller,
    Extension(plane): RoutePlane,
    Path((id, name)): UpstreamPath,
    params: Params,
    body: Bytes,
) -> ChangeResult<Upstream> {
    let wait = Wait::read(params, true)?;
    let spec = spec_with_upstream(id, plane, read_update(&body, "id", &name)?);
    let mut edit = begin_edit(&app, &caller, &spec).await?;
    edit.apply(&spec, false).await?;
    wait.commit(&app.store, edit, app.store.upstream(&spec.id, plane, &name))
        .await
}

pub async fn delete(
    State(app): App,
    caller: Caller,
    Extension(plane): RoutePlane,
    Path((id, name)): UpstreamPath,
    params: Params,
) -> ChangeResult<Report> {
    let wait = Wait::read(params, true)?;
    let mut edit = app.store.edit_workspace(&caller, &id).await?;
    edit.delete_upstream(&id, plane, &name).await?;
    let (report, versions) = edit.commit().await?;
    wait.respond(&app.store, versions, report).await
}
