//! Adapts [`Machine`] to Raft's interface for a state machine.

use std::io::Cursor;

use openraft::storage::RaftStateMachine;
use openraft::{
    EmptyNode, Entry, EntryPayload, LogId, RaftSnapshotBuilder, Snapshot, StorageIOError,
    StoredMembership,
};
use tokio::sync::mpsc;

use super::{StorageResult, Types};
use crate::News;
use crate::machine::{Batch, Machine, Reply};
use crate::service::encode;

type Meta = openraft::SnapshotMeta<u64, EmptyNode>;
type Data = Box<Cursor<Vec<u8>>>;

/// The shared state on one node, and how far into the log it reaches.
pub struct State {
    machine: Machine,
    applied: Option<LogId<u64>>,
    membership: StoredMembership<u64, EmptyNode>,
    news: mpsc::UnboundedSender<News>,
}

impl State {
    pub fn new(news: mpsc::UnboundedSender<News>) -> Self {
        Self {
            machine: Machine::default(),
            applied: None,
            membership: StoredMembership::default(),
            news,
        }
    }

    fn apply_batch(&mut self, encoded: &[u8]) -> Vec<Reply> {
        // A roll call's entry holds no batch. Every node skips it, where an error would stop them all.
        let Ok(batch) = postcard::from_bytes::<Batch>(encoded) else {
            return Vec::new();
        };
        self.machine.apply(batch, |kill| {
            self.news.send(News::Kill(kill.clone())).ok();
        })
    }

    fn meta(&self) -> Meta {
        // Maps encode in any order, so two encodings of one state must not share an id.
        let snapshot_id = crate::random_id().to_string();
        Meta {
            last_log_id: self.applied,
            last_membership: self.membership.clone(),
            snapshot_id,
        }
    }
}

/// A snapshot that holds only its place in the log. It lets the log be purged without copying the
/// state, which would stall every call. The live state is always at least as new, and is encoded
/// only when a newcomer needs it.
pub struct EmptySnapshot(Meta);

impl RaftSnapshotBuilder<Types> for EmptySnapshot {
    async fn build_snapshot(&mut self) -> StorageResult<Snapshot<Types>> {
        Ok(Snapshot {
            meta: self.0.clone(),
            snapshot: Data::default(),
        })
    }
}

impl RaftStateMachine<Types> for State {
    type SnapshotBuilder = EmptySnapshot;

    async fn applied_state(
        &mut self,
    ) -> StorageResult<(Option<LogId<u64>>, StoredMembership<u64, EmptyNode>)> {
        Ok((self.applied, self.membership.clone()))
    }

    async fn apply<I>(&mut self, entries: I) -> StorageResult<Vec<Vec<Reply>>>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
    {
        let mut all_replies = Vec::new();
        for Entry { log_id, payload } in entries {
            self.applied = Some(log_id);
            let replies = match payload {
                EntryPayload::Blank => Vec::new(),
                EntryPayload::Membership(membership) => {
                    self.membership = StoredMembership::new(Some(log_id), membership);
                    Vec::new()
                }
                EntryPayload::Normal(batch) => self.apply_batch(&batch),
            };
            all_replies.push(replies);
        }
        Ok(all_replies)
    }

    async fn get_snapshot_builder(&mut self) -> EmptySnapshot {
        EmptySnapshot(self.meta())
    }

    async fn begin_receiving_snapshot(&mut self) -> StorageResult<Data> {
        Ok(Data::default())
    }

    async fn install_snapshot(&mut self, meta: &Meta, snapshot: Data) -> StorageResult<()> {
        self.machine = postcard::from_bytes(snapshot.get_ref())
            .map_err(|error| StorageIOError::read_snapshot(Some(meta.signature()), &error))?;
        self.applied = meta.last_log_id;
        self.membership = meta.last_membership.clone();
        for kill in self.machine.kills() {
            self.news.send(News::Kill(kill.clone())).ok();
        }
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> StorageResult<Option<Snapshot<Types>>> {
        if self.applied.is_none() {
            return Ok(None);
        }
        Ok(Some(Snapshot {
            meta: self.meta(),
            snapshot: Box::new(Cursor::new(encode(&self.machine).into())),
        }))
    }
}
