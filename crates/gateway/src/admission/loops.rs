//! Counts a call against its session's history, and kills the session if the workspace wants that.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::{Admission, Amendment, Cluster, Fact, Finish, Verdict};
use arrestor_rules::audit::Outcome;
use arrestor_rules::call::{Call, Plane, SessionId};
use arrestor_rules::digest::Digest;
use arrestor_rules::local::LocalMode;
use arrestor_rules::loops::{Detection, Rule, Step, Thresholds};
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::revocations::{AutoKill, DEFAULT_KILL_TTL};
use chrono::SubsecRound;

use super::AutoKills;
use crate::audit::{CallResult, Recorder};
use crate::auth::Principal;
use crate::background;
use crate::containment::Containment;
use crate::metrics::Metrics;

pub struct Loops {
    pub cluster: Arc<Cluster>,
    pub containment: Arc<Containment>,
    pub auto_kills: Arc<AutoKills>,
    pub recorder: Arc<Recorder>,
    pub metrics: Arc<Metrics>,
}

/// A call's place in its session's history, which may need to know how the call ends.
pub(super) struct LoopEntry {
    cluster: Arc<Cluster>,
    cluster_timeout: Duration,
    workspace_id: Arc<str>,
    history_id: SessionId,
    plane: Plane,
    step: Step,
    is_finished: bool,
}

impl Loops {
    /// The call's entry, without counting it. `None` if no loop rule applies to it.
    pub(super) fn entry(&self, principal: &Principal, call: &Call) -> Option<LoopEntry> {
        let settings = &principal.workspace.settings;
        let has_rules = match call.plane {
            Plane::Mcp | Plane::Local => settings.loops.enabled,
            Plane::A2a => true,
            Plane::Llm => false,
        };
        if !has_rules {
            return None;
        }
        let history_id = call.history_id()?;
        let mut step = settings.matching.step(call);
        step.key ^= principal.workspace.loop_salt;
        Some(LoopEntry {
            cluster: self.cluster.clone(),
            cluster_timeout: settings.loops.cluster_timeout,
            workspace_id: principal.workspace.id.clone(),
            history_id,
            plane: call.plane,
            step,
            is_finished: false,
        })
    }

    /// Counts the call, and refuses it if it is a loop. Returns its entry if it is in the history.
    pub(super) async fn count(
        &self,
        principal: &Principal,
        call: &Call,
        generation: u32,
    ) -> Result<Option<LoopEntry>, Refusal> {
        let Some(session) = &call.session else {
            if call.plane != Plane::Local {
                self.metrics.untracked_calls.inc();
            }
            return Ok(None);
        };
        let Some(entry) = self.entry(principal, call) else {
            return Ok(None);
        };

        let settings = &principal.workspace.settings.loops;
        let admission = Admission {
            workspace_id: entry.workspace_id.clone(),
            session: entry.history_id.clone(),
            plane: call.plane,
            generation,
            step: entry.step,
            now_ms: call.received_at.timestamp_millis(),
            ttl_ms: settings.history_ttl.as_millis() as i64,
            thresholds: if call.plane == Plane::A2a {
                Thresholds::default()
            } else {
                settings.thresholds
            },
        };
        let judgement = self.cluster.admit(admission, entry.cluster_timeout).await;
        if judgement.is_fallback {
            self.metrics.loop_fallbacks.inc();
        }

        match judgement.verdict {
            Verdict::Admitted => Ok(Some(entry)),
            Verdict::Killed(kill) => {
                self.containment.auto_kill(*kill);
                Err(Refusal::session_killed(session))
            }
            Verdict::Loop(detection) => {
                Box::pin(self.act_on_loop(principal, call, session, generation, detection)).await?;
                Ok(None)
            }
        }
    }

    /// Tells the history how a local call has ended. It may have been counted on another gateway.
    pub async fn finish_local(
        &self,
        principal: &Principal,
        call: &Call,
        step: Option<Step>,
        result: &CallResult,
    ) {
        if let Some(step) = step
            && let Some(mut entry) = self.entry(principal, call)
        {
            entry.step = step;
            entry.finish(result).await;
        }
    }

