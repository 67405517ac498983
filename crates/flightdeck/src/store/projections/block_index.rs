//! Notes which workspace, types, sessions and hours each block has events of.

use std::collections::{BTreeSet, HashMap};

use arrestor_rules::Time;
use sqlx::PgConnection;

use crate::error::Result;
use crate::store::bind_columns;
use crate::store::ledger::block::StoredBlock;
use crate::store::ledger::ingest::CallEvent;

/// Something by which blocks are searched.
#[derive(Clone, Copy)]
pub enum Term<'a> {
    Workspace(&'a str),
    Type(&'a str),
    Session(&'a str),
}

impl Term<'_> {
    /// What the index holds for it. If two terms share one, a block is opened in vain.
    pub fn checksum(self) -> i32 {
        let (seed, text) = match self {
            Self::Workspace(id) => (1, id),
            Self::Type(kind) => (2, kind),
            Self::Session(id) => (3, id),
        };
        let mut hasher = crc32fast::Hasher::new_with_initial(seed);
        hasher.update(text.as_bytes());
        hasher.finalize().cast_signed()
    }
}

struct IndexRow {
    sequence: i64,
    first_at: Time,
    last_at: Time,
    /// An array literal, since arrays cannot nest unevenly.
    terms: String,
}

#[derive(Default)]
pub struct BlockIndex<'a> {
    rows: Vec<IndexRow>,
    /// The first and the last block, by workspace and by the number of the hour.
    hours: HashMap<(&'a str, i64), (i64, i64)>,
}

impl<'a> BlockIndex<'a> {
    pub fn add(&mut self, block: &'a StoredBlock, events: &[CallEvent]) {
        let sequence = block.sequence;
        let mut terms = vec![Term::Workspace(&block.workspace_id).checksum()];
        let mut hours = BTreeSet::new();
        for event in events {
            terms.push(Term::Type(&event.kind).checksum());
            if let Some(session_id) = &event.session_id {
                terms.push(Term::Session(session_id).checksum());
            }
            hours.insert(event.timestamp.timestamp() / 3600);
        }

        for hour in hours {
            let span = self.hours.entry((&block.workspace_id, hour));
            let (first, last) = span.or_insert((sequence, sequence));
            *first = sequence.min(*first);
            *last = sequence.max(*last);
        }
        terms.sort_unstable();
        terms.dedup();
        let terms = Vec::from_iter(terms.iter().map(i32::to_string)).join(",");
        self.rows.push(IndexRow {
            sequence,
            first_at: block.first_at,
            last_at: block.last_at,
            terms: format!("{{{terms}}}"),
        });
    }

    pub async fn write(self, sql: &mut PgConnection) -> Result<()> {
        let (keys, spans): (Vec<_>, Vec<_>) = self.hours.into_iter().unzip();
        let (workspace_ids, hours): (Vec<&str>, Vec<i64>) = keys.into_iter().unzip();
        let (firsts, lasts): (Vec<i64>, Vec<i64>) = spans.into_iter().unzip();
        let upsert = sqlx::query(
            "WITH blocks AS (
                 INSERT INTO block_index
                 SELECT unnest($1::bigint[]), unnest($2::timestamptz[]), unnest($3::timestamptz[]),
                     unnest($4::text[])::integer[]
                 ON CONFLICT (sequence) DO UPDATE
                 SET first_at = excluded.first_at, last_at = excluded.last_at, terms = excluded.terms
             )
             INSERT INTO ledger_hours AS known
             SELECT to_timestamp(unnest($5::bigint[]) * 3600), unnest($6::text[]), unnest($7::bigint[]),
                 unnest($8::bigint[])
             ON CONFLICT (hour, workspace_id) DO UPDATE
             SET first_sequence = least(known.first_sequence, excluded.first_sequence),
                 last_sequence = greatest(known.last_sequence, excluded.last_sequence)",
        );
        bind_columns!(upsert, self.rows, sequence, first_at, last_at, terms)
            .bind(hours)
            .bind(workspace_ids)
            .bind(firsts)
            .bind(lasts)
            .execute(sql)
            .await?;
        Ok(())
    }
}
