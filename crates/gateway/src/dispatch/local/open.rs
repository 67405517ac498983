//! Local calls that wait for their results, and the recording of each result once.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::NoteKind;
use arrestor_rules::Time;
use arrestor_rules::audit::Outcome;
use arrestor_rules::call::{Call, Plane, SessionId, SessionSource};
use arrestor_rules::digest::Digest;
use arrestor_rules::local::ClientResult;
use arrestor_rules::loops::Step;
use futures_util::future::join;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Dispatcher, asked};
use crate::admission::Clearance;
use crate::audit::CallResult;
use crate::audit::capture::Capture;
use crate::auth::Principal;
use crate::notes::{Note, Notes};

/// A person may leave a client's own question about a call unanswered overnight.
const LIFETIME: Duration = Duration::from_hours(24);

/// A result in a client's request, whose call was still open.
pub struct ReportedResult {
    call: OpenCall,
    result: ClientResult,
    capture: Option<Box<Capture>>,
}

#[derive(Serialize, Deserialize)]
struct OpenCall {
    id: Uuid,
    trace_id: Uuid,
    asked_at: Time,
    session_source: Option<SessionSource>,
    sub_agent: Option<u32>,
    target: Arc<str>,
    tool: String,
    arguments_digest: Digest,
    approval_id: Option<Uuid>,
    /// Its place in the loop history, if it has one.
    step: Option<Step>,
    /// Where it waits for an MCP call, if one may follow.
    asked_key: Option<Digest>,
}

/// Not every provider makes its ids unique, so a note belongs to one caller and session.
fn note<'a>(
    notes: &'a Notes,
    principal: &'a Principal,
    session: Option<&SessionId>,
    model_id: &str,
) -> Note<'a> {
    let subject = Digest::of_parts(&[
        b"open call",
        principal.id.as_bytes(),
        session.map_or("", SessionId::as_str).as_bytes(),
        model_id.as_bytes(),
    ]);
    notes.turn_note(&principal.workspace, NoteKind::ToolUse, &subject, LIFETIME)
}

pub(super) async fn write(
    notes: &Notes,
    clearance: &Clearance,
    model_id: &str,
    asked_key: Option<Digest>,
) {
    let call = clearance.call();
    let open = OpenCall {
        id: call.id,
        trace_id: call.trace_id,
        asked_at: call.received_at,
        session_source: call.session_source,
        sub_agent: call.sub_agent,
        target: call.target.clone(),
        tool: call.operation.clone(),
        arguments_digest: call.arguments_digest,
        approval_id: clearance.intent().approval_id,
        step: clearance.loop_step(),
        asked_key,
    };
    let text = serde_json::to_string(&open).expect("a struct serialises");
    let session = call.session.as_ref();
    let note = note(notes, clearance.principal(), session, model_id);
    note.overwrite(&text).await;
}

impl Dispatcher {
    /// Takes the open call that the model gave this id. Of all who ask, on any gateway, one gets it.
    ///
    /// `read_result` runs only then, since every request repeats old results.
    pub async fn take_open_call(
        &self,
        principal: &Principal,
        session: Option<&SessionId>,
        model_id: &str,
        read_result: impl FnOnce() -> (ClientResult, Option<Box<Capture>>),
    ) -> Option<ReportedResult> {
        let note = note(&self.notes, principal, session, model_id);
        let text = note.recall().await?;
        let call = serde_json::from_str(&text).ok()?;
        let taker = Uuid::new_v4().to_string();
        // A cluster that has missed the note reads nothing, and nobody else can have taken it there.
        let found = note.swap(Some(&text), Some(&taker)).await;
        let is_taken = found.is_none_or(|found| *found == *taker);
        if !is_taken {
            return None;
        }
        let (result, capture) = read_result();
        Some(ReportedResult {
            call,
            result,
            capture,
        })
    }

    /// Records a result, and tells the loop rules.
    pub async fn record_reported(
        &self,
        principal: &Principal,
        session: Option<&SessionId>,
        reported: ReportedResult,
    ) {
        let open = reported.call;
        let call = Call {
            id: open.id,
            trace_id: open.trace_id,
            received_at: open.asked_at,
            session: session.cloned(),
            session_source: open.session_source,
            sub_agent: open.sub_agent,
            ..Call::new(Plane::Local, open.target, open.tool, open.arguments_digest)
        };
        let result = CallResult {
            outcome: if reported.result.is_error {
                Outcome::Error
            } else {
                Outcome::Success
            },
            status: 200,
            digest: Some(reported.result.digest),
            usage: None,
        };
        let controls = &self.controls;
        if let Some(mut capture) = reported.capture {
            controls.recorder.captured(principal, &call, &mut capture);
        }
        controls
            .recorder
            .local_result(principal, &call, &result, open.approval_id);
        self.metrics.count_call(Plane::Local, result.outcome, None);
        let took = (controls.gate.now() - call.received_at)
            .to_std()
            .unwrap_or_default();
        self.metrics
            .call_duration
            .observe(Plane::Local, took.as_secs_f64());

        let (_, was_carried_out) = join(
            controls
                .loops
                .finish_local(principal, &call, open.step, &result),
            asked::remove(&self.notes, principal, open.asked_key, call.id),
        )
        .await;
        // The gateway has seen how an MCP call ended, and the client's error may be its own refusal.
        if !was_carried_out {
            controls
                .callers
                .finish_local(principal, &call, &result)
                .await;
        }
    }
}
