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
/// How long members get to replicate the entry of a roll call.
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

/// A running Raft node, and the group that it belongs to.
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
        let id = random_id();
        let network = network::Network(peers);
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

    /// Commits a batch and returns its replies. Returns `None` if this node does not lead, in which
    /// case the batch may still have committed.
    pub async fn write(&self, batch: Bytes) -> Option<Vec<Reply>> {
        let written = self.raft.client_write(batch).await.ok()?;
        Some(written.data)
    }

    /// Whether Raft's core has stopped. A dead core leaves healthy metrics behind, so this also
    /// checks whether their channel has closed.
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

    /// Returns the term, and the node that leads in it.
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

    /// Returns the group's members, if this node leads and a majority follows.
    pub fn roster(&self) -> Option<Roster> {
        let end = self.metrics.borrow().last_log_index?;
        self.roster_at(end.saturating_sub(CAUGHT_UP_LAG))
    }

    /// Returns a roster that counts as caught up only those who answer right now. It finds them by
    /// making them replicate a new, empty entry.
    pub async fn roll_call(&self) -> Option<Roster> {
        let marker = self.raft.client_write(Bytes::new()).await.ok()?;
        tokio::time::sleep(ROLL_CALL_TIME).await;
        self.roster_at(marker.log_id.index)
    }

    /// Returns a roster in which a member is caught up if its log reaches `index`.
    fn roster_at(&self, index: u64) -> Option<Roster> {
        let metrics = self.metrics.borrow();
        if metrics.millis_since_quorum_ack? >= QUORUM_SILENCE_MS {
            return None;
        }

        let membership = metrics.membership_config.membership();
        let progress = metrics.replication.as_ref()?.iter();
        let caught_up =
            progress.filter(|(_, matched)| matched.is_some_and(|log_id| log_id.index >= index));
        Some(Roster {
            members: membership.nodes().map(|(id, _)| *id).collect(),
            voters: membership.voter_ids().collect(),
            is_joint: membership.get_joint_config().len() > 1,
            caught_up: caught_up.map(|(id, _)| *id).collect(),
        })
    }
}

/// Calls an election as soon as this node is left as the only voter. It would otherwise elect
/// itself only at its next tick.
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
