//! A change is one transaction, with the audit records and revocations that commit in it.

use std::time::Duration;

use arrestor_rules::audit::Event;
use chrono::{SubsecRound, Utc};
use serde::Serialize;
use serde_json::Value;
use sqlx::{Postgres, SqlStr, Transaction};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::ledger::chains::Chains;
use super::lock_queues::LockQueues;
use super::receipts::write_receipt;
use super::revocations::Unpublished;
use super::{Store, Versions};
use crate::error::{Error, Result};

/// How long a transaction waits for the others to leave it a connection.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a change waits in all, for its place in the queue, its connection and its locks.
const LOCK_TIMEOUT: Duration = Duration::from_secs(35);

/// Builds the SQL that begins a transaction with two timeouts, so that a replica that freezes does
/// not keep its locks, and nobody waits for a lock without end. It also tells the database that this
/// is no replica of the first release.
macro_rules! begin_with_lock_timeout {
    ($timeout:literal) => {
        concat!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; \
                 SET LOCAL idle_in_transaction_session_timeout = '10s';
             SET LOCAL arrestor.reads_blocks = 'on'; SET LOCAL jit = off;
             SET LOCAL lock_timeout = ",
            $timeout
        )
    };
}

/// An open transaction, with what it will write at its commit. Dropping it rolls everything back.
pub struct Change<'a> {
    pub store: &'a Store,
    pub sql: Transaction<'static, Postgres>,
    pub chains: Chains,
    pub unpublished: Unpublished,
    /// Whether gateways need a new configuration.
    pub reconfigures: bool,
    _transaction_permit: SemaphorePermit<'a>,
    _routine_permit: Option<SemaphorePermit<'a>>,
}

async fn acquire_permit(permits: &Semaphore) -> Result<SemaphorePermit<'_>> {
    match timeout(PERMIT_TIMEOUT, permits.acquire()).await {
        Ok(Ok(permit)) => Ok(permit),
        Ok(Err(_)) | Err(_) => Err(busy()),
    }
}

/// Waits for the front of the workspace's queue, and only then runs `begin` and locks the chains.
async fn queue_and_lock<'a>(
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
        routine_permit: Option<SemaphorePermit<'a>>,
    ) -> Result<Change<'a>> {
        let transaction_permit = acquire_permit(&self.database.transaction_permits).await?;
        let connection = self.database.urgent.connection().await?;
        Ok(Change {
            store: self,
            sql: Transaction::begin(connection, Some(SqlStr::from_static(begin))).await?,
            chains: Chains::default(),
            unpublished: Unpublished::new(),
            reconfigures: false,
            _transaction_permit: transaction_permit,
            _routine_permit: routine_permit,
        })
    }

    /// Takes the permits that routine work needs on the urgent connections, for a read outside any
    /// `Change`.
    pub(super) async fn routine_permits(&self) -> Result<[SemaphorePermit<'_>; 2]> {
        let routine_permit = acquire_permit(&self.database.routine_permits).await?;
        let transaction_permit = acquire_permit(&self.database.transaction_permits).await?;
        Ok([routine_permit, transaction_permit])
    }

    /// Begins a change that a person asked for, of these workspaces and no others.
    pub(super) async fn begin_in(&self, workspace_ids: &[impl AsRef<str>]) -> Result<Change<'_>> {
        let begin = self.begin_with(begin_with_lock_timeout!("'30s'"), None);
        queue_and_lock(&self.people_queues, workspace_ids, begin).await
    }

    /// Begins a change that a person asked for, and that writes no audit event.
    pub(super) async fn begin_unchained(&self) -> Result<Change<'_>> {
        self.begin_with(begin_with_lock_timeout!("'30s'"), None)
            .await
    }

    /// Begins work for gateways or timers, which gives way to what people ask for.
    pub(super) async fn begin_routine(&self) -> Result<Change<'_>> {
        let routine_permit = acquire_permit(&self.database.routine_permits).await?;
        self.begin_with(begin_with_lock_timeout!("'2s'"), Some(routine_permit))
            .await
    }

    /// Begins routine work, and locks the chains of these workspaces.
    pub(super) async fn begin_routine_in(
        &self,
        workspace_ids: &[impl AsRef<str>],
    ) -> Result<Change<'_>> {
        queue_and_lock(&self.routine_queues, workspace_ids, self.begin_routine()).await
    }
}

/// Builds an event that happens now, at the precision that Postgres keeps.
pub fn event<'a, D>(kind: &'a str, workspace_id: &'a str, data: D) -> Event<'a, D> {
    Event::new(kind, Utc::now().trunc_subsecs(6), workspace_id, data)
}

/// Adds to an event's data why a person made the change, if they said.
pub fn with_reason(mut data: Value, reason: Option<&str>) -> Value {
    if let Some(reason) = reason {
        data["reason"] = reason.into();
    }
    data
}

impl Change<'_> {
    /// Appends an event to its audit chain. It is written at the commit.
    pub fn record<D: Serialize>(&mut self, event: &Event<D>) {
        let bytes = serde_json::to_vec(event).expect("events are structs with text keys");
        self.chains.append(&self.store.chain_keys, event, bytes);
    }

    /// Commits, and returns the versions that a gateway must reach to have seen this change.
    pub async fn commit(mut self) -> Result<Versions> {
        write_receipt(&mut *self.sql).await?;
        self.write_chains().await?;
        let has_queued = self.queue_webhooks().await?;
        let has_new_version = !self.unpublished.is_empty() || self.reconfigures;
        let versions = if has_new_version {
            self.advance_versions().await?
        } else {
            Versions::default()
        };
        self.sql.commit().await?;

        if has_new_version {
            self.store.changed.notify_one();
        }
        if has_queued {
            self.store.queued.notify_one();
        }
        Ok(versions)
    }

    /// Raises the version counters and writes the revocations. The lock on the counters makes
    /// versions commit in order. It is taken last, so that it delays no other kill.
    async fn advance_versions(&mut self) -> Result<Versions> {
        let versions: Versions = sqlx::query_as(
            "UPDATE deployment SET list_version = list_version + $1, \
                 configuration_version = configuration_version + $2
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
