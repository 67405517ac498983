//! Judges a caller across all its sessions: keeps it to its rate, and pauses it if it keeps looping.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::{CallerEvent, CallerReport, CallerVerdict, Cluster};
use arrestor_rules::audit::Outcome;
use arrestor_rules::budget::{Meter, Overrun};
use arrestor_rules::call::{Call, Plane, SessionId};
use arrestor_rules::digest::Digest;
use arrestor_rules::local::LocalMode;
use arrestor_rules::loops::PauseRules;
use arrestor_rules::refusal::{Cause, Refusal, Retry};
use arrestor_rules::revocations::AutoKill;

use crate::auth::Principal;
use crate::containment::Containment;
use crate::link::Link;

pub struct Callers {
    pub gateway_name: String,
    pub cluster: Arc<Cluster>,
    pub containment: Arc<Containment>,
    pub link: Arc<Link>,
}

/// A call's place in its caller's history.
pub(super) struct CallerEntry {
    cluster: Arc<Cluster>,
    cluster_timeout: Duration,
    /// The report of the call. Later reports about it differ only in their event and time.
    report: CallerReport,
    tool: u64,
    /// Whether the call counts toward a rate.
    is_counted: bool,
    /// How often in a row its tool may fail, if that rule applies.
    failure_limit: Option<u32>,
    /// How often in a row its tool has failed.
    failures: u32,
}

impl Callers {
    /// The call's entry, without counting it. `None` if no rule about callers applies to it.
    pub(super) fn entry(&self, principal: &Principal, call: &Call) -> Option<Box<CallerEntry>> {
        let per_minute = rate_limit(principal, call);
        let failure_limit = failure_limit(principal, call);
        if per_minute.is_none() && failure_limit.is_none() {
            return None;
        }
        let tool = PauseRules::tool_of(call);
        Some(Box::new(CallerEntry {
            cluster: self.cluster.clone(),
            cluster_timeout: principal.workspace.settings.loops.cluster_timeout,
            report: self.report(principal, CallerEvent::Calls { tool, per_minute }),
            tool,
            is_counted: per_minute.is_some(),
            failure_limit,
            failures: 0,
        }))
    }

    /// Counts the call. It refuses a caller that is over its rate, or that another gateway has just paused.
    pub(super) async fn count(
        &self,
        principal: &Principal,
        call: &Call,
        entry: &mut CallerEntry,
    ) -> Result<(), Refusal> {
        let counting = self
            .cluster
            .note_caller(entry.report.clone(), entry.cluster_timeout);
        match counting.await {
            CallerVerdict::Noted { count } => {
                entry.failures = count;
                Ok(())
            }
            CallerVerdict::OverRate {
                retry_after_seconds,
            } => Err(over_rate(principal, call, retry_after_seconds)),
            CallerVerdict::Paused(pause) => {
                let refusal = Refusal::key_paused(&principal.name).explained_by(&pause.kill());
                self.containment.auto_kill(*pause);
                Err(refusal)
            }
        }
    }

    /// Pauses a caller that calls a tool again although that has failed too often.
    pub(super) async fn check_failures(
        &self,
        principal: &Principal,
        call: &Call,
        entry: &CallerEntry,
    ) -> Result<(), Refusal> {
        if entry
            .failure_limit
            .is_none_or(|limit| entry.failures < limit)
        {
            return Ok(());
        }
        let reason = format!(
            "Its last {} calls to {} have all failed",
            entry.failures,
            call.label()
        );
        Err(Box::pin(self.pause(principal, entry.report.generation, reason)).await)
    }

    /// Counts a session's loop against its caller, and pauses that if too many sessions have looped.
    pub(super) async fn note_loop(
        &self,
        principal: &Principal,
        session: &SessionId,
        session_generation: u32,
        refusal: &Refusal,
    ) {
        let settings = &principal.workspace.settings;
        let Some(limit) = settings.pauses.looped_sessions else {
            return;
        };
        // A session that was revived and loops again counts as another.
        let parts = [
            session.as_str().as_bytes(),
            &session_generation.to_be_bytes(),
        ];
        let session = Digest::of_parts(&parts).short();
        let report = self.report(principal, CallerEvent::Looped { session });
        let generation = report.generation;

        let verdict = self
            .cluster
            .note_caller(report, settings.loops.cluster_timeout)
            .await;
        if let CallerVerdict::Noted { count } = verdict
            && count >= limit
        {
            let reason = format!(
                "Sessions that looped within an hour: {count}. The last: {}",
                refusal.message
            );
            self.pause(principal, generation, reason).await;
        }
    }

