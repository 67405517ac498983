//! Projections: the calls, sessions, usage and spend that are derived from the ledger.
//!
//! A shipment is acknowledged once its blocks are in the ledger. The projector derives these tables
//! from them afterwards, in large batches and without a chain's lock. If that fails, the blocks stay
//! queued, and budgets count them from there.

pub mod activity;
pub mod block_index;
pub mod call_notes;
mod call_rows;
mod key_spend;
mod local_calls;
mod overruns;
pub mod projector;
pub mod queued_spend;
pub mod rebuild;
mod totals;
mod unfinished_calls;
mod upkeep;
pub mod warnings;

use call_rows::CallRows;
use local_calls::LocalCalls;
use sqlx::PgConnection;
use totals::Totals;
use uuid::Uuid;

use super::change::Change;
use super::ledger::ingest::CallEvent;
use crate::error::Result;

/// What some events add to the projections.
#[derive(Default)]
pub struct Batch<'a> {
    calls: CallRows<'a>,
    totals: Totals<'a>,
    local_calls: LocalCalls<'a>,
}

impl<'a> Batch<'a> {
    /// Adds an event of the gateway run `boot`.
    pub fn add(&mut self, event: &'a CallEvent, boot: Uuid) {
        self.add_to_totals(event);
        self.calls.add(event, boot);
    }

    fn add_to_totals(&mut self, event: &'a CallEvent) {
        self.totals.add(event);
        self.local_calls.add(event);
    }

    async fn write(&mut self, sql: &mut PgConnection) -> Result<()> {
        // A gateway that was silent for long had its calls closed as unknown. Their true results
        // replace those, so that each call counts once.
        for result in self.calls.write(sql).await? {
            self.totals.take_back_unknown_result(result);
        }
        self.local_calls.write(sql).await?;
        self.totals.write(sql).await
    }

    /// Writes the batch, and records the news about budgets that it brings.
    pub async fn write_and_announce(mut self, change: &mut Change<'_>) -> Result<()> {
        self.write(&mut change.sql).await?;
        self.totals.announce(change).await
    }
}
