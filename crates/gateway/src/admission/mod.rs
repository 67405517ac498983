//! Decides whether a call may go. Every plane asks [`Controls::admit`], and nothing else decides.

mod approval;
mod auto_kills;
mod budget;
mod callers;
mod clearance;
mod content;
pub mod extras;
mod gate;
mod local;
mod loops;
mod policy;
mod proposal;
mod round;
mod totals;

use std::sync::Arc;

pub use approval::{Approvals, HoldNotice};
use approval::{ClaimGuard, HeldCall};
use arrestor_rules::call::{Call, Plane};
use arrestor_rules::refusal::Refusal;
pub use auto_kills::AutoKills;
pub use budget::Budgets;
pub use callers::Callers;
pub use clearance::Clearance;
pub use content::{Inspector, Side};
pub use gate::Gate;
pub use local::LocalApproval;
use loops::LoopEntry;
pub use loops::Loops;
use policy::ApprovalNeed;
pub use proposal::{Content, OutputRange, Proposal};
pub use round::Round;

use crate::audit::Recorder;
use crate::auth::Principal;
use crate::link::Link;

/// The controls that judge calls. Each holds only what it needs.
pub struct Controls {
    pub gate: Gate,
    pub link: Arc<Link>,
    pub recorder: Arc<Recorder>,
    pub callers: Callers,
    pub loops: Loops,
    pub approvals: Approvals,
    pub budgets: Budgets,
}

impl Controls {
    /// Yields a clearance, or a refusal that is on record.
    ///
    /// Nothing may be awaited between this and the permit, which records the call's intent.
    /// Otherwise a caller who leaves just then would have used a grant without a record.
    pub async fn admit(
        &self,
        principal: Arc<Principal>,
        proposal: Proposal<'_>,
    ) -> Result<Box<Clearance>, Refusal> {
        let (mut clearance, content) = Clearance::draft(principal, proposal);
        let mut claim_guard = ClaimGuard::new(&self.recorder);
        let judged = self.judge(&mut clearance, &content, &mut claim_guard).await;
        let claimed = claim_guard.disarm();
        let Err(refusal) = judged else {
            clearance.capture_arguments(&content);
            return Ok(clearance);
        };

        let refusal = self.recorder.refused_with_arguments(
            &clearance.principal,
            &clearance.call,
            refusal,
            claimed,
            content.arguments,
        );
        if let Some(entry) = clearance.caller_entry.take() {
            Box::pin(entry.withdraw()).await;
        }
        drop(clearance);
        Box::pin(self.finish_writing()).await;
        Err(refusal)
    }

    /// The boxed futures are large, and most calls never reach them.
    async fn judge(
        &self,
        clearance: &mut Clearance,
        content: &Content<'_>,
        claim_guard: &mut ClaimGuard<'_>,
    ) -> Result<(), Refusal> {
        // 1. Stops: a revoked key, a disabled workspace, a pause, a kill or a stale list.
        let generation = self
            .gate
            .screen_call(&clearance.principal, &clearance.call)?;

        // 2. Policy, which sees the arguments as they were sent.
        let ruling = policy::apply(
            &self.recorder,
            &clearance.principal,
            &clearance.call,
            content,
        )?;

        // 3. Content rules. From here on, the call's digest is that of what will be sent. A local
        //    call has passed them as part of its model's answer.
        let is_local = clearance.call.plane == Plane::Local;
        if !is_local {
            content::inspect_request(&self.recorder, clearance, content)?;
        }
        clearance.note_compared_digest(content);

        // 4. The caller's rate. It comes before the loop rules, so that trying again is no loop, and
        //    before a hold, so that it never uses up a grant.
        if let Some(mut entry) = self.callers.entry(&clearance.principal, &clearance.call) {
            Box::pin(
                self.callers
                    .count(&clearance.principal, &clearance.call, &mut entry),
            )
            .await?;
            clearance.caller_entry = Some(entry);
        }

        // 5. Loops and approval. A further round of an admitted call has passed both already. An
        //    MCP call may have been approved as the local call that asked for it.
        let need = ApprovalNeed::of(&clearance.principal, &clearance.call, ruling);
        let is_further_round = content.continues.is_some()
            && Box::pin(round::claim(
                &self.approvals,
                clearance,
                content,
                need.as_ref(),
                claim_guard,
            ))
            .await;
        let has_local_approval = !is_further_round
            && content.local_approval.is_some()
            && Box::pin(local::claim(
                &self.approvals,
                clearance,
                content,
                need.as_ref(),
                claim_guard,
            ))
            .await;
        if is_further_round {
            clearance.loop_entry = self.loops.entry(&clearance.principal, &clearance.call);
        } else if !has_local_approval && let Some(need) = need {
            Box::pin(self.hold(clearance, content, need, generation, claim_guard)).await?;
        } else {
            clearance.loop_entry = self.count_for_loops(clearance, generation).await?;
        }

        // 6. Budgets. They come last, so that a call reserves nothing while it waits.
        if !is_local && Budgets::has_caps(&clearance.principal) {
            let reserve = self
                .budgets
                .reserve(&clearance.principal, &clearance.call, content);
            clearance.reservation = Box::pin(reserve).await?;
        }

        // 7. The audit. A disk that refused the last write gets another try, for the intent's sake.
        if self.recorder.spool.is_stuck() {
            Box::pin(self.recorder.spool.catch_up()).await;
        }
        Ok(())
    }

