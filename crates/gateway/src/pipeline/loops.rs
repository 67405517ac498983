//! Counts a call against its session's history, and kills the session if the workspace wants that.

use arrestor_cluster::{Admission, Judgement, Verdict};
use arrestor_rules::call::{Call, SessionId};
use arrestor_rules::loops::Step;
use arrestor_rules::refusal::Refusal;
use arrestor_rules::revocations::{AutoKill, DEFAULT_KILL_TTL};
use chrono::{SubsecRound, Utc};

use super::recorder;
use crate::Shared;
use crate::snapshot::Caller;

/// The call as the loop rules see it, if they apply.
pub fn step(caller: &Caller, call: &Call) -> Option<Step> {
    let settings = &caller.workspace.settings;
    (settings.loops.enabled && call.session.is_some()).then(|| settings.matching.step(call))
}

/// Returns the step if it is in the history as admitted.
pub async fn count(
    shared: &Shared,
    caller: &Caller,
    call: &Call,
    generation: u32,
) -> Result<Option<Step>, Refusal> {
    let (workspace, loops) = (&caller.workspace, &caller.workspace.settings.loops);
    let Some(session) = &call.session else {
        shared.metrics.untracked_calls.inc();
        return Ok(None);
    };
    let Some(step) = step(caller, call) else { return Ok(None) };
    let admission = Admission {
        workspace_id: workspace.id.clone(),
        session: session.clone(),
        plane: call.plane,
        generation,
        step,
        now_ms: call.received_at.timestamp_millis(),
        ttl_ms: loops.history_ttl.as_millis() as i64,
        thresholds: loops.thresholds,
    };
    let Judgement { verdict, is_fallback } = shared.cluster.admit(admission, loops.cluster_timeout).await;
    if is_fallback {
        shared.metrics.loop_fallbacks.inc();
    }
    let detection = match verdict {
        Verdict::Admitted => return Ok(Some(step)),
        Verdict::Loop(detection) => detection,
        Verdict::Killed(kill) => {
            shared.containment.auto_kill(*kill);
            return Err(Refusal::session_killed(session));
        }
    };

    let (refusal, label) = (Refusal::looping(call, detection), [("loop_type", detection.loop_type())]);
    if workspace.settings.observes_loops {
        shared.metrics.loops_observed.get_or_create(&label).inc();
        recorder::observed(shared, caller, call, &refusal);
        return Ok(None);
    }
    shared.metrics.loops.get_or_create(&label).inc();
    if loops.auto_kill {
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
        expires_at: (Utc::now() + DEFAULT_KILL_TTL).trunc_subsecs(3),
        reason: refusal.message.clone(),
        gateway: shared.name.clone(),
    };
    if shared.containment.auto_kill(kill.clone()) {
        shared.metrics.sessions_killed.get_or_create(&[("source", "auto")]).inc();
        shared.link.poll_now.notify_one();
        shared.cluster.kill(kill, caller.workspace.settings.loops.cluster_timeout).await;
    }
}
