//! Applies the delegation guard and the workspace's policies.

use arrestor_rules::Time;
use arrestor_rules::call::Call;
use arrestor_rules::policy::{Facts, Ruling};
use arrestor_rules::quorum::Requirements;
use arrestor_rules::refusal::Refusal;

use super::{Content, local};
use crate::audit::Recorder;
use crate::auth::Principal;

/// Why a call must wait, and for whom.
pub struct ApprovalNeed {
    /// The rule that holds the call, in the words that a reviewer sees.
    pub rule: String,
    pub requirements: Requirements,
}

impl ApprovalNeed {
    /// Combines the setting and the policies that hold a call, if any do.
    pub fn of(principal: &Principal, call: &Call, ruling: Ruling) -> Option<Self> {
        let setting = principal.workspace.settings.approval.matching(call);
        let rule = if ruling.requirements.is_empty() {
            setting.or(ruling.hold)
        } else {
            ruling.hold
        };
        Some(Self {
            rule: rule?,
            requirements: ruling.requirements,
        })
    }

    /// The requirements as Flightdeck is sent them.
    pub fn requirements_to_send(&self) -> String {
        if self.requirements.is_empty() {
            return String::new();
        }
        self.requirements.to_json()
    }
}

/// Refuses a call that is denied, and returns what the policies say of any other.
pub fn apply(
    recorder: &Recorder,
    principal: &Principal,
    call: &Call,
    content: &Content,
) -> Result<Ruling, Refusal> {
    if let Some(hop) = &call.hop {
        let max_depth = principal.workspace.settings.max_delegation_depth;
        hop.chain.guard(&call.target, max_depth)?;
    }
    if call.flaw().is_some() {
        return local::check_readable(principal, call).map(|()| Ruling::default());
    }
    let ruling = judge(principal, call, content, call.received_at);
    for reason in &ruling.observed {
        recorder.policy_observed(principal, call, reason);
    }
    match ruling.denial {
        Some(denial) => Err(denial),
        None => Ok(ruling),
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
