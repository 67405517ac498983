//! Counts a call against its session's history, and kills the session if the workspace wants that.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::{Admission, Finish, Judgement, Verdict};
use arrestor_rules::call::{Call, Plane, SessionId};
use arrestor_rules::digest::Digest;
use arrestor_rules::loops::{Rule, Step, Thresholds};
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::revocations::{AutoKill, DEFAULT_KILL_TTL};
use chrono::SubsecRound;

use super::{in_background, recorder};
use crate::Shared;
use crate::snapshot::Caller;

/// A call's place in its session's history, which may want to know how it ends.
pub struct Entry {
    shared: Arc<Shared>,
    workspace_id: Arc<str>,
    session: SessionId,
    plane: Plane,
    /// `None` once it has been told.
    step: Option<Step>,
    patience: Duration,
}

impl Entry {
    fn ending(&mut self, is_error: bool, result: &Digest) -> Option<Finish> {
        let step = self.step.take()?;
        let answer = step.answer(is_error, result)?;
        Some(Finish {
            workspace_id: self.workspace_id.clone(),
            session: self.session.clone(),
            plane: self.plane,
            step,
            answer,
        })
    }

    pub async fn finish(mut self, is_error: bool, result: &Digest) {
        if let Some(finish) = self.ending(is_error, result) {
            Box::pin(self.shared.cluster.finish(finish, self.patience)).await;
        }
    }
}

impl Drop for Entry {
    /// A hop that seemed to run on would hide the next ones from the rules, however it ended.
    fn drop(&mut self) {
        if self
            .step
            .is_some_and(|step| matches!(step.rule, Rule::Hop(_)))
            && let Some(finish) = self.ending(false, &Digest::default())
        {
            let (shared, patience) = (self.shared.clone(), self.patience);
            in_background(async move { shared.cluster.finish(finish, patience).await });
        }
    }
}

/// `None` if no loop rule applies to the call.
pub fn entry(shared: &Arc<Shared>, caller: &Caller, call: &Call) -> Option<Entry> {
    let (workspace, settings) = (&caller.workspace, &caller.workspace.settings);
    let applies = call.plane == Plane::A2a || (call.plane == Plane::Mcp && settings.loops.enabled);
    let session = call.session.clone().filter(|_| applies)?;
    let (step, patience) = (
        Some(settings.matching.step(call)),
        settings.loops.cluster_timeout,
    );
    Some(Entry {
        shared: shared.clone(),
        workspace_id: workspace.id.clone(),
        session,
        plane: call.plane,
        step,
        patience,
    })
}

/// Returns the entry if it is in the history as admitted.
pub async fn count(
    shared: &Arc<Shared>,
    caller: &Caller,
    call: &Call,
    generation: u32,
) -> Result<Option<Entry>, Refusal> {
    let (workspace, loops) = (&caller.workspace, &caller.workspace.settings.loops);
    let Some(session) = &call.session else {
        shared.metrics.untracked_calls.inc();
        return Ok(None);
    };
    let entry = entry(shared, caller, call);
    let Some(step) = entry.as_ref().and_then(|entry| entry.step) else {
        return Ok(None);
    };
    let admission = Admission {
        workspace_id: workspace.id.clone(),
        session: session.clone(),
        plane: call.plane,
        generation,
        step,
        now_ms: call.received_at.timestamp_millis(),
        ttl_ms: loops.history_ttl.as_millis() as i64,
        thresholds: if call.plane == Plane::A2a {
            Thresholds::default()
        } else {
            loops.thresholds
        },
    };
    let Judgement {
        verdict,
        is_fallback,
    } = shared.cluster.admit(admission, loops.cluster_timeout).await;
    if is_fallback {
        shared.metrics.loop_fallbacks.inc();
    }
    let detection = match verdict {
        Verdict::Admitted => return Ok(entry),
        Verdict::Loop(detection) => detection,
        Verdict::Killed(kill) => {
            shared.containment.auto_kill(*kill);
            return Err(Refusal::session_killed(session));
        }
    };

    let (refusal, label) = (
        Refusal::looping(call, detection),
        [("loop_type", detection.loop_type())],
    );
    if workspace.settings.observes_loops {
        shared.metrics.loops_observed.get_or_create(&label).inc();
        recorder::loop_observed(shared, caller, call, &refusal);
        return Ok(None);
    }
    let is_hop = call.plane == Plane::A2a;
    if is_hop {
        &shared.metrics.hop_loops
    } else {
        &shared.metrics.loops
    }
    .get_or_create(&label)
    .inc();
    if loops.auto_kill && !(is_hop && refusal.cause == Cause::Rate) {
        Box::pin(auto_kill(shared, caller, session, generation, &refusal)).await;
    }
    Err(refusal)
}

async fn auto_kill(
    shared: &Shared,
    caller: &Caller,
    session: &SessionId,
    generation: u32,
    refusal: &Refusal,
) {
    let kill = AutoKill {
        workspace_id: caller.workspace.id.to_string(),
        session_id: session.clone(),
        generation,
        expires_at: (shared.clock.now() + DEFAULT_KILL_TTL).trunc_subsecs(3),
        reason: refusal.message.clone(),
        gateway: shared.name.clone(),
    };
    if shared.containment.auto_kill(kill.clone()) {
        shared
            .metrics
            .sessions_killed
            .get_or_create(&[("source", "auto")])
            .inc();
        shared.link.poll_now.notify_one();
        shared
            .cluster
            .kill(kill, caller.workspace.settings.loops.cluster_timeout)
            .await;
    }
}
