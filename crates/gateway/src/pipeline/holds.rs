//! The calls that this gateway holds, and the one question a second that it asks about them all.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_wire::{self as wire, CancelRequest, Hold};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::MissedTickBehavior;
use tonic::{Response, Status};
use uuid::Uuid;

use super::Proposal;
use crate::Shared;
use crate::link::{self, Client};
use crate::snapshot::Caller;

/// A burst of new holds queues here, where waiting cannot be mistaken for an outage.
const RPCS_PER_LANE: usize = 8;
/// For all workspaces together. It is several lanes wide, so that a stuck lane leaves room for the others.
const CHANGE_RPCS: usize = 4 * RPCS_PER_LANE;
/// What a held call takes beside its body: its connection's buffers, and its task.
const OVERHEAD_BYTES: usize = 16 << 10;

pub struct Holds {
    waiters: Mutex<HashMap<Uuid, Waiter>>,
    max_bytes: usize,
    bytes_by_key: Mutex<HashMap<Digest, usize>>,
    /// A join decides whether a call waits or takes the default action. No other RPC may delay or fail one.
    pub(super) joins: Lane,
    /// By workspace id. A change may wait for its workspace's lock, which must not hold up or fail another's.
    change_lanes: Mutex<HashMap<Arc<str>, Weak<Lane>>>,
    change_turns: Arc<Semaphore>,
}

pub struct Lane {
    turns: Semaphore,
    /// Turns that this lane shares with others. An RPC needs one of these as well.
    shared_turns: Option<Arc<Semaphore>>,
    failures: AtomicU64,
}

struct Waiter {
    cancel_handle: Option<Digest>,
    approval_id: Option<String>,
    news: watch::Sender<News>,
}

#[derive(Clone, Default)]
pub struct News {
    pub cancelled: bool,
    pub hold: Option<Hold>,
}

/// A call's place among the holds. It is given up when the caller leaves.
pub struct Ticket<'a> {
    holds: &'a Holds,
    call_id: Uuid,
    key: Digest,
    bytes: usize,
    pub news: watch::Receiver<News>,
}

impl Lane {
    fn new(shared_turns: Option<Arc<Semaphore>>) -> Self {
        Self {
            turns: Semaphore::new(RPCS_PER_LANE),
            shared_turns,
            failures: AtomicU64::new(0),
        }
    }
}

impl Holds {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            waiters: Mutex::default(),
            max_bytes,
            bytes_by_key: Mutex::default(),
            joins: Lane::new(None),
            change_lanes: Mutex::default(),
            change_turns: Arc::new(Semaphore::new(CHANGE_RPCS)),
        }
    }

    /// The lane for the RPCs that change an approval of this caller's workspace. It lasts while it is in use.
    pub(super) fn change_lane(&self, caller: &Caller) -> Arc<Lane> {
        let mut lanes = self.change_lanes.lock();
        lanes.retain(|_, lane| lane.strong_count() > 0);
        if let Some(lane) = lanes.get(&caller.workspace.id).and_then(Weak::upgrade) {
            return lane;
        }
        let lane = Arc::new(Lane::new(Some(self.change_turns.clone())));
        lanes.insert(caller.workspace.id.clone(), Arc::downgrade(&lane));
        lane
    }

    pub fn count(&self) -> usize {
        self.waiters.lock().len()
    }

    pub(super) fn enter(&self, key: Digest, proposal: &Proposal) -> Result<Ticket<'_>, Refusal> {
        let (call_id, bytes) = (proposal.call.id, proposal.size + OVERHEAD_BYTES);
        let mut by_key = self.bytes_by_key.lock();
        let (own, all) = (
            by_key.get(&key).unwrap_or(&0) + bytes,
            by_key.values().sum::<usize>() + bytes,
        );
        if own > self.max_bytes / 2 || all > self.max_bytes {
            return Err(Cause::TooManyApprovals.saying(
                "This gateway has no room to hold another call for approval (--max-held-size)",
            ));
        }
        by_key.insert(key, own);
        drop(by_key);
        let (sender, news) = watch::channel(News::default());
        let waiter = Waiter {
            cancel_handle: (proposal.cancel_handle)(),
            approval_id: None,
            news: sender,
        };
        self.waiters.lock().insert(call_id, waiter);
        Ok(Ticket {
            holds: self,
            call_id,
            key,
            bytes,
            news,
        })
    }
}