    /// Tells the history how a local call has ended. It may have been admitted on another gateway.
    pub async fn finish_local(&self, principal: &Principal, call: &Call, outcome: Outcome) {
        if let Some(entry) = self.entry(principal, call) {
            entry.finish(outcome).await;
        }
    }

    /// Pauses the caller on every gateway, and returns the refusal that its calls now get.
    async fn pause(&self, principal: &Principal, generation: u32, reason: String) -> Refusal {
        let workspace = &principal.workspace;
        let pause = AutoKill::pausing(
            workspace.id.to_string(),
            &principal.name,
            generation,
            reason,
            self.gateway_name.clone(),
        );
        let refusal = Refusal::key_paused(&principal.name).explained_by(&pause.kill());
        let is_new = self.containment.auto_kill(pause.clone());
        if is_new {
            self.link.poll_now.notify_one();
            self.cluster
                .kill(pause, workspace.settings.loops.cluster_timeout)
                .await;
        }
        refusal
    }

    fn report(&self, principal: &Principal, event: CallerEvent) -> CallerReport {
        CallerReport {
            workspace_id: principal.workspace.id.clone(),
            caller: principal.pause_id.clone(),
            generation: self.containment.generation_of(principal),
            now_ms: self.containment.clock.now().timestamp_millis(),
            event,
        }
    }
}

impl CallerEntry {
    /// Takes a call that was refused out of its caller's rate.
    pub(super) async fn withdraw(mut self: Box<Self>) {
        if self.is_counted {
            self.report.event = CallerEvent::WasRefused;
            self.cluster
                .note_caller(self.report, self.cluster_timeout)
                .await;
        }
    }

    /// Tells the history how the call has ended. Only the tool's own answer says anything about it.
    pub(super) async fn finish(mut self: Box<Self>, outcome: Outcome) {
        let is_error = match outcome {
            Outcome::Success => false,
            Outcome::Error => true,
            Outcome::NotSent => return self.withdraw().await,
            Outcome::Unknown => return,
        };
        if self.failure_limit.is_some() {
            self.report.event = CallerEvent::WasAnswered {
                tool: self.tool,
                is_error,
            };
            self.cluster
                .note_caller(self.report, self.cluster_timeout)
                .await;
        }
    }
}

/// Local calls are left out, as they are of every budget.
fn rate_limit(principal: &Principal, call: &Call) -> Option<u32> {
    let limit = principal.budget.cap(Meter::KeyCallsPerMinute)?;
    (call.plane != Plane::Local).then_some(limit as u32)
}

/// The rule holds wherever the loop rules are enforced.
fn failure_limit(principal: &Principal, call: &Call) -> Option<u32> {
    let settings = &principal.workspace.settings;
    let limit = settings.pauses.failure_limit(call)?;
    let is_enforced = match call.plane {
        Plane::Local => settings.loops.enabled && settings.local_mode == LocalMode::Enforce,
        Plane::Mcp => settings.loops.enabled,
        Plane::A2a | Plane::Llm => true,
    };
    let is_polled = call
        .tool_names()
        .any(|name| settings.matching.is_polling_tool(name));
    (is_enforced && !settings.observes_loops && !is_polled).then_some(limit)
}

fn over_rate(principal: &Principal, call: &Call, retry_after_seconds: u32) -> Refusal {
    let meter = Meter::KeyCallsPerMinute;
    let limit = principal.budget.cap(meter).unwrap_or_default();
    let overrun = Overrun::new(meter, limit, Some(limit), call.received_at);
    Refusal {
        retry: Retry {
            is_safe: true,
            after_seconds: Some(retry_after_seconds),
        },
        overrun: Some(Box::new(overrun)),
        ..Cause::KeyRate.saying(format_args!(
            "`{}` is {limit} for '{}', which has made as many calls in the last minute",
            meter.setting(),
            principal.name
        ))
    }
}
