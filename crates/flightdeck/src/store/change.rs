//! One transaction, together with the audit records and revocations that commit with it.

use arrestor_rules::Time;
use arrestor_rules::audit::Event;
use arrestor_rules::revocations::Entry;
use chrono::{SubsecRound, Utc};
use serde::Serialize;
use sqlx::types::Json;
use sqlx::{Postgres, Transaction};

use super::chains::Chains;
use super::{Store, Versions};
use crate::error::Result;

/// A replica that freezes must not keep its locks, which would hold up every kill.
const BEGIN: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '10s'";

/// Dropping it rolls everything back.
pub struct Change<'a> {
    pub store: &'a Store,
    pub sql: Transaction<'static, Postgres>,
    pub chains: Chains,
    versions: Versions,
}

impl Store {
    pub(super) async fn begin(&self) -> Result<Change<'_>> {
        let sql = self.pool.begin_with(BEGIN).await?;
        Ok(Change { store: self, sql, chains: Chains::default(), versions: Versions::default() })
    }

    /// Begins a change that records events in these workspaces.
    pub(super) async fn begin_in(&self, workspace_ids: &[impl AsRef<str>]) -> Result<Change<'_>> {
        let mut change = self.begin().await?;
        change.lock_chains(workspace_ids).await?;
        Ok(change)
    }

    /// Begins a change that may also publish revocations or alter the configuration.
    pub(super) async fn begin_versioned(&self, workspace_ids: &[impl AsRef<str>]) -> Result<Change<'_>> {
        let mut change = self.begin().await?;
        change.versions =
            sqlx::query_as("SELECT list_version, configuration_version FROM deployment FOR UPDATE")
                .fetch_one(&mut *change.sql)
                .await?;
        change.lock_chains(workspace_ids).await?;
        Ok(change)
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

    /// Puts an entry on the revocation list, in place of the last one about the same thing.
    pub async fn publish(&mut self, entry: Entry) -> Result<()> {
        let (workspace_id, subject, lapses_at): (_, _, Option<Time>) = match &entry {
            Entry::Session { workspace_id, session_id, state } => {
                let ends_at = state.kill.and_then(|kill| kill.expires_at);
                (workspace_id, format!("session {session_id}"), ends_at.filter(|_| state.generation == 0))
            }
            Entry::Key { workspace_id, digest } => (workspace_id, format!("key {digest}"), None),
            Entry::Workspace { workspace_id, .. } => (workspace_id, "workspace".into(), None),
        };
        self.versions.list = sqlx::query_scalar(
            "WITH next AS (UPDATE deployment SET list_version = list_version + 1 RETURNING list_version)
             INSERT INTO revocations (workspace_id, subject, version, entry, lapses_at)
             SELECT $1, $2, list_version, $3, $4 FROM next
             ON CONFLICT (workspace_id, subject) DO UPDATE
             SET version = excluded.version, entry = excluded.entry, lapses_at = excluded.lapses_at
             RETURNING version",
        )
        .bind(workspace_id)
        .bind(subject)
        .bind(Json(&entry))
        .bind(lapses_at)
        .fetch_one(&mut *self.sql)
        .await?;
        Ok(())
    }

    pub async fn reconfigure(&mut self) -> Result<()> {
        self.versions.configuration = sqlx::query_scalar(
            "UPDATE deployment SET configuration_version = configuration_version + 1 RETURNING configuration_version",
        )
        .fetch_one(&mut *self.sql)
        .await?;
        Ok(())
    }

    /// Returns the versions that a gateway must reach to have seen this change.
    pub async fn commit(mut self) -> Result<Versions> {
        self.write_chains().await?;
        self.sql.commit().await?;
        if self.versions != Versions::default() {
            self.store.changed.notify_one();
        }
        Ok(self.versions)
    }
}
