//! Lists sessions and their calls, and kills and revives sessions.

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
use super::{App, Caller, RoutePlane};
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
    let sort = sort.unwrap_or(Sort::LastSeen);
    let paging = params.only_paging()?;
    app.store.sessions(filter, sort, &paging).await.map(Json)
}

/// Returns the id of the session that a request names. The parameter `session_id` overrides the
/// path, because no URL's path can hold the ids `.` and `..`.
fn session_id(in_path: &str, params: &mut Params) -> Result<SessionId> {
    let in_query = params.text("session_id");
    SessionId::parse(in_query.as_deref().unwrap_or(in_path))
        .map_err(|why| Error::Invalid(why.to_string()))
}

/// Returns the workspace in which to kill or revive. That is the one that the request names, or
/// else the only one with the session, or else the only one that exists.
async fn target_workspace(store: &Store, params: &mut Params, id: &SessionId) -> Result<String> {
    if let Some(named) = params.workspace_id() {
        return Ok(store.workspace(&named).await?.id);
    }
    let only = only_workspace(store.workspaces_to_act_in(id.as_str()).await?)?;
    only.ok_or_else(|| Error::NotFound("there is no workspace yet".into()))
}

/// Returns the only candidate, if there is one. If there are several, the error asks for a choice.
pub fn only_workspace(mut candidates: Vec<String>) -> Result<Option<String>> {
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
        None => only_workspace(store.workspaces_with_session(id.as_str()).await?)?,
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
    params.finish()?;
    Ok(Json(session))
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
    let calls = app
        .store
        .calls(filter, Direction::Ascending, &paging)
        .await?;
    Ok(Json(Export {
        session,
        timeline: calls.items,
        next_cursor: calls.next_cursor,
    }))
}

pub async fn calls(
    State(app): App,
    Extension(plane): RoutePlane,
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
    let paging = params.only_paging()?;
    app.store
        .calls(filter, Direction::Descending, &paging)
        .await
        .map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct KillRequest {
    /// For the record. The caller is never shown it.
    reason: Option<String>,
    /// For the caller, in each refusal.
    message: Option<String>,
    /// 0 lasts until it is lifted. Left out, a kill lasts a day, and a pause until it is lifted.
    ttl_seconds: Option<u32>,
    /// Also end the running calls. It can be given in the query too.
    interrupt: Option<bool>,
}

impl KillRequest {
    /// Checks the request, and takes `interrupt` from the parameters.
    pub fn order<'a>(
        &'a self,
        caller: &'a Caller,
        params: &mut Params,
        default_ttl: Option<TimeDelta>,
    ) -> Result<KillOrder<'a>> {
        let ttl = match self.ttl_seconds {
            None => default_ttl,
            Some(0) => None,
            Some(seconds) => Some(TimeDelta::seconds(seconds.into())),
        };
        Ok(KillOrder {
            actor: &caller.name,
            reason: input::reason(self.reason.as_deref())?,
            message: input::message(self.message.as_deref())?,
            ttl,
            interrupts: params.switch("interrupt")? == Some(true) || self.interrupt == Some(true),
        })
    }
}

pub async fn kill(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    mut params: Params,
    body: Bytes,
) -> Result<Json<Changed<Session>>> {
    let id = session_id(&id, &mut params)?;
    let request: KillRequest = input::json(&body)?;
    let workspace_id = target_workspace(&app.store, &mut params, &id).await?;
    let by_id = params.switch("by_id")?.unwrap_or(false);
    let order = request.order(&caller, &mut params, Some(DEFAULT_KILL_TTL))?;
    let wait = Wait::read(params, false)?;

    let versions = app.store.kill(&workspace_id, &id, order, by_id).await?;
    app.sessions_killed
        .get_or_create(&[("source", KillSource::Operator.name())])
        .inc();

    let session = app
        .store
        .changed_session(&workspace_id, id.as_str())
        .await?;
    wait.respond_to_list_change(&app.store, versions, session)
        .await
}

pub async fn revive(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    mut params: Params,
    body: Bytes,
) -> Result<Json<Changed<Session>>> {
    let id = session_id(&id, &mut params)?;
    let Reasoned { reason } = input::json(&body)?;
    let workspace_id = target_workspace(&app.store, &mut params, &id).await?;
    let wait = Wait::read(params, false)?;
    let reason = input::reason(reason.as_deref())?;

    let versions = app
        .store
        .revive(&workspace_id, &id, &caller.name, reason)
        .await?;
    let session = app
        .store
        .changed_session(&workspace_id, id.as_str())
        .await?;
    wait.respond_to_list_change(&app.store, versions, session)
        .await
}
