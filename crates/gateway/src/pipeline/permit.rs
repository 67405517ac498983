//! Proof that a call may go, and the guard that sees it to its end.

use std::sync::Arc;

use arrestor_cluster::Finish;
use arrestor_rules::audit::Outcome;
use arrestor_rules::call::Call;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use chrono::Utc;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Grounds, Round, recorder};
use crate::Shared;
use crate::snapshot::Caller;
use crate::spool::SpoolError;

/// Only the pipeline makes one, and dispatch consumes it.
pub struct Permit(Flight);

impl Permit {
    pub(super) async fn issue(
        shared: &Arc<Shared>,
        caller: Arc<Caller>,
        call: Call,
        grounds: Grounds,
    ) -> Result<Self, Refusal> {
        let now = if grounds.released.is_some() { Utc::now() } else { call.received_at };
        let record = |_| shared.recorder.intent(&caller, &call, &grounds).map_err(unrecordable);
        // Intent is recorded under the last check, so that none follows a kill that was confirmed.
        let recorded =
            shared.containment.unless_stopped(&caller, call.session.as_ref(), now, record).flatten();
        let segment = recorded.inspect_err(|refusal| recorder::refused(shared, &caller, &call, refusal))?;

        let needs_disk = grounds.released.is_some() || caller.workspace.settings.fsync_intent;
        let ending = (Outcome::NotSent, Cause::Cancelled.status());
        let (shared, _busy) = (shared.clone(), shared.busy.token());
        let mut flight = Flight { shared, caller, call, grounds, ending, result_digest: None, _busy };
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
        Ok(Self(flight))
    }

    /// Runs `send` in a task of its own, so that a caller who disconnects does not cancel it.
    pub async fn dispatch<T, F>(self, send: impl FnOnce(Flight) -> F) -> Result<T, Refusal>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Refusal>> + Send + 'static,
    {
        let sent = tokio::spawn(send(self.0)).await;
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
    _busy: TaskTrackerToken,
}

impl Flight {
    pub fn was_held(&self) -> bool {
        self.grounds.released.is_some()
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
        let (digest, workspace) = (self.result_digest.insert(Digest::of(answer)), &self.caller.workspace);
        if let Some((step, session)) = self.grounds.step.zip(self.call.session.as_ref())
            && let Some(answer) = step.answer(outcome == Outcome::Error, digest)
        {
            let (workspace_id, session, plane) = (workspace.id.clone(), session.clone(), self.call.plane);
            let finish = Finish { workspace_id, session, plane, key: step.key, answer };
            Box::pin(self.shared.cluster.finish(finish, workspace.settings.loops.cluster_timeout)).await;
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
}

impl Drop for Flight {
    fn drop(&mut self) {
        let (outcome, status) = self.ending;
        self.shared.recorder.result(&self.caller, &self.call, outcome, status, self.result_digest);
        self.shared
            .metrics
            .calls
            .get_or_create(&[("plane", self.call.plane.name()), ("outcome", outcome.name())])
            .inc();
    }
}
