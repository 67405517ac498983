//! Derives a workspace's projections from its ledger again.
//!
//! It is one transaction, which holds the workspace's projection lock and no chain. So readers and
//! budgets see the old tables until the new ones are whole, and shipments queue up meanwhile.

use arrestor_rules::Time;
use arrestor_rules::audit::{ChainId, Head, Link, kind};
use serde_json::json;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use uuid::Uuid;

use super::Batch;
use super::block_index::BlockIndex;
use super::projector::lock_projections;
use crate::error::{Error, Result};
use crate::store::Store;
use crate::store::change::event;
use crate::store::ledger::block::{StoredBlock, split_lines};
use crate::store::ledger::ingest::parse;
use crate::store::ledger::records::{Positions, StoredRecord, blocks_at, pages, rows_at};
use crate::store::predecessors::{Start, began_at};

/// Each table of totals, the column that says what a row is the total of, and the condition under
/// which retention may have cut some of that row's events. `$2` is the time of the cut.
const TOTALS: [(&str, &str, &str); 7] = [
    (
        "local_call_counts",
        "session_id",
        "session_id IN (SELECT session_id FROM old_sessions WHERE first_seen < $2)",
    ),
    ("sessions", "session_id", "first_seen < $2"),
    ("usage", "day", "day <= ($2 AT TIME ZONE 'UTC')::date"),
    ("usage_days", "day", "day <= ($2 AT TIME ZONE 'UTC')::date"),
    ("spend", "day", "day <= ($2 AT TIME ZONE 'UTC')::date"),
    ("key_spend", "day", "day <= ($2 AT TIME ZONE 'UTC')::date"),
    ("activity", "minute", "minute < $2"),
];

/// One rebuild, under way.
struct Rebuild<'a> {
    sql: &'a mut PgConnection,
    workspace_id: &'a str,
    /// The ledger may lack events that are older than this.
    cut_at: Option<Time>,
    start: Start,
}

impl Store {
    /// Fails unless a rebuild is possible, and writes the receipt of the action that asks for it.
    pub async fn prepare_rebuild(&self) -> Result<()> {
        if self.keeps_first_format().await? {
            return Err(Error::Conflict(
                "a replica of the first release may still be writing these tables; \
                 try again a minute after the last one has stopped"
                    .into(),
            ));
        }
        self.begin_unchained().await?.commit().await.map(drop)
    }

    /// Returns how many events it has read.
    pub async fn rebuild_projections(&self, workspace_id: &str, actor: &str) -> Result<u64> {
        // This may take minutes, so it takes a connection for searches, where there is one.
        let mut connection = self.database.searches.connection().await?;
        let begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '30s';
            SET LOCAL idle_in_transaction_session_timeout = '1min'; SET LOCAL jit = off";
        let mut sql = connection.begin_with(begin).await?;
        lock_projections(&mut sql, &[workspace_id.into()]).await?;

        let cuts = self.cuts(&mut *sql, Some(workspace_id)).await?;
        let heads = self.heads(&mut *sql, Some(workspace_id)).await?;
        let start = Start::read(&mut *sql, workspace_id).await?;
        let mut rebuild = Rebuild {
            start,
            sql: &mut sql,
            workspace_id,
            cut_at: cuts.values().map(|cut| cut.older_than).max(),
        };
        rebuild.set_aside_old_tables().await?;
        let mut events = 0;
        for (id, head) in heads {
            let mut read = cuts.get(&id).map(|cut| cut.head).unwrap_or_default();
            for page in pages(read.position + 1..=head.position) {
                events += rebuild.project_page(&id, &page, &mut read).await?;
            }
            if read != head {
                return Err(broken_after(&id, read));
            }
        }
        rebuild.restore_what_the_ledger_lacks().await?;
        sql.commit().await?;
        drop(connection);

        let data = json!({ "events": events });
        let mut change = self.begin_in(&[workspace_id]).await?;
        change.record(&event(kind::PROJECTIONS_REBUILT, workspace_id, data).by(actor));
        change.commit().await?;
        Ok(events)
    }
}

