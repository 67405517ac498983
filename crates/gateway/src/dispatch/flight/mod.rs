//! An admitted call, from its intent to its result. Each gets exactly one of both on record.

mod state;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::refusal::{Cause, Refusal};
pub use state::{FlightEvent, FlightState};
use tokio::time::timeout;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Dispatcher;
use crate::admission::{Clearance, Controls};
use crate::audit::spool::{SpoolError, StagedLine};
use crate::audit::{CallResult, Recorder};
use crate::metrics::Durations;
use crate::trace::Trace;

/// How long a call that a stop has ended waits for the disk, before its caller is told all the same.
const STOP_PATIENCE: Duration = Duration::from_millis(500);

/// If it is dropped before `finish`, as at a shutdown, it records what its state says.
pub struct Flight {
    dispatcher: Arc<Dispatcher>,
    pub clearance: Box<Clearance>,
    pub state: FlightState,
    pub trace: Trace,
    intent: StagedLine,
    has_result: bool,
    _busy: TaskTrackerToken,
}

impl Flight {
    /// Stages the call's intent, or records why that was refused.
    pub fn begin(
        dispatcher: &Arc<Dispatcher>,
        mut clearance: Box<Clearance>,
        trace: Trace,
    ) -> Result<Self, Refusal> {
        let staged = stage_intent(&dispatcher.controls, &clearance)?;
        clearance.record_findings();
        let mut state = FlightState::default();
        state.capture = clearance.begin_capture(&dispatcher.controls.recorder);

        Ok(Self {
            dispatcher: dispatcher.clone(),
            clearance,
            state,
            trace,
            intent: staged,
            has_result: false,
            _busy: dispatcher.busy.token(),
        })
    }

    /// Waits until the intent is on record, so that the call may leave.
    pub async fn await_intent(&self) -> Result<(), Refusal> {
        await_intent(
            &self.dispatcher.controls.recorder,
            &self.clearance,
            self.intent,
        )
        .await?;
        if !self.clearance.needed_approval() {
            self.observe_age(&self.dispatcher.metrics.governance_duration);
        }
        Ok(())
    }

    /// Records the result, tells the cluster and settles the budgets.
    ///
    /// Await it before the caller gets its last byte, since the verdict on the caller's next call
    /// may depend on it. A call that a stop has ended waits only briefly for the disk.
    pub async fn finish(&mut self, failure: Option<&Refusal>) {
        let cause = failure.map(|refusal| refusal.cause);
        let result = self.state.result(cause);
        let line = self.record(&result);
        // The cluster is told where the result is in the spool, so that comes first. If the disk
        // refuses it, the spool keeps it in memory, and the call cannot be undone.
        let written = self.dispatcher.controls.recorder.spool.written(line);
        if cause.is_some_and(is_stop) {
            Box::pin(timeout(STOP_PATIENCE, written)).await.ok();
        } else {
            written.await.ok();
        }
        self.clearance.settle(&result, failure).await;
    }

    /// Counts a refusal that reaches the caller inside its stream.
    pub fn count_refusal(&self, refusal: &Refusal) {
        let plane = self.clearance.call().plane;
        self.dispatcher.metrics.count_refusal(refusal, plane);
        self.trace.fail(refusal.cause.code_on(plane));
    }

    fn record(&mut self, result: &CallResult) -> StagedLine {
        self.has_result = true;
        let recorder = &self.dispatcher.controls.recorder;
        if let Some(mut capture) = self.state.capture.take()
            && capture.is_kept_after(result)
        {
            recorder.captured(
                self.clearance.principal(),
                self.clearance.call(),
                &mut capture,
            );
        }
        let line = recorder.stage_result(self.clearance.principal(), self.clearance.call(), result);
        self.clearance.charge(result, line.end);

        let metrics = &self.dispatcher.metrics;
        metrics.count_call(self.clearance.call().plane, result.outcome, result.usage);
        self.observe_age(&metrics.call_duration);
        self.trace.record_outcome(result.outcome, result.usage);
        line
    }

    fn observe_age(&self, durations: &Durations) {
        let call = self.clearance.call();
        let age = self.dispatcher.controls.gate.now() - call.received_at;
        let seconds = age.to_std().unwrap_or_default().as_secs_f64();
        durations.observe(call.plane, seconds);
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        if !self.has_result {
            self.record(&self.state.result(None));
            self.dispatcher.controls.recorder.spool.wake_writer();
        }
    }
}

/// Stages a call's intent, unless the call has been stopped. A refusal is on record.
pub fn stage_intent(controls: &Controls, clearance: &Clearance) -> Result<StagedLine, Refusal> {
    let principal = clearance.principal();
    let call = clearance.call();
    let intent = clearance.intent();

    // The intent is staged under the check's lock, so that none follows a kill that was confirmed.
    let stage = |_generation| {
        controls
            .recorder
            .stage_intent(principal, call, intent)
            .map_err(unrecordable)
    };
    let staged = controls
        .gate
        .containment
        .unless_stopped(principal, call.session.as_ref(), stage);
    staged.flatten().map_err(|refusal| {
        controls
            .recorder
            .refused_after_claim(principal, call, refusal, intent.approval_id)
    })
}

/// Waits until an intent would survive a crash, or a power cut if its call needs that.
pub async fn await_intent(
    recorder: &Recorder,
    clearance: &Clearance,
    intent: StagedLine,
) -> Result<(), Refusal> {
    let spool = &recorder.spool;
    spool.written(intent).await.map_err(unrecordable)?;
    if clearance.needed_approval() || clearance.principal().workspace.settings.fsync_intent {
        Box::pin(spool.synced(intent)).await.map_err(unrecordable)?;
    }
    Ok(())
}

fn is_stop(cause: Cause) -> bool {
    matches!(
        cause,
        Cause::SessionKilled | Cause::KeyPaused | Cause::InvalidKey | Cause::WorkspaceDisabled
    )
}

fn unrecordable(error: SpoolError) -> Refusal {
    let cause = match error {
        SpoolError::Full => Cause::SpoolFull,
        SpoolError::Io(_) => Cause::AuditUnavailable,
    };
    cause.saying(format_args!("The call was not sent, because {error}"))
}
