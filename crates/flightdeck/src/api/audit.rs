//! Audit events, and the signed evidence for them.

use arrestor_rules::audit::{Checkpoint, Record, SignedCheckpoint, kind};
use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use chrono::{NaiveTime, TimeDelta};
use futures_util::stream::BoxStream;
use serde::Serialize;

use super::App;
use super::input::Params;
use crate::error::{Error, Result};
use crate::store::events::{Filter, StoredEvent};
use crate::store::export::Scope;
use crate::store::listing::List;

pub async fn events(State(app): App, mut params: Params) -> Result<Json<List<StoredEvent>>> {
    let kinds: Vec<_> = kind::ALL.iter().map(|kind| (*kind, *kind)).collect();
    let filter = Filter {
        workspace_id: params.workspace(&app.store).await?,
        session_id: params.text("session_id"),
        kind: params.choice("type", &kinds)?,
    };
    let paging = params.only_paging()?;
    app.store.events(filter, &paging).await.map(Json)
}

pub async fn checkpoint(
    State(app): App,
    mut params: Params,
) -> Result<Json<List<SignedCheckpoint>>> {
    let scope = Scope {
        workspace_id: params.workspace(&app.store).await?,
        ..Scope::default()
    };
    params.finish()?;
    let checkpoints = app.store.checkpoints(&scope).await?;
    let items = checkpoints
        .iter()
        .map(|checkpoint| app.signing_keys.sign(checkpoint).into())
        .collect();
    Ok(Json(List {
        items,
        next_cursor: None,
    }))
}

/// Streams the records of each chain as JSON Lines, followed by the chains' signed checkpoints.
pub async fn export(State(app): App, mut params: Params) -> Result<impl IntoResponse> {
    let scope = Scope {
        workspace_id: params.workspace(&app.store).await?,
        from: params.time("from", NaiveTime::MIN)?,
        to: params.time("to", NaiveTime::MIN - TimeDelta::microseconds(1))?,
    };
    params.finish()?;
    if let Some(from) = scope.from
        && let Some(to) = scope.to
        && from > to
    {
        return Err(Error::Invalid("`from` is later than `to`".into()));
    }
    let checkpoints = app.store.checkpoints(&scope).await?;

    // Each page is a query of its own, so a slow reader holds no connection.
    let pages: BoxStream<Result<Vec<u8>>> = Box::pin(async_stream::try_stream! {
        for Checkpoint { id, first, position: last, .. } in &checkpoints {
            let mut next = *first;
            loop {
                let page = app.store.records(id, next, *last).await?;
                let Some(end) = page.last() else {
                    break;
                };
                next = end.link().position + 1;

                let mut lines = Vec::new();
                for record in &page {
                    let event = String::from_utf8_lossy(&record.event);
                    write_line(&mut lines, &Record::new(id, &record.link(), &event));
                }
                yield lines;
            }
        }

        let mut lines = Vec::new();
        for checkpoint in &checkpoints {
            let signed = SignedCheckpoint::from(app.signing_keys.sign(checkpoint));
            write_line(&mut lines, &signed);
        }
        yield lines;
    });
    Ok((
        [(CONTENT_TYPE, "application/x-ndjson")],
        Body::from_stream(pages),
    ))
}

fn write_line(lines: &mut Vec<u8>, line: &impl Serialize) {
    serde_json::to_writer(&mut *lines, line).expect("lines are structs with text keys");
    lines.push(b'\n');
}
