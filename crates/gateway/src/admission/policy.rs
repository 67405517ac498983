//! Applies the delegation guard and the workspace's policies.

use arrestor_rules::Time;
use arrestor_rules::call::Call;
use arrestor_rules::policy::{Facts, Ruling};
use arrestor_rules::refusal::Refusal;

use super::{Content, local};
use crate::audit::Recorder;
use crate::auth::Principal;

/// Refuses a call that is denied. For one that a policy holds, returns that rule in words.
pub fn apply(
    recorder: &Recorder,
    principal: &Principal,
    call: &Call,
    content: &Content,
) -> Result<Option<String>, Refusal> {
    if let Some(hop) = &call.hop {
        let max_depth = principal.workspace.settings.max_delegation_depth;
        hop.chain.guard(&call.target, max_depth)?;
    }
    if call.flaw().is_some() {
        return local::check_readable(principal, call).map(|()| None);
    }
    let ruling = judge(principal, call, content, call.received_at);
    for reason in &ruling.observed {
        recorder.policy_observed(principal, call, reason);
    }
    match ruling.denial {
        Some(denial) => Err(denial),
        None => Ok(ruling.hold),
    }
}

pub fn judge(principal: &Principal, call: &Call, content: &Content, now: Time) -> Ruling {
    let last_delegator = call.hop.as_ref().and_then(|hop| hop.chain.agents.last());
    let calling_agent = last_delegator.or(principal.agent.as_ref());
    let facts = Facts {
        call,
        key_name: &principal.name,
        claims: principal.token.as_ref().map(|token| &*token.claims),
        caller: calling_agent.map_or("", |id| id),
        arguments: content.arguments,
        now,
    };
    principal
        .workspace
        .policy
        .judge_parsed(facts, content.parsed_arguments)
}