    /// Tells a history of local calls something that is no call.
    pub async fn amend(&self, principal: &Principal, history_id: &SessionId, fact: Fact) {
        let settings = &principal.workspace.settings.loops;
        if !settings.enabled {
            return;
        }
        let amendment = Amendment {
            workspace_id: principal.workspace.id.clone(),
            session: history_id.clone(),
            fact,
        };
        Box::pin(self.cluster.amend(amendment, settings.cluster_timeout)).await;
    }

    /// Refuses the call, unless the workspace only observes loops.
    async fn act_on_loop(
        &self,
        principal: &Principal,
        call: &Call,
        session: &SessionId,
        generation: u32,
        detection: Detection,
    ) -> Result<(), Refusal> {
        let settings = &principal.workspace.settings;
        let refusal = Refusal::looping(call, detection);
        let label = [("loop_type", detection.loop_type())];
        let observes_plane =
            call.plane == Plane::Local && settings.local_mode != LocalMode::Enforce;
        if settings.observes_loops || observes_plane {
            self.metrics.loops_observed.get_or_create(&label).inc();
            self.recorder.loop_observed(principal, call, &refusal);
            return Ok(());
        }

        let is_hop = call.plane == Plane::A2a;
        let counters = if is_hop {
            &self.metrics.hop_loops
        } else {
            &self.metrics.loops
        };
        counters.get_or_create(&label).inc();

        if settings.loops.auto_kill && is_runaway(call, &refusal) {
            let kill = AutoKill {
                workspace_id: principal.workspace.id.to_string(),
                session_id: session.clone(),
                generation,
                expires_at: (self.containment.clock.now() + DEFAULT_KILL_TTL).trunc_subsecs(3),
                reason: refusal.message.clone(),
                gateway: self.auto_kills.gateway_name.clone(),
            };
            self.auto_kills
                .publish(kill, settings.loops.cluster_timeout)
                .await;
        }
        Err(refusal)
    }
}

/// Whether a refusal is for a loop that may kill its session and pause its caller. A session that is
/// over its rate of hops is only slowed down.
pub(super) fn is_runaway(call: &Call, refusal: &Refusal) -> bool {
    match refusal.cause {
        Cause::Loop => true,
        Cause::Rate => call.plane != Plane::A2a,
        _ => false,
    }
}

impl LoopEntry {
    pub(super) fn step(&self) -> Step {
        self.step
    }

    /// Tells the history how the call ended, if a later verdict can depend on that.
    pub(super) async fn finish(mut self, result: &CallResult) {
        let command = match &result.digest {
            Some(digest) => self.finish_command(result.outcome == Outcome::Error, digest),
            None => self.finish_command_without_result(),
        };
        self.is_finished = true;
        if let Some(command) = command {
            Box::pin(self.cluster.finish(command, self.cluster_timeout)).await;
        }
    }

    fn finish_command(&self, is_error: bool, result: &Digest) -> Option<Finish> {
        let answer = self.step.answer(is_error, result)?;
        Some(Finish {
            workspace_id: self.workspace_id.clone(),
            session: self.history_id.clone(),
            plane: self.plane,
            step: self.step,
            answer,
        })
    }

    /// A hop that seemed to run on would hide the next ones from the rules, however it ended.
    fn finish_command_without_result(&self) -> Option<Finish> {
        match self.step.rule {
            Rule::Hop(_) => self.finish_command(false, &Digest::default()),
            Rule::Tool { .. } | Rule::Progress { .. } => None,
        }
    }
}

impl Drop for LoopEntry {
    fn drop(&mut self) {
        if !self.is_finished
            && let Some(command) = self.finish_command_without_result()
        {
            let cluster = self.cluster.clone();
            let timeout = self.cluster_timeout;
            background::spawn(async move { cluster.finish(command, timeout).await });
        }
    }
}
