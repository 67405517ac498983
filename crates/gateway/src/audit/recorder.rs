//! Turns what happens to calls into audit events in the spool.

use std::sync::Arc;

use arrestor_rules::Time;
use arrestor_rules::approval::DefaultAction;
use arrestor_rules::audit::{CallData, Event, Outcome, RefusalThrottle, Release, kind};
use arrestor_rules::call::{Call, SessionSource};
use arrestor_rules::content::{Concern, Report};
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::Cause;
use arrestor_rules::usage::Usage;
use chrono::SubsecRound;
use hashlink::LruCache;
use parking_lot::Mutex;
use uuid::Uuid;

use super::spool::{Spool, SpoolError, StagedLine};
use crate::auth::Principal;
use crate::clock::Clock;
use crate::containment::Containment;
use crate::metrics::Metrics;

/// An overrun that is forgotten is only recorded once more.
const MAX_RECORDED_OVERRUNS: usize = 100_000;

pub struct Recorder {
    pub spool: Arc<Spool>,
    pub(super) gateway_name: String,
    pub(super) clock: Arc<Clock>,
    pub(super) containment: Arc<Containment>,
    pub(super) metrics: Arc<Metrics>,
    /// Limits the refusals that are recorded one by one. It counts the others.
    pub(super) refusal_throttle: Mutex<RefusalThrottle>,
    /// Limits findings and the verdicts of rules that only observe. The others are not counted.
    pub(super) observation_throttle: Mutex<RefusalThrottle>,
    /// The workspaces and topics of the budgets whose first refusal on this gateway is on record.
    pub(super) recorded_overruns: Mutex<LruCache<(Arc<str>, Digest), ()>>,
}

/// What an intent says beside the call itself.
#[derive(Clone, Copy, Default)]
pub struct Intent {
    /// The call whose further round this one is.
    pub continues: Option<Uuid>,
    pub approval_id: Option<Uuid>,
    /// What released the call, if it needed approval.
    pub released_by: Option<Release>,
    /// The output limit that the budgets have given it.
    pub output_limit: Option<u64>,
}

/// How a call that was admitted has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallResult {
    pub outcome: Outcome,
    /// The HTTP status that goes with the outcome.
    pub status: u16,
    /// The digest of a tool's result.
    pub digest: Option<Digest>,
    pub usage: Option<Usage>,
}

