//! What admission does for local calls alone, and for the MCP calls that carry them out.

use std::sync::Arc;

use arrestor_rules::audit::Release;
use arrestor_rules::call::Call;
use arrestor_rules::refusal::Refusal;
use uuid::Uuid;

use super::approval::{Approvals, ClaimGuard};
use super::clearance::Approval;
use super::extras::Extras;
use super::policy::ApprovalNeed;
use super::{Clearance, Content, Controls, Proposal, policy, round};
use crate::auth::Principal;

/// The approval that a local call has used, which its MCP call may use too.
#[derive(Clone, Copy)]
pub struct LocalApproval {
    pub approval_id: Uuid,
    pub local_call_id: Uuid,
}

impl Controls {
    /// Records what the rules would do to a local call, and lets it go whatever they say.
    pub async fn observe(
        &self,
        principal: Arc<Principal>,
        proposal: Proposal<'_>,
    ) -> Box<Clearance> {
        let (mut clearance, content) = Clearance::draft(principal, proposal);
        clearance.note_compared_digest(&content);
        clearance.capture_arguments(&content);
        let principal = &clearance.principal;
        let call = &clearance.call;

        if call.flaw().is_some() {
            if let Err(refusal) = check_readable(principal, call) {
                self.recorder
                    .policy_observed(principal, call, &refusal.message);
            }
        } else {
            let ruling = policy::judge(principal, call, &content, call.received_at);
            let setting = principal.workspace.settings.approval.matching(call);
            let verdict = match (ruling.denial, setting) {
                (Some(denial), _) => Some(denial.message),
                (None, Some(setting)) => Some(format!("The call needs approval under {setting}")),
                (None, None) => ruling.hold,
            };
            for reason in ruling.observed.iter().chain(&verdict) {
                self.recorder.policy_observed(principal, call, reason);
            }
        }

        if let Ok(generation) = self.gate.screen_call(principal, call) {
            let counted = self.loops.count(principal, call, generation).await;
            clearance.loop_entry = counted.unwrap_or_default();
        }
        clearance
    }
}

/// Refuses a call whose arguments cannot be judged, if any rule could have applied to it.
pub(super) fn check_readable(principal: &Principal, call: &Call) -> Result<(), Refusal> {
    let Some(flaw) = call.flaw() else {
        return Ok(());
    };
    let workspace = &principal.workspace;
    if workspace.policy.could_stop(call) || workspace.settings.approval.matching(call).is_some() {
        return Err(flaw.cause.saying(format_args!(
            "The arguments for {} {}, so the rules cannot judge the call",
            call.label(),
            flaw.message
        )));
    }
    Ok(())
}

/// Lets an MCP call use the approval of the local call that asked for it, once.
///
/// If that fails, the call is judged as any other.
pub(super) async fn claim(
    approvals: &Approvals,
    clearance: &mut Clearance,
    content: &Content<'_>,
    need: Option<&ApprovalNeed>,
    claim_guard: &mut ClaimGuard<'_>,
) -> bool {
    let Some(local) = content.local_approval else {
        return false;
    };
    // The reviewer saw the tool and its arguments, so the call may send nothing beside those.
    if need.is_some() && clearance.extras_to_review(content).changes_binding() {
        return false;
    }
    let is_claimed = round::claim_in_database(
        approvals,
        clearance,
        local.approval_id,
        local.local_call_id,
        need,
        claim_guard,
    );
    if !is_claimed.await {
        return false;
    }
    clearance.approval = Some(Approval {
        released_by: Release::Continuation,
        id: Some(local.approval_id),
        extras: need.is_some().then(Extras::default),
    });
    true
}
