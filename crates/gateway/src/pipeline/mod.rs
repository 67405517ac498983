//! The one pipeline that governs every call, whichever plane it came from.

mod approval;
mod holds;
mod permit;
mod recorder;

use std::sync::Arc;

use approval::{Approval, Released};
use arrestor_cluster::{Admission, Judgement, Verdict};
use arrestor_rules::Time;
use arrestor_rules::call::{Call, SessionId};
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::revocations::{AutoKill, DEFAULT_KILL_TTL};
use chrono::{SubsecRound, Utc};
pub use holds::{Holds, ask_about_holds};
pub use permit::{Flight, Permit};
pub use recorder::Recorder;

use crate::Shared;
use crate::snapshot::Caller;

/// What a plane asks the pipeline to let through.
pub struct Proposal<'a> {
    pub call: Call,
    /// The JSON that `call.arguments_digest` stands for, which a reviewer sees.
    pub arguments: &'a str,
    /// The name by which the caller can cancel the call while it is held.
    pub cancel_handle: Option<Digest>,
}

pub fn authenticate(shared: &Shared, key: Option<Digest>, now: Time) -> Result<Arc<Caller>, Refusal> {
    let snapshot = shared.snapshot.load();
    let Some(snapshot) = snapshot.as_ref().filter(|_| shared.containment.is_complete()) else {
        return Err(Cause::NotReady
            .saying("This gateway has not had its configuration and revocation list from Flightdeck"));
    };
    let caller = key.and_then(|key| snapshot.callers.get(&key));
    let caller = caller.filter(|caller| caller.expires_at.is_none_or(|end| now < end));
    caller.cloned().ok_or_else(Refusal::invalid_key)
}

/// Refuses a revoked key, a disabled workspace and a killed session; else returns the session's generation.
pub fn screen(
    shared: &Shared,
    caller: &Caller,
    session: Option<&SessionId>,
    now: Time,
) -> Result<u32, Refusal> {
    let generation = shared.containment.unless_stopped(caller, session, now, |generation| generation)?;
    if caller.workspace.settings.refuse_when_stale {
        let age = (now - shared.containment.heard_at()).to_std().unwrap_or_default();
        if age > shared.settings().stale_after {
            let seconds = age.as_secs();
            return Err(Cause::StaleList
                .saying(format_args!("This gateway has not heard from Flightdeck for {seconds} s")));
        }
    }
    Ok(generation)
}

/// Yields a permit, or a refusal that is on record.
pub async fn govern(
    shared: &Arc<Shared>,
    caller: Arc<Caller>,
    proposal: Proposal<'_>,
) -> Result<Permit, Refusal> {
    let judged = judge(shared, &caller, &proposal).await;
    let (caller, released) =
        judged.inspect_err(|refusal| recorder::refused(shared, &caller, &proposal.call, refusal))?;
    Permit::issue(shared, caller, proposal.call, released).await
}

async fn judge(
    shared: &Arc<Shared>,
    caller: &Arc<Caller>,
    proposal: &Proposal<'_>,
) -> Result<(Arc<Caller>, Option<Released>), Refusal> {
    let call = &proposal.call;
    let rule = caller.workspace.settings.approval.matching(call);

    // A call that may be held subscribes to kills before it checks them, so that none falls in between.
    let approval = rule.map(|rule| Approval::new(shared, caller, proposal, rule));
    let generation = screen(shared, caller, call.session.as_ref(), call.received_at)?;

    let Some(mut approval) = approval else {
        detect_loops(shared, caller, call, generation).await?;
        return Ok((caller.clone(), None));
    };

    // A retry that joins its approval is no loop. These futures are large, and most calls need neither.
    if !Box::pin(approval.join()).await {
        detect_loops(shared, caller, call, generation).await?;
    }
    let (caller, released) = Box::pin(approval.wait()).await?;
    Ok((caller, Some(released)))
}

async fn detect_loops(shared: &Shared, caller: &Caller, call: &Call, generation: u32) -> Result<(), Refusal> {
    let (workspace, loops) = (&caller.workspace, &caller.workspace.settings.loops);
    let Some(session) = &call.session else {
        shared.metrics.untracked_calls.inc();
        return Ok(());
    };
    if !loops.enabled {
        return Ok(());
    }
    let admission = Admission {
        workspace_id: workspace.id.clone(),
        session: session.clone(),
        plane: call.plane,
        generation,
        key: call.loop_key(),
        now_ms: call.received_at.timestamp_millis(),
        ttl_ms: loops.history_ttl.as_millis() as i64,
        thresholds: loops.thresholds,
    };
    let Judgement { verdict, is_fallback } = shared.cluster.admit(admission, loops.cluster_timeout).await;
    if is_fallback {
        shared.metrics.loop_fallbacks.inc();
    }
    let detection = match verdict {
        Verdict::Admitted => return Ok(()),
        Verdict::Loop(detection) => detection,
        Verdict::Killed(kill) => {
            shared.containment.auto_kill(*kill);
            return Err(Refusal::session_killed(session));
        }
    };

    shared.metrics.loops.get_or_create(&[("loop_type", detection.loop_type())]).inc();
    let refusal = Refusal::looping(call, detection);
    let kill = AutoKill {
        workspace_id: workspace.id.to_string(),
        session_id: session.clone(),
        generation,
        expires_at: (Utc::now() + DEFAULT_KILL_TTL).trunc_subsecs(3),
        reason: refusal.message.clone(),
        gateway: shared.name.clone(),
    };
    if loops.auto_kill && shared.containment.auto_kill(kill.clone()) {
        shared.metrics.sessions_killed.get_or_create(&[("source", "auto")]).inc();
        shared.link.poll_now.notify_one();
        shared.cluster.kill(kill, loops.cluster_timeout).await;
    }
    Err(refusal)
}
