//! One Raft node. It lives in memory, so it never outlives its id: each start or rejoin makes a new one.

mod log;
mod network;
mod state;

use std::collections::BTreeSet;
use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use openraft::{Config, EmptyNode, RaftMetrics, ServerState, SnapshotPolicy};
use tokio::sync::{mpsc, watch};

use crate::machine::Reply;
use crate::membership::{Group, Roster, Seat};
use crate::peers::Peers;
use crate::{News, Role, random_id};

openraft::declare_raft_types!(pub Types: D = Bytes, R = Vec<Reply>, Node = EmptyNode);

type Raft = openraft::Raft<Types>;
type Metrics = RaftMetrics<u64, EmptyNode>;
type StorageResult<T> = Result<T, openraft::StorageError<u64>>;

/// A leader that no majority has answered for this long no longer counts as one.
const QUORUM_SILENCE_MS: u64 = 1000;
/// How many entries a learner may lag, and still be given a vote.
const CAUGHT_UP_LAG: u64 = 300;
const ROLL_CALL_TIME: Duration = Duration::from_millis(30);

fn config() -> anyhow::Result<Config> {
    let config = Config {
        heartbeat_interval: 100,
        election_timeout_min: 400,
        election_timeout_max: 700,
        install_snapshot_timeout: 10_000,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(1000),
        // Enough that a newcomer finds its place in the log after installing a large snapshot.
        max_in_snapshot_log_to_keep: 10_000,
        ..Config::default()
    };
    Ok(config.validate()?)
}

pub struct Node {
    pub id: u64,
    pub raft: Raft,
    group: Group,
    metrics: watch::Receiver<Metrics>,
}

impl Node {
    pub async fn start(
        group: Group,
        is_founder: bool,
        peers: Arc<Peers>,
        news: mpsc::UnboundedSender<News>,
    ) -> anyhow::Result<Self> {
        let (id, network) = (random_id(), network::Network(peers));
        let raft = Raft::new(
            id,
            Arc::new(config()?),
            network,
            log::Log::default(),
            state::State::new(news),
        )
        .await?;
        if is_founder {
            raft.initialize(BTreeSet::from([id])).await?;
        }
        tokio::spawn(take_over_promptly(raft.clone()));
        Ok(Self {
            id,
            group,
            metrics: raft.metrics(),
            raft,
        })
    }

    /// `None` if this node does not lead, in which case the batch may still have committed.
    pub async fn write(&self, batch: Bytes) -> Option<Vec<Reply>> {
        self.raft
            .client_write(batch)
            .await
            .ok()
            .map(|written| written.data)
    }

    /// A dead core leaves healthy metrics behind, so its channel is what tells.
    pub fn has_died(&self) -> bool {
        self.metrics.has_changed().is_err() || self.metrics.borrow().running_state.is_err()
    }

    pub fn seat(&self) -> Seat {
        let term = self.metrics.borrow().current_term;
        Seat {
            group: self.group,
            id: self.id,
            term,
            is_new: term == 0,
        }
    }

    /// The term, and the node that leads in it.
    pub fn leader(&self) -> Option<(u64, u64)> {
        let metrics = self.metrics.borrow();
        metrics.current_leader.map(|id| (metrics.current_term, id))
    }

    pub fn role(&self) -> Role {
        match self.metrics.borrow().state {
            ServerState::Leader => Role::Leader,
            ServerState::Follower | ServerState::Candidate => Role::Voter,
            ServerState::Learner | ServerState::Shutdown => Role::Learner,
        }
    }

    /// `None` unless this node leads, and a majority follows.
    pub fn roster(&self) -> Option<Roster> {
        let end = self.metrics.borrow().last_log_index?;
        self.roster_at(end.saturating_sub(CAUGHT_UP_LAG))
    }

    /// Counts as caught up only those who answer right now, by making them replicate a new entry.
    pub async fn roll_call(&self) -> Option<Roster> {
        let marker = self.raft.client_write(Bytes::new()).await.ok()?;
        tokio::time::sleep(ROLL_CALL_TIME).await;
        self.roster_at(marker.log_id.index)
    }

    fn roster_at(&self, index: u64) -> Option<Roster> {
        let metrics = self.metrics.borrow();
        metrics
            .millis_since_quorum_ack
            .filter(|silence| *silence < QUORUM_SILENCE_MS)?;
        let membership = metrics.membership_config.membership();
        let progress = metrics.replication.as_ref()?.iter();
        let caught_up = progress.filter(|(_, at)| at.is_some_and(|at| at.index >= index));
        Some(Roster {
            members: membership.nodes().map(|(id, _)| *id).collect(),
            voters: membership.voter_ids().collect(),
            is_joint: membership.get_joint_config().len() > 1,
            caught_up: caught_up.map(|(id, _)| *id).collect(),
        })
    }
}

/// A node that is left as the only voter would otherwise elect itself only at its next tick.
async fn take_over_promptly(raft: Raft) {
    let mut changes = raft.server_metrics();
    while changes.changed().await.is_ok() {
        let is_successor = {
            let metrics = changes.borrow_and_update();
            metrics.state == ServerState::Follower
                && metrics.membership_config.voter_ids().eq([metrics.id])
        };
        if is_successor {
            raft.trigger().elect().await.ok();
        }
    }
}
