//! Retention's cuts of the audit chains.
//!
//! A cut is first sealed and announced in its chain, and exports then begin after it. The records
//! are deleted later, in small steps and without the chain's lock.

use std::collections::HashMap;
use std::time::Duration;

use arrestor_rules::Time;
use arrestor_rules::audit::{ChainId, Head, Link, kind};
use serde_json::json;
use sqlx::PgExecutor;

use super::chains::{decode_head, encode_head};
use super::records::Positions;
use crate::error::{Error, Result};
use crate::store::Store;
use crate::store::change::{Change, event};

/// The most records that one cut covers, so that finding its place takes a bounded time.
const MAX_CUT_RECORDS: i64 = 2_000_000;
const ROWS_PER_STEP: i64 = 5000;
const BLOCKS_PER_STEP: i64 = 200;
const CUT_EVENTS: [&str; 2] = [kind::AUDIT_CUT, kind::A2A_AUDIT_CUT];

#[derive(Clone, Copy)]
pub struct Cut {
    /// The last record that was cut.
    pub head: Head,
    /// Every event that was cut is older than this.
    pub older_than: Time,
}

fn sealing_context(id: &ChainId) -> Vec<u8> {
    format!("cut {id}").into_bytes()
}

/// Which of a chain's records have expired.
pub struct Expiry {
    pub older_than: Time,
    /// Each cut is an event, so it waits until a record is overdue by this much.
    pub slack: Duration,
    /// The setting that the cut's event names.
    pub retention: Duration,
}

impl Expiry {
    pub fn after(retention: Duration, now: Time) -> Self {
        Self {
            older_than: now - retention,
            slack: (retention / 20).min(Duration::from_hours(24)),
            retention,
        }
    }
}

impl Store {
    /// Reads the cuts of one workspace's chains, or of all. One that Flightdeck has not sealed is
    /// left out, so that the records before it show as missing.
    pub async fn cuts(
        &self,
        sql: impl PgExecutor<'_>,
        workspace_id: Option<&str>,
    ) -> Result<HashMap<ChainId, Cut>> {
        let query = sqlx::query_as(
            "SELECT workspace_id, chain, sealed_cut, older_than FROM ledger_cuts
             WHERE $1::text IS NULL OR workspace_id = $1",
        );
        let rows: Vec<(String, String, Vec<u8>, Time)> =
            query.bind(workspace_id).fetch_all(sql).await?;

        let mut cuts = HashMap::new();
        for (workspace_id, chain, sealed, older_than) in rows {
            let id = ChainId {
                workspace_id,
                chain,
            };
            let plain = self.vault.open(&sealing_context(&id), &sealed);
            if let Some(head) = decode_head(&plain.unwrap_or_default()) {
                cuts.insert(id, Cut { head, older_than });
            }
        }
        Ok(cuts)
    }

    /// Cuts what has expired from a workspace's chains. It returns whether any was cut.
    pub async fn cut_chains(&self, workspace_id: &str, expiry: Expiry) -> Result<bool> {
        let lookups = &self.database.lookups;
        let cuts = self.cuts(lookups, Some(workspace_id)).await?;
        let Expiry {
            older_than,
            slack,
            retention,
        } = expiry;

        let mut has_cut = false;
        for (id, head) in self.heads(lookups, Some(workspace_id)).await? {
            let first = cuts.get(&id).map_or(0, |cut| cut.head.position) + 1;
            let overdue = self.last_expired(&id, first, head, older_than - slack);
            if overdue.await? >= first {
                let last = self.last_expired(&id, first, head, older_than).await?;
                has_cut |= self.cut(&id, first..=last, older_than, retention).await?;
            }
        }
        Ok(has_cut)
    }

