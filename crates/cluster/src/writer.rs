//! Sends this gateway's commands to the leader. One batch is in flight at a time, and no timer
//! holds a batch back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use crate::Member;
use crate::Wait;
use crate::machine::{Batch, Command, Reply};
use crate::service::{encode, exchange};

const MAX_BATCH_COMMANDS: usize = 256;
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);

/// A command that waits to be sent.
pub struct Request {
    command: Command,
    /// Where the reply goes. Without a waiter, the command is sent however long that takes.
    waiter: Option<oneshot::Sender<Reply>>,
}

/// The handle through which calls queue their commands for [`run`].
pub struct Writer {
    requests: mpsc::UnboundedSender<Request>,
    /// Set by a call that timed out, and cleared by the next write that succeeds.
    is_down: AtomicBool,
    /// When it was last set.
    down_since: Mutex<Instant>,
}

impl Writer {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Request>) {
        let (requests, receiver) = mpsc::unbounded_channel();
        let writer = Self {
            requests,
            is_down: AtomicBool::new(false),
            down_since: Mutex::new(Instant::now()),
        };
        (writer, receiver)
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }

    /// Queues a command without waiting for its reply.
    pub fn send(&self, command: Command) {
        let request = Request {
            command,
            waiter: None,
        };
        self.requests.send(request).ok();
    }

    /// Queues a command and waits for its reply. Returns `None` if the cluster did not answer in
    /// time, or is known to be down.
    pub async fn submit(&self, command: Command, wait: Wait) -> Option<Reply> {
        let (max_wait, is_futile) = match wait {
            Wait::Brief(max_wait) => (max_wait, self.is_down()),
            // A cluster that has only just been missed may merely be slow.
            Wait::Patient(max_wait) => {
                let is_long_down = self.is_down() && self.down_since.lock().elapsed() >= max_wait;
                (max_wait, is_long_down)
            }
        };
        if is_futile {
            // Calls are judged elsewhere now, but a kill must still arrive.
            if matches!(command, Command::Kill(_)) {
                self.send(command);
            }
            return None;
        }
        self.ask(command, max_wait).await
    }

    async fn ask(&self, command: Command, max_wait: Duration) -> Option<Reply> {
        let (waiter, reply) = oneshot::channel();
        let request = Request {
            command,
            waiter: Some(waiter),
        };
        self.requests.send(request).ok()?;

        let answer = timeout(max_wait, reply).await;
        if answer.is_err() {
            let was_down = self.is_down.swap(true, Ordering::Relaxed);
            if !was_down {
                *self.down_since.lock() = Instant::now();
                // This write is retried until it succeeds, so it finds out when the cluster is back.
                self.send(Command::Ping);
            }
        }
        answer.ok()?.ok()
    }
}

/// Sends the queued commands in batches, and retries each batch until it is answered.
pub async fn run(member: Arc<Member>, mut inbox: mpsc::UnboundedReceiver<Request>) {
    let mut requests = Vec::new();
    for sequence in 1.. {
        inbox.recv_many(&mut requests, MAX_BATCH_COMMANDS).await;
        let (commands, waiters): (_, Vec<_>) = requests
            .drain(..)
            .map(|request| (request.command, request.waiter))
            .unzip();
        let batch = encode(&Batch {
            writer: member.process,
            sequence,
            commands,
        });

        let mut pause = Duration::from_millis(1);
        let replies = loop {
            if let Ok(Some(replies)) = timeout(ATTEMPT_TIMEOUT, attempt(&member, &batch)).await {
                break replies;
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(20));
        };

        member.writer.is_down.store(false, Ordering::Relaxed);
        for (waiter, reply) in waiters.into_iter().zip(replies) {
            if let Some(waiter) = waiter {
                waiter.send(reply).ok();
            }
        }
    }
}

/// Sends a batch to the leader once. It gives up as soon as another node leads, because a frozen
/// leader never answers.
async fn attempt(member: &Member, batch: &Bytes) -> Option<Vec<Reply>> {
    let node = member.node.load_full()?;
    let leader = member.leader()?;
    let write = async {
        if leader == node.id {
            return node.write(batch.clone()).await;
        }
        let mut client = member.peers.client(leader)?;
        exchange(leader, batch.clone(), |envelope| client.write(envelope))
            .await
            .ok()?
    };
    let leader_changed = async {
        while member.leader().is_none_or(|current| current == leader) {
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        replies = write => replies,
        () = leader_changed => None,
    }
}
