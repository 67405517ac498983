//! Takes blocks from their queue, and derives the projections from them.

use std::collections::HashMap;
use std::time::Duration;

use arrestor_net::trouble::Trouble;
use arrestor_rules::call::Plane;
use arrestor_rules::json::quoted;
use sqlx::PgConnection;
use tokio::time::{Instant, sleep};

use super::block_index::BlockIndex;
use super::{Batch, activity};
use crate::error::Result;
use crate::store::Store;
use crate::store::change::Change;
use crate::store::ledger::block::{StoredBlock, select_blocks, split_lines};
use crate::store::ledger::ingest::{CallEvent, parse};
use crate::store::predecessors::{Start, began_at};

/// A batch ends with the shipment that passes either of these.
const BATCH_RECORDS: i64 = 50_000;
const BATCH_BLOCKS: i64 = 1000;
/// Each takes a place in Postgres's table of locks.
const BATCH_WORKSPACES: i64 = 100;
const RECORDS_READ_FOR_A_KILL: i64 = 200;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long a reader waits for the projections, and how often it looks.
const READER_PATIENCE: Duration = Duration::from_secs(2);
const READER_PAUSE: Duration = Duration::from_millis(10);

/// The arguments of the advisory lock that whoever writes a workspace's projections holds.
macro_rules! projection_lock {
    ($workspace_id:literal) => {
        concat!(
            "(hashtext('arrestor projections'), hashtext(",
            $workspace_id,
            "))"
        )
    };
}

/// Waits for the projection locks of these workspaces, and holds them until the transaction ends.
pub async fn lock_projections(sql: &mut PgConnection, workspace_ids: &[String]) -> Result<()> {
    let lock = sqlx::query(concat!(
        "SELECT pg_advisory_xact_lock",
        projection_lock!("id"),
        " FROM (SELECT unnest($1::text[]) AS id ORDER BY 1) sorted"
    ));
    lock.bind(workspace_ids).execute(sql).await?;
    Ok(())
}

/// Takes those of the projection locks that are free, and returns their workspaces.
pub async fn try_lock_projections(
    sql: &mut PgConnection,
    workspace_ids: &[String],
) -> Result<Vec<String>> {
    let lock = sqlx::query_scalar(concat!(
        "SELECT id FROM unnest($1::text[]) id WHERE pg_try_advisory_xact_lock",
        projection_lock!("id")
    ));
    Ok(lock.bind(workspace_ids).fetch_all(sql).await?)
}

/// How far the projections are behind the ledger.
#[derive(Default, sqlx::FromRow)]
pub struct Backlog {
    pub blocks: i64,
    /// How long the oldest of them has waited.
    pub seconds: f64,
}

/// One replica's projector. Several can run at once, and each workspace is with one at a time.
#[derive(Default)]
pub struct Projector {
    /// The workspaces whose last batch has failed. Each is tried alone, so that it holds up no other.
    failing: HashMap<String, Failure>,
}

/// How much a batch has taken from the queue.
#[derive(PartialEq, Eq)]
enum Taken {
    Nothing,
    Some,
    /// As much as a batch can.
    Full,
}

struct Failure {
    retry_at: Instant,
    trouble: Trouble,
}

impl Projector {
    /// Projects one batch, and returns whether a further one is waiting.
    pub async fn run_once(&mut self, store: &Store) -> Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT workspace_id FROM unprojected_blocks WHERE workspace_id <> ALL ($1)
             GROUP BY 1 ORDER BY min(sequence) LIMIT $2",
        );
        let query = query.bind(Vec::from_iter(self.failing.keys()));
        let waiting: Vec<String> = query
            .bind(BATCH_WORKSPACES)
            .fetch_all(&store.database.urgent)
            .await?;

        let mut has_more = false;
        if !waiting.is_empty() {
            match store.project(&waiting).await {
                Ok(Taken::Nothing) => {}
                Ok(taken) => {
                    has_more = taken == Taken::Full || waiting.len() as i64 == BATCH_WORKSPACES
                }
                // It is not known whose fault this was.
                Err(_) => self
                    .failing
                    .extend(waiting.into_iter().map(|id| (id, Failure::new()))),
            }
        }

        let mut recovered = Vec::new();
        let mut due = Vec::from_iter(&mut self.failing);
        due.retain(|(_, failure)| failure.retry_at <= Instant::now());
        due.sort_by_key(|(_, failure)| failure.retry_at);
        for (id, failure) in due {
            let projected = store.project(std::slice::from_ref(id)).await;
            let job = format!("update the calls and totals of workspace `{id}`");
            match failure.trouble.note(&job, projected) {
                Some(taken) => {
                    has_more |= taken == Taken::Full;
                    recovered.push(id.clone());
                }
                // A failure may take seconds, so the healthy workspaces get a turn after each.
                None => {
                    failure.retry_at = Instant::now() + RETRY_PAUSE;
                    break;
                }
            }
        }
        self.failing.retain(|id, _| !recovered.contains(id));
        Ok(has_more)
    }
}

impl Failure {
    fn new() -> Self {
        Self {
            retry_at: Instant::now(),
            trouble: Trouble::default(),
        }
    }
}

