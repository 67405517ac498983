//! A workspace's MCP servers.

use arrestor_rules::fleet::{ServerSpec, WorkspaceSpec};
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;

use super::confirm::Wait;
use super::input::{self, Params};
use super::workspaces::{Answer, Created, edit, named};
use super::{App, By};
use crate::error::{Error, Result};
use crate::store::edit::Report;
use crate::store::listing::List;
use crate::store::workspaces::Server;

type ServerPath = Path<(String, String)>;

pub async fn list(State(app): App, Path(id): Path<String>, params: Params) -> Result<Json<List<Server>>> {
    app.store.workspace(&id).await?;
    app.store.servers(&id, &params.only_paging()?).await.map(Json)
}

pub async fn show(State(app): App, Path((id, server)): ServerPath) -> Result<Json<Server>> {
    app.store.server(&id, &server).await.map(Json)
}

pub async fn create(
    State(app): App,
    by: By,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> Created<Server> {
    let (wait, server): (_, ServerSpec) = (Wait::read(params, true)?, input::json(&body)?);
    let spec = WorkspaceSpec { mcp_servers: vec![server], ..WorkspaceSpec::named(id) };
    let (id, server) = (&spec.id, &spec.mcp_servers[0].id);
    let mut edit = edit(&app, &by, &spec).await?;
    if edit.server_ids(id).await?.contains(server) {
        return Err(Error::Conflict(format!("workspace `{id}` already has an MCP server `{server}`")));
    }
    edit.apply(&spec, false).await?;
    Ok((StatusCode::CREATED, wait.commit(&app.store, edit, app.store.server(id, server)).await?))
}

pub async fn update(
    State(app): App,
    by: By,
    Path((id, server)): ServerPath,
    params: Params,
    body: Bytes,
) -> Answer<Server> {
    let wait = Wait::read(params, true)?;
    let spec = WorkspaceSpec { mcp_servers: vec![named(&body, "id", &server)?], ..WorkspaceSpec::named(id) };
    let mut edit = edit(&app, &by, &spec).await?;
    edit.apply(&spec, false).await?;
    wait.commit(&app.store, edit, app.store.server(&spec.id, &server)).await
}

pub async fn delete(
    State(app): App,
    by: By,
    Path((id, server)): ServerPath,
    params: Params,
) -> Answer<Report> {
    let wait = Wait::read(params, true)?;
    let mut edit = app.store.edit_workspace(by.0.0, &id).await?;
    edit.delete_server(&id, &server).await?;
    let (report, versions) = edit.commit().await?;
    wait.answer(&app.store, versions, report).await
}
