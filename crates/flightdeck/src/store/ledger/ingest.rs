//! Stores what gateways ship, exactly once.

use std::collections::BTreeMap;

use arrestor_rules::audit::capture::CapturedLine;
use arrestor_rules::audit::{CallData, ChainId, Event, PLATFORM, kind};
use arrestor_rules::fleet::check_id;
use arrestor_wire::Shipment;
use base64::prelude::*;
use serde_json::{Value, json};
use uuid::Uuid;

use super::block::{MAX_BLOCK_RECORDS, NewBlock, split_lines};
use super::chains::{NewRecord, ShippedBlocks};
use crate::error::{Error, Result};
use crate::store::change::{Change, event};
use crate::store::projections::Batch;
use crate::store::{Store, indexable, parse_id};

pub type CallEvent<'a> = Event<'a, CallData<'a>>;

/// Parses one shipped line. It returns `None` if the line is not an event that can be stored.
pub fn parse(line: &[u8]) -> Option<CallEvent<'_>> {
    let event: CallEvent = serde_json::from_str(str::from_utf8(line).ok()?).ok()?;
    let fits_postgres = event.timestamp.timestamp() >= 0;
    (fits_postgres && check_id(&event.workspace_id).is_ok()).then_some(event)
}

/// The new lines of a shipment, by kind.
#[derive(Default)]
struct Lines<'a> {
    events: Vec<(&'a [u8], CallEvent<'a>)>,
    content: Vec<&'a [u8]>,
    unreadable: Vec<&'a [u8]>,
}

impl<'a> Lines<'a> {
    fn sort(bytes: &'a [u8]) -> Self {
        let mut lines = Self::default();
        for line in split_lines(bytes) {
            if CapturedLine::begins(line) {
                lines.content.push(line);
            } else if let Some(event) = parse(line) {
                lines.events.push((line, event));
            } else {
                lines.unreadable.push(line);
            }
        }
        lines
    }

    fn pack(&self) -> Vec<NewBlock> {
        let mut by_chain: BTreeMap<(&str, &str), Vec<_>> = BTreeMap::new();
        for entry @ (_, event) in &self.events {
            let chain = (&*event.workspace_id, kind::chain(&event.kind));
            by_chain.entry(chain).or_default().push(entry);
        }

        let mut blocks = Vec::new();
        for ((workspace_id, chain), events) in by_chain {
            for run in events.chunks(MAX_BLOCK_RECORDS) {
                let id = ChainId {
                    workspace_id: workspace_id.into(),
                    chain: chain.into(),
                };
                let records = run
                    .iter()
                    .map(|(line, event)| NewRecord::of(event, line.to_vec()));
                blocks.push(NewBlock::pack(id, records.collect()));
            }
        }
        blocks
    }
}

/// What the database says as a shipment arrives.
#[derive(sqlx::FromRow)]
struct Arrival {
    /// How much of the run was stored before.
    stored_bytes: i64,
    /// Whether a replica of the first release must be able to read what is stored.
    needs_first_format: bool,
    has_queued_blocks: bool,
}

