//! Turns what happens to calls into audit events in the spool.

use std::sync::Arc;

use arrestor_rules::Time;
use arrestor_rules::approval::DefaultAction;
use arrestor_rules::audit::{CallData, Counted, Event, Outcome, RefusalThrottle, Release, kind};
use arrestor_rules::call::{Call, SessionId, SessionSource};
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::revocations::KillSource;
use chrono::{SubsecRound, Utc};
use parking_lot::Mutex;

use super::Grounds;
use crate::Shared;
use crate::snapshot::Caller;
use crate::spool::{Segment, Spool, SpoolError};

pub struct Recorder {
    pub spool: Spool,
    gateway: String,
    throttle: Mutex<RefusalThrottle>,
    /// Apart, because what it holds back are no refusals to count.
    observed: Mutex<RefusalThrottle>,
}

fn about(call: &Call) -> CallData<'_> {
    CallData {
        call_id: Some(call.id),
        plane: Some(call.plane),
        server_id: (*call.target).into(),
        tool_name: call.operation.as_str().into(),
        ..CallData::default()
    }
}

/// With all that the loop rules judged it by.
fn in_full(call: &Call) -> CallData<'_> {
    CallData {
        arguments_digest: Some(call.arguments_digest),
        session_source: call.session_source.filter(|source| *source != SessionSource::Named),
        read_only: call.read_only,
        ..about(call)
    }
}

fn verdict<'a>(call: &'a Call, refusal: &'a Refusal) -> CallData<'a> {
    CallData {
        reason: Some(refusal.message.as_str().into()),
        loop_type: refusal.detection.map(|detection| detection.loop_type().into()),
        arguments_differed: refusal.detection.is_some_and(|detection| detection.arguments_differed()),
        ..in_full(call)
    }
}

fn line(event: &Event<CallData>) -> Vec<u8> {
    let mut line = Vec::with_capacity(512);
    serde_json::to_writer(&mut line, event).expect("events are structs with text keys");
    line.push(b'\n');
    line
}

fn latency_ms(call: &Call, now: Time) -> Option<u32> {
    Some((now - call.received_at).num_milliseconds().clamp(0, i32::MAX.into()) as u32)
}

impl Recorder {
    pub fn new(spool: Spool, gateway: &str) -> Self {
        Self { spool, gateway: gateway.to_owned(), throttle: Mutex::default(), observed: Mutex::default() }
    }

    fn line(&self, kind: &str, at: Time, caller: &Caller, call: &Call, data: CallData) -> Vec<u8> {
        line(&Event {
            session_id: call.session.as_ref().map(|session| session.as_str().into()),
            key_name: Some((*caller.key_name).into()),
            trace_id: Some(call.trace_id.simple()),
            gateway: Some(self.gateway.as_str().into()),
            ..Event::new(kind, at.trunc_subsecs(6), &caller.workspace.id, data)
        })
    }

    pub(super) fn intent(
        &self,
        caller: &Caller,
        call: &Call,
        grounds: &Grounds,
    ) -> Result<Arc<Segment>, SpoolError> {
        let released = grounds.released;
        let data = CallData {
            continues: grounds.continues.map(|round| round.after),
            approval_id: released.and_then(|released| released.approval_id),
            released_by: released.map(|released| released.by),
            ..in_full(call)
        };
        let at = if released.is_some() { Utc::now() } else { call.received_at };
        let mut lines = self.line(kind::MCP_TOOL_INTENT, at, caller, call, data);
        if released.is_some_and(|released| released.by == Release::Outage) {
            let data = CallData { default_action: Some(DefaultAction::Approve), ..about(call) };
            lines.splice(..0, self.line(kind::MCP_APPROVAL_UNAVAILABLE, at, caller, call, data));
        }
        self.spool.admit(&lines)
    }

    pub(super) fn result(
        &self,
        caller: &Caller,
        call: &Call,
        outcome: Outcome,
        status: u16,
        result_digest: Option<Digest>,
    ) {
        let now = Utc::now();
        let data = CallData {
            outcome: Some(outcome),
            result_digest,
            status: Some(status),
            latency_ms: latency_ms(call, now),
            ..about(call)
        };
        self.spool.append(&self.line(kind::MCP_TOOL_RESULT, now, caller, call, data));
    }

    /// Records the refusals that were only counted, and gives every session its allowance again.
    pub fn start_minute(&self) {
        *self.observed.lock() = RefusalThrottle::default();
        let counts = std::mem::take(&mut *self.throttle.lock()).into_counts();
        for Counted { workspace_id, key_name, session, cause, count } in counts {
            let data = CallData {
                code: Some(cause.code().into()),
                status: Some(cause.status()),
                count: Some(count),
                ..CallData::default()
            };
            let event = Event::new(kind::REFUSALS_COUNTED, Utc::now().trunc_subsecs(6), &workspace_id, data);
            let event = event.in_session(session.as_ref().map(SessionId::as_str));
            let (key_name, gateway) = (Some((*key_name).into()), Some(self.gateway.as_str().into()));
            self.spool.append(&line(&Event { key_name, gateway, ..event }));
        }
    }
}

pub(super) fn refused(shared: &Shared, caller: &Caller, call: &Call, refusal: &Refusal) {
    let (recorder, cause) = (&shared.recorder, refusal.cause);
    let (source, first_enforcement) = match call.session.as_ref().filter(|_| cause == Cause::SessionKilled) {
        Some(session) => {
            let enforced = shared.containment.enforce(caller, session, call.plane);
            let (source, first) =
                enforced.map_or((KillSource::Operator, false), |(kill, first)| (kill.source, first));
            shared
                .metrics
                .kills_enforced
                .get_or_create(&[("plane", call.plane.name()), ("source", source.name())])
                .inc();
            (Some(source), first)
        }
        None => (None, false),
    };
    let kind = match cause {
        _ if first_enforcement => kind::SESSION_KILL_ENFORCED,
        Cause::Loop => kind::AGENT_LOOP_DETECTED,
        Cause::ApprovalUnavailable => kind::MCP_APPROVAL_UNAVAILABLE,
        _ => kind::MCP_TOOL_DENIED,
    };
    let (key, room) = ((&caller.workspace.id, &caller.key_name), recorder.spool.has_room());
    if !first_enforcement && !recorder.throttle.lock().admit(key, call.session.as_ref(), cause, room) {
        return;
    }
    let now = Utc::now();
    let data = CallData {
        approval_id: refusal.approval_id,
        status: Some(cause.status()),
        latency_ms: latency_ms(call, now),
        code: Some(cause.code().into()),
        source,
        ..verdict(call, refusal)
    };
    recorder.spool.append(&recorder.line(kind, now, caller, call, data));
}

/// Records what would have been a refusal, had the rule been enforced.
pub(super) fn observed(shared: &Shared, caller: &Caller, call: &Call, refusal: &Refusal) {
    let (recorder, key) = (&shared.recorder, (&caller.workspace.id, &caller.key_name));
    if recorder.observed.lock().admit(key, call.session.as_ref(), refusal.cause, recorder.spool.has_room()) {
        let data = CallData { observed: true, ..verdict(call, refusal) };
        recorder.spool.append(&recorder.line(kind::AGENT_LOOP_DETECTED, Utc::now(), caller, call, data));
    }
}
