//! Links an MCP call to the local call by which a model asked for it. The two are one action.
//!
//! Most clients send nothing that names the model's request. So the link is by caller, tool and
//! arguments, and lasts until the local call has its result.

use std::time::Duration;

use arrestor_cluster::{Fact, NoteKind};
use arrestor_rules::call::{Call, SessionId};
use arrestor_rules::digest::Digest;
use arrestor_rules::json;
use arrestor_rules::local::{self, last_word};
use arrestor_rules::loops::Step;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Dispatcher;
use crate::auth::Principal;
use crate::notes::{Note, Notes};

/// A client may ask its own user before it makes the call.
const LIFETIME: Duration = Duration::from_hours(1);
/// Of a caller's open calls with one tool and the same arguments, the newest are kept.
const MAX_ALIKE: usize = 32;

/// A local call that may be carried out by an MCP call.
#[derive(Clone, Serialize, Deserialize)]
pub struct AskingCall {
    pub id: Uuid,
    /// The tool's name as the model saw it.
    pub name: String,
    pub session: Option<SessionId>,
    pub approval_id: Option<Uuid>,
    /// The server that the name says, if it says one.
    server: Option<String>,
    history_id: Option<SessionId>,
    step: Option<Step>,
    /// The first MCP call that carried it out. Retries and further rounds may follow.
    pub carried_out_by: Option<Uuid>,
}

/// `None` if the arguments are no JSON.
fn key(principal: &Principal, tool: &str, arguments: &str) -> Option<Digest> {
    Some(Digest::of_parts(&[
        b"asked",
        principal.id.as_bytes(),
        last_word(tool).as_bytes(),
        &json::value_digest(arguments).ok()?.0,
    ]))
}

/// `None` if no MCP call can follow this local call.
pub(super) fn key_of(principal: &Principal, call: &Call, arguments: &str) -> Option<Digest> {
    if call.flaw().is_some() || principal.workspace.servers.is_empty() {
        return None;
    }
    key(principal, &call.operation, arguments)
}

fn note<'a>(notes: &'a Notes, principal: &'a Principal, key: Digest) -> Note<'a> {
    notes.turn_note(&principal.workspace, NoteKind::ToolUse, &key, LIFETIME)
}

impl AskingCall {
    pub(super) fn new(call: &Call, approval_id: Option<Uuid>, step: Option<Step>) -> Self {
        Self {
            id: call.id,
            name: call.operation.clone(),
            session: call.session.clone(),
            approval_id,
            server: call.server().map(Into::into),
            history_id: call.history_id(),
            step,
            carried_out_by: None,
        }
    }
}

pub(super) async fn add(
    notes: &Notes,
    principal: &Principal,
    key: Option<Digest>,
    asking: AskingCall,
) {
    let Some(key) = key else {
        return;
    };
    let add = |calls: &mut Vec<AskingCall>| {
        calls.retain(|other| other.id != asking.id);
        calls.drain(..(calls.len() + 1).saturating_sub(MAX_ALIKE));
        calls.push(asking.clone());
    };
    note(notes, principal, key).edit_list(add).await;
}

/// Returns whether an MCP call has carried the local call out.
pub(super) async fn remove(
    notes: &Notes,
    principal: &Principal,
    key: Option<Digest>,
    id: Uuid,
) -> bool {
    let Some(key) = key else {
        return false;
    };
    let mut was_carried_out = false;
    let remove = |calls: &mut Vec<AskingCall>| {
        for removed in calls.extract_if(.., |call| call.id == id) {
            was_carried_out = removed.carried_out_by.is_some();
        }
    };
    note(notes, principal, key).edit_list(remove).await;
    was_carried_out
}

impl Dispatcher {
    /// Finds the local call that this MCP call carries out. With `session`, only that one's count.
    pub async fn find_asking_call(
        &self,
        principal: &Principal,
        mcp_call: &Call,
        arguments: &str,
        session: Option<&SessionId>,
    ) -> Option<AskingCall> {
        let key = key(principal, &mcp_call.operation, arguments)?;
        let fits = |asking: &AskingCall| {
            let is_in_session = match (session, &asking.session) {
                (Some(session), Some(asked_in)) => session == asked_in,
                _ => true,
            };
            let is_for_server = asking
                .server
                .as_ref()
                .is_none_or(|id| **id == *mcp_call.target);
            is_in_session && is_for_server && local::may_mean(&asking.name, &mcp_call.operation)
        };

        let mut found = None;
        let take = |calls: &mut Vec<AskingCall>| {
            let is_free = |asking: &AskingCall| {
                fits(asking) && asking.carried_out_by.is_none_or(|id| id == mcp_call.id)
            };
            let position = calls.iter().rposition(is_free);
            let position = position.or_else(|| calls.iter().rposition(fits));
            found = position.map(|position| {
                calls[position].carried_out_by.get_or_insert(mcp_call.id);
                calls[position].clone()
            });
        };
        note(&self.notes, principal, key).edit_list(take).await;
        found
    }

    /// Lets the local call's tool poll, since its server lists it as read-only.
    pub async fn note_read_only(&self, principal: &Principal, asking: &AskingCall) {
        if let (Some(history_id), Some(step)) = (&asking.history_id, asking.step) {
            let loops = &self.controls.loops;
            loops
                .amend(principal, history_id, Fact::ReadOnly(step))
                .await;
        }
    }
}