impl Store {
    /// Projects the oldest blocks of those workspaces that nobody else is working on.
    async fn project(&self, workspace_ids: &[String]) -> Result<Taken> {
        // With one connection, a kill waits for the whole of a batch.
        let most_records = if self.database.has_one_connection() {
            BATCH_RECORDS / 25
        } else {
            BATCH_RECORDS
        };
        let mut change = self.begin_routine().await?;
        // Postgres hears nothing while a batch is read, and this transaction has locked no chain.
        sqlx::query("SET LOCAL idle_in_transaction_session_timeout = '30s'")
            .execute(&mut *change.sql)
            .await?;
        let locked = try_lock_projections(&mut change.sql, workspace_ids).await?;

        // Shipments are taken whole and in order, so that a run's totals reach up to one offset.
        let take = sqlx::query_scalar(
            "DELETE FROM unprojected_blocks WHERE (workspace_id, boot, spool_offset) IN (
                 SELECT workspace_id, boot, spool_offset FROM (
                     SELECT *, sum(records) OVER (ORDER BY sequence) - records AS records_before
                     FROM unprojected_blocks WHERE workspace_id = ANY ($1) ORDER BY sequence LIMIT $2
                 ) oldest WHERE records_before < $3)
             RETURNING sequence",
        );
        let take = take.persistent(false).bind(&locked).bind(BATCH_BLOCKS);
        let sequences: Vec<i64> = take.bind(most_records).fetch_all(&mut *change.sql).await?;
        if sequences.is_empty() {
            return Ok(Taken::Nothing);
        }
        let query = sqlx::query_as(select_blocks!(
            "WHERE sequence = ANY ($1) ORDER BY sequence"
        ));
        let query = query.persistent(false).bind(&sequences);
        let blocks: Vec<StoredBlock> = query.fetch_all(&mut *change.sql).await?;
        let starts = Start::read_all(&mut *change.sql, &locked).await?;

        let lines = Vec::from_iter(blocks.iter().map(StoredBlock::lines));
        let parse_all = |lines| Vec::from_iter(split_lines(lines).filter_map(parse));
        let events = Vec::from_iter(lines.iter().map(Vec::as_slice).map(parse_all));
        let mut index = BlockIndex::default();
        let mut batch = Batch::default();
        for (block, events) in blocks.iter().zip(&events) {
            index.add(block, events);
            let start = starts.get(&block.workspace_id);
            for event in events {
                let is_own = |start: &Start| {
                    start.owns(
                        &block.chain,
                        block.first_position,
                        began_at(event.timestamp, event.data.call_id),
                    )
                };
                if start.is_none_or(is_own) {
                    batch.add(event, block.boot);
                }
            }
        }
        index.write(&mut change.sql).await?;
        batch.write_and_announce(&mut change).await?;
        change.commit().await?;

        let records: usize = events.iter().map(Vec::len).sum();
        if records as i64 >= most_records || sequences.len() as i64 >= BATCH_BLOCKS {
            return Ok(Taken::Full);
        }
        Ok(Taken::Some)
    }

    /// Begins routine work on a workspace's projections, after the batch that is being written.
    /// It returns `None` if they stay locked, as during a rebuild.
    pub async fn begin_between_projections(
        &self,
        workspace_id: &str,
    ) -> Result<Option<Change<'_>>> {
        let mut change = self.begin_routine().await?;
        match lock_projections(&mut change.sql, &[workspace_id.into()]).await {
            Ok(()) => Ok(Some(change)),
            Err(_) => Ok(None),
        }
    }

    /// Waits until the projections, of one workspace or of all, hold what is in the ledger now, so that a list shows all that has
    /// been shipped. It waits only briefly, and not for a workspace that is far behind.
    pub async fn await_projections(&self, workspace_id: Option<&str>) -> Result<()> {
        let deadline = Instant::now() + READER_PATIENCE;
        let mut awaited = i64::MAX;
        while Instant::now() < deadline {
            let query = sqlx::query_scalar(
                "SELECT max(newest) FROM (
                     SELECT max(sequence) AS newest FROM unprojected_blocks
                     WHERE sequence <= $1 AND ($3::text IS NULL OR workspace_id = $3)
                     GROUP BY workspace_id HAVING min(queued_at) > now() - 4 * $2) keeping_up",
            );
            let query = query.bind(awaited).bind(READER_PATIENCE).bind(workspace_id);
            let Some(newest) = query.fetch_one(&self.database.urgent).await? else {
                break;
            };
            awaited = newest;
            self.projections_wanted.notify_one();
            sleep(READER_PAUSE).await;
        }
        Ok(())
    }

    /// Whether a session has tool calls among the newest events that are not projected yet. A kill
    /// asks this, and cannot wait.
    pub async fn has_queued_tool_calls(
        &self,
        workspace_id: &str,
        session_id: &str,
    ) -> Result<bool> {
        let query = sqlx::query_as(select_blocks!(
            "WHERE sequence = ANY (ARRAY(
                 SELECT sequence FROM (
                     SELECT sequence, sum(records) OVER (ORDER BY sequence DESC) - records AS newer_records
                     FROM unprojected_blocks WHERE workspace_id = $1 ORDER BY sequence DESC LIMIT $2
                 ) newest WHERE newer_records < $2))"
        ));
        let query = query.bind(workspace_id).bind(RECORDS_READ_FOR_A_KILL);
        let blocks: Vec<StoredBlock> = query.fetch_all(&self.database.urgent).await?;

        let spelling = quoted(session_id);
        let finder = memchr::memmem::Finder::new(&spelling);
        let is_tool_call = |event: CallEvent| {
            event.session_id.as_deref() == Some(session_id)
                && event.data.plane == Some(Plane::Mcp)
                && activity::count(&event).0 > 0
        };
        Ok(blocks.iter().any(|block| {
            let lines = block.lines();
            let about_session = split_lines(&lines).filter(|line| finder.find(line).is_some());
            about_session.filter_map(parse).any(is_tool_call)
        }))
    }

    pub async fn projection_backlog(&self) -> Result<Backlog> {
        let query = sqlx::query_as(
            "SELECT count(*) AS blocks,
                 coalesce(extract(epoch FROM now() - min(queued_at)), 0)::float8 AS seconds
             FROM unprojected_blocks",
        );
        Ok(query.fetch_one(&self.database.urgent).await?)
    }
}
