//! Finds the events of a list among the blocks. It opens only those that the block index names, and
//! those that are not in it yet.

use super::block::{StoredBlock, select_blocks};
use super::events::{Filter, Place, StoredEvent};
use super::records::Period;
use crate::error::{Error, Result};
use crate::store::Store;
use crate::store::projections::block_index::Term;

/// The newest blocks are looked at in order, which is quickest for a common kind of event. Any
/// others are found by their terms, which is quickest for a rare one.
const NEWEST_BLOCKS: i64 = 2000;
const CANDIDATES_PER_QUERY: i64 = 1000;
const BLOCKS_PER_QUERY: usize = 16;

/// What the blocks that are worth opening must have.
struct Search<'a> {
    filter: &'a Filter,
    types: Option<Vec<&'static str>>,
    all_of: Vec<i32>,
    any_of: Option<Vec<i32>>,
}

impl<'a> Search<'a> {
    fn new(filter: &'a Filter) -> Self {
        let types = filter.possible_types();
        let workspace = filter.workspace_id.as_deref().map(Term::Workspace);
        let session = filter.session_id.as_deref().map(Term::Session);
        let type_term = |kind: &&str| Term::Type(kind).checksum();
        Self {
            filter,
            all_of: workspace
                .into_iter()
                .chain(session)
                .map(Term::checksum)
                .collect(),
            any_of: types
                .as_ref()
                .map(|types| types.iter().map(type_term).collect()),
            types,
        }
    }

    /// Adds the block's matching events below a place, newest first, until `found` has `wanted`.
    fn collect(
        &self,
        block: &StoredBlock,
        below: Place,
        wanted: usize,
        found: &mut Vec<StoredEvent>,
    ) -> Result<()> {
        let filter = self.filter;
        let period = Period {
            from: filter.from,
            to: filter.to,
        };
        if filter
            .workspace_id
            .as_ref()
            .is_some_and(|id| *id != block.workspace_id)
        {
            return Ok(());
        }
        for record in block.records().into_iter().rev() {
            let place = Place {
                sequence: block.sequence,
                position: record.link.position,
            };
            let is_match = |event: arrestor_rules::audit::Event<_>| {
                let session_id = filter.session_id.as_deref();
                session_id.is_none_or(|id| Some(id) == event.session_id.as_deref())
                    && self
                        .types
                        .as_ref()
                        .is_none_or(|types| types.contains(&&*event.kind))
                    && period.holds(event.timestamp)
            };
            if found.len() < wanted && place < below && record.summary().is_some_and(is_match) {
                let unreadable =
                    |why| Error::Internal(format!("a stored event is unreadable: {why}"));
                found.push(StoredEvent {
                    event: record.event.try_into().map_err(unreadable)?,
                    chain: block.chain.clone(),
                    position: place.position,
                    sequence: place.sequence,
                    hash: record.link.hash,
                });
            }
        }
        Ok(())
    }
}

/// A query for the blocks that may match between two sequence numbers. With `OFFSET 0` for
/// `$ordering`, Postgres must go by the terms.
macro_rules! candidates {
    ($ordering:literal) => {
        concat!(
            "(SELECT sequence FROM (
                  SELECT sequence, first_at, last_at FROM block_index
                  WHERE (cardinality($3) = 0 OR terms @> $3) AND ($4::integer[] IS NULL OR terms && $4) ",
            $ordering,
            ") indexed
              WHERE sequence BETWEEN $1 AND $2 AND last_at >= coalesce($5, '-infinity'::timestamptz)
                  AND first_at <= coalesce($6, 'infinity'::timestamptz)
              ORDER BY sequence DESC LIMIT $8)
             UNION SELECT sequence FROM unprojected_blocks
                 WHERE sequence BETWEEN $1 AND $2 AND ($7::text IS NULL OR workspace_id = $7)
             ORDER BY sequence DESC LIMIT $8"
        )
    };
}

impl Store {
    /// Finds up to `wanted` events below a place, newest first.
    pub(super) async fn events_in_blocks(
        &self,
        filter: &Filter,
        below: Place,
        wanted: usize,
    ) -> Result<Vec<StoredEvent>> {
        let search = Search::new(filter);
        let mut found = Vec::new();
        let Some((lowest, last)) = self.blocks_of_period(filter).await? else {
            return Ok(found);
        };
        let mut highest = below.sequence.min(last);
        let lowest_of_newest = lowest.max(highest.saturating_sub(NEWEST_BLOCKS));
        let has_terms = !search.all_of.is_empty() || search.any_of.is_some();

        while highest >= lowest {
            let (query, floor) = if highest >= lowest_of_newest {
                (candidates!(""), lowest_of_newest)
            } else if has_terms {
                (candidates!("OFFSET 0"), lowest)
            } else {
                (candidates!(""), lowest)
            };
            let sequences: Vec<i64> = sqlx::query_scalar(query)
                .persistent(false)
                .bind(floor)
                .bind(highest)
                .bind(&search.all_of)
                .bind(&search.any_of)
                .bind(filter.from)
                .bind(filter.to)
                .bind(&filter.workspace_id)
                .bind(CANDIDATES_PER_QUERY)
                .fetch_all(&self.database.searches)
                .await?;

            for some in sequences.chunks(BLOCKS_PER_QUERY) {
                let query = sqlx::query_as(select_blocks!(
                    "WHERE sequence = ANY ($1) ORDER BY sequence DESC"
                ));
                let query = query.persistent(false).bind(some);
                for block in query.fetch_all(&self.database.searches).await? {
                    search.collect(&block, below, wanted, &mut found)?;
                    if found.len() == wanted {
                        return Ok(found);
                    }
                }
            }
            let last_of_full_page = sequences.get(CANDIDATES_PER_QUERY as usize - 1);
            highest = last_of_full_page.unwrap_or(&floor) - 1;
        }
        Ok(found)
    }

    /// The first and the last block that may have events in the filter's workspace and period.
    async fn blocks_of_period(&self, filter: &Filter) -> Result<Option<(i64, i64)>> {
        let has_period = filter.from.is_some() || filter.to.is_some();
        let query = sqlx::query_as(
            "SELECT min(first_sequence), max(last_sequence) FROM (
                 SELECT first_sequence, last_sequence FROM ledger_hours
                 WHERE $4 AND ($1::text IS NULL OR workspace_id = $1)
                     AND hour > coalesce($2, '-infinity'::timestamptz) - interval '1 hour'
                     AND hour <= coalesce($3, 'infinity'::timestamptz)
                 UNION ALL
                 SELECT min(sequence), max(sequence) FROM unprojected_blocks
                 UNION ALL
                 SELECT min(sequence), max(sequence) FROM ledger_blocks WHERE NOT $4) spans",
        );
        let (first, last): (Option<i64>, Option<i64>) = query
            .persistent(false)
            .bind(&filter.workspace_id)
            .bind(filter.from)
            .bind(filter.to)
            .bind(has_period)
            .fetch_one(&self.database.searches)
            .await?;
        Ok(first.zip(last))
    }
}
