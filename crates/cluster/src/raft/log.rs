//! The Raft log, in memory.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::Arc;

use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{Entry, LogId, LogState, RaftLogReader, Vote};
use parking_lot::Mutex;

use super::{StorageResult, Types};

/// A handle to a node's log and vote. Its clones share them.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    entries: BTreeMap<u64, Entry<Types>>,
    purged: Option<LogId<u64>>,
    vote: Option<Vote<u64>>,
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Send>(
        &mut self,
        range: R,
    ) -> StorageResult<Vec<Entry<Types>>> {
        let log = self.0.lock();
        let entries = log.entries.range(range).map(|(_, entry)| entry.clone());
        Ok(entries.collect())
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> StorageResult<LogState<Types>> {
        let log = self.0.lock();
        let last = log.entries.last_key_value().map(|(_, entry)| entry.log_id);
        Ok(LogState {
            last_purged_log_id: log.purged,
            last_log_id: last.or(log.purged),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote<u64>) -> StorageResult<()> {
        self.0.lock().vote = Some(*vote);
        Ok(())
    }

    async fn read_vote(&mut self) -> StorageResult<Option<Vote<u64>>> {
        Ok(self.0.lock().vote)
    }

    async fn append<I>(&mut self, entries: I, flushed: LogFlushed<Types>) -> StorageResult<()>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
    {
        let by_index = entries.into_iter().map(|entry| (entry.log_id.index, entry));
        self.0.lock().entries.extend(by_index);
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId<u64>) -> StorageResult<()> {
        self.0.lock().entries.split_off(&from.index);
        Ok(())
    }

    async fn purge(&mut self, through: LogId<u64>) -> StorageResult<()> {
        let mut log = self.0.lock();
        log.entries = log.entries.split_off(&(through.index + 1));
        log.purged = Some(through);
        Ok(())
    }
}
