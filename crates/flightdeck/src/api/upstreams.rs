//! A workspace's MCP servers, providers and agents. The route says which.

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
use super::workspaces::{Answer, Created, edit, named};
use super::{App, By, On};
use crate::error::{Error, Result};
use crate::store::edit::Report;
use crate::store::listing::List;
use crate::store::workspaces::Upstream;

type UpstreamPath = Path<(String, String)>;

fn only(workspace_id: String, plane: Plane, upstream: UpstreamSpec) -> WorkspaceSpec {
    let mut spec = WorkspaceSpec::named(workspace_id);
    spec.upstreams_mut(plane).push(upstream);
    spec
}

pub async fn list(
    State(app): App,
    Extension(plane): On,
    Path(id): Path<String>,
    params: Params,
) -> Result<Json<List<Upstream>>> {
    app.store.workspace(&id).await?;
    app.store
        .upstreams(&id, plane, &params.only_paging()?)
        .await
        .map(Json)
}

pub async fn show(
    State(app): App,
    Extension(plane): On,
    Path((id, name)): UpstreamPath,
) -> Result<Json<Upstream>> {
    app.store.upstream(&id, plane, &name).await.map(Json)
}

pub async fn create(
    State(app): App,
    by: By,
    Extension(plane): On,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> Created<Upstream> {
    let (wait, spec) = (
        Wait::read(params, true)?,
        only(id, plane, input::json(&body)?),
    );
    let (id, name) = (&spec.id, &spec.upstreams(plane)[0].id);
    let mut edit = edit(&app, &by, &spec).await?;
    if edit.upstream_ids(id, plane).await?.contains(name) {
        return Err(Error::Conflict(format!(
            "workspace `{id}` already has the {} `{name}`",
            plane.noun()
        )));
    }
    edit.apply(&spec, false).await?;
    Ok((
        StatusCode::CREATED,
        wait.commit(&app.store, edit, app.store.upstream(id, plane, name))
            .await?,
    ))
}

pub async fn update(
    State(app): App,
    by: By,
    Extension(plane): On,
    Path((id, name)): UpstreamPath,
    params: Params,
    body: Bytes,
) -> Answer<Upstream> {
    let (wait, spec) = (
        Wait::read(params, true)?,
        only(id, plane, named(&body, "id", &name)?),
    );
    let mut edit = edit(&app, &by, &spec).await?;
    edit.apply(&spec, false).await?;
    wait.commit(&app.store, edit, app.store.upstream(&spec.id, plane, &name))
        .await
}

pub async fn delete(
    State(app): App,
    by: By,
    Extension(plane): On,
    Path((id, name)): UpstreamPath,
    params: Params,
) -> Answer<Report> {
    let wait = Wait::read(params, true)?;
    let mut edit = app.store.edit_workspace(&by, &id).await?;
    edit.delete_upstream(&id, plane, &name).await?;
    let (report, versions) = edit.commit().await?;
    wait.answer(&app.store, versions, report).await
}