impl Rebuild<'_> {
    /// Runs a statement in which `$1` is the workspace, and `$2` the time of its cut.
    async fn execute(&mut self, statement: impl Into<String>) -> Result<()> {
        let query = sqlx::query(AssertSqlSafe(statement.into())).persistent(false);
        let query = query.bind(self.workspace_id).bind(self.cut_at);
        query.execute(&mut *self.sql).await?;
        Ok(())
    }

    async fn set_aside_old_tables(&mut self) -> Result<()> {
        for (table, ..) in TOTALS {
            let create =
                format!("CREATE TEMPORARY TABLE old_{table} (LIKE {table}) ON COMMIT DROP");
            self.execute(create).await?;
            self.execute(format!(
                "WITH taken AS (DELETE FROM {table} WHERE workspace_id = $1 RETURNING *)
                 INSERT INTO old_{table} SELECT * FROM taken"
            ))
            .await?;
        }
        // Running calls stay, since a row of the ledger does not say which run they belong to.
        self.execute(
            "WITH taken AS (
                 DELETE FROM calls WHERE workspace_id = $1 AND outcome IS NOT NULL
                     AND started_at >= coalesce($2, '-infinity')
                 RETURNING id
             )
             DELETE FROM call_notes WHERE call_id IN (
                 SELECT id FROM taken UNION ALL SELECT id FROM calls
                 WHERE workspace_id = $1 AND outcome IS NULL AND started_at >= coalesce($2, '-infinity'))",
        )
        .await
    }

    /// Projects the rows of a page, and the blocks that end in it, which must all follow on from
    /// what has been `read`. It returns the number of events.
    async fn project_page(
        &mut self,
        id: &ChainId,
        page: &Positions,
        read: &mut Head,
    ) -> Result<u64> {
        let rows = rows_at(&mut *self.sql, id, page).await?;
        let mut blocks = blocks_at(&mut *self.sql, id, page).await?;
        blocks.retain(|block| page.contains(&block.last_position));
        follow_chain(id, &rows, &blocks, read)?;

        // The projector will come to the queued ones.
        let queued =
            sqlx::query_scalar("SELECT sequence FROM unprojected_blocks WHERE workspace_id = $1");
        let queued: Vec<i64> = queued
            .bind(self.workspace_id)
            .fetch_all(&mut *self.sql)
            .await?;
        blocks.retain(|block| !queued.contains(&block.sequence));

        let lines = Vec::from_iter(blocks.iter().map(StoredBlock::lines));
        let mut index = BlockIndex::default();
        let mut events = Vec::new();
        for (block, lines) in blocks.iter().zip(&lines) {
            let own = Vec::from_iter(split_lines(lines).filter_map(parse));
            index.add(block, &own);
            events.extend(
                own.into_iter()
                    .map(|event| (block.first_position, block.boot, event)),
            );
        }
        for row in &rows {
            // Events about calls name their gateway. The others were never projected.
            if let Some(event) = parse(&row.event).filter(|event| event.gateway.is_some()) {
                events.push((row.link.position, Uuid::nil(), event));
            }
        }
        events.retain(|(position, _, event)| {
            self.start.owns(
                &id.chain,
                *position,
                began_at(event.timestamp, event.data.call_id),
            )
        });
        events.sort_by_key(|(position, ..)| *position);

        let mut batch = Batch::default();
        batch.calls.may_repeat = true;
        for (_, boot, event) in &events {
            if Some(event.timestamp) >= self.cut_at {
                batch.add(event, *boot);
            } else {
                batch.add_to_totals(event);
            }
        }
        index.write(self.sql).await?;
        batch.write(self.sql).await?;
        Ok(events.len() as u64)
    }

    /// Puts back the totals that reach to before a cut, so that no budget's total is lowered, and
    /// the sessions that have no events.
    async fn restore_what_the_ledger_lacks(&mut self) -> Result<()> {
        for (table, subject, reaches_before_cut) in TOTALS {
            self.execute(format!(
                "DELETE FROM {table} WHERE workspace_id = $1
                     AND {subject} IN (SELECT {subject} FROM old_{table} WHERE {reaches_before_cut})"
            ))
            .await?;
            self.execute(format!(
                "INSERT INTO {table} SELECT * FROM old_{table} WHERE {reaches_before_cut}"
            ))
            .await?;
        }
        self.execute("INSERT INTO sessions SELECT * FROM old_sessions ON CONFLICT DO NOTHING")
            .await?;
        // A session that a kill or an approval has listed was first seen then, before any call.
        self.execute(
            "INSERT INTO sessions AS known (workspace_id, session_id, first_seen, last_seen)
             SELECT $1, session_id, min(listed_at), max(listed_at) FROM (
                 SELECT session_id, killed_at AS listed_at FROM kills WHERE workspace_id = $1
                 UNION ALL SELECT session_id, requested_at FROM approvals
                     WHERE workspace_id = $1 AND status = 'pending' AND session_id IS NOT NULL
                 UNION ALL SELECT session_id, first_seen FROM old_sessions) listed
             GROUP BY session_id
             ON CONFLICT (session_id, workspace_id) DO UPDATE SET first_seen = excluded.first_seen
             WHERE excluded.first_seen < known.first_seen",
        )
        .await
    }
}

/// Moves `read` on over these records. Totals from a chain that lacks some would be too low.
fn follow_chain(
    id: &ChainId,
    rows: &[StoredRecord],
    blocks: &[StoredBlock],
    read: &mut Head,
) -> Result<()> {
    let in_blocks = Vec::from_iter(blocks.iter().flat_map(StoredBlock::records));
    let mut records = Vec::from_iter(rows.iter().chain(&in_blocks));
    // A cut may lie within the first block.
    records.retain(|record| record.link.position > read.position);
    records.sort_by_key(|record| record.link.position);
    for record in records {
        let link = Link::after(id, *read, record.link.hmac, &record.event);
        if link.as_head() != record.link.as_head() {
            return Err(broken_after(id, *read));
        }
        *read = link.as_head();
    }
    Ok(())
}

fn broken_after(id: &ChainId, read: Head) -> Error {
    Error::Conflict(format!(
        "{id} is damaged after record {}, so nothing was rebuilt; `arrestor audit verify` says more",
        read.position
    ))
}
