//! The routes about the deployment as a whole: fleet files, gateways, problems and actions.

use arrestor_rules::fleet::Fleet;
use arrestor_rules::roles::Need::{Configure, Platform, Read};
use axum::Json;
use axum::extract::Path;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::input::{Body, InWorkspace, Query, Wait};
use super::route::{Route, route};
use crate::error::Result;
use crate::service::Service;
use crate::service::change::Changed;
use crate::service::drift::Drift;
use crate::service::fleet_files::ImportMode;
use crate::service::gateways::SignedList;
use crate::service::problems::Problem;
use crate::store::edit::Report;
use crate::store::gateways::Gateway;
use crate::store::listing::{List, Paging};
use crate::store::restore::NewEpoch;

pub fn routes() -> Vec<Route> {
    vec![
        route(
            "POST /config/import",
            Configure,
            "importFleet",
            "Apply a fleet file",
            import,
        ),
        route(
            "POST /config/check",
            Read,
            "checkFleet",
            "Compare the deployment with a fleet file",
            check,
        ),
        route(
            "GET /config/export",
            Read,
            "exportFleet",
            "Export a fleet file without secrets",
            export,
        ),
        route(
            "GET /fleet",
            Read,
            "listGateways",
            "List gateways",
            gateways,
        ),
        route(
            "GET /problems",
            Read,
            "listProblems",
            "List what is going wrong now",
            problems,
        ),
        route(
            "GET /revocations",
            Platform,
            "getRevocations",
            "Show the signed revocation list",
            revocations,
        ),
        route(
            "POST /restored",
            Platform,
            "declareRestore",
            "Begin an epoch after a restore",
            restored,
        ),
        route(
            "POST /actions/{id}/settle",
            Read,
            "settleAction",
            "Learn whether a change was made, and call it off if not",
            settle,
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct Nonce {
    /// It is repeated in the signed payload.
    #[serde(default)]
    nonce: String,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct ActionPath {
    /// The `X-Action-Id` with which the change was sent, within the last day.
    id: Uuid,
}

#[derive(Serialize, JsonSchema)]
struct Settlement {
    /// If this is false, the change can no longer be made under that id.
    happened: bool,
}

async fn import(
    service: Service,
    Query(mode): Query<ImportMode>,
    file: Body<Fleet>,
) -> Result<Json<Changed<Report>>> {
    service.import(&file.bytes, mode).await.map(Json)
}

async fn check(service: Service, file: Body<Fleet>) -> Result<Json<Drift>> {
    service.drift(&file.bytes).await.map(Json)
}

async fn export(service: Service, Query(scope): Query<InWorkspace>) -> Result<Json<Fleet>> {
    service.export_fleet(scope.workspace_id).await.map(Json)
}

async fn gateways(
    service: Service,
    Query(scope): Query<InWorkspace>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Gateway>>> {
    service
        .gateways(scope.workspace_id, &paging)
        .await
        .map(Json)
}

async fn problems(
    service: Service,
    Query(scope): Query<InWorkspace>,
) -> Result<Json<List<Problem>>> {
    Ok(Json(service.problems(scope.workspace_id).await?.into()))
}

async fn revocations(
    service: Service,
    Query(Nonce { nonce }): Query<Nonce>,
) -> Result<Json<SignedList>> {
    service.revocations(nonce).await.map(Json)
}

async fn restored(
    service: Service,
    Query(Wait { wait }): Query<Wait>,
) -> Result<Json<Changed<NewEpoch>>> {
    service.restored(wait.unwrap_or(true)).await.map(Json)
}

async fn settle(service: Service, Path(path): Path<ActionPath>) -> Result<Json<Settlement>> {
    let happened = service.settle_action(path.id).await?;
    Ok(Json(Settlement { happened }))
}
