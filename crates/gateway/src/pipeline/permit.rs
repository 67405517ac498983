//! Proof that a call may go, and the guard that sees it to its end.

use std::sync::Arc;

use arrestor_rules::audit::Outcome;
use arrestor_rules::call::Call;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::usage::Usage;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Extras, Grounds, Inspector, Round, Side, recorder};
use crate::Shared;
use crate::metrics::Durations;
use crate::snapshot::Caller;
use crate::spool::SpoolError;
use crate::trace::Trace;

/// Only the pipeline makes one, and dispatch consumes it.
pub struct Permit {
    /// Boxed, because every future that it passes through would keep the space for it.
    flight: Box<Flight>,
    edits: Edits,
}

/// What must be sent in place of the caller's own, because the content rules have changed it.
#[derive(Default)]
pub struct Edits {
    pub arguments: Option<String>,
    pub answers: Option<String>,
}

impl Permit {
    pub(super) async fn issue(
        shared: &Arc<Shared>,
        caller: Arc<Caller>,
        call: Call,
        mut grounds: Grounds,
        edits: Edits,
        trace: Trace,
    ) -> Result<Self, Refusal> {
        let record = |_| {
            shared
                .recorder
                .intent(&caller, &call, &grounds)
                .map_err(unrecordable)
        };
        // Intent is recorded under the last check, so that none follows a kill that was confirmed.
        let recorded = shared
            .containment
            .unless_stopped(&caller, call.session.as_ref(), record)
            .flatten();
        let claimed = grounds.released.and_then(|released| released.approval_id);
        let segment = recorded.map_err(|refusal| {
            recorder::refused_after_claim(shared, &caller, &call, refusal, claimed)
        })?;

        drop(grounds.inspector.take().map(Inspector::admitted));

        let needs_disk = grounds.released.is_some() || caller.workspace.settings.fsync_intent;
        let ending = (Outcome::NotSent, Cause::Cancelled.status());
        let mut flight = Box::new(Flight {
            shared: shared.clone(),
            caller,
            call,
            // The cluster is told where the result is in the spool, so it must be there.
            writes_result_at_once: grounds.reserved.is_some(),
            grounds,
            ending,
            result_digest: None,
            usage: None,
            trace,
            flush: Some(Arc::new(Flush(shared.clone()))),
            _busy: shared.busy.token(),
        });
        if needs_disk {
            flight.write_intent()?;
            let shared = shared.clone();
            let sync = move || shared.recorder.spool.sync(&segment);
            let synced = tokio::task::spawn_blocking(sync)
                .await
                .map_err(Into::into)
                .flatten();
            synced.map_err(|error| flight.fail(unrecordable(error.into())))?;
            let stopped = flight.shared.containment.unless_stopped(
                &flight.caller,
                flight.call.session.as_ref(),
                drop,
            );
            stopped.map_err(|refusal| flight.fail(refusal))?;
        }
        if !flight.was_held() {
            flight.observe_age(&flight.shared.metrics.governance_duration);
        }
        Ok(Self { flight, edits })
    }

    pub fn flight(&self) -> &Flight {
        &self.flight
    }

    /// The arguments to send in place of the caller's, if the content rules changed them.
    pub fn take_redacted(&mut self) -> Option<String> {
        self.edits.arguments.take()
    }

    /// The same for the caller's answers to a server's questions.
    pub fn take_redacted_answers(&mut self) -> Option<String> {
        self.edits.answers.take()
    }

    /// For a call that was held: the extras that it must be sent with.
    pub fn approved_extras(&self) -> Option<&Extras> {
        self.flight.grounds.approved_extras.as_ref()
    }

    /// Runs `send` in a task of its own, so that a caller who disconnects does not cancel it.
    pub async fn dispatch<T, F>(
        self,
        send: impl FnOnce(Box<Flight>) -> F + Send + 'static,
    ) -> Result<T, Refusal>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Refusal>> + Send + 'static,
    {
        // The intent is written as the task starts, and a result that is known by its end as this function resumes.
        // The calls that get a turn meanwhile share those writes.
        let (_flush, mut flight) = (self.flight.flush.clone(), self.flight);
        let sent = tokio::spawn(async move {
            flight.write_intent()?;
            send(flight).await
        });
        sent.await.unwrap_or_else(|_| {
            Err(Cause::OutcomeUnknown
                .saying("The gateway lost track of this call; it may have run"))
        })
    }
}

