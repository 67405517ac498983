//! Reads ranges of the audit chains, and the checkpoints that Flightdeck may sign for them.

use arrestor_rules::Time;
use arrestor_rules::audit::{ChainId, Checkpoint, Head, Link};
use arrestor_rules::digest::Digest;
use uuid::Uuid;

use super::Store;
use super::chains::StoredHead;
use crate::error::{Error, Result};
use crate::parameters::{end_time, start_time};

const PAGE_RECORDS: i64 = 2000;

/// The workspace and the period that an export covers. What is `None` is not limited.
#[derive(Default, serde::Deserialize, schemars::JsonSchema)]
#[serde(default)]
pub struct Scope {
    pub workspace_id: Option<String>,
    /// The first date or time to include.
    #[serde(deserialize_with = "start_time")]
    #[schemars(with = "Option<String>")]
    pub from: Option<Time>,
    /// The last date or time to include.
    #[serde(deserialize_with = "end_time")]
    #[schemars(with = "Option<String>")]
    pub to: Option<Time>,
}

#[derive(sqlx::FromRow)]
pub struct StoredRecord {
    position: i64,
    #[sqlx(try_from = "[u8; 32]")]
    prev_hash: Digest,
    #[sqlx(try_from = "[u8; 32]")]
    hmac: Digest,
    #[sqlx(try_from = "[u8; 32]")]
    hash: Digest,
    pub event: Vec<u8>,
}

impl StoredRecord {
    pub fn link(&self) -> Link {
        Link {
            position: self.position,
            prev_hash: self.prev_hash,
            hmac: self.hmac,
            hash: self.hash,
        }
    }
}

impl Store {
    /// Returns one checkpoint for each chain that has records in scope.
    pub async fn checkpoints(&self, scope: &Scope) -> Result<Vec<Checkpoint>> {
        let (deployment, issued_at): (Uuid, Time) =
            sqlx::query_as("SELECT id, now() FROM deployment")
                .fetch_one(&self.database.lookups)
                .await?;
        let chains: Vec<StoredHead> = sqlx::query_as(
            "SELECT workspace_id, chain, sealed_head, (SELECT max(position) FROM audit_records r
                 WHERE (r.workspace_id, r.chain) = (c.workspace_id, c.chain)) AS last_record
             FROM audit_chains c WHERE $1::text IS NULL OR workspace_id = $1 ORDER BY 1, 2",
        )
        .bind(&scope.workspace_id)
        .fetch_all(&self.database.lookups)
        .await?;

        let mut ranges = Vec::new();
        for stored in chains {
            let (id, head) = self.open_head(stored)?;
            let head = head.ok_or_else(|| {
                Error::Conflict(format!("the head of {id} was altered in the database"))
            })?;
            if let Some((first, last)) = self.range_in_scope(&id, head, scope).await? {
                ranges.push((id, first, last));
            }
        }

        let chain_count = ranges.len();
        let mut checkpoints = Vec::new();
        for (id, first, last) in ranges {
            checkpoints.push(Checkpoint {
                deployment,
                id,
                first,
                position: last.position,
                hash: last.hash,
                issued_at,
                scope: scope.workspace_id.clone(),
                chains: chain_count,
            });
        }
        Ok(checkpoints)
    }

    /// Finds the unbroken run of records that holds every event in scope, and returns its first
    /// position and its end.
    async fn range_in_scope(
        &self,
        id: &ChainId,
        head: Head,
        scope: &Scope,
    ) -> Result<Option<(i64, Head)>> {
        if scope.from.is_none() && scope.to.is_none() {
            let has_records = head.position > 0;
            return Ok(has_records.then_some((1, head)));
        }

        let (first, last): (Option<i64>, Option<i64>) = sqlx::query_as(
            "SELECT min(position), max(position) FROM audit_records
             WHERE workspace_id = $1 AND chain = $2 AND position <= $3
                 AND occurred_at BETWEEN coalesce($4, '-infinity'::timestamptz) \
                 AND coalesce($5, 'infinity'::timestamptz)",
        )
        .bind(&id.workspace_id)
        .bind(&id.chain)
        .bind(head.position)
        .bind(scope.from)
        .bind(scope.to)
        .fetch_one(&self.database.exports)
        .await?;
        let (Some(first), Some(last)) = (first, last) else {
            return Ok(None);
        };

        // An open end reaches the chain's own end, so that records deleted there show as missing.
        let first = if scope.from.is_some() { first } else { 1 };
        let last = if scope.to.is_some() {
            self.verified_head_at(id, last).await?
        } else {
            head
        };
        Ok(Some((first, last)))
    }

    /// Checks the record at `position`, and returns it as a head. A record's HMAC covers the hash
    /// before it, so it stands for the whole chain up to there.
    async fn verified_head_at(&self, id: &ChainId, position: i64) -> Result<Head> {
        if let Some(record) = self.records(id, position, position).await?.pop() {
            let before = Head {
                position: position - 1,
                hash: record.prev_hash,
            };
            if self
                .chain_keys
                .follows(id, before, &record.link(), &record.event)
            {
                return Ok(Head {
                    position,
                    hash: record.hash,
                });
            }
        }
        Err(Error::Conflict(format!(
            "record {position} of {id} was altered, or written under a master key that was \
             dropped; export without an end date, and verify that"
        )))
    }

    /// Reads the first page of the records from `first` to `last`.
    pub async fn records(&self, id: &ChainId, first: i64, last: i64) -> Result<Vec<StoredRecord>> {
        let query = sqlx::query_as(
            "SELECT position, prev_hash, hmac, hash, event FROM audit_records
             WHERE workspace_id = $1 AND chain = $2 AND position BETWEEN $3 AND $4 \
                 ORDER BY position LIMIT $5",
        );
        let query = query
            .bind(&id.workspace_id)
            .bind(&id.chain)
            .bind(first)
            .bind(last)
            .bind(PAGE_RECORDS);
        Ok(query.fetch_all(&self.database.exports).await?)
    }
}
