//! Reads ranges of the audit chains, and the checkpoints that Flightdeck may sign for them.

use std::time::Duration;

use arrestor_rules::Time;
use arrestor_rules::audit::{ChainId, Checkpoint, Head};
use uuid::Uuid;

use super::records::Period;
use crate::error::{Error, Result};
use crate::parameters::{end_time, start_time};
use crate::store::Store;
use crate::store::listing::Direction;
use crate::store::predecessors::Start;

/// How long an export keeps retention from deleting, unless it says again that it is running.
pub const EXPORT_LEASE: Duration = Duration::from_mins(2);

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
    /// What comes before this is left out.
    #[serde(skip)]
    pub start: Start,
}

impl Store {
    /// Returns one checkpoint for each chain that has records in scope.
    pub async fn checkpoints(&self, scope: &Scope) -> Result<Vec<Checkpoint>> {
        let (deployment, issued_at): (Uuid, Time) =
            sqlx::query_as("SELECT id, now() FROM deployment")
                .fetch_one(&self.database.lookups)
                .await?;
        // The cuts come first. Each is announced after it, so a head that is read later is beyond it.
        let workspace_id = scope.workspace_id.as_deref();
        let cuts = self.cuts(&self.database.lookups, workspace_id).await?;
        let heads = self.heads(&self.database.lookups, workspace_id).await?;

        let mut ranges = Vec::new();
        for (id, head) in heads {
            let cut = cuts.get(&id).map(|cut| cut.head);
            let first_own = scope.start.first_position(&id.chain);
            if head.position < first_own {
                continue;
            }
            let oldest = first_own.max(cut.unwrap_or_default().position + 1);
            if let Some((first, last)) = self.range_in_scope(&id, oldest, head, scope).await? {
                ranges.push((id, first, last, cut));
            }
        }

        let chain_count = ranges.len();
        let mut checkpoints = Vec::new();
        for (id, first, last, cut) in ranges {
            checkpoints.push(Checkpoint {
                deployment,
                id,
                first,
                position: last.position,
                hash: last.hash,
                issued_at,
                scope: scope.workspace_id.clone(),
                chains: chain_count,
                cut,
            });
        }
        Ok(checkpoints)
    }

    /// If retention may have cut records of a stated period, returns the time that they precede.
    pub async fn expired_before(&self, scope: &Scope) -> Result<Option<Time>> {
        let Some(earliest_named) = scope.from.or(scope.to) else {
            return Ok(None);
        };
        let workspace_id = scope.workspace_id.as_deref();
        let cuts = self.cuts(&self.database.lookups, workspace_id).await?;
        let times = cuts.values().map(|cut| cut.older_than);
        Ok(times.filter(|time| *time > earliest_named).max())
    }

    /// Finds the unbroken run of records that holds every event in scope, and returns its first
    /// position and its end. `oldest` is the first position that retention has left.
    async fn range_in_scope(
        &self,
        id: &ChainId,
        oldest: i64,
        head: Head,
        scope: &Scope,
    ) -> Result<Option<(i64, Head)>> {
        if scope.from.is_none() && scope.to.is_none() {
            let has_records = head.position > 0;
            return Ok(has_records.then_some((oldest, head)));
        }

        let kept = oldest..=head.position;
        let period = Period {
            from: scope.from,
            to: scope.to,
        };
        let first = self
            .first_in_period(id, &kept, period, Direction::Ascending)
            .await?;
        let last = self
            .first_in_period(id, &kept, period, Direction::Descending)
            .await?;
        let (Some(first), Some(last)) = (first, last) else {
            return Ok(None);
        };

        // An open end reaches the chain's own end, so that records deleted there show as missing.
        let first = if scope.from.is_some() { first } else { oldest };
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
        if let Some(record) = self.record(id, position).await? {
            let link = record.link;
            if self
                .chain_keys
                .follows(id, link.head_before(), &link, &record.event)
            {
                return Ok(link.as_head());
            }
        }
        Err(Error::Conflict(format!(
            "record {position} of {id} was altered, or written under a master key that was \
             dropped; export without an end date, and verify that"
        )))
    }

    /// Says that an export is running, so that retention deletes nothing from under it.
    pub async fn note_export(&self, id: Uuid, workspace_id: Option<&str>) -> Result<()> {
        let upsert = sqlx::query(
            "INSERT INTO running_exports VALUES ($1, $2, now() + $3)
             ON CONFLICT (id) DO UPDATE SET lapses_at = excluded.lapses_at",
        );
        let upsert = upsert.bind(id).bind(workspace_id).bind(EXPORT_LEASE);
        upsert.execute(&self.database.urgent).await?;
        Ok(())
    }

    pub async fn end_export(&self, id: Uuid) -> Result<()> {
        let delete = sqlx::query("DELETE FROM running_exports WHERE id = $1");
        delete.bind(id).execute(&self.database.urgent).await?;
        Ok(())
    }

    pub async fn is_being_exported(&self, workspace_id: &str) -> Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM running_exports
                 WHERE lapses_at > now() AND (workspace_id IS NULL OR workspace_id = $1))",
        );
        let query = query.bind(workspace_id);
        Ok(query.fetch_one(&self.database.lookups).await?)
    }
}