fn unrecordable(error: SpoolError) -> Refusal {
    let cause = if matches!(error, SpoolError::Full) {
        Cause::SpoolFull
    } else {
        Cause::AuditUnavailable
    };
    cause.saying(format_args!("The call was not sent, because {error}"))
}

/// Writes a call's result when the last one who holds this lets go: its flight, or whoever awaits that.
struct Flush(Arc<Shared>);

impl Drop for Flush {
    fn drop(&mut self) {
        // The spool keeps what the disk refuses, and the call cannot be undone.
        self.0.recorder.spool.flush().ok();
    }
}

/// A call that was admitted. Dropping it records the result, exactly once.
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
    /// `None` once the result is recorded.
    flush: Option<Arc<Flush>>,
    /// Otherwise the result waits for `Flush`, to share a write.
    writes_result_at_once: bool,
    _busy: TaskTrackerToken,
}

impl Flight {
    pub fn was_held(&self) -> bool {
        self.grounds.released.is_some()
    }

    fn write_intent(&mut self) -> Result<(), Refusal> {
        self.shared
            .recorder
            .spool
            .flush()
            .map_err(|error| self.fail(unrecordable(error.into())))
    }

    /// For the response. `None` if the workspace has no content rule.
    pub fn inspector(&self) -> Option<Inspector> {
        Inspector::new(&self.shared, &self.caller, &self.call, Side::Response)
            .map(Inspector::admitted)
    }

    /// The binding that the caller's next round will have, before any redaction.
    pub fn binding_as_asked(&self) -> Digest {
        Call {
            arguments_digest: self.grounds.asked_digest,
            ..self.call.clone()
        }
        .binding(&self.caller.key)
    }

    pub fn next_round(&self, questions: Vec<String>) -> Round {
        Round::following(
            &self.call,
            &self.grounds,
            questions,
            self.shared.clock.now(),
        )
    }

    /// From here on, only an answer can make the outcome anything but unknown.
    pub fn departs(&mut self) {
        self.ending = (Outcome::Unknown, Cause::OutcomeUnknown.status());
    }

    /// The caller is sent events, so the dispatch may resume late: after they have arrived, or never if they are not read.
    pub fn streams(&mut self) {
        self.writes_result_at_once = true;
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

    /// Records the result, and tells the cluster. Await it before the caller gets its last byte.
    pub async fn land(&mut self) {
        // The cluster takes a while, and a crash meanwhile must not lose the result.
        self.writes_result_at_once |= self.grounds.entry.is_some();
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
        let age = (self.shared.clock.now() - self.call.received_at)
            .to_std()
            .unwrap_or_default();
        durations
            .get_or_create(&[("plane", self.call.plane.name())])
            .observe(age.as_secs_f64());
    }

    fn record(&mut self) {
        let Some(_flush) = self.flush.take() else {
            return;
        };
        let ((outcome, status), metrics) = (self.ending, &self.shared.metrics);
        let offset = self.shared.recorder.result(
            &self.caller,
            &self.call,
            (outcome, status),
            self.result_digest,
            self.usage,
        );
        if self.writes_result_at_once {
            self.shared.recorder.spool.flush().ok();
        }
        if let Some(reserved) = &mut self.grounds.reserved {
            let cost = self
                .usage
                .and_then(|usage| usage.cost_usd)
                .unwrap_or_default();
            reserved.charge((outcome != Outcome::NotSent).into(), cost, offset);
        }
        self.observe_age(&metrics.call_duration);
        self.trace.conclude(outcome, self.usage);
        if let Some(cost) = self.usage.and_then(|usage| usage.cost_usd) {
            metrics.model_cost.inc_by(cost.dollars());
        }
        metrics
            .calls
            .get_or_create(&[
                ("plane", self.call.plane.name()),
                ("outcome", outcome.name()),
            ])
            .inc();
        for (side, tokens) in self
            .usage
            .into_iter()
            .flat_map(|it| [("input", it.input_tokens), ("output", it.output_tokens)])
        {
            metrics
                .tokens
                .get_or_create(&[("type", side)])
                .inc_by(tokens);
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.record();
    }
}
