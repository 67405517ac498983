//! What the blocks that wait for the projector will add to the budgets' totals.
//!
//! It is worked out only while a workspace's projections are stuck or being rebuilt, so that its
//! budgets stay exact for gateways that have not made those calls themselves.

use std::collections::HashMap;

use arrestor_rules::audit::Outcome;
use arrestor_rules::call::Plane;
use arrestor_wire::{Spend, SpendRequest};
use chrono::{Datelike, NaiveDate};

use super::key_spend::Added;
use super::totals::day_of;
use crate::error::Result;
use crate::store::Store;
use crate::store::ledger::block::{StoredBlock, select_blocks, split_lines};
use crate::store::ledger::ingest::{CallEvent, parse};

/// How many more blocks one request reads. The next one goes on from there.
const BLOCKS_PER_REQUEST: usize = 100;

/// The sums of one workspace's queue, from its first block on.
#[derive(Default)]
pub struct QueuedSpend {
    /// The blocks that are summed up, in order.
    sequences: Vec<i64>,
    sessions: HashMap<String, Added>,
    /// By day, and then by caller.
    days: HashMap<NaiveDate, HashMap<String, Added>>,
}

impl QueuedSpend {
    /// Brings the sums up to a queue of these blocks. It returns whether they then cover all of it.
    pub async fn follow(&mut self, store: &Store, queue: &[i64]) -> Result<bool> {
        if !queue.starts_with(&self.sequences) {
            *self = Self::default();
        }
        let unread = &queue[self.sequences.len()..];
        let next = &unread[..unread.len().min(BLOCKS_PER_REQUEST)];
        if !next.is_empty() {
            let query = sqlx::query_as(select_blocks!("WHERE sequence = ANY ($1)"));
            let query = query.persistent(false).bind(next);
            let blocks: Vec<StoredBlock> = query.fetch_all(&store.database.lookups).await?;
            for block in blocks {
                split_lines(&block.lines())
                    .filter_map(parse)
                    .for_each(|event| self.add(&event));
            }
            self.sequences.extend(next);
        }
        Ok(self.sequences.len() == queue.len())
    }

    fn add(&mut self, event: &CallEvent) {
        let data = &event.data;
        let was_sent = data
            .outcome
            .is_some_and(|outcome| outcome != Outcome::NotSent);
        if !was_sent || data.plane == Some(Plane::Local) {
            return;
        }
        let cost = data
            .usage
            .and_then(|usage| usage.cost_usd)
            .unwrap_or_default();
        let callers = self.days.entry(day_of(event)).or_default();
        let key_name = event.key_name.as_deref().unwrap_or_default();
        let session = event
            .session_id
            .as_deref()
            .map(|id| self.sessions.entry(id.into()));
        for sum in session.into_iter().chain([callers.entry(key_name.into())]) {
            let sum = sum.or_default();
            sum.calls += 1;
            sum.cost += cost.0 as i64;
        }
    }

    pub fn add_to(&self, spend: &mut Spend, request: &SpendRequest) {
        let session = request
            .session_id
            .as_ref()
            .and_then(|id| self.sessions.get(id));
        let session = session.copied().unwrap_or_default();
        spend.session_calls += session.calls as u64;
        spend.session_cost += session.cost as u64;

        let today: NaiveDate = request.day.parse().unwrap_or_default();
        for (day, callers) in &self.days {
            let cost: i64 = callers.values().map(|caller| caller.cost).sum();
            let caller = request.key_name.as_ref().and_then(|name| callers.get(name));
            let caller = caller.copied().unwrap_or_default();
            if day.with_day(1) == today.with_day(1) {
                spend.month_cost += cost as u64;
                spend.key_month_cost += caller.cost as u64;
            }
            if *day == today {
                spend.day_cost += cost as u64;
                spend.key_day_cost += caller.cost as u64;
                spend.key_day_calls += caller.calls as u64;
            }
        }
    }
}
