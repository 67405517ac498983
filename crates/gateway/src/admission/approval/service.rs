//! The requests about approvals that a gateway makes of Flightdeck, and the queues that they wait in.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use arrestor_rules::digest::Digest;
use arrestor_wire::{CancelRequest, ContinueRequest, Hold, Holds, JoinRequest, OpenRequest};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tonic::{Response, Status};

use crate::link::{self, Client, Link};
use crate::workspace::Workspace;

/// A burst of new holds queues on the gateway, where waiting cannot be mistaken for an outage.
const RPCS_PER_QUEUE: usize = 8;
/// The limit for all workspaces together. It leaves room for others while one queue is stuck.
const MAX_CHANGE_RPCS: usize = 4 * RPCS_PER_QUEUE;

pub struct ApprovalService {
    link: Arc<Link>,
    /// A join decides whether a call waits or takes the default action, so no other RPC may delay it.
    joins: RpcQueue,
    /// By workspace id. A change may wait for its workspace's lock, which must not hold up another's.
    changes: Mutex<HashMap<Arc<str>, Weak<RpcQueue>>>,
    change_turns: Arc<Semaphore>,
}

/// What Flightdeck knows of an earlier, identical call.
pub enum Joined {
    Nothing,
    /// Its approval is open, or is granted and unused.
    Approval(Box<Hold>),
    /// Flightdeck is there, but has not said.
    Unknown,
    Outage,
}

impl Joined {
    pub fn may_be_retry(&self) -> bool {
        matches!(self, Self::Approval(_) | Self::Unknown)
    }
}

struct RpcQueue {
    turns: Semaphore,
    /// Turns that this queue shares with others. An RPC needs one of these as well.
    shared_turns: Option<Arc<Semaphore>>,
    failures: AtomicU64,
}

impl RpcQueue {
    fn new(shared_turns: Option<Arc<Semaphore>>) -> Self {
        Self {
            turns: Semaphore::new(RPCS_PER_QUEUE),
            shared_turns,
            failures: AtomicU64::new(0),
        }
    }
}

/// Where a method returns `None`, Flightdeck is unavailable.
impl ApprovalService {
    pub fn new(link: Arc<Link>) -> Self {
        Self {
            link,
            joins: RpcQueue::new(None),
            changes: Mutex::default(),
            change_turns: Arc::new(Semaphore::new(MAX_CHANGE_RPCS)),
        }
    }

    /// Takes over the approval of an identical earlier call, if there is one.
    pub async fn join(&self, request: &JoinRequest) -> Joined {
        let rpc = |mut client: Client| async move { client.join_approval(request.clone()).await };
        if let Some(response) = self.ask(&self.joins, rpc).await
            && !response.is_busy
        {
            return match response.hold {
                Some(hold) => Joined::Approval(Box::new(hold)),
                None => Joined::Nothing,
            };
        }
        if Box::pin(self.link.is_outage()).await {
            Joined::Outage
        } else {
            Joined::Unknown
        }
    }

    /// The request is made only when its turn has come, since it holds a copy of the arguments.
    pub async fn open(
        &self,
        workspace: &Workspace,
        request: &(dyn Fn() -> OpenRequest + Sync),
    ) -> Option<Hold> {
        let rpc = |mut client: Client| async move {
            let request = request();
            if request.requirements.is_empty() {
                client.open_approval(request).await
            } else {
                client.open_approval_for_votes(request).await
            }
        };
        self.ask(&self.change_queue(workspace), rpc).await
    }

    pub async fn claim(&self, workspace: &Workspace, hold: &Hold) -> Option<Hold> {
        let rpc = |mut client: Client| async move { client.claim(hold.clone()).await };
        self.ask(&self.change_queue(workspace), rpc).await
    }

    /// Returns whether the further round may use the approval of the first.
    pub async fn continue_claim(&self, workspace: &Workspace, request: &ContinueRequest) -> bool {
        let rpc = |mut client: Client| async move { client.continue_claim(request.clone()).await };
        let response = self.ask(&self.change_queue(workspace), rpc).await;
        let Some(response) = response else {
            return false;
        };
        response.continued && (response.knows_requirements || request.requirements.is_empty())
    }

    pub async fn cancel(&self, workspace: &Workspace, cancel_handle: Digest) {
        let request = &CancelRequest {
            cancel_handle: cancel_handle.0.to_vec(),
        };
        let rpc = |mut client: Client| async move { client.cancel_hold(request.clone()).await };
        self.ask(&self.change_queue(workspace), rpc).await;
    }

    /// Returns those of the holds that have news, or none if Flightdeck is unavailable.
    pub async fn check(&self, holds: Vec<Hold>) -> Vec<Hold> {
        let request = &Holds { holds };
        let rpc = |mut client: Client| async move { client.check_holds(request.clone()).await };
        self.link
            .ask(link::TIMEOUT, rpc)
            .await
            .unwrap_or_default()
            .holds
    }

    /// Fetches the revocation list without waiting for the next poll.
    pub fn poll_now(&self) {
        self.link.poll_now.notify_one();
    }

    /// The queue for the RPCs that change this workspace's approvals. It lasts while it is in use.
    fn change_queue(&self, workspace: &Workspace) -> Arc<RpcQueue> {
        let mut queues = self.changes.lock();
        queues.retain(|_, queue| queue.strong_count() > 0);
        if let Some(queue) = queues.get(&workspace.id).and_then(Weak::upgrade) {
            return queue;
        }
        let queue = Arc::new(RpcQueue::new(Some(self.change_turns.clone())));
        queues.insert(workspace.id.clone(), Arc::downgrade(&queue));
        queue
    }

    async fn ask<T, F>(&self, queue: &RpcQueue, rpc: impl Fn(Client) -> F) -> Option<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let failures_before = queue.failures.load(Ordering::Relaxed);
        let _turn = queue.turns.acquire().await;
        let _shared_turn = match &queue.shared_turns {
            Some(shared_turns) => Some(shared_turns.acquire().await),
            None => None,
        };
        // Those who queued behind a failure do not each wait out the timeout.
        if queue.failures.load(Ordering::Relaxed) != failures_before {
            return None;
        }

        // Boxed, so that a held call does not keep the space for an RPC all the while that it waits.
        match Box::pin(self.link.ask(link::TIMEOUT, rpc)).await {
            Ok(response) => Some(response),
            Err(error) => {
                queue.failures.fetch_add(1, Ordering::Relaxed);
                tracing::debug!("approvals are unavailable: {error:#}");
                None
            }
        }
    }
}
