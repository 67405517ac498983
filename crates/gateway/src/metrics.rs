//! The gateway's Prometheus metrics.

use std::sync::atomic::AtomicU64;

use arrestor_net::metrics::{Counters, register, start_at_zero};
use arrestor_rules::audit::Outcome;
use arrestor_rules::call::Plane;
use arrestor_rules::loops::Detection;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::usage::Usage;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

/// A histogram of durations for each plane.
///
/// They are kept at hand, since a lookup by label costs more than the observation.
pub struct Durations([Histogram; Plane::ALL.len()]);

impl Durations {
    pub fn observe(&self, plane: Plane, seconds: f64) {
        self.0[plane as usize].observe(seconds);
    }
}

fn register_durations(registry: &mut Registry, name: &str, help: &str) -> Durations {
    const SECONDS: [f64; 14] = [
        0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.05, 0.25, 1., 2.5, 10., 30., 120., 600.,
    ];
    let family: Family<[(&str, &str); 1], Histogram> =
        Family::new_with_constructor(|| Histogram::new(SECONDS));
    registry.register(name, help, family.clone());
    Durations(Plane::ALL.map(|plane| family.get_or_create_owned(&[("plane", plane.name())])))
}

/// Every metric of the gateway. `declare` has their names and help texts.
pub struct Metrics {
    pub call_duration: Durations,
    pub governance_duration: Durations,
    pub model_cost: Counter<f64, AtomicU64>,
    /// This gauge and the next seven are set at each scrape.
    pub clock_skew: Gauge<f64, AtomicU64>,
    pub list_age: Gauge,
    pub spool_bytes: Gauge,
    pub spool_capacity: Gauge,
    pub held_calls: Gauge,
    pub cluster_healthy: Gauge,
    pub buffered_bytes: Gauge,
    pub open_connections: Gauge,
    pub calls: Counters<2>,
    pub untracked_calls: Counter,
    pub refusals: Counters<1>,
    pub loops: Counters<1>,
    pub hop_loops: Counters<1>,
    pub findings: Counters<2>,
    pub content_dropped: Counter,
    input_tokens: Counter,
    output_tokens: Counter,
    pub loops_observed: Counters<1>,
    pub loop_fallbacks: Counter,
    pub sessions_killed: Counters<1>,
    pub kills_enforced: Counters<2>,
    pub approvals_requested: Counter,
    pub approvals_granted: Counter,
    pub approvals_denied: Counter,
    pub approvals_timed_out: Counter,
    pub list_failures: Family<[(&'static str, String); 2], Counter>,
    pub lists_refused: Counters<1>,
    pub configurations_refused: Counter,
}

impl Metrics {
    /// Registers every metric, and starts the known series of the counters at zero.
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::declare(registry);
        let plane_names = Plane::ALL.map(Plane::name);
        let planes = ("plane", &plane_names[..]);
        let sources = ("source", &["operator", "auto"][..]);
        start_at_zero(
            &metrics.calls,
            [
                planes,
                ("outcome", &["success", "error", "not_sent", "unknown"]),
            ],
        );
        start_at_zero(&metrics.kills_enforced, [planes, sources]);
        start_at_zero(&metrics.sessions_killed, [("source", &["auto"])]);
        for loops in [&metrics.loops, &metrics.loops_observed] {
            start_at_zero(loops, [("loop_type", &Detection::LOOP_TYPES)]);
        }
        let hop_loop_types = ["repetition", "cycle", "rate"];
        start_at_zero(&metrics.hop_loops, [("loop_type", &hop_loop_types)]);
        let mut codes: Vec<&str> = Vec::new();
        for plane in Plane::ALL {
            codes.extend(Cause::ALL.iter().map(|cause| cause.code_on(plane)));
        }
        start_at_zero(&metrics.refusals, [("code", &codes)]);
        start_at_zero(
            &metrics.findings,
            [
                ("rule", &["pii", "guardrail"]),
                ("action", &["log", "block", "redact"]),
            ],
        );
        start_at_zero(
            &metrics.lists_refused,
            [("reason", &["untrusted", "foreign", "replayed", "older"])],
        );
        metrics
    }

    /// Counts a refusal that a caller was answered with.
    pub fn count_refusal(&self, refusal: &Refusal, plane: Plane) {
        let code = refusal.cause.code_on(plane);
        self.refusals.get_or_create(&[("code", code)]).inc();
    }

    /// Counts an admitted call that has ended.
    pub fn count_call(&self, plane: Plane, outcome: Outcome, usage: Option<Usage>) {
        self.calls
            .get_or_create(&[("plane", plane.name()), ("outcome", outcome.name())])
            .inc();
        let Some(usage) = usage else {
            return;
        };
        self.input_tokens.inc_by(usage.input_tokens);
        self.output_tokens.inc_by(usage.output_tokens);
        if let Some(cost) = usage.cost_usd {
            self.model_cost.inc_by(cost.dollars());
        }
    }

    fn declare(registry: &mut Registry) -> Self {
        let tokens: Counters<1> =
            register(registry, "arrestor_model_tokens", "Tokens of model calls");
        Self {
            call_duration: register_durations(
                registry,
                "arrestor_call_duration_seconds",
                "From a call's arrival to its result",
            ),
            governance_duration: register_durations(
                registry,
                "arrestor_governance_duration_seconds",
                "From the arrival of a call that is not held to its permit",
            ),
            model_cost: register(
                registry,
                "arrestor_model_cost_usd",
                "Cost of the model calls that have a price",
            ),
            clock_skew: register(
                registry,
                "arrestor_clock_skew_seconds",
                "How far this machine's clock is ahead of the database's",
            ),
            list_age: register(
                registry,
                "arrestor_revocation_list_age_seconds",
                "Time since Flightdeck last confirmed the list",
            ),
            spool_bytes: register(
                registry,
                "arrestor_spool_bytes",
                "Audit events that Flightdeck has not stored",
            ),
            spool_capacity: register(
                registry,
                "arrestor_spool_capacity_bytes",
                "The spool's stated size",
            ),
            held_calls: register(
                registry,
                "arrestor_held_calls",
                "Calls that wait for a person",
            ),
            buffered_bytes: register(
                registry,
                "arrestor_buffered_bytes",
                "Memory taken by large requests and replies",
            ),
            open_connections: register(
                registry,
                "arrestor_open_connections",
                "Connections from callers",
            ),
            cluster_healthy: register(
                registry,
                "arrestor_cluster_healthy",
                "0 while this gateway cannot reach its shared state",
            ),
            calls: register(
                registry,
                "arrestor_calls",
                "Admitted calls, by plane and outcome",
            ),
            untracked_calls: register(
                registry,
                "arrestor_untracked_calls",
                "Calls that named no session",
            ),
            refusals: register(
                registry,
                "arrestor_refusals",
                "Errors that this gateway answered with, by code",
            ),
            loops: register(
                registry,
                "mcp_agent_loop_detected",
                "Calls refused by loop detection",
            ),
            hop_loops: register(
                registry,
                "arrestor_a2a_loop_detected",
                "Hops refused by loop detection",
            ),
            findings: register(
                registry,
                "arrestor_content_findings",
                "Requests and responses that a content rule matched",
            ),
            content_dropped: register(
                registry,
                "arrestor_captured_content_dropped",
                "Arguments and results that were to be captured, and were not",
            ),
            input_tokens: tokens.get_or_create_owned(&[("type", "input")]),
            output_tokens: tokens.get_or_create_owned(&[("type", "output")]),
            loops_observed: register(
                registry,
                "arrestor_loops_observed",
                "Calls that `mode: enforce` would have refused",
            ),
            loop_fallbacks: register(
                registry,
                "dvara_loop_detector_fallback",
                "Calls judged on this gateway's own history",
            ),
            sessions_killed: register(
                registry,
                "mcp_agent_sessions_killed",
                "Sessions killed by this process",
            ),
            kills_enforced: register(
                registry,
                "dvara_session_kill_enforced",
                "Calls refused because their session is killed",
            ),
            approvals_requested: register(registry, "mcp_approval_requests", "Approvals opened"),
            approvals_granted: register(
                registry,
                "mcp_approval_granted",
                "Held calls released by a person",
            ),
            approvals_denied: register(
                registry,
                "mcp_approval_denied",
                "Held calls denied by a person",
            ),
            approvals_timed_out: register(
                registry,
                "mcp_approval_timeout",
                "Held calls on which nobody decided",
            ),
            list_failures: register(
                registry,
                "arrestor_tool_list_failures",
                "Listings on /mcp that lacked a server",
            ),
            lists_refused: register(
                registry,
                "arrestor_revocation_lists_refused",
                "Revocation lists refused, by reason",
            ),
            configurations_refused: register(
                registry,
                "arrestor_configurations_refused",
                "Configurations refused, whole or in part",
            ),
        }
    }
}
