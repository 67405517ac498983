//! The routes of the audit.

use arrestor_rules::audit::SignedCheckpoint;
use arrestor_rules::roles::Need::Read;
use axum::Json;

use super::input::{InWorkspace, Query};
use super::output::JsonLines;
use super::route::{Route, route};
use crate::error::Result;
use crate::service::Service;
use crate::service::audit::AuditEvent;
use crate::store::events::Filter;
use crate::store::export::Scope;
use crate::store::listing::{List, Paging};

pub fn routes() -> Vec<Route> {
    vec![
        route(
            "GET /audit/events",
            Read,
            "listEvents",
            "List audit events",
            list,
        ),
        route(
            "GET /audit/events/export",
            Read,
            "exportEvents",
            "Export the events that match, without signatures",
            export_events,
        ),
        route(
            "GET /audit/export",
            Read,
            "exportEvidence",
            "Export evidence that can be verified",
            export_evidence,
        )
        .can_conflict(),
        route(
            "GET /audit/checkpoint",
            Read,
            "getCheckpoints",
            "Sign the head of each chain",
            checkpoints,
        )
        .can_conflict(),
    ]
}

async fn list(
    service: Service,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<AuditEvent>>> {
    service.events(filter, &paging).await.map(Json)
}

async fn export_events(service: Service, Query(filter): Query<Filter>) -> Result<JsonLines> {
    service.export_events(filter).await.map(JsonLines::of)
}

async fn export_evidence(service: Service, Query(scope): Query<Scope>) -> Result<JsonLines> {
    service.export_evidence(scope).await.map(JsonLines)
}

async fn checkpoints(
    service: Service,
    Query(scope): Query<InWorkspace>,
) -> Result<Json<List<SignedCheckpoint>>> {
    let checkpoints = service.checkpoints(scope.workspace_id).await?;
    let signed = Vec::from_iter(checkpoints.iter().map(|head| service.sign(head)));
    Ok(Json(signed.into()))
}
