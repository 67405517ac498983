//! Approvals, for reviewers.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};

use super::input::{self, Params, Reasoned};
use super::{App, By};
use crate::error::{Error, Result};
use crate::store::approvals::{Approval, Channel, Decision, Filter, Status};
use crate::store::listing::List;

const STATUSES: &[(&str, Status)] = &[
    ("pending", Status::Pending),
    ("approved", Status::Approved),
    ("denied", Status::Denied),
    ("timed_out", Status::TimedOut),
    ("voided", Status::Voided),
];

pub async fn list(State(app): App, mut params: Params) -> Result<Json<List<Approval>>> {
    let filter = Filter {
        workspace_id: params.workspace(&app.store).await?,
        session_id: params.text("session_id"),
        status: params.choice("status", STATUSES)?,
    };
    app.store.approvals(filter, &params.only_paging()?).await.map(Json)
}

pub async fn show(State(app): App, Path(id): Path<String>, mut params: Params) -> Result<Json<Approval>> {
    let workspace_id = params.workspace(&app.store).await?;
    params.finish()?;
    app.store.approval(workspace_id.as_deref(), &id).await.map(Json)
}

pub async fn resolve(
    State(app): App,
    by: By,
    Path(id): Path<String>,
    mut params: Params,
    body: Bytes,
) -> Result<Json<Approval>> {
    let workspace_id = params.workspace(&app.store).await?;
    let approve = params.choice("action", &[("approve", true), ("deny", false)])?;
    params.finish()?;
    let approve =
        approve.ok_or_else(|| Error::Invalid("add `action=approve` or `action=deny` to the URL".into()))?;
    let Reasoned { reason } = input::json(&body)?;
    let decision =
        Decision { approve, actor: by.0.0, channel: Channel::Api, reason: input::reason(reason.as_deref())? };
    app.store.decide(workspace_id.as_deref(), &id, decision).await.map(Json)
}
