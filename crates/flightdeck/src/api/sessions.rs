//! The routes of sessions.

use arrestor_rules::roles::Need::{Configure, Kill, Read};
use axum::Json;
use axum::extract::Path;
use schemars::JsonSchema;
use serde::Deserialize;

use super::input::{Body, IdPath, Query, Reason, Wait, WithContent};
use super::route::{Route, route};
use crate::error::Result;
use crate::parameters::required;
use crate::service::Service;
use crate::service::change::Changed;
use crate::service::content::Erasure;
use crate::service::remarks::Reasoned;
use crate::service::sessions::{KillRequest, SessionExport, SessionName};
use crate::store::listing::{List, Paging};
use crate::store::sessions::{Filter, Session};

pub fn routes() -> Vec<Route> {
    vec![
        route("GET /sessions", Read, "listSessions", "List sessions", list),
        route(
            "GET /sessions/{id}",
            Read,
            "getSession",
            "Show a session",
            show,
        ),
        route(
            "GET /sessions/{id}/export",
            Read,
            "exportSession",
            "Show a session with its timeline",
            export,
        ),
        route(
            "POST /sessions/{id}/kill",
            Kill,
            "killSession",
            "Kill a session",
            kill,
        ),
        route(
            "POST /sessions/{id}/revive",
            Kill,
            "reviveSession",
            "Lift a kill",
            revive,
        ),
        route(
            "DELETE /sessions/{id}/content",
            Configure,
            "eraseSessionContent",
            "Erase a session's captured content and its approvals' arguments",
            erase,
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct Which {
    workspace_id: Option<String>,
    /// Takes the place of the id in the path, which cannot hold `.` or `..`.
    session_id: Option<String>,
}

impl Which {
    fn or(self, path: IdPath) -> SessionName {
        SessionName {
            workspace_id: self.workspace_id,
            session_id: self.session_id.unwrap_or(path.id),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct Cursor {
    cursor: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Interrupt {
    /// Also end the running calls.
    #[serde(default, deserialize_with = "required")]
    interrupt: bool,
}

impl Interrupt {
    /// Reads a kill or a pause, for which this can be asked in the query or in the body.
    pub fn with(&self, body: &Body<KillRequest>) -> Result<KillRequest> {
        let mut request = body.read()?;
        if self.interrupt {
            request.interrupt = Some(true);
        }
        Ok(request)
    }
}

#[derive(Deserialize, JsonSchema)]
struct ById {
    /// Record the kill as `AGENT_SESSION_KILLED`, even if the session has made tool calls.
    #[serde(default, deserialize_with = "required")]
    by_id: bool,
}

async fn list(
    service: Service,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Session>>> {
    service.sessions(filter, &paging).await.map(Json)
}

async fn show(
    service: Service,
    Path(path): Path<IdPath>,
    Query(which): Query<Which>,
) -> Result<Json<Session>> {
    service.session(&which.or(path)).await.map(Json)
}

async fn export(
    service: Service,
    Path(path): Path<IdPath>,
    Query(which): Query<Which>,
    Query(Cursor { cursor }): Query<Cursor>,
    Query(content): Query<WithContent>,
) -> Result<Json<SessionExport>> {
    service
        .export_session(&which.or(path), cursor, content.is_wanted())
        .await
        .map(Json)
}

async fn kill(
    service: Service,
    Path(path): Path<IdPath>,
    Query(which): Query<Which>,
    Query(ById { by_id }): Query<ById>,
    Query(interrupt): Query<Interrupt>,
    Query(Wait { wait }): Query<Wait>,
    body: Body<KillRequest>,
) -> Result<Json<Changed<Session>>> {
    let request = interrupt.with(&body)?;
    let waits = wait.unwrap_or(false);
    service
        .kill(&which.or(path), &request, by_id, waits)
        .await
        .map(Json)
}

async fn revive(
    service: Service,
    Path(path): Path<IdPath>,
    Query(which): Query<Which>,
    Query(Wait { wait }): Query<Wait>,
    body: Body<Reasoned>,
) -> Result<Json<Changed<Session>>> {
    let Reasoned { reason } = body.read()?;
    let waits = wait.unwrap_or(false);
    service
        .revive(&which.or(path), reason.as_deref(), waits)
        .await
        .map(Json)
}

async fn erase(
    service: Service,
    Path(path): Path<IdPath>,
    Query(which): Query<Which>,
    Query(Reason { reason }): Query<Reason>,
) -> Result<Json<Erasure>> {
    let name = which.or(path);
    service
        .erase_session_content(&name, reason.as_deref())
        .await
        .map(Json)
}
