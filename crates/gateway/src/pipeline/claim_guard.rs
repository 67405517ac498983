//! Sees to it that a call which may have used up a grant is on record, even if its caller just leaves.

use std::sync::Arc;

use arrestor_rules::call::Call;
use arrestor_rules::refusal::Cause;
use uuid::Uuid;

use super::recorder;
use crate::Shared;
use crate::snapshot::Caller;

/// If it is dropped while it is armed, it records the call as cancelled.
pub struct ClaimGuard<'a> {
    shared: &'a Shared,
    armed_for: Option<Box<Claimant>>,
}

struct Claimant {
    caller: Arc<Caller>,
    call: Call,
    approval_id: Uuid,
}

impl<'a> ClaimGuard<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        Self {
            shared,
            armed_for: None,
        }
    }

    /// Call it before the claim is sent, since that may commit while nobody awaits its answer any more.
    pub fn arm(&mut self, caller: &Arc<Caller>, call: &Call, approval_id: Uuid) {
        self.armed_for = Some(Box::new(Claimant {
            caller: caller.clone(),
            call: call.clone(),
            approval_id,
        }));
    }

    /// Leaves the record to whoever calls this. Returns the approval, if a claim of one was sent.
    pub fn disarm(&mut self) -> Option<Uuid> {
        self.armed_for.take().map(|claimant| claimant.approval_id)
    }
}

impl Drop for ClaimGuard<'_> {
    fn drop(&mut self) {
        if let Some(claimant) = self.armed_for.take() {
            let refusal = Cause::Cancelled
                .saying("The caller left as its call was released, so it was not sent");
            let Claimant {
                caller,
                call,
                approval_id,
            } = *claimant;
            recorder::refused_after_claim(self.shared, &caller, &call, refusal, Some(approval_id));
        }
    }
}