/// Ends the wait of a held call, on whichever gateway. Its approval stays open for a retry.
pub async fn cancel_hold(shared: &Shared, caller: &Caller, handle: Digest) {
    for waiter in shared
        .holds
        .waiters
        .lock()
        .values()
        .filter(|waiter| waiter.cancel_handle == Some(handle))
    {
        waiter.news.send_modify(|news| news.cancelled = true);
    }
    if caller.workspace.settings.approval.holds_tools() || !caller.workspace.policy.is_empty() {
        let request = &CancelRequest {
            cancel_handle: handle.0.to_vec(),
        };
        ask(
            shared,
            &shared.holds.change_lane(caller),
            |mut client| async move { client.cancel_hold(request.clone()).await },
        )
        .await;
    }
}

impl Ticket<'_> {
    pub fn follow(&self, approval_id: &str) {
        if let Some(waiter) = self.holds.waiters.lock().get_mut(&self.call_id) {
            waiter.approval_id = Some(approval_id.to_owned());
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.holds.waiters.lock().remove(&self.call_id);
        if let Entry::Occupied(mut held) = self.holds.bytes_by_key.lock().entry(self.key) {
            *held.get_mut() -= self.bytes;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }
}

/// Makes one RPC about one approval. `None` means that Flightdeck is unavailable.
pub(super) async fn ask<T, F>(shared: &Shared, lane: &Lane, rpc: impl Fn(Client) -> F) -> Option<T>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    let Lane {
        turns,
        shared_turns,
        failures,
    } = lane;
    let failures_before = failures.load(Ordering::Relaxed);
    let _turn = turns.acquire().await;
    let _shared_turn = match shared_turns {
        Some(shared_turns) => Some(shared_turns.acquire().await),
        None => None,
    };
    // Those who queued behind a failure do not each wait out the timeout.
    if failures.load(Ordering::Relaxed) != failures_before {
        return None;
    }
    // Boxed, so that a held call does not keep the space for an RPC all the while that it waits.
    let answer = Box::pin(shared.link.ask(link::TIMEOUT, rpc))
        .await
        .inspect_err(|error| {
            failures.fetch_add(1, Ordering::Relaxed);
            tracing::debug!("approvals are unavailable: {error:#}");
        });
    answer.ok()
}

pub async fn ask_about_holds(shared: Arc<Shared>) {
    let mut ticks = tokio::time::interval(Duration::from_secs(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let question = |(call_id, waiter): (&Uuid, &Waiter)| {
            Some(Hold {
                approval_id: waiter.approval_id.clone()?,
                call_id: call_id.to_string(),
                ..Hold::default()
            })
        };
        let asked = &wire::Holds {
            holds: shared
                .holds
                .waiters
                .lock()
                .iter()
                .filter_map(question)
                .collect(),
        };
        if asked.holds.is_empty() {
            continue;
        }
        let answer = shared.link.ask(link::TIMEOUT, |mut client| async move {
            client.check_holds(asked.clone()).await
        });
        // During an outage the calls wait on, each until its own expiry.
        let answered = answer.await.unwrap_or_default().holds;
        let waiters = shared.holds.waiters.lock();
        for hold in answered {
            if let Some(waiter) = hold
                .call_id
                .parse()
                .ok()
                .and_then(|call_id| waiters.get(&call_id))
            {
                waiter.news.send_modify(|news| news.hold = Some(hold));
            }
        }
    }
}
