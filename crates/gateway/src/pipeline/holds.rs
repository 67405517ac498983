//! The calls that this gateway holds, and the one question a second that it asks about them all.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use arrestor_rules::digest::Digest;
use arrestor_wire::{self as wire, Hold};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::MissedTickBehavior;
use tonic::{Response, Status};
use uuid::Uuid;

use crate::Shared;
use crate::link::{self, Client};

/// A burst of new holds queues here, where waiting cannot be mistaken for an outage.
const CONCURRENT_RPCS: usize = 8;

#[derive(Default)]
pub struct Holds {
    waiters: Mutex<HashMap<Uuid, Waiter>>,
    /// A failed join means an outage, and so the default action. No other RPC may delay or fail one.
    pub(super) joins: Lane,
    pub(super) changes: Lane,
}

pub struct Lane {
    turns: Semaphore,
    failures: AtomicU64,
}

struct Waiter {
    binding: Digest,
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
    pub news: watch::Receiver<News>,
}

impl Default for Lane {
    fn default() -> Self {
        Self { turns: Semaphore::new(CONCURRENT_RPCS), failures: AtomicU64::new(0) }
    }
}

impl Holds {
    pub(super) fn enter(&self, call_id: Uuid, binding: Digest, cancel_handle: Option<Digest>) -> Ticket<'_> {
        let (sender, news) = watch::channel(News::default());
        self.waiters
            .lock()
            .insert(call_id, Waiter { binding, cancel_handle, approval_id: None, news: sender });
        Ticket { holds: self, call_id, news }
    }

    pub fn cancel(&self, handle: Digest) {
        for waiter in self.waiters.lock().values().filter(|waiter| waiter.cancel_handle == Some(handle)) {
            waiter.news.send_modify(|news| news.cancelled = true);
        }
    }

    pub(super) fn has_approval_for(&self, binding: Digest) -> bool {
        self.waiters.lock().values().any(|waiter| waiter.binding == binding && waiter.approval_id.is_some())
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
    }
}

/// Makes one RPC about one approval. `None` means that Flightdeck is unavailable.
pub(super) async fn ask<T, F>(shared: &Shared, lane: &Lane, rpc: impl Fn(Client) -> F) -> Option<T>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    let Lane { turns, failures } = lane;
    let failures_before = failures.load(Ordering::Relaxed);
    let _turn = turns.acquire().await;
    // Those who queued behind a failure do not each wait out the timeout.
    if failures.load(Ordering::Relaxed) != failures_before {
        return None;
    }
    // Boxed, so that a held call does not keep the space for an RPC all the while that it waits.
    let answer = Box::pin(shared.link.ask(link::TIMEOUT, rpc)).await.inspect_err(|error| {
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
        let asked = &wire::Holds { holds: shared.holds.waiters.lock().iter().filter_map(question).collect() };
        if asked.holds.is_empty() {
            continue;
        }
        let answer = shared
            .link
            .ask(link::TIMEOUT, |mut client| async move { client.check_holds(asked.clone()).await });
        // During an outage the calls wait on, each until its own expiry.
        let answered = answer.await.unwrap_or_default().holds;
        let waiters = shared.holds.waiters.lock();
        for hold in answered {
            if let Some(waiter) = hold.call_id.parse().ok().and_then(|call_id| waiters.get(&call_id)) {
                waiter.news.send_modify(|news| news.hold = Some(hold));
            }
        }
    }
}
