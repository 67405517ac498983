//! Keeps the ledger readable for replicas of the first release, for as long as one may be running.
//!
//! A trigger notes in `storage_state` whenever it sees one. Shipments are stored as rows until none
//! has been seen for a while, and as blocks from then on. If one comes back, as in a rollback, the
//! blocks are turned into rows.

use std::time::Duration;

use arrestor_rules::audit::ChainId;

use super::block::{StoredBlock, select_blocks};
use super::chains::{NewRecord, insert_rows};
use crate::error::{Error, Result};
use crate::store::Store;
use crate::store::change::Change;
use crate::store::listing::Paging;

/// A running replica of the first release is seen every two seconds.
const QUIET_TIME: Duration = Duration::from_mins(1);
const BLOCKS_PER_STEP: i64 = 8;

impl Store {
    /// Whether the database is still kept as the first release can read it.
    pub async fn keeps_first_format(&self) -> Result<bool> {
        let query =
            sqlx::query_scalar("SELECT first_release_seen_at IS NOT NULL FROM storage_state");
        Ok(query.fetch_one(&self.database.urgent).await?)
    }

    /// Switches to blocks if no replica of the first release is left.
    ///
    /// `watched_for` is how long the database has been up, since nobody is seen during an outage.
    pub async fn leave_first_format(&self, watched_for: Duration) -> Result<()> {
        if watched_for < QUIET_TIME {
            return Ok(());
        }
        self.leave_first_format_after(QUIET_TIME).await
    }

    /// Names each thing that would keep the first release from storing its workspace's kills.
    pub async fn warn_of_obstacles_to_rollback(&self) -> Result<()> {
        let mut obstacles = Vec::new();
        for webhook in self.webhooks(None, &Paging::ALL).await?.items {
            if !webhook.format.is_in_first_release() {
                obstacles.push((webhook.workspace_id, format!("webhook `{}`", webhook.id)));
            }
        }
        for workspace in self.workspaces(None, &Paging::ALL).await?.items {
            for rule in workspace.rules().unwrap_or_default() {
                if rule.needs_votes() {
                    obstacles.push((workspace.id.clone(), format!("policy `{}`", rule.id)));
                }
            }
        }
        for (workspace, what) in obstacles {
            tracing::warn!(
                workspace,
                "the first release cannot read {what}, so remove it before a rollback"
            );
        }
        Ok(())
    }

    /// Switches to blocks in a database that no other process can be using.
    pub async fn leave_first_format_at_once(&self) -> Result<()> {
        self.leave_first_format_after(Duration::ZERO).await
    }

    async fn leave_first_format_after(&self, quiet_time: Duration) -> Result<()> {
        let update = sqlx::query(
            "UPDATE storage_state SET first_release_seen_at = NULL
             WHERE first_release_seen_at <= now() - $1",
        );
        let updated = update.bind(quiet_time).execute(&self.database.urgent);
        if updated.await?.rows_affected() > 0 {
            tracing::info!(
                "no replica of the first release is left, so the audit is stored in blocks"
            );
        }
        Ok(())
    }

    /// Has the database kept for the first release, as if one of its replicas had just been seen.
    pub async fn keep_first_format(&self) -> Result<()> {
        sqlx::query("UPDATE storage_state SET first_release_seen_at = now()")
            .execute(&self.database.urgent)
            .await?;
        Ok(())
    }

    /// While a replica of the first release is back, turns some blocks into rows that it can read.
    /// It returns whether there were any.
    pub async fn convert_blocks_to_rows(&self) -> Result<bool> {
        let mut change = self.begin_routine().await?;
        let query = sqlx::query_as(select_blocks!(
            "WHERE sequence NOT IN (SELECT sequence FROM unprojected_blocks)
                 AND (SELECT first_release_seen_at > now() - interval '10 seconds' FROM storage_state)
             ORDER BY sequence DESC LIMIT $1 FOR UPDATE SKIP LOCKED"
        ));
        let query = query.persistent(false).bind(BLOCKS_PER_STEP);
        let blocks: Vec<StoredBlock> = query.fetch_all(&mut *change.sql).await?;

        let mut has_converted = false;
        for block in &blocks {
            let mut rows = Vec::new();
            for record in block.records() {
                if let Some(event) = record.summary() {
                    rows.push(NewRecord::of(&event, record.event.clone()).linked(record.link));
                }
            }
            // What is left of a damaged block is evidence too, so it stays as it is.
            if rows.len() as i64 != block.last_position - block.first_position + 1 {
                continue;
            }
            has_converted = true;
            let id = ChainId {
                workspace_id: block.workspace_id.clone(),
                chain: block.chain.clone(),
            };
            insert_rows(&mut change.sql, &id, &rows, Some(block.sequence)).await?;
            sqlx::query(
                "WITH unindexed AS (DELETE FROM block_index WHERE sequence = $1)
                 DELETE FROM ledger_blocks WHERE sequence = $1",
            )
            .bind(block.sequence)
            .execute(&mut *change.sql)
            .await?;
        }
        change.commit().await?;
        Ok(has_converted)
    }
}

impl Change<'_> {
    /// Refuses to store `what` while a replica of the first release runs, or may come back. That
    /// could not read it, and would then fail to store its workspace's kills.
    pub async fn refuse_beside_first_release(&mut self, what: &str) -> Result<()> {
        // Such a replica shows itself every two seconds.
        let query = sqlx::query_scalar(
            "SELECT coalesce(first_release_seen_at > now() - interval '10 seconds', false)
             FROM storage_state",
        );
        let is_running: bool = query.fetch_one(&mut *self.sql).await?;
        if is_running {
            return Err(Error::Conflict(format!(
                "{what} must wait until 10 s after the last Flightdeck of the first release, \
                 or with --keep-first-format, has stopped"
            )));
        }
        Ok(())
    }
}
