//! Stores what gateways ship, exactly once.

use arrestor_rules::audit::{CallData, Event, PLATFORM, kind};
use arrestor_rules::fleet::check_id;
use arrestor_wire::Shipment;
use base64::prelude::*;
use serde_json::json;

use super::call_batch::CallBatch;
use super::change::event;
use super::{Store, parse_id};
use crate::error::Result;

/// Parses one shipped line. It returns `None` if the line is not an event that can be stored.
fn parse(line: &[u8]) -> Option<Event<'_, CallData<'_>>> {
    let event: Event<CallData> = serde_json::from_str(str::from_utf8(line).ok()?).ok()?;
    let fits_postgres = event.timestamp.timestamp() >= 0;
    (fits_postgres && check_id(&event.workspace_id).is_ok()).then_some(event)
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
        let mut change = self.begin_routine().await?;
        let stored: i64 = sqlx::query_scalar(
            "INSERT INTO shipments (boot) VALUES ($1) ON CONFLICT (boot) DO UPDATE \
                 SET shipped_at = now()
             RETURNING stored_bytes",
        )
        .bind(boot)
        .fetch_one(&mut *change.sql)
        .await?;

        let already_stored = (stored.clamp(start, end) - start) as usize;
        let lines: Vec<_> = shipment.lines[already_stored..]
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.is_empty())
            .map(|line| (line, parse(line)))
            .collect();

        // Unreadable lines and gaps are recorded in the platform's chain.
        let mut chains: Vec<&str> = Vec::new();
        for (_, event) in &lines {
            match event {
                Some(event) => chains.push(&event.workspace_id),
                None => chains.push(PLATFORM),
            }
        }
        let misses_bytes = stored < start;
        let ends_changed_file = changed_bytes.is_some() && stored < end;
        if misses_bytes || ends_changed_file {
            chains.push(PLATFORM);
        }
        chains.dedup();
        change.lock_chains(&chains).await?;

        let from_gateway = |kind, data| Event {
            gateway: Some((&shipment.gateway).into()),
            ..event(kind, PLATFORM, data)
        };
        if misses_bytes {
            let gap =
                json!({ "reason": "spool_bytes_missing", "boot": boot, "bytes": start - stored });
            change.record(&from_gateway(kind::AUDIT_GAP, gap));
        }
        if ends_changed_file {
            let gap =
                json!({ "reason": "spool_bytes_changed", "boot": boot, "bytes": changed_bytes });
            change.record(&from_gateway(kind::AUDIT_GAP, gap));
        }

        let mut batch = CallBatch::default();
        for (line, event) in &lines {
            if let Some(event) = event {
                change.chains.append(&self.chain_keys, event, line.to_vec());
                batch.add(event);
            } else {
                let kept = json!({ "boot": boot, "base64": BASE64_STANDARD.encode(line) });
                change.record(&from_gateway(kind::AUDIT_RECORD_UNREADABLE, kept));
            }
        }
        batch.write(&mut change, boot).await?;

        sqlx::query(
            "UPDATE shipments SET stored_bytes = greatest(stored_bytes, $2) WHERE boot = $1",
        )
        .bind(boot)
        .bind(end)
        .execute(&mut *change.sql)
        .await?;
        change.commit().await?;

        if shipment.last {
            self.close_calls_of_ended_run(&shipment.gateway, boot)
                .await?;
        }
        Ok(lines.len() as u64)
    }
}
