//! Lets reviewers list, export and decide approvals.

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use futures_util::stream::BoxStream;

use super::input::{self, Params, Reasoned};
use super::{App, Caller};
use crate::error::{Error, Result};
use crate::store::approvals::{Approval, Channel, Decision, Filter, Status};
use crate::store::listing::{List, Paging};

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
    let paging = params.only_paging()?;
    app.store.approvals(filter, &paging).await.map(Json)
}

/// Streams every approval, newest first, with its arguments in full.
pub async fn export(State(app): App, mut params: Params) -> Result<impl IntoResponse> {
    let workspace_id = params.workspace(&app.store).await?;
    let status = params.choice("status", STATUSES)?;
    params.finish()?;

    let lines: BoxStream<Result<String>> = Box::pin(async_stream::try_stream! {
        let mut paging = Some(Paging { limit: 100, cursor: None });
        while let Some(page) = paging {
            let filter = Filter { workspace_id: workspace_id.clone(), session_id: None, status };
            let List { items, next_cursor } = app.store.approvals(filter, &page).await?;
            for summary in items {
                let approval = app.store.approval(None, &summary.subject.id.to_string()).await?;
                let json = serde_json::to_string(&approval).expect("an approval has text keys");
                // The arguments keep their own spacing. A line break in JSON can only be spacing,
                // so it is safe to replace.
                yield json.replace(['\r', '\n'], " ") + "\n";
            }
            paging = next_cursor.map(|cursor| Paging { cursor: Some(cursor), ..page });
        }
    });
    Ok((
        [(CONTENT_TYPE, "application/x-ndjson")],
        Body::from_stream(lines),
    ))
}

pub async fn show(
    State(app): App,
    Path(id): Path<String>,
    mut params: Params,
) -> Result<Json<Approval>> {
    let workspace_id = params.workspace(&app.store).await?;
    params.finish()?;
    app.store
        .approval(workspace_id.as_deref(), &id)
        .await
        .map(Json)
}

pub async fn resolve(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    mut params: Params,
    body: Bytes,
) -> Result<Json<Approval>> {
    let workspace_id = params.workspace(&app.store).await?;
    let approve = params.choice("action", &[("approve", true), ("deny", false)])?;
    params.finish()?;
    let approve = approve
        .ok_or_else(|| Error::Invalid("add `action=approve` or `action=deny` to the URL".into()))?;

    let Reasoned { reason } = input::json(&body)?;
    let channel = if caller.csrf_token.is_some() {
        Channel::Console
    } else {
        Channel::Api
    };
    let decision = Decision {
        approve,
        actor: &caller.name,
        channel,
        reason: input::reason(reason.as_deref())?,
    };
    app.store
        .decide(workspace_id.as_deref(), &id, decision)
        .await
        .map(Json)
}
