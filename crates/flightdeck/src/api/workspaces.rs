//! The routes of workspaces and their settings.

use arrestor_rules::Time;
use arrestor_rules::fleet::WorkspaceSpec;
use arrestor_rules::replay;
use arrestor_rules::roles::Need::{Configure, Platform, Read};
use arrestor_rules::settings::Overrides;
use axum::Json;
use axum::extract::Path;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::input::{Body, IdPath, InWorkspace, NamePath, Query, Update};
use super::output::{Created, Tagged};
use super::route::{Route, route};
use crate::error::Result;
use crate::parameters::start_time;
use crate::service::Service;
use crate::service::change::{Changed, Options};
use crate::store::edit::Report;
use crate::store::listing::{List, Paging};
use crate::store::workspaces::Workspace;

pub fn routes() -> Vec<Route> {
    vec![
        route(
            "GET /workspaces",
            Read,
            "listWorkspaces",
            "List workspaces",
            list,
        ),
        route(
            "POST /workspaces",
            Platform,
            "createWorkspace",
            "Create a workspace",
            create,
        ),
        route(
            "GET /workspaces/{id}",
            Read,
            "getWorkspace",
            "Show a workspace",
            show,
        ),
        route(
            "PUT /workspaces/{id}",
            Configure,
            "updateWorkspace",
            "Update a workspace",
            update,
        ),
        route(
            "PATCH /workspaces/{id}",
            Configure,
            "patchWorkspace",
            "Update a workspace",
            update,
        ),
        route(
            "DELETE /workspaces/{id}",
            Platform,
            "deleteWorkspace",
            "Delete a workspace",
            delete,
        ),
        route(
            "POST /workspaces/{id}/disable",
            Configure,
            "disableWorkspace",
            "Stop all its keys",
            disable,
        ),
        route(
            "POST /workspaces/{id}/enable",
            Platform,
            "enableWorkspace",
            "Lift its disabling",
            enable,
        ),
        route(
            "GET /workspaces/{id}/settings",
            Read,
            "getSettings",
            "Show its own settings",
            settings,
        ),
        route(
            "PUT /workspaces/{id}/settings",
            Configure,
            "updateSettings",
            "Merge settings",
            merge_settings,
        ),
        route(
            "PATCH /workspaces/{id}/settings",
            Configure,
            "patchSettings",
            "Merge settings",
            merge_settings,
        ),
        route(
            "DELETE /workspaces/{id}/settings/{name}",
            Configure,
            "unsetSetting",
            "Unset a setting",
            unset_setting,
        ),
        route(
            "POST /replay",
            Read,
            "replaySettings",
            "Try settings on recorded calls",
            replay,
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Proposal {
    #[serde(default)]
    settings: Map<String, Value>,
}

#[derive(Deserialize, JsonSchema)]
struct Since {
    /// A date or a time. By default, a week ago.
    #[serde(default, deserialize_with = "start_time")]
    #[schemars(with = "Option<String>")]
    since: Option<Time>,
}

async fn list(
    service: Service,
    Query(scope): Query<InWorkspace>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Workspace>>> {
    service
        .workspaces(scope.workspace_id, &paging)
        .await
        .map(Json)
}

async fn show(service: Service, Path(path): Path<IdPath>) -> Result<Tagged<Workspace>> {
    service.workspace(&path.id).await.map(Tagged::new)
}

async fn create(
    service: Service,
    options: Options,
    body: Body<WorkspaceSpec>,
) -> Result<Created<Changed<Workspace>>> {
    service
        .create_workspace(body.read()?, &options)
        .await
        .map(Created)
}

async fn update(
    service: Service,
    Path(path): Path<IdPath>,
    options: Options,
    body: Update<WorkspaceSpec>,
) -> Result<Tagged<Changed<Workspace>>> {
    let spec = body.read_named("id", &path.id)?;
    service
        .update_workspace(spec, &options)
        .await
        .map(Tagged::after)
}

async fn delete(
    service: Service,
    Path(path): Path<IdPath>,
    options: Options,
) -> Result<Json<Changed<Report>>> {
    service.delete_workspace(&path.id, &options).await.map(Json)
}

async fn disable(
    service: Service,
    Path(path): Path<IdPath>,
    options: Options,
) -> Result<Json<Changed<Workspace>>> {
    service
        .set_disabled(&path.id, true, &options)
        .await
        .map(Json)
}

async fn enable(
    service: Service,
    Path(path): Path<IdPath>,
    options: Options,
) -> Result<Json<Changed<Workspace>>> {
    service
        .set_disabled(&path.id, false, &options)
        .await
        .map(Json)
}

async fn settings(service: Service, Path(path): Path<IdPath>) -> Result<Tagged<Overrides>> {
    Ok(Tagged::new(service.workspace(&path.id).await?.settings))
}

async fn merge_settings(
    service: Service,
    Path(path): Path<IdPath>,
    options: Options,
    body: Body<Map<String, Value>>,
) -> Result<Tagged<Changed<Workspace>>> {
    service
        .merge_settings(&path.id, body.read()?, &options)
        .await
        .map(Tagged::after)
}

async fn unset_setting(
    service: Service,
    Path(path): Path<NamePath>,
    options: Options,
) -> Result<Tagged<Changed<Workspace>>> {
    let settings = Map::from_iter([(path.name, Value::Null)]);
    service
        .merge_settings(&path.id, settings, &options)
        .await
        .map(Tagged::after)
}

async fn replay(
    service: Service,
    Query(scope): Query<InWorkspace>,
    Query(Since { since }): Query<Since>,
    body: Body<Proposal>,
) -> Result<Json<replay::Report>> {
    let Proposal { settings } = body.read()?;
    service
        .replay(scope.workspace_id, since, &settings)
        .await
        .map(Json)
}
