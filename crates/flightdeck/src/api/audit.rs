//! The routes of the audit.

use arrestor_rules::audit::SignedCheckpoint;
use arrestor_rules::roles::Need::{Configure, Platform, Read};
use axum::Json;
use axum::extract::Path;

use super::input::{IdPath, InWorkspace, Query, Reason};
use super::output::JsonLines;
use super::route::{Route, route};
use crate::error::Result;
use crate::service::Service;
use crate::service::audit::{AuditEvent, Evidence, Rebuilt};
use crate::service::content::Erasure;
use crate::store::ledger::events::Filter;
use crate::store::ledger::export::Scope;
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
        route(
            "DELETE /workspaces/{id}/content",
            Configure,
            "eraseWorkspaceContent",
            "Erase a workspace's captured content and its approvals' arguments",
            erase,
        ),
        route(
            "POST /workspaces/{id}/rebuild",
            Platform,
            "rebuildProjections",
            "Derive a workspace's calls, sessions and totals from its audit again",
            rebuild,
        ),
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

async fn export_evidence(service: Service, Query(scope): Query<Scope>) -> Result<Evidence> {
    service.export_evidence(scope).await
}

async fn checkpoints(
    service: Service,
    Query(scope): Query<InWorkspace>,
) -> Result<Json<List<SignedCheckpoint>>> {
    let checkpoints = service.checkpoints(scope.workspace_id).await?;
    let signed = Vec::from_iter(checkpoints.iter().map(|head| service.sign(head)));
    Ok(Json(signed.into()))
}

async fn erase(
    service: Service,
    Path(path): Path<IdPath>,
    Query(Reason { reason }): Query<Reason>,
) -> Result<Json<Erasure>> {
    service
        .erase_workspace_content(&path.id, reason.as_deref())
        .await
        .map(Json)
}

async fn rebuild(service: Service, Path(path): Path<IdPath>) -> Result<Json<Rebuilt>> {
    service.rebuild_projections(&path.id).await.map(Json)
}
