//! The list of sessions, and one session with its timeline.

use arrestor_rules::call::SessionId;

use super::calls::{Entry, timeline};
use super::prelude::*;
use crate::error::Result;
use crate::service::sessions::SessionName;
use crate::store::calls;
use crate::store::sessions::{Session, State};

const TIMELINE_PAGE_SIZE: usize = 200;

#[derive(Template)]
#[template(path = "sessions.html")]
struct Sessions<'a> {
    request: &'a PageRequest,
    sessions: List<Session>,
    unknown: Option<UnknownId>,
}

/// A search that is not the whole id of any session here.
struct UnknownId {
    id: SessionId,
    /// The other workspaces that do have a session with this id.
    found_in: Vec<String>,
}

pub async fn list(request: PageRequest) -> Page {
    let paging = request.paging(PAGE_SIZE);
    Ok(render(&Sessions {
        request: &request,
        sessions: request.service.sessions(request.filter()?, &paging).await?,
        unknown: unknown_id(&request).await?,
    }))
}

async fn unknown_id(request: &PageRequest) -> Result<Option<UnknownId>> {
    let Ok(id) = SessionId::parse(request.parameter("search")) else {
        return Ok(None);
    };
    let found_in = request.service.workspaces_with_session(id.as_str()).await?;
    let is_here = match request.chosen_id() {
        Some(chosen) => found_in.contains(&chosen),
        None => !found_in.is_empty(),
    };
    Ok((!is_here).then_some(UnknownId { id, found_in }))
}

async fn named_session(request: &PageRequest) -> Result<Session> {
    let name = SessionName {
        workspace_id: request.chosen_id(),
        session_id: request.required("session_id")?.into(),
    };
    request.service.session(&name).await
}

/// Renders the list with only one session. The script reads it when a row has left the list's page.
pub async fn row(request: PageRequest) -> Page {
    Ok(render(&Sessions {
        request: &request,
        sessions: vec![named_session(&request).await?].into(),
        unknown: None,
    }))
}

#[derive(Template)]
#[template(path = "session.html")]
struct OneSession<'a> {
    request: &'a PageRequest,
    session: Session,
    entries: Vec<Entry<'a>>,
    next_cursor: &'a Option<String>,
}

pub async fn one(mut request: PageRequest) -> Page {
    let session = named_session(&request).await?;
    request.set_default("workspace_id", &session.workspace_id);

    let filter = calls::Filter {
        workspace_id: Some(session.workspace_id.clone()),
        session_id: Some(session.session_id.clone()),
        ..calls::Filter::default()
    };
    let paging = request.paging(TIMELINE_PAGE_SIZE);
    let calls = request.service.calls(filter, &paging).await?;
    Ok(render(&OneSession {
        request: &request,
        session,
        entries: timeline(&calls),
        next_cursor: &calls.next_cursor,
    }))
}
