//! Ships the spool to Flightdeck, in order and at least once.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arrestor_net::trouble::Trouble;
use arrestor_wire::{CHANGED_BYTES, Shipment};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tonic::Request;

use super::FleetMember;
use super::{Client, RETRY_PAUSE};

/// Under load, this pause is what makes the batches large.
const GATHER_PAUSE: Duration = Duration::from_millis(50);
const STORE_TIMEOUT: Duration = Duration::from_secs(30);
const MARK_INTERVAL: Duration = Duration::from_millis(250);

/// Ships batches for as long as the gateway runs, and waits for new lines in between.
pub async fn run(member: Arc<FleetMember>) {
    let mut trouble = Trouble::default();
    loop {
        let shipped = ship_batch(&member, false).await;
        match trouble.note("ship audit events", shipped) {
            // Another batch is waiting.
            Some(true) => {}
            Some(false) => {
                sleep(GATHER_PAUSE).await;
                // The timeout retries lines that the disk would not take.
                let written = member.spool.has_new_lines.notified();
                timeout(Duration::from_secs(5), written).await.ok();
            }
            None => sleep(RETRY_PAUSE).await,
        }
    }
}

/// Keeps the spool's marker up to date. It is a task of its own, because shipping may wait for long.
pub async fn mark_ends(member: Arc<FleetMember>) {
    loop {
        sleep(MARK_INTERVAL).await;
        let member = member.clone();
        // A disk that refuses this refuses the spool's lines too, which is reported.
        spawn_blocking(move || member.spool.mark_end()).await.ok();
    }
}

/// Ships one batch, and returns whether another is waiting.
pub(super) async fn ship_batch(member: &Arc<FleetMember>, ending: bool) -> anyhow::Result<bool> {
    let reader = member.clone();
    let batch = spawn_blocking(move || reader.spool.next_batch(ending)).await?;
    let Some(batch) = batch.context("cannot read the spool")? else {
        return Ok(false);
    };

    let shipment = &Shipment {
        gateway: member.name.clone(),
        boot: batch.boot.to_string(),
        offset: batch.offset,
        lines: batch.lines.clone(),
        last: batch.last,
    };
    let ship = |mut client: Client| async move {
        let mut request = Request::new(shipment.clone());
        if let Some(bytes) = batch.changed_bytes {
            request.metadata_mut().insert(CHANGED_BYTES, bytes.into());
        }
        client.ship(request).await
    };
    member.link.ask(STORE_TIMEOUT, ship).await?;

    if batch.changed_bytes.is_some() {
        tracing::error!(
            boot = %batch.boot,
            "a spool file had changed on the disk, so its records may be wrong"
        );
    }
    let more_waiting = batch.more_waiting;
    let spool = member.spool.clone();
    let acknowledged = spawn_blocking(move || spool.acknowledge(&batch)).await?;
    acknowledged.context("cannot delete a shipped spool file")?;
    Ok(more_waiting)
}
