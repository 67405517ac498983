//! Reads a chain's records by their positions, from rows and from blocks alike.

use std::ops::RangeInclusive;

use arrestor_rules::Time;
use arrestor_rules::audit::{ChainId, Event, Link};
use arrestor_rules::digest::Digest;
use serde::de::IgnoredAny;
use sqlx::postgres::PgRow;
use sqlx::{FromRow, PgExecutor, Row};

use super::block::{MAX_BLOCK_RECORDS, StoredBlock, select_blocks};
use crate::error::Result;
use crate::store::Store;
use crate::store::database::ConnectionPool;
use crate::store::listing::Direction;

const PAGE_RECORDS: i64 = 5000;

pub type Positions = RangeInclusive<i64>;

pub struct StoredRecord {
    pub link: Link,
    pub event: Vec<u8>,
}

impl FromRow<'_, PgRow> for StoredRecord {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        let link = Link {
            position: row.try_get("position")?,
            prev_hash: Digest(row.try_get("prev_hash")?),
            hmac: Digest(row.try_get("hmac")?),
            hash: Digest(row.try_get("hash")?),
        };
        Ok(Self {
            link,
            event: row.try_get("event")?,
        })
    }
}

impl StoredRecord {
    /// The event without its data, or `None` if it was altered beyond reading.
    pub fn summary(&self) -> Option<Event<'_, IgnoredAny>> {
        serde_json::from_slice(&self.event).ok()
    }
}

/// A span of time, with both ends included. An end that is `None` is open.
#[derive(Clone, Copy)]
pub struct Period {
    pub from: Option<Time>,
    pub to: Option<Time>,
}

impl Period {
    pub fn holds(self, time: Time) -> bool {
        self.from.is_none_or(|from| from <= time) && self.to.is_none_or(|to| time <= to)
    }
}

/// Splits positions into runs that are short enough to be read at once.
pub fn pages(positions: Positions) -> impl Iterator<Item = Positions> {
    let last = *positions.end();
    let starts = positions.step_by(PAGE_RECORDS as usize);
    starts.map(move |first| first..=last.min(first + PAGE_RECORDS - 1))
}

/// Reads the records at these positions that are stored as rows.
pub async fn rows_at(
    sql: impl PgExecutor<'_>,
    id: &ChainId,
    positions: &Positions,
) -> Result<Vec<StoredRecord>> {
    let query = sqlx::query_as(
        "SELECT position, prev_hash, hmac, hash, event FROM audit_records
         WHERE workspace_id = $1 AND chain = $2 AND position BETWEEN $3 AND $4",
    );
    let query = query
        .persistent(false)
        .bind(&id.workspace_id)
        .bind(&id.chain);
    let query = query.bind(positions.start()).bind(positions.end());
    Ok(query.fetch_all(sql).await?)
}

/// Reads the blocks that hold any of these positions.
pub async fn blocks_at(
    sql: impl PgExecutor<'_>,
    id: &ChainId,
    positions: &Positions,
) -> Result<Vec<StoredBlock>> {
    let query = sqlx::query_as(select_blocks!(
        "WHERE workspace_id = $1 AND chain = $2 AND last_position BETWEEN $3 AND $4 + $5
             AND first_position <= $4"
    ));
    let query = query
        .persistent(false)
        .bind(&id.workspace_id)
        .bind(&id.chain);
    let query = query.bind(positions.start()).bind(positions.end());
    Ok(query.bind(MAX_BLOCK_RECORDS as i64).fetch_all(sql).await?)
}

/// Reads the records at these positions, in order.
pub async fn records_at(
    pool: &ConnectionPool,
    id: &ChainId,
    positions: &Positions,
) -> Result<Vec<StoredRecord>> {
    // A block may be turned into rows meanwhile. In this order its records are read twice, not never.
    let blocks = blocks_at(pool, id, positions).await?;
    let mut records = rows_at(pool, id, positions).await?;
    records.extend(blocks.iter().flat_map(StoredBlock::records));
    records.retain(|record| positions.contains(&record.link.position));
    records.sort_by_key(|record| record.link.position);
    records.dedup_by_key(|record| record.link.as_head());
    Ok(records)
}