    /// Finds how far from `first` all records are older than a time, and are no longer needed by the
    /// projections or by a webhook.
    async fn last_expired(
        &self,
        id: &ChainId,
        first: i64,
        head: Head,
        older_than: Time,
    ) -> Result<i64> {
        let query = sqlx::query_scalar(
            "SELECT least($4 + 1,
                 (SELECT position FROM audit_records
                  WHERE workspace_id = $1 AND chain = $2 AND position BETWEEN $3 AND $4
                      AND occurred_at >= $5 ORDER BY position LIMIT 1),
                 (SELECT first_position FROM ledger_blocks
                  WHERE workspace_id = $1 AND chain = $2 AND last_position >= $3
                      AND (last_at >= $5 OR last_position > $4) ORDER BY last_position LIMIT 1),
                 (SELECT min(first_position) FROM unprojected_blocks JOIN ledger_blocks
                      USING (sequence, workspace_id)
                  WHERE workspace_id = $1 AND chain = $2),
                 (SELECT min(positions[1]) FROM webhook_deliveries
                  WHERE workspace_id = $1 AND chain = $2 AND status = 'pending' AND positions[1] >= $3)
             ) - 1",
        );
        Ok(query
            .persistent(false)
            .bind(&id.workspace_id)
            .bind(&id.chain)
            .bind(first)
            .bind(head.position.min(first + MAX_CUT_RECORDS))
            .bind(older_than)
            .fetch_one(&self.database.exports)
            .await?)
    }

    /// Seals and announces the cut of the records at these positions.
    async fn cut(
        &self,
        id: &ChainId,
        positions: Positions,
        older_than: Time,
        retention: Duration,
    ) -> Result<bool> {
        let (first, last) = positions.into_inner();
        // The time is read from the very bytes whose hash is sealed. So whoever backdates records in
        // the database gets no cut, or one that the chain does not continue from.
        let altered = || Error::Conflict(format!("record {last} of {id} was altered or removed"));
        let record = self.record(id, last).await?.ok_or_else(altered)?;
        let summary = record.summary().ok_or_else(altered)?;
        if summary.timestamp >= older_than {
            return Err(altered());
        }
        // Cutting only the last announcement would make another, without end.
        if first == last && CUT_EVENTS.contains(&&*summary.kind) {
            return Ok(false);
        }
        let link = Link::after(
            id,
            record.link.head_before(),
            record.link.hmac,
            &record.event,
        );
        let cut = Cut {
            head: link.as_head(),
            older_than,
        };

        let mut change = self.begin_routine_in(&[&id.workspace_id]).await?;
        let cuts = self.cuts(&mut *change.sql, Some(&id.workspace_id)).await?;
        let is_overtaken = cuts.get(id).is_some_and(|cut| cut.head.position >= first);
        if is_overtaken {
            return Ok(false);
        }
        change.write_cut(id, cut).await?;
        let kind = match &*id.chain {
            kind::A2A => kind::A2A_AUDIT_CUT,
            _ => kind::AUDIT_CUT,
        };
        let data = json!({
            "first": first,
            "position": last,
            "hash": link.hash,
            "olderThan": older_than,
            "retentionSeconds": retention.as_secs(),
        });
        change.record(&event(kind, &id.workspace_id, data).by("retention"));
        change.commit().await?;
        Ok(true)
    }

    /// Deletes some of the records before a workspace's cuts. It returns whether more may be left.
    pub async fn delete_cut_records(&self, workspace_id: &str) -> Result<bool> {
        // An export that begins after this look sees these cuts, or later ones.
        let cuts = self
            .cuts(&self.database.lookups, Some(workspace_id))
            .await?;
        if cuts.is_empty() || self.is_being_exported(workspace_id).await? {
            return Ok(false);
        }
        // A rebuild holds this lock while it reads the chains.
        let Some(mut change) = self.begin_between_projections(workspace_id).await? else {
            return Ok(false);
        };

        let mut has_more = false;
        for (id, cut) in cuts {
            let delete = sqlx::query_scalar(
                "WITH deleted_rows AS (
                     DELETE FROM audit_records WHERE workspace_id = $1 AND chain = $2 AND position = ANY (ARRAY(
                         SELECT position FROM audit_records
                         WHERE workspace_id = $1 AND chain = $2 AND position <= $3
                         ORDER BY position LIMIT $4))
                     RETURNING position
                 ), deleted_blocks AS (
                     DELETE FROM ledger_blocks WHERE sequence = ANY (ARRAY(
                         SELECT sequence FROM ledger_blocks
                         WHERE workspace_id = $1 AND chain = $2 AND last_position <= $3
                         ORDER BY last_position LIMIT $5))
                     RETURNING sequence
                 ), unindexed AS (
                     DELETE FROM block_index WHERE sequence = ANY (ARRAY(SELECT sequence FROM deleted_blocks))
                 )
                 SELECT (SELECT count(*) FROM deleted_rows) = $4 OR (SELECT count(*) FROM deleted_blocks) = $5",
            );
            let was_full_step: bool = delete
                .persistent(false)
                .bind(workspace_id)
                .bind(&id.chain)
                .bind(cut.head.position)
                .bind(ROWS_PER_STEP)
                .bind(BLOCKS_PER_STEP)
                .fetch_one(&mut *change.sql)
                .await?;
            has_more |= was_full_step;
        }
        sqlx::query(
            "DELETE FROM ledger_hours WHERE workspace_id = $1 AND last_sequence < (
                 SELECT min(oldest.sequence) FROM audit_chains own, LATERAL (
                     SELECT sequence FROM ledger_blocks WHERE workspace_id = $1 AND chain = own.chain
                     ORDER BY last_position LIMIT 1) oldest
                 WHERE own.workspace_id = $1)",
        )
        .persistent(false)
        .bind(workspace_id)
        .execute(&mut *change.sql)
        .await?;
        change.commit().await?;
        Ok(has_more)
    }
}

impl Change<'_> {
    async fn write_cut(&mut self, id: &ChainId, cut: Cut) -> Result<()> {
        let sealed = self
            .store
            .vault
            .seal(&sealing_context(id), &encode_head(cut.head));
        sqlx::query(
            "INSERT INTO ledger_cuts AS known VALUES ($1, $2, $3, $4)
             ON CONFLICT (workspace_id, chain) DO UPDATE
             SET sealed_cut = $3, older_than = greatest(known.older_than, $4)",
        )
        .bind(&id.workspace_id)
        .bind(&id.chain)
        .bind(sealed)
        .bind(cut.older_than)
        .execute(&mut *self.sql)
        .await?;
        Ok(())
    }

    /// Seals every cut again, under the first master key.
    pub async fn reseal_cuts(&mut self) -> Result<()> {
        for (id, cut) in self.store.cuts(&mut *self.sql, None).await? {
            self.write_cut(&id, cut).await?;
        }
        Ok(())
    }
}
