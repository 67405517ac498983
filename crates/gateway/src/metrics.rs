use arrestor_net::metrics::{Counters, register};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

pub struct Metrics {
    pub calls: Counters<2>,
    pub untracked_calls: Counter,
    pub refusals: Counters<1>,
    pub loops: Counters<1>,
    pub hop_loops: Counters<1>,
    pub findings: Counters<2>,
    pub tokens: Counters<1>,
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
    pub fn register(r: &mut Registry) -> Self {
        Self {
            calls: register(r, "arrestor_calls", "Admitted calls, by plane and outcome"),
            untracked_calls: register(r, "arrestor_untracked_calls", "Calls that named no session"),
            refusals: register(r, "arrestor_refusals", "Errors that this gateway answered with, by code"),
            loops: register(r, "mcp_agent_loop_detected", "Calls refused by loop detection"),
            hop_loops: register(r, "arrestor_a2a_loop_detected", "Hops refused by loop detection"),
            findings: register(
                r,
                "arrestor_content_findings",
                "Requests and responses that a content rule matched",
            ),
            tokens: register(r, "arrestor_model_tokens", "Tokens of model calls"),
            loops_observed: register(
                r,
                "arrestor_loops_observed",
                "Calls that `mode: enforce` would have refused",
            ),
            loop_fallbacks: register(
                r,
                "dvara_loop_detector_fallback",
                "Calls judged on this gateway's own history",
            ),
            sessions_killed: register(r, "mcp_agent_sessions_killed", "Sessions killed by this process"),
            kills_enforced: register(
                r,
                "dvara_session_kill_enforced",
                "Calls refused because their session is killed",
            ),
            approvals_requested: register(r, "mcp_approval_requests", "Approvals opened"),
            approvals_granted: register(r, "mcp_approval_granted", "Held calls released by a person"),
            approvals_denied: register(r, "mcp_approval_denied", "Held calls denied by a person"),
            approvals_timed_out: register(r, "mcp_approval_timeout", "Held calls on which nobody decided"),
            list_failures: register(
                r,
                "arrestor_tool_list_failures",
                "Listings on /mcp that lacked a server",
            ),
            lists_refused: register(
                r,
                "arrestor_revocation_lists_refused",
                "Revocation lists refused, by reason",
            ),
            configurations_refused: register(r, "arrestor_configurations_refused", "Configurations refused"),
        }
    }
}
