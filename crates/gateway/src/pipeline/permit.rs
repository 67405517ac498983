//! Proof that a call may go, and the guard that sees it to its end.

use std::sync::Arc;

use arrestor_rules::audit::Outcome;
use arrestor_rules::call::Call;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::usage::Usage;
use chrono::Utc;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Grounds, Inspector, Round, Side, recorder};
use crate::Shared;
use crate::metrics::Durations;
use crate::snapshot::Caller;
use crate::spool::SpoolError;
use crate::trace::Trace;

/// Only the pipeline makes one, and dispatch consumes it.
pub struct Permit {
    flight: Flight,
    redacted: Option<String>,
}

impl Permit {
    pub(super) async fn issue(
        shared: &Arc<Shared>,
        caller: Arc<Caller>,
        call: Call,
        mut grounds: Grounds,
        redacted: Option<String>,
        trace: Trace,
    ) -> Result<Self, Refusal> {
        let now = if grounds.released.is_some() { Utc::now() } else { call.received_at };
        let record = |_| shared.recorder.intent(&caller, &call, &grounds).map_err(unrecordable);
        // Intent is recorded under the last check, so that none follows a kill that was confirmed.
        let recorded =
            shared.containment.unless_stopped(&caller, call.session.as_ref(), now, record).flatten();
        let segment = recorded.inspect_err(|refusal| recorder::refused(shared, &caller, &call, refusal))?;

        drop(grounds.inspector.take().map(Inspector::admitted));

        let needs_disk = grounds.released.is_some() || caller.workspace.settings.fsync_intent;
        let ending = (Outcome::NotSent, Cause::Cancelled.status());
        let (shared, _busy) = (shared.clone(), shared.busy.token());
        let mut flight = Flight {
            shared,
            caller,
            call,
            grounds,
            ending,
            result_digest: None,
            usage: None,
            trace,
            is_recorded: false,
            _busy,
        };
        if needs_disk {
            let synced =
                tokio::task::spawn_blocking(move || segment.sync()).await.map_err(Into::into).flatten();
            synced.map_err(|error| flight.fail(unrecordable(error.into())))?;
            let stopped = flight.shared.containment.unless_stopped(
                &flight.caller,
                flight.call.session.as_ref(),
                Utc::now(),
                drop,
            );
            stopped.map_err(|refusal| flight.fail(refusal))?;
        }
        if !flight.was_held() {
            flight.observe_age(&flight.shared.metrics.governance_duration);
        }
        Ok(Self { flight, redacted })
    }

    /// The arguments to send in place of the caller's, if the content rules changed them.
    pub fn take_redacted(&mut self) -> Option<String> {
        self.redacted.take()
    }

    /// Runs `send` in a task of its own, so that a caller who disconnects does not cancel it.
    pub async fn dispatch<T, F>(self, send: impl FnOnce(Flight) -> F) -> Result<T, Refusal>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Refusal>> + Send + 'static,
    {
        let sent = tokio::spawn(send(self.flight)).await;
        sent.unwrap_or_else(|_| {
            Err(Cause::OutcomeUnknown.saying("The gateway lost track of this call; it may have run"))
        })
    }
}

fn unrecordable(error: SpoolError) -> Refusal {
    let cause = if matches!(error, SpoolError::Full) { Cause::SpoolFull } else { Cause::AuditUnavailable };
    cause.saying(format_args!("The call was not sent, because {error}"))
}

/// A call whose intent is on record. Dropping it records the result, exactly once.
pub struct Flight {
    shared: Arc<Shared>,
    pub caller: Arc<Caller>,
    pub call: Call,
    grounds: Grounds,
    /// What is known so far, and the status that goes with it.
    ending: (Outcome, u16),
    result_digest: Option<Digest>,
    /// What a model call has used so far.
    pub usage: Option<Usage>,
    pub trace: Trace,
    is_recorded: bool,
    _busy: TaskTrackerToken,
}

impl Flight {
    pub fn was_held(&self) -> bool {
        self.grounds.released.is_some()
    }

    /// For the response. `None` if the workspace has no content rule.
    pub fn inspector(&self) -> Option<Inspector> {
        Inspector::new(&self.shared, &self.caller, &self.call, Side::Response).map(Inspector::admitted)
    }

    /// The binding that the caller's next round will have, before any redaction.
    pub fn binding_as_asked(&self) -> Digest {
        Call { arguments_digest: self.grounds.asked_digest, ..self.call.clone() }.binding(&self.caller.key)
    }

    pub fn next_round(&self) -> Round {
        let approval_id = self.grounds.released.and_then(|released| released.approval_id);
        Round::following(&self.call, self.grounds.continues, approval_id)
    }

    /// From here on, only an answer can make the outcome anything but unknown.
    pub fn departs(&mut self) {
        self.ending = (Outcome::Unknown, Cause::OutcomeUnknown.status());
    }

    pub fn settle(&mut self, outcome: Outcome, status: u16) {
        self.ending = (outcome, status);
    }

    /// Settles with the upstream's own answer. Await it before the caller gets that, since the verdict on its
    /// next call may depend on it.
    pub async fn conclude(&mut self, outcome: Outcome, answer: &str) {
        self.settle(outcome, 200);
        let digest = self.result_digest.insert(Digest::of(answer));
        if let Some(entry) = self.grounds.entry.take() {
            entry.finish(outcome == Outcome::Error, digest).await;
        }
    }

    /// Records the result now, and tells the cluster. Await it before the caller gets its last byte.
    pub async fn land(&mut self) {
        self.record();
        if let Some(entry) = self.grounds.entry.take() {
            entry.finish(false, &Digest::default()).await;
        }
        if let Some(reserved) = self.grounds.reserved.take() {
            reserved.settle().await;
        }
    }

    pub fn fail(&mut self, refusal: Refusal) -> Refusal {
        let outcome = match refusal.cause {
            Cause::UpstreamUnreachable => Outcome::NotSent,
            Cause::UpstreamError | Cause::InvalidRequest if self.ending.0 != Outcome::NotSent => {
                Outcome::Error
            }
            _ => self.ending.0,
        };
        self.settle(outcome, refusal.cause.status());
        refusal
    }

    fn observe_age(&self, durations: &Durations) {
        let age = (Utc::now() - self.call.received_at).to_std().unwrap_or_default();
        durations.get_or_create(&[("plane", self.call.plane.name())]).observe(age.as_secs_f64());
    }

    fn record(&mut self) {
        if std::mem::replace(&mut self.is_recorded, true) {
            return;
        }
        let ((outcome, status), metrics) = (self.ending, &self.shared.metrics);
        let offset = self.shared.recorder.result(
            &self.caller,
            &self.call,
            (outcome, status),
            self.result_digest,
            self.usage,
        );
        if let Some(reserved) = &mut self.grounds.reserved {
            let cost = self.usage.and_then(|usage| usage.cost_usd).unwrap_or_default();
            reserved.charge((outcome != Outcome::NotSent).into(), cost, offset);
        }
        self.observe_age(&metrics.call_duration);
        self.trace.conclude(outcome, self.usage);
        if let Some(cost) = self.usage.and_then(|usage| usage.cost_usd) {
            metrics.model_cost.inc_by(cost.dollars());
        }
        metrics.calls.get_or_create(&[("plane", self.call.plane.name()), ("outcome", outcome.name())]).inc();
        for (side, tokens) in
            self.usage.into_iter().flat_map(|it| [("input", it.input_tokens), ("output", it.output_tokens)])
        {
            metrics.tokens.get_or_create(&[("type", side)]).inc_by(tokens);
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.record();
    }
}
