//! One transaction, together with the audit records and revocations that commit with it.

use std::time::Duration;

use arrestor_rules::audit::Event;
use chrono::{SubsecRound, Utc};
use serde::Serialize;
use sqlx::{Postgres, SqlStr, Transaction};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::chains::Chains;
use super::lock_queues::LockQueues;
use super::revocations::Unpublished;
use super::{Store, Versions};
use crate::error::{Error, Result};

/// How long a transaction waits for the others to leave it a connection.
const TURN_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a change waits in all, for its place in the queue, its connection and its locks.
const LOCK_TIMEOUT: Duration = Duration::from_secs(35);

/// A replica that freezes must not keep its locks, and nobody waits for one without end.
macro_rules! begin_with_lock_timeout {
    ($timeout:literal) => {
        concat!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '10s';
             SET LOCAL lock_timeout = ",
            $timeout
        )
    };
}

/// Dropping it rolls everything back.
pub struct Change<'a> {
    pub store: &'a Store,
    pub sql: Transaction<'static, Postgres>,
    pub chains: Chains,
    pub unpublished: Unpublished,
    /// Whether gateways need a new configuration.
    pub reconfigures: bool,
    _turn: SemaphorePermit<'a>,
    _routine_turn: Option<SemaphorePermit<'a>>,
}

async fn take_turn(turns: &Semaphore) -> Result<SemaphorePermit<'_>> {
    let turn = timeout(TURN_TIMEOUT, turns.acquire())
        .await
        .ok()
        .and_then(std::result::Result::ok);
    turn.ok_or_else(busy)
}

/// Runs `begin` only at the front of the workspace's queue, and then takes its lock.
async fn lock_in_turn<'a>(
    queues: &LockQueues,
    workspace_ids: &[impl AsRef<str>],
    begin: impl Future<Output = Result<Change<'a>>>,
) -> Result<Change<'a>> {
    let lock = async {
        let _front = queues.reach_front(workspace_ids).await;
        let mut change = begin.await?;
        change.lock_chains(workspace_ids).await?;
        Ok(change)
    };
    timeout(LOCK_TIMEOUT, lock).await.map_err(|_| busy())?
}

fn busy() -> Error {
    Error::Unavailable("it is busy with other changes".into())
}

impl Store {
    async fn begin_with<'a>(
        &'a self,
        begin: &'static str,
        routine_turn: Option<SemaphorePermit<'a>>,
    ) -> Result<Change<'a>> {
        let turn = take_turn(&self.database.transaction_turns).await?;
        let connection = self.database.urgent.connection().await?;
        Ok(Change {
            store: self,
            sql: Transaction::begin(connection, Some(SqlStr::from_static(begin))).await?,
            chains: Chains::default(),
            unpublished: Unpublished::new(),
            reconfigures: false,
            _turn: turn,
            _routine_turn: routine_turn,
        })
    }

    /// The turns that routine work needs on the urgent connections, for a read that is no `Change`.
    pub(super) async fn routine_turns(&self) -> Result<[SemaphorePermit<'_>; 2]> {
        let routine_turn = take_turn(&self.database.routine_turns).await?;
        Ok([
            routine_turn,
            take_turn(&self.database.transaction_turns).await?,
        ])
    }

    /// Begins a change that a person asked for, of these workspaces and no others.
    pub(super) async fn begin_in(&self, workspace_ids: &[impl AsRef<str>]) -> Result<Change<'_>> {
        let begin = self.begin_with(begin_with_lock_timeout!("'30s'"), None);
        lock_in_turn(&self.people_queues, workspace_ids, begin).await
    }

    /// Begins work for gateways or timers, which gives way to what people ask for.
    pub(super) async fn begin_routine(&self) -> Result<Change<'_>> {
        let routine_turn = take_turn(&self.database.routine_turns).await?;
        self.begin_with(begin_with_lock_timeout!("'2s'"), Some(routine_turn))
            .await
    }

    pub(super) async fn begin_routine_in(
        &self,
        workspace_ids: &[impl AsRef<str>],
    ) -> Result<Change<'_>> {
        lock_in_turn(&self.routine_queues, workspace_ids, self.begin_routine()).await
    }
}

/// An event that happens now, at the precision that Postgres keeps.
pub fn event<'a, D>(kind: &'a str, workspace_id: &'a str, data: D) -> Event<'a, D> {
    Event::new(kind, Utc::now().trunc_subsecs(6), workspace_id, data)
}

impl Change<'_> {
    pub fn record<D: Serialize>(&mut self, event: &Event<D>) {
        let bytes = serde_json::to_vec(event).expect("events are structs with text keys");
        self.chains.append(&self.store.chain_keys, event, bytes);
    }

    /// Returns the versions that a gateway must reach to have seen this change.
    pub async fn commit(mut self) -> Result<Versions> {
        self.write_chains().await?;
        let has_queued = self.queue_webhooks().await?;
        let is_news = !self.unpublished.is_empty() || self.reconfigures;
        let versions = if is_news {
            self.advance_versions().await?
        } else {
            Versions::default()
        };
        self.sql.commit().await?;
        if is_news {
            self.store.changed.notify_one();
        }
        if has_queued {
            self.store.queued.notify_one();
        }
        Ok(versions)
    }

    /// The counters' lock makes versions commit in order. Taken last, it delays no other kill.
    async fn advance_versions(&mut self) -> Result<Versions> {
        let versions: Versions = sqlx::query_as(
            "UPDATE deployment SET list_version = list_version + $1, configuration_version = configuration_version + $2
             RETURNING list_version, configuration_version",
        )
        .bind(self.unpublished.len() as i64)
        .bind(i64::from(self.reconfigures))
        .fetch_one(&mut *self.sql)
        .await?;
        self.write_revocations(versions.list).await?;
        Ok(versions)
    }
}