    /// Applies the session's loop rules, and then those that pause its caller.
    async fn count_for_loops(
        &self,
        clearance: &Clearance,
        generation: u32,
    ) -> Result<Option<LoopEntry>, Refusal> {
        let Clearance {
            principal, call, ..
        } = clearance;
        let counted = self.loops.count(principal, call, generation).await;
        match (&counted, &call.session, &clearance.caller_entry) {
            (Err(refusal), Some(session), _) if loops::is_runaway(call, refusal) => {
                Box::pin(
                    self.callers
                        .note_loop(principal, session, generation, refusal),
                )
                .await;
            }
            (Ok(_), _, Some(entry)) => self.callers.check_failures(principal, call, entry).await?,
            _ => {}
        }
        counted
    }

    /// Holds a call until it is released.
    async fn hold(
        &self,
        clearance: &mut Clearance,
        content: &Content<'_>,
        need: ApprovalNeed,
        generation: u32,
        claim_guard: &mut ClaimGuard<'_>,
    ) -> Result<(), Refusal> {
        // The call may wait for days, so it makes room for those that are passing through.
        clearance.memory = self
            .approvals
            .make_room(&clearance.principal, content.size)?
            .into();
        let held = HeldCall::new(&self.approvals, &self.gate, clearance, content, need);

        // A retry that joins its approval is no loop.
        let joined = Box::pin(held.join()).await;
        let loop_entry = if joined.may_be_retry() {
            self.loops.entry(&clearance.principal, &clearance.call)
        } else {
            Box::pin(self.count_for_loops(clearance, generation)).await?
        };

        let (principal, approval) = held.wait(joined, claim_guard).await?;
        clearance.principal = principal;
        clearance.approval = Some(approval);
        clearance.loop_entry = loop_entry;
        Ok(())
    }

    /// Refuses, on the record, a request of a stopped caller or session that is no governed call.
    pub async fn screen_on_record(
        &self,
        principal: &Principal,
        call: &Call,
    ) -> Result<(), Refusal> {
        match self
            .gate
            .screen(principal, call.session.as_ref(), call.received_at)
        {
            Ok(_generation) => Ok(()),
            Err(refusal) => {
                let refusal = self.recorder.refused(principal, call, refusal);
                Box::pin(self.finish_writing()).await;
                Err(refusal)
            }
        }
    }

    /// Waits until a refusal, and any auto-kill that came with it, would survive a crash. It gives up
    /// on a disk that hangs.
    pub async fn finish_writing(&self) {
        self.gate.containment.write_changes_aside().await;
        self.recorder.spool.catch_up().await;
    }
}
