//! Turns what happens to calls into audit events in the spool.

use std::sync::Arc;

use arrestor_rules::Time;
use arrestor_rules::approval::DefaultAction;
use arrestor_rules::audit::{CallData, Counted, Event, Outcome, RefusalThrottle, Release, kind};
use arrestor_rules::call::{Call, Plane, SessionId, SessionSource};
use arrestor_rules::content::{Concern, Report};
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::revocations::KillSource;
use arrestor_rules::usage::Usage;
use chrono::SubsecRound;
use parking_lot::Mutex;
use uuid::Uuid;

use super::{Grounds, Side};
use crate::Shared;
use crate::clock::Clock;
use crate::snapshot::Caller;
use crate::spool::{Segment, Spool, SpoolError};

pub struct Recorder {
    pub spool: Spool,
    gateway: String,
    clock: Arc<Clock>,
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
        session_source: call
            .session_source
            .filter(|source| *source != SessionSource::Named),
        read_only: call.read_only,
        delegated_by: call
            .hop
            .as_ref()
            .map(|hop| hop.chain.agents.clone())
            .unwrap_or_default(),
        ..about(call)
    }
}

fn verdict<'a>(call: &'a Call, refusal: &'a Refusal) -> CallData<'a> {
    CallData {
        reason: Some(refusal.message.as_str().into()),
        loop_type: refusal
            .detection
            .map(|detection| detection.loop_type().into()),
        arguments_differed: refusal
            .detection
            .is_some_and(|detection| detection.arguments_differed()),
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
    Some(
        (now - call.received_at)
            .num_milliseconds()
            .clamp(0, i32::MAX.into()) as u32,
    )
}

impl Recorder {
    pub fn new(spool: Spool, gateway: &str, clock: Arc<Clock>) -> Self {
        Self {
            spool,
            gateway: gateway.to_owned(),
            clock,
            throttle: Mutex::default(),
            observed: Mutex::default(),
        }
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

    fn append(&self, kind: &str, caller: &Caller, call: &Call, data: CallData) {
        self.spool
            .append(&self.line(kind, self.clock.now(), caller, call, data));
    }

    fn has_allowance(
        &self,
        throttle: &Mutex<RefusalThrottle>,
        caller: &Caller,
        call: &Call,
        cause: Cause,
    ) -> bool {
        let (key, room) = (
            (&caller.workspace.id, &caller.key_name),
            self.spool.has_room(),
        );
        throttle
            .lock()
            .admit(key, call.session.as_ref(), (call.plane, cause), room)
    }

    /// Only stages it.
    pub(super) fn intent(
        &self,
        caller: &Caller,
        call: &Call,
        grounds: &Grounds,
    ) -> Result<Arc<Segment>, SpoolError> {
        let released = grounds.released;
        let data = CallData {
            continues: grounds.continues.as_ref().map(|round| round.after),
            approval_id: released.and_then(|released| released.approval_id),
            released_by: released.map(|released| released.by),
            ..in_full(call)
        };
        let at = if released.is_some() {
            self.clock.now()
        } else {
            call.received_at
        };
        let mut lines = self.line(kind::INTENT.on(call.plane), at, caller, call, data);
        if released.is_some_and(|released| released.by == Release::Outage) {
            let data = CallData {
                default_action: Some(DefaultAction::Approve),
                ..about(call)
            };
            lines.splice(
                ..0,
                self.line(
                    kind::APPROVAL_UNAVAILABLE.on(call.plane),
                    at,
                    caller,
                    call,
                    data,
                ),
            );
        }
        self.spool.admit(&lines)
    }

    /// Only stages it, and returns where it ends in the spool.
    pub(super) fn result(
        &self,
        caller: &Caller,
        call: &Call,
        (outcome, status): (Outcome, u16),
        result_digest: Option<Digest>,
        usage: Option<Usage>,
    ) -> u64 {
        let now = self.clock.now();
        let data = CallData {
            outcome: Some(outcome),
            result_digest,
            usage,
            status: Some(status),
            latency_ms: latency_ms(call, now),
            ..about(call)
        };
        self.spool
            .stage(&self.line(kind::RESULT.on(call.plane), now, caller, call, data))
    }

    /// Records the refusals that were only counted, and gives every session its allowance again.
    pub fn start_minute(&self) {
        *self.observed.lock() = RefusalThrottle::default();
        let counts = std::mem::take(&mut *self.throttle.lock()).into_counts();
        for Counted {
            workspace_id,
            key_name,
            session,
            plane,
            cause,
            count,
        } in counts
        {
            let data = CallData {
                plane: Some(plane),
                code: Some(cause.code_on(plane).into()),
                status: Some(cause.status()),
                count: Some(count),
                ..CallData::default()
            };
            let event = Event::new(
                kind::REFUSALS_COUNTED,
                self.clock.now().trunc_subsecs(6),
                &workspace_id,
                data,
            );
            let event = event.in_session(session.as_ref().map(SessionId::as_str));
            let (key_name, gateway) =
                (Some((*key_name).into()), Some(self.gateway.as_str().into()));
            self.spool.append(&line(&Event {
                key_name,
                gateway,
                ..event
            }));
        }
    }
}

/// If the refusal is for a kill: its source, and whether it has stopped nothing here on this plane before.
fn enforcement(
    shared: &Shared,
    caller: &Caller,
    call: &Call,
    refusal: &Refusal,
) -> Option<(KillSource, bool)> {
    let session = call
        .session
        .as_ref()
        .filter(|_| refusal.cause == Cause::SessionKilled)?;
    let enforced = shared.containment.enforce(caller, session, call.plane);
    let (source, is_first) = enforced.map_or((KillSource::Operator, false), |(kill, first)| {
        (kill.source, first)
    });
    shared
        .metrics
        .kills_enforced
        .get_or_create(&[("plane", call.plane.name()), ("source", source.name())])
        .inc();
    Some((source, is_first))
}

/// For a stream that was ended. Its call has a result of its own, so this is no second refusal.
pub fn note_cut(shared: &Shared, caller: &Caller, call: &Call, refusal: &Refusal) {
    if let Some((source, true)) = enforcement(shared, caller, call, refusal) {
        let data = CallData {
            source: Some(source),
            ..verdict(call, refusal)
        };
        shared
            .recorder
            .append(kind::SESSION_KILL_ENFORCED, caller, call, data);
    }
}

pub(super) fn refused(shared: &Shared, caller: &Caller, call: &Call, refusal: &Refusal) {
    record_refusal(shared, caller, call, refusal, false);
}

/// As `refused`, for a call that may have `claimed` an approval. Returns the refusal, which then names that.
///
/// Such a refusal is never only counted, since it alone says what became of the grant.
pub(super) fn refused_after_claim(
    shared: &Shared,
    caller: &Caller,
    call: &Call,
    mut refusal: Refusal,
    claimed: Option<Uuid>,
) -> Refusal {
    refusal.approval_id = claimed.or(refusal.approval_id);
    record_refusal(shared, caller, call, &refusal, claimed.is_some());
    refusal
}

fn record_refusal(
    shared: &Shared,
    caller: &Caller,
    call: &Call,
    refusal: &Refusal,
    is_exempt: bool,
) {
    let (recorder, cause, plane) = (&shared.recorder, refusal.cause, call.plane);
    let (source, is_first) = enforcement(shared, caller, call, refusal).unzip();
    let kind = match cause {
        _ if is_first == Some(true) => kind::SESSION_KILL_ENFORCED,
        Cause::Rate if plane == Plane::A2a => kind::A2A_HOP_DENIED,
        Cause::Loop | Cause::Rate => kind::LOOP.on(plane),
        Cause::ApprovalUnavailable => kind::APPROVAL_UNAVAILABLE.on(plane),
        _ => kind::DENIED.on(plane),
    };
    if is_exempt
        || is_first == Some(true)
        || recorder.has_allowance(&recorder.throttle, caller, call, cause)
    {
        let data = CallData {
            approval_id: refusal.approval_id,
            status: Some(cause.status()),
            latency_ms: latency_ms(call, shared.clock.now()),
            code: Some(cause.code_on(plane).into()),
            source,
            ..verdict(call, refusal)
        };
        recorder.append(kind, caller, call, data);
        let (trace_id, session_id) = (
            call.trace_id.simple(),
            call.session.as_ref().map(SessionId::as_str),
        );
        tracing::info!(%trace_id, workspace = &*caller.workspace.id, session_id, code = cause.code_on(plane), "refused a call");
    }
}

/// Records what would have been a refusal, had the rule been enforced.
pub(super) fn loop_observed(shared: &Shared, caller: &Caller, call: &Call, refusal: &Refusal) {
    observed(
        &shared.recorder,
        kind::LOOP.on(call.plane),
        caller,
        call,
        refusal,
    );
}

pub(super) fn policy_observed(shared: &Shared, caller: &Caller, call: &Call, reason: &str) {
    observed(
        &shared.recorder,
        kind::POLICY_OBSERVED,
        caller,
        call,
        &Cause::PolicyDenied.saying(reason),
    );
}

fn observed(recorder: &Recorder, kind: &str, caller: &Caller, call: &Call, refusal: &Refusal) {
    if recorder.has_allowance(&recorder.observed, caller, call, refusal.cause) {
        recorder.append(
            kind,
            caller,
            call,
            CallData {
                observed: true,
                ..verdict(call, refusal)
            },
        );
    }
}

/// Records types and counts, never values.
pub(super) fn found(
    shared: &Shared,
    caller: &Caller,
    call: &Call,
    report: Report,
    side: Side,
    is_admitted: bool,
) {
    let (recorder, action) = (&shared.recorder, report.action.name());
    let (rule, kind, cause) = match report.concern {
        Concern::Pii => ("pii", kind::PII_DETECTED, Cause::PiiBlocked),
        Concern::Guardrail => (
            "guardrail",
            kind::GUARDRAIL_TRIGGERED,
            Cause::GuardrailBlocked,
        ),
    };
    shared
        .metrics
        .findings
        .get_or_create(&[("rule", rule), ("action", action)])
        .inc();
    if is_admitted || recorder.has_allowance(&recorder.observed, caller, call, cause) {
        let data = CallData {
            findings: report.counts,
            found_in: Some(side.name().into()),
            action: Some(action.into()),
            ..about(call)
        };
        recorder.append(kind, caller, call, data);
    }
}