impl Recorder {
    pub fn new(
        spool: Arc<Spool>,
        gateway_name: &str,
        containment: Arc<Containment>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            spool,
            gateway_name: gateway_name.to_owned(),
            clock: containment.clock.clone(),
            containment,
            metrics,
            refusal_throttle: Mutex::default(),
            observation_throttle: Mutex::default(),
            recorded_overruns: Mutex::new(LruCache::new(MAX_RECORDED_OVERRUNS)),
        }
    }

    /// Stages the intent to send a call. The caller waits until it is written.
    pub fn stage_intent(
        &self,
        principal: &Principal,
        call: &Call,
        intent: Intent,
    ) -> Result<StagedLine, SpoolError> {
        let at = if intent.released_by.is_some() {
            self.clock.now()
        } else {
            call.received_at
        };
        let data = CallData {
            continues: intent.continues,
            approval_id: intent.approval_id,
            released_by: intent.released_by,
            output_limit: intent.output_limit,
            ..describe_fully(call)
        };
        let line = self.line(kind::INTENT.on(call.plane), at, principal, call, data);
        if intent.released_by != Some(Release::Outage) {
            return self.spool.admit(&line);
        }

        let data = CallData {
            default_action: Some(DefaultAction::Approve),
            ..describe(call)
        };
        let outage = self.line(
            kind::APPROVAL_UNAVAILABLE.on(call.plane),
            at,
            principal,
            call,
            data,
        );
        self.spool.admit(&[outage, line].concat())
    }

    /// Stages a call's result. The caller waits until it is written.
    pub fn stage_result(
        &self,
        principal: &Principal,
        call: &Call,
        result: &CallResult,
    ) -> StagedLine {
        let now = self.clock.now();
        let data = CallData {
            outcome: Some(result.outcome),
            result_digest: result.digest,
            usage: result.usage,
            status: Some(result.status),
            latency_ms: Some(latency_ms(call, now)),
            ..describe(call)
        };
        self.spool
            .stage(&self.line(kind::RESULT.on(call.plane), now, principal, call, data))
    }

    /// Records a local call's result. It describes the whole call, since it may reach Flightdeck
    /// before an intent that another gateway recorded.
    pub fn local_result(
        &self,
        principal: &Principal,
        call: &Call,
        result: &CallResult,
        approval_id: Option<Uuid>,
    ) {
        let data = CallData {
            approval_id,
            outcome: Some(result.outcome),
            result_digest: result.digest,
            status: Some(result.status),
            latency_ms: Some(latency_ms(call, self.clock.now())),
            ..describe_fully(call)
        };
        self.append(kind::LOCAL_TOOL_RESULT, principal, call, data);
    }

    /// Records what a content rule found on this `side` of a call: types and counts, never values.
    ///
    /// The findings in a call that was not admitted are throttled, as refusals are.
    pub fn findings(
        &self,
        principal: &Principal,
        call: &Call,
        report: Report,
        side: &'static str,
        is_admitted: bool,
    ) {
        let action = report.action.name();
        let (rule, kind, cause) = match report.concern {
            Concern::Pii => ("pii", kind::PII_DETECTED, Cause::PiiBlocked),
            Concern::Guardrail => (
                "guardrail",
                kind::GUARDRAIL_TRIGGERED,
                Cause::GuardrailBlocked,
            ),
        };
        self.metrics
            .findings
            .get_or_create(&[("rule", rule), ("action", action)])
            .inc();

        let data = CallData {
            findings: report.counts,
            found_in: Some(side.into()),
            action: Some(action.into()),
            ..describe(call)
        };
        if is_admitted {
            // The call is about to wait for its intent or its result, and this shares that write.
            self.spool
                .stage(&self.line(kind, self.clock.now(), principal, call, data));
        } else if self.has_allowance(&self.observation_throttle, principal, call, cause) {
            self.append(kind, principal, call, data);
        }
    }

    /// Records an event that no call waits for.
    pub(super) fn append(&self, kind: &str, principal: &Principal, call: &Call, data: CallData) {
        self.spool
            .append(&self.line(kind, self.clock.now(), principal, call, data));
    }

    /// Whether one more event of this cause may be recorded in this minute.
    pub(super) fn has_allowance(
        &self,
        throttle: &Mutex<RefusalThrottle>,
        principal: &Principal,
        call: &Call,
        cause: Cause,
    ) -> bool {
        let key = (&principal.workspace.id, &principal.name);
        let has_room = self.spool.has_room();
        throttle
            .lock()
            .admit(key, call.session.as_ref(), (call.plane, cause), has_room)
    }

    fn line(
        &self,
        kind: &str,
        at: Time,
        principal: &Principal,
        call: &Call,
        data: CallData,
    ) -> Vec<u8> {
        encode(&Event {
            session_id: call.session.as_ref().map(|session| session.as_str().into()),
            key_name: Some((*principal.name).into()),
            trace_id: Some(call.trace_id.simple()),
            gateway: Some(self.gateway_name.as_str().into()),
            ..Event::new(kind, at.trunc_subsecs(6), &principal.workspace.id, data)
        })
    }
}

/// The fields that name a call.
fn describe(call: &Call) -> CallData<'_> {
    CallData {
        call_id: Some(call.id),
        plane: Some(call.plane),
        server_id: (*call.target).into(),
        tool_name: call.operation.as_str().into(),
        ..CallData::default()
    }
}

/// As `describe`, with all that the loop rules judged the call by.
pub(super) fn describe_fully(call: &Call) -> CallData<'_> {
    let delegated_by = call.hop.as_ref().map(|hop| hop.chain.agents.clone());
    CallData {
        arguments_digest: Some(call.arguments_digest),
        compared_digest: call.compared_digest,
        local_call_id: call.local_call_id,
        prompt: call.prompt,
        sub_agent: call.sub_agent,
        session_source: call
            .session_source
            .filter(|source| *source != SessionSource::Named),
        read_only: call.read_only,
        delegated_by: delegated_by.unwrap_or_default(),
        ..describe(call)
    }
}

/// The event as one line of the spool.
pub(super) fn encode(event: &Event<CallData>) -> Vec<u8> {
    let mut line = Vec::with_capacity(512);
    serde_json::to_writer(&mut line, event).expect("events are structs with text keys");
    line.push(b'\n');
    line
}

pub(super) fn latency_ms(call: &Call, now: Time) -> u32 {
    let latency_ms = (now - call.received_at).num_milliseconds();
    latency_ms.clamp(0, i32::MAX.into()) as u32
}
