//! Judges a caller across all its sessions: keeps it to its rate, and pauses it if it keeps looping.

use std::sync::Arc;

use arrestor_cluster::{CallerEvent, CallerReport, CallerVerdict, Cluster, Wait};
use arrestor_rules::audit::Outcome;
use arrestor_rules::budget::{Meter, Overrun};
use arrestor_rules::call::{Call, Plane, SessionId};
use arrestor_rules::digest::Digest;
use arrestor_rules::local::LocalMode;
use arrestor_rules::loops::PauseRules;
use arrestor_rules::refusal::{Cause, Refusal, Retry};
use arrestor_rules::revocations::AutoKill;
use http::StatusCode;

use super::AutoKills;
use crate::audit::CallResult;
use crate::auth::Principal;
use crate::clock::Clock;
use crate::containment::Containment;

pub struct Callers {
    pub cluster: Arc<Cluster>,
    pub containment: Arc<Containment>,
    pub auto_kills: Arc<AutoKills>,
}

/// A call's place in its caller's history.
pub(super) struct CallerEntry {
    cluster: Arc<Cluster>,
    wait: Wait,
    clock: Arc<Clock>,
    /// The report of the call. Later reports about it differ only in their event and time.
    report: CallerReport,
    tool: u64,
    /// Whether the call counts toward a rate.
    is_counted: bool,
    /// How often its tool may fail, if that rule applies.
    failure_limit: Option<u32>,
    /// How often its tool has failed lately.
    failures: u32,
}

/// What the end of a call says of its tool.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Succeeded,
    Failed,
    Undecided,
    NotSent,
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
            wait: Wait::patient(principal.workspace.settings.loops.cluster_timeout),
            clock: self.containment.clock.clone(),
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
        let counting = self.cluster.note_caller(entry.report.clone(), entry.wait);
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
            "Its calls to {} keep failing: {} or more have, and few or none have succeeded",
            call.label(),
            entry.failures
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
            .note_caller(report, Wait::patient(settings.loops.cluster_timeout))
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
    pub async fn finish_local(&self, principal: &Principal, call: &Call, result: &CallResult) {
        if let Some(entry) = self.entry(principal, call) {
            entry.finish(Ending::of(call, result, None)).await;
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
            self.auto_kills.gateway_name.clone(),
        );
        let refusal = Refusal::key_paused(&principal.name).explained_by(&pause.kill());
        self.auto_kills
            .publish(pause, workspace.settings.loops.cluster_timeout)
            .await;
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
            self.cluster.note_caller(self.report, self.wait).await;
        }
    }

    /// Tells the history how the call has ended.
    pub(super) async fn finish(mut self: Box<Self>, ending: Ending) {
        let is_error = match ending {
            Ending::Succeeded => false,
            Ending::Failed => true,
            Ending::Undecided => return,
            Ending::NotSent => return self.withdraw().await,
        };
        if self.failure_limit.is_some() {
            // The call may have been held for hours.
            self.report.now_ms = self.clock.now().timestamp_millis();
            self.report.event = CallerEvent::WasAnswered {
                tool: self.tool,
                is_error,
            };
            self.cluster.note_caller(self.report, self.wait).await;
        }
    }
}

impl Ending {
    pub(super) fn of(call: &Call, result: &CallResult, failure: Option<&Refusal>) -> Self {
        // The upstream has turned the call away, and has asked for it to come again later.
        let is_put_off = result.status == StatusCode::TOO_MANY_REQUESTS
            || failure.is_some_and(|refusal| refusal.retry.is_safe);
        // A round that asks for input has no result yet, and so no digest.
        let asks_for_input = call.plane == Plane::Mcp && result.digest.is_none();
        // Otherwise a stop or the caller itself has ended it.
        let is_upstreams_fault = result.status >= 500;
        match result.outcome {
            Outcome::NotSent => Self::NotSent,
            Outcome::Success if !asks_for_input => Self::Succeeded,
            Outcome::Error if !is_put_off => Self::Failed,
            Outcome::Unknown if is_upstreams_fault => Self::Failed,
            Outcome::Success | Outcome::Error | Outcome::Unknown => Self::Undecided,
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