/// A query for the `min` or the `max` position among the rows of a chain that lie in a period.
macro_rules! first_row_in_period {
    ($aggregate:literal) => {
        concat!(
            "SELECT ",
            $aggregate,
            "(position) FROM audit_records
             WHERE workspace_id = $1 AND chain = $2 AND position BETWEEN $3 AND $4
                 AND occurred_at >= coalesce($5, '-infinity'::timestamptz)
                 AND occurred_at <= coalesce($6, 'infinity'::timestamptz)"
        )
    };
}

impl Store {
    /// Reads one of the `pages` of a chain.
    pub async fn records(&self, id: &ChainId, page: &Positions) -> Result<Vec<StoredRecord>> {
        records_at(&self.database.exports, id, page).await
    }

    pub async fn record(&self, id: &ChainId, position: i64) -> Result<Option<StoredRecord>> {
        Ok(self.records(id, &(position..=position)).await?.pop())
    }

    /// Finds the first of these positions whose event lies in the period, going in this direction.
    pub async fn first_in_period(
        &self,
        id: &ChainId,
        positions: &Positions,
        period: Period,
        direction: Direction,
    ) -> Result<Option<i64>> {
        // Multiplying by this turns the search for the last position into one for the lowest number.
        let sign: i64 = match direction {
            Direction::Ascending => 1,
            Direction::Descending => -1,
        };
        let query = match direction {
            Direction::Ascending => first_row_in_period!("min"),
            Direction::Descending => first_row_in_period!("max"),
        };
        let in_rows: Option<i64> = sqlx::query_scalar(query)
            .persistent(false)
            .bind(&id.workspace_id)
            .bind(&id.chain)
            .bind(positions.start())
            .bind(positions.end())
            .bind(period.from)
            .bind(period.to)
            .fetch_one(&self.database.exports)
            .await?;
        let in_blocks = self.first_in_blocks(id, positions, period, sign).await?;
        let found = in_rows.into_iter().chain(in_blocks);
        Ok(found.min_by_key(|position| position * sign))
    }

    async fn first_in_blocks(
        &self,
        id: &ChainId,
        positions: &Positions,
        period: Period,
        sign: i64,
    ) -> Result<Option<i64>> {
        // A block may have events before and after the period, and none within. Then the next is tried.
        let mut tried = i64::MIN;
        loop {
            let query = sqlx::query_as(select_blocks!(
                "WHERE workspace_id = $1 AND chain = $2 AND last_position >= $3
                     AND first_position <= $4 AND last_at >= coalesce($5, '-infinity'::timestamptz)
                     AND first_at <= coalesce($6, 'infinity'::timestamptz) AND last_position * $7 > $8
                 ORDER BY last_position * $7 LIMIT 1"
            ));
            let block: Option<StoredBlock> = query
                .persistent(false)
                .bind(&id.workspace_id)
                .bind(&id.chain)
                .bind(positions.start())
                .bind(positions.end())
                .bind(period.from)
                .bind(period.to)
                .bind(sign)
                .bind(tried)
                .fetch_optional(&self.database.exports)
                .await?;
            let Some(block) = block else {
                return Ok(None);
            };

            let is_wanted = |record: &StoredRecord| {
                let time = record.summary().map(|event| event.timestamp);
                positions.contains(&record.link.position) && time.is_some_and(|at| period.holds(at))
            };
            let wanted = block.records().into_iter().filter(is_wanted);
            let first = wanted.min_by_key(|record| record.link.position * sign);
            if let Some(first) = first {
                return Ok(Some(first.link.position));
            }
            tried = block.last_position * sign;
        }
    }
}
