//! Sends this gateway's commands to the leader: one batch in flight, and no timer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::Member;
use crate::machine::{Batch, Command, Reply};
use crate::service::{encode, exchange};

const MAX_BATCH_COMMANDS: usize = 256;
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Request {
    command: Command,
    /// Without one, the command is sent however long that takes.
    waiter: Option<oneshot::Sender<Reply>>,
}

pub struct Writer {
    requests: mpsc::UnboundedSender<Request>,
    /// Set by a call that ran out of patience, and cleared by the next write that succeeds.
    is_down: AtomicBool,
}

impl Writer {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Request>) {
        let (requests, receiver) = mpsc::unbounded_channel();
        (
            Self {
                requests,
                is_down: AtomicBool::new(false),
            },
            receiver,
        )
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }

    pub fn send(&self, command: Command) {
        self.requests
            .send(Request {
                command,
                waiter: None,
            })
            .ok();
    }

    /// `None` if the cluster did not answer in time, or is known to be down.
    pub async fn submit(&self, command: Command, patience: Duration) -> Option<Reply> {
        if self.is_down() {
            // Calls are judged elsewhere now, but a kill must still arrive.
            if matches!(command, Command::Kill(_)) {
                self.send(command);
            }
            return None;
        }
        let (waiter, reply) = oneshot::channel();
        self.requests
            .send(Request {
                command,
                waiter: Some(waiter),
            })
            .ok()?;
        let answer = timeout(patience, reply).await;
        // The write that follows is what finds out when the cluster is back.
        if answer.is_err() && !self.is_down.swap(true, Ordering::Relaxed) {
            self.send(Command::Ping);
        }
        answer.ok()?.ok()
    }
}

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
            waiter.map(|waiter| waiter.send(reply));
        }
    }
}

/// Gives up as soon as another node leads, because a frozen leader never answers.
async fn attempt(member: &Member, batch: &Bytes) -> Option<Vec<Reply>> {
    let (node, leader) = (member.node.load_full()?, member.leader()?);
    let write = async {
        if leader == node.id {
            return node.write(batch.clone()).await;
        }
        let mut client = member.peers.client(leader)?;
        exchange(leader, batch.clone(), |envelope| client.write(envelope))
            .await
            .ok()?
    };
    let replaced = async {
        while member.leader().is_none_or(|current| current == leader) {
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        replies = write => replies,
        () = replaced => None,
    }
}
