//! The routes of approvals.

use arrestor_rules::roles::Need::{Decide, Read};
use axum::Json;
use axum::extract::Path;
use schemars::JsonSchema;
use serde::Deserialize;

use super::input::{Body, IdPath, InWorkspace, Query};
use super::output::JsonLines;
use super::route::{Route, route};
use crate::error::Result;
use crate::parameters::{Choice, required};
use crate::service::Service;
use crate::service::remarks::Reasoned;
use crate::store::approval_lists::Filter;
use crate::store::approvals::Approval;
use crate::store::listing::{List, Paging};

pub fn routes() -> Vec<Route> {
    vec![
        route(
            "GET /approvals",
            Read,
            "listApprovals",
            "List approvals",
            list,
        ),
        route(
            "GET /approvals/export",
            Read,
            "exportApprovals",
            "Export approvals with their whole arguments",
            export,
        ),
        route(
            "GET /approvals/{id}",
            Read,
            "getApproval",
            "Show an approval",
            show,
        ),
        route(
            "POST /approvals/{id}/resolve",
            Decide,
            "resolveApproval",
            "Approve or deny",
            resolve,
        ),
    ]
}

#[derive(Clone, Copy, PartialEq, JsonSchema)]
#[schemars(inline, rename_all = "lowercase")]
enum Verdict {
    Approve,
    Deny,
}

impl Choice for Verdict {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![("approve", Self::Approve), ("deny", Self::Deny)]
    }
}

#[derive(Deserialize, JsonSchema)]
struct Resolution {
    #[serde(deserialize_with = "required")]
    action: Verdict,
}

async fn list(
    service: Service,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Approval>>> {
    service.approvals(filter, &paging).await.map(Json)
}

async fn export(service: Service, Query(filter): Query<Filter>) -> Result<JsonLines> {
    service.export_approvals(filter).await.map(JsonLines::of)
}

async fn show(
    service: Service,
    Path(path): Path<IdPath>,
    Query(scope): Query<InWorkspace>,
) -> Result<Json<Approval>> {
    service
        .approval(scope.workspace_id, &path.id)
        .await
        .map(Json)
}

async fn resolve(
    service: Service,
    Path(path): Path<IdPath>,
    Query(scope): Query<InWorkspace>,
    Query(Resolution { action }): Query<Resolution>,
    body: Body<Reasoned>,
) -> Result<Json<Approval>> {
    let Reasoned { reason } = body.read()?;
    let approve = action == Verdict::Approve;
    service
        .decide(scope.workspace_id, &path.id, approve, reason.as_deref())
        .await
        .map(Json)
}
