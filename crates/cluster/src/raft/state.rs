//! The machine as Raft's state machine.

use std::io::Cursor;

use openraft::storage::RaftStateMachine;
use openraft::{
    EmptyNode, Entry, EntryPayload, LogId, RaftSnapshotBuilder, Snapshot, StorageIOError,
    StoredMembership,
};
use tokio::sync::mpsc;

use super::{StorageResult, Types};
use crate::News;
use crate::machine::{Machine, Reply};
use crate::service::encode;

type Meta = openraft::SnapshotMeta<u64, EmptyNode>;
type Data = Box<Cursor<Vec<u8>>>;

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

/// Lets the log be purged without copying the state, which would stall every call.
/// The live state is always at least as new, and is encoded only when a newcomer needs it.
pub struct Bookmark(Meta);

impl RaftSnapshotBuilder<Types> for Bookmark {
    async fn build_snapshot(&mut self) -> StorageResult<Snapshot<Types>> {
        Ok(Snapshot {
            meta: self.0.clone(),
            snapshot: Data::default(),
        })
    }
}

impl RaftStateMachine<Types> for State {
    type SnapshotBuilder = Bookmark;

    async fn applied_state(
        &mut self,
    ) -> StorageResult<(Option<LogId<u64>>, StoredMembership<u64, EmptyNode>)> {
        Ok((self.applied, self.membership.clone()))
    }

    async fn apply<I>(&mut self, entries: I) -> StorageResult<Vec<Vec<Reply>>>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
    {
        let mut answers = Vec::new();
        for Entry { log_id, payload } in entries {
            self.applied = Some(log_id);
            answers.push(match payload {
                EntryPayload::Blank => Vec::new(),
                EntryPayload::Membership(membership) => {
                    self.membership = StoredMembership::new(Some(log_id), membership);
                    Vec::new()
                }
                // A roll call is no batch. Every node skips it, where an error would stop them all.
                EntryPayload::Normal(batch) => postcard::from_bytes(&batch)
                    .map(|batch| {
                        self.machine
                            .apply(batch, |kill| _ = self.news.send(News::Kill(kill.clone())))
                    })
                    .unwrap_or_default(),
            });
        }
        Ok(answers)
    }

    async fn get_snapshot_builder(&mut self) -> Bookmark {
        Bookmark(self.meta())
    }

    async fn begin_receiving_snapshot(&mut self) -> StorageResult<Data> {
        Ok(Data::default())
    }

    async fn install_snapshot(&mut self, meta: &Meta, snapshot: Data) -> StorageResult<()> {
        self.machine = postcard::from_bytes(snapshot.get_ref())
            .map_err(|error| StorageIOError::read_snapshot(Some(meta.signature()), &error))?;
        (self.applied, self.membership) = (meta.last_log_id, meta.last_membership.clone());
        self.machine
            .kills()
            .for_each(|kill| _ = self.news.send(News::Kill(kill.clone())));
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> StorageResult<Option<Snapshot<Types>>> {
        let snapshot = |_| Snapshot {
            meta: self.meta(),
            snapshot: Box::new(Cursor::new(encode(&self.machine).into())),
        };
        Ok(self.applied.map(snapshot))
    }
}