impl Store {
    /// Stores a shipment, and returns how many of its events were new.
    ///
    /// `changed_bytes` is the size of the spool file that the shipment ends, if that file has
    /// changed on the gateway's disk.
    pub async fn ingest(&self, shipment: &Shipment, changed_bytes: Option<u64>) -> Result<u64> {
        let boot = parse_id(&shipment.boot)?;
        let start = shipment.offset as i64;
        let end = start + shipment.lines.len() as i64;

        // 1. All that needs no chain comes before the lock, which kills wait for.
        let mut change = self.begin_routine().await?;
        let arrival = change.note_arrival(shipment, boot, end).await?;
        if arrival.needs_first_format && arrival.has_queued_blocks {
            // Rows are projected at once, and must not overtake those. The gateway tries again.
            self.projections_wanted.notify_one();
            return Err(Error::Unavailable(
                "it is going back to the first format".into(),
            ));
        }
        let first_new_byte = arrival.stored_bytes.clamp(start, end);
        let new_bytes = &shipment.lines[(first_new_byte - start) as usize..];
        let lines = Lines::sort(new_bytes);
        change.store_content(&lines.content).await?;
        let blocks = if arrival.needs_first_format {
            Vec::new()
        } else {
            lines.pack()
        };

        let mut damage: Vec<(&str, Value)> = Vec::new();
        if arrival.stored_bytes < start {
            let missing = start - arrival.stored_bytes;
            let gap = json!({ "reason": "spool_bytes_missing", "boot": boot, "bytes": missing });
            damage.push((kind::AUDIT_GAP, gap));
        }
        if changed_bytes.is_some() && arrival.stored_bytes < end {
            let gap =
                json!({ "reason": "spool_bytes_changed", "boot": boot, "bytes": changed_bytes });
            damage.push((kind::AUDIT_GAP, gap));
        }
        for line in &lines.unreadable {
            let kept = json!({ "boot": boot, "base64": BASE64_STANDARD.encode(line) });
            damage.push((kind::AUDIT_RECORD_UNREADABLE, kept));
        }

        // 2. The chains. Damage is recorded in the platform's.
        let workspace_ids = lines.events.iter().map(|(_, event)| &*event.workspace_id);
        let mut workspace_ids = Vec::from_iter(workspace_ids);
        if !damage.is_empty() {
            workspace_ids.push(PLATFORM);
        }
        workspace_ids.dedup();
        change.lock_chains(&workspace_ids).await?;

        for (kind, data) in damage {
            change.record(&Event {
                gateway: Some((&shipment.gateway).into()),
                ..event(kind, PLATFORM, data)
            });
        }
        if arrival.needs_first_format {
            change.store_in_first_format(&lines, boot).await?;
        } else if !blocks.is_empty() {
            change.chains.append_blocks(ShippedBlocks {
                boot,
                spool_offset: first_new_byte,
                blocks,
            });
        }
        change.commit().await?;
        self.shipped.notify_one();

        if shipment.last {
            // The run's successor must find its spend in the totals. A timer makes up for a failure.
            self.await_projections(None).await.ok();
            self.close_calls_of_ended_runs().await.ok();
        }
        Ok((lines.events.len() + lines.unreadable.len()) as u64)
    }
}

impl Change<'_> {
    /// Notes that a run is stored up to `end`. Its row stays locked, so a repeat of the shipment waits.
    async fn note_arrival(&mut self, shipment: &Shipment, boot: Uuid, end: i64) -> Result<Arrival> {
        let arrival = sqlx::query_as(
            "INSERT INTO shipments (boot) VALUES ($1)
             ON CONFLICT (boot) DO UPDATE SET shipped_at = now()
             RETURNING stored_bytes,
                 (SELECT first_release_seen_at IS NOT NULL FROM storage_state) AS needs_first_format,
                 EXISTS (SELECT FROM unprojected_blocks WHERE boot = $1) AS has_queued_blocks",
        );
        let arrival = arrival.bind(boot).fetch_one(&mut *self.sql).await?;

        let update = sqlx::query(
            "WITH ended AS (
                 INSERT INTO ended_runs
                 SELECT $1, EXISTS (SELECT FROM gateways WHERE name = $3 AND cluster_role = 'standalone')
                 WHERE $4 ON CONFLICT DO NOTHING
             )
             UPDATE shipments SET stored_bytes = greatest(stored_bytes, $2) WHERE boot = $1",
        );
        update
            .bind(boot)
            .bind(end)
            .bind(indexable(&shipment.gateway))
            .bind(shipment.last)
            .execute(&mut *self.sql)
            .await?;
        Ok(arrival)
    }

    /// The first release reads only rows, and takes all that is stored to be in the totals.
    async fn store_in_first_format(&mut self, lines: &Lines<'_>, boot: Uuid) -> Result<()> {
        let mut batch = Batch::default();
        for (line, event) in &lines.events {
            self.chains
                .append(&self.store.chain_keys, event, line.to_vec());
            batch.add(event, boot);
        }
        batch.write_and_announce(self).await
    }
}
