//! Puts a call that may have used up a grant on record, even if its caller just leaves.

use std::sync::Arc;

use arrestor_rules::call::Call;
use arrestor_rules::refusal::Cause;
use uuid::Uuid;

use crate::audit::Recorder;
use crate::auth::Principal;

/// If it is dropped while it is armed, it records the call as cancelled.
pub struct ClaimGuard<'a> {
    recorder: &'a Recorder,
    armed_for: Option<Box<Claimant>>,
}

struct Claimant {
    principal: Arc<Principal>,
    call: Call,
    approval_id: Uuid,
}

impl<'a> ClaimGuard<'a> {
    pub fn new(recorder: &'a Recorder) -> Self {
        Self {
            recorder,
            armed_for: None,
        }
    }

    /// Call it before the claim is sent, since that may commit when nobody awaits it any more.
    pub fn arm(&mut self, principal: &Arc<Principal>, call: &Call, approval_id: Uuid) {
        self.armed_for = Some(Box::new(Claimant {
            principal: principal.clone(),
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
            let claimed = Some(claimant.approval_id);
            self.recorder.refused_after_claim(
                &claimant.principal,
                &claimant.call,
                refusal,
                claimed,
            );
        }
    }
}
