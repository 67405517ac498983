//! Holds calls until a person, a timeout or an outage decides on them.
//!
//! `machine.rs` has the rules for one wait, and `held_call.rs` carries them out.

mod claim_guard;
mod held_call;
mod machine;
mod outage_note;
mod service;
mod waiters;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::Time;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use chrono::SecondsFormat;
pub(super) use claim_guard::ClaimGuard;
pub(super) use held_call::HeldCall;
use service::ApprovalService;
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use waiters::Waiters;

use crate::auth::Principal;
use crate::limits::{Lease, Pool, Share};
use crate::link::Link;
use crate::metrics::Metrics;
use crate::notes::Notes;

/// What a held call takes beside its body: its connection's buffers, and its task.
const OVERHEAD_BYTES: usize = 16 << 10;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// All the calls that this gateway holds.
pub struct Approvals {
    pub(super) service: ApprovalService,
    pub(super) notes: Notes,
    waiters: Waiters,
    memory: Arc<Pool>,
    metrics: Arc<Metrics>,
    stopping: CancellationToken,
}

/// What the caller of a held call is told.
#[derive(Clone, Copy)]
pub struct HoldNotice {
    approval_id: Uuid,
    expires_at: Time,
}

impl fmt::Display for HoldNotice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let expires_at = self.expires_at.to_rfc3339_opts(SecondsFormat::Secs, true);
        write!(
            f,
            "Waiting for approval {}, which expires at {expires_at}",
            self.approval_id
        )
    }
}

impl Approvals {
    pub fn new(
        link: Arc<Link>,
        notes: Notes,
        max_held_bytes: usize,
        metrics: Arc<Metrics>,
        stopping: CancellationToken,
    ) -> Self {
        Self {
            service: ApprovalService::new(link),
            notes,
            waiters: Waiters::default(),
            memory: Pool::new(max_held_bytes, Share::AtMost(max_held_bytes / 2)),
            metrics,
            stopping,
        }
    }

    pub fn held_count(&self) -> usize {
        self.waiters.count()
    }

    /// Takes the memory in which a call of this size can wait.
    pub(super) fn make_room(&self, principal: &Principal, size: usize) -> Result<Lease, Refusal> {
        let message =
            "This gateway has no room to hold another call for approval (--max-held-size)";
        let lease = self.memory.try_lease(principal.id, size + OVERHEAD_BYTES);
        lease.ok_or_else(|| Cause::TooManyApprovals.saying(message))
    }

    /// Makes `room` cover this much of an answer whose tool calls are kept back.
    pub fn grow_room(
        &self,
        room: &mut Option<Lease>,
        principal: &Principal,
        size: usize,
    ) -> Result<(), Refusal> {
        let lease = room.get_or_insert_with(|| self.memory.empty_lease(principal.id));
        if lease.try_grow_to(size) {
            return Ok(());
        }
        Err(Refusal::busy(
            "This gateway has no room to keep this answer's tool calls for judging (--max-held-size)",
        ))
    }

    /// Ends the wait of a held call, on whichever gateway. Its approval stays open for a retry.
    pub async fn cancel(&self, principal: &Principal, cancel_handle: Digest) {
        self.waiters.cancel(cancel_handle);
        let workspace = &principal.workspace;
        let may_hold_calls =
            workspace.settings.approval.holds_tools() || !workspace.policy.is_empty();
        if may_hold_calls {
            self.service.cancel(workspace, cancel_handle).await;
        }
    }

    /// Asks Flightdeck about all held calls at once, every second, for as long as the gateway runs.
    pub async fn follow_decisions(&self) {
        let mut ticks = tokio::time::interval(CHECK_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let holds = self.waiters.holds_to_check();
            if !holds.is_empty() {
                // During an outage nothing is reported, and each call waits on until its expiry.
                self.waiters.report(self.service.check(holds).await);
            }
        }
    }
}
