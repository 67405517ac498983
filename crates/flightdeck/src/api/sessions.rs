//! Sessions and their calls; kill and revive.

use arrestor_rules::call::{Plane, SessionId};
use arrestor_rules::revocations::{DEFAULT_KILL_TTL, KillSource};
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::{Extension, Json};
use chrono::{NaiveTime, TimeDelta};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::confirm::{Changed, Wait};
use super::input::{self, Params, Reasoned};
use super::{App, By, On};
use crate::error::{Error, Result};
use crate::store::Store;
use crate::store::calls::{self, Call};
use crate::store::kills::KillOrder;
use crate::store::listing::{Direction, List, Paging};
use crate::store::sessions::{Filter, Session, Sort};

const MAX_TIMELINE_CALLS: usize = 100_000;
const MAX_CANDIDATES_SHOWN: usize = 20;

pub async fn list(State(app): App, mut params: Params) -> Result<Json<List<Session>>> {
    let filter = Filter {
        workspace_id: params.workspace(&app.store).await?,
        active: params.switch("active")?,
        plane: params
            .choice("plane", &Plane::ALL.map(|plane| (plane.name(), plane)))?
            .map(Plane::name),
        since: params.time("since", NaiveTime::MIN)?,
    };
    let sort = params.choice(
        "sort",
        &[
            ("lastSeen", Sort::LastSeen),
            ("calls", Sort::Calls),
            ("errors", Sort::Errors),
            ("cost", Sort::Cost),
        ],
    )?;
    app.store
        .sessions(
            filter,
            sort.unwrap_or(Sort::LastSeen),
            &params.only_paging()?,
        )
        .await
        .map(Json)
}

/// No URL's path can hold the ids `.` and `..`, so `session_id` overrides it.
fn session_id(in_path: &str, params: &mut Params) -> Result<SessionId> {
    SessionId::parse(params.text("session_id").as_deref().unwrap_or(in_path))
        .map_err(|why| Error::Invalid(why.to_string()))
}

/// The workspace in which to kill or revive: the one named, the only one with the session, or the only one.
async fn target(store: &Store, params: &mut Params, id: &SessionId) -> Result<String> {
    if let Some(named) = params.workspace_id() {
        return Ok(store.workspace(&named).await?.id);
    }
    let only = sole(store.workspaces_to_act_in(id.as_str()).await?)?;
    only.ok_or_else(|| Error::NotFound("there is no workspace yet".into()))
}

pub fn sole(mut candidates: Vec<String>) -> Result<Option<String>> {
    if candidates.len() <= 1 {
        return Ok(candidates.pop());
    }
    let more = if candidates.len() > MAX_CANDIDATES_SHOWN {
        ", …"
    } else {
        ""
    };
    candidates.truncate(MAX_CANDIDATES_SHOWN);
    Err(Error::Invalid(format!(
        "say which workspace with `workspace_id`: {}{more}",
        candidates.join(", ")
    )))
}

async fn find(store: &Store, params: &mut Params, id: &str) -> Result<Session> {
    let id = session_id(id, params)?;
    let workspace_id = match params.workspace(store).await? {
        Some(named) => Some(named),
        None => sole(store.workspaces_with_session(id.as_str()).await?)?,
    };
    let workspace_id =
        workspace_id.ok_or_else(|| Error::NotFound(format!("there is no session `{id}`")))?;
    store.session(&workspace_id, id.as_str()).await
}

pub async fn show(
    State(app): App,
    Path(id): Path<String>,
    mut params: Params,
) -> Result<Json<Session>> {
    let session = find(&app.store, &mut params, &id).await?;
    params.finish().map(|()| Json(session))
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Export {
    #[serde(flatten)]
    session: Session,
    timeline: Vec<Call>,
    next_cursor: Option<String>,
}

pub async fn export(
    State(app): App,
    Path(id): Path<String>,
    mut params: Params,
) -> Result<Json<Export>> {
    let session = find(&app.store, &mut params, &id).await?;
    let paging = Paging {
        limit: MAX_TIMELINE_CALLS,
        cursor: params.text("cursor"),
    };
    params.finish()?;
    let filter = calls::Filter {
        workspace_id: Some(session.workspace_id.clone()),
        session_id: Some(session.session_id.clone()),
        ..calls::Filter::default()
    };
    let List {
        items: timeline,
        next_cursor,
    } = app
        .store
        .calls(filter, Direction::Ascending, &paging)
        .await?;
    Ok(Json(Export {
        session,
        timeline,
        next_cursor,
    }))
}

pub async fn calls(
    State(app): App,
    Extension(plane): On,
    mut params: Params,
) -> Result<Json<List<Call>>> {
    let filter = calls::Filter {
        workspace_id: params.workspace(&app.store).await?,
        session_id: params.text("session_id"),
        plane: Some(plane),
        before: None,
        server_id: params.text("server_id"),
        tool_name: params.text("tool_name"),
    };
    app.store
        .calls(filter, Direction::Descending, &params.only_paging()?)
        .await
        .map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct KillRequest {
    reason: Option<String>,
    ttl_seconds: Option<u32>,
}

pub async fn kill(
    State(app): App,
    by: By,
    Path(id): Path<String>,
    mut params: Params,
    body: Bytes,
) -> Result<Json<Changed<Session>>> {
    let (id, request): (_, KillRequest) = (session_id(&id, &mut params)?, input::json(&body)?);
    let workspace_id = target(&app.store, &mut params, &id).await?;
    let by_id = params.switch("by_id")?.unwrap_or(false);
    let wait = Wait::read(params, false)?;
    let ttl = request.ttl_seconds.map_or(DEFAULT_KILL_TTL, |seconds| {
        TimeDelta::seconds(seconds.into())
    });
    let reason = input::reason(request.reason.as_deref())?;
    let order = KillOrder {
        actor: &by.name,
        reason,
        ttl: Some(ttl).filter(|ttl| !ttl.is_zero()),
        by_id,
    };

    let versions = app.store.kill(&workspace_id, &id, order).await?;
    app.sessions_killed
        .get_or_create(&[("source", KillSource::Operator.name())])
        .inc();
    wait.for_list(
        &app.store,
        versions,
        app.store
            .changed_session(&workspace_id, id.as_str())
            .await?,
    )
    .await
}

pub async fn revive(
    State(app): App,
    by: By,
    Path(id): Path<String>,
    mut params: Params,
    body: Bytes,
) -> Result<Json<Changed<Session>>> {
    let (id, Reasoned { reason }) = (session_id(&id, &mut params)?, input::json(&body)?);
    let workspace_id = target(&app.store, &mut params, &id).await?;
    let wait = Wait::read(params, false)?;
    let versions = app
        .store
        .revive(
            &workspace_id,
            &id,
            &by.name,
            input::reason(reason.as_deref())?,
        )
        .await?;
    wait.for_list(
        &app.store,
        versions,
        app.store
            .changed_session(&workspace_id, id.as_str())
            .await?,
    )
    .await
}
