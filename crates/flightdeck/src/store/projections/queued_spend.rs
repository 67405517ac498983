//! What the blocks that wait for the projector will add to the budgets' totals.
//!
//! A gateway counts its own calls until the totals have them. These sums keep budgets exact for
//! every other gateway too, such as its successor.

use std::collections::{BTreeMap, HashMap};

use arrestor_rules::audit::Outcome;
use arrestor_rules::call::Plane;
use arrestor_wire::{Spend, SpendRequest};
use chrono::{Datelike, NaiveDate};
use tokio::sync::Mutex;

use super::key_spend::Added;
use super::totals::day_of;
use crate::error::Result;
use crate::store::Store;
use crate::store::ledger::block::{StoredBlock, select_blocks, split_lines};
use crate::store::ledger::ingest::{CallEvent, parse};

/// How many more blocks one request reads. The next one goes on from there.
const BLOCKS_PER_REQUEST: usize = 100;

/// The sums of the queued blocks that have been read, by workspace and sequence number.
#[derive(Default)]
pub struct QueuedSpend(Mutex<HashMap<String, BTreeMap<i64, BlockSpend>>>);

#[derive(Default)]
struct BlockSpend {
    sessions: HashMap<String, Added>,
    /// By day, and then by caller.
    days: HashMap<NaiveDate, HashMap<String, Added>>,
}

impl Store {
    /// Adds these blocks, which are in order, to `spend`. It returns `None` if too many are unread.
    pub async fn with_queued_spend(
        &self,
        mut spend: Spend,
        request: &SpendRequest,
        queue: &[i64],
    ) -> Result<Option<Spend>> {
        // One request reads a block, and the others wait for its sums.
        let mut workspaces = self.queued_spend.0.lock().await;
        let known = workspaces.entry(request.workspace_id.clone()).or_default();
        let oldest = queue.first().unwrap_or(&i64::MAX);
        *known = known.split_off(oldest);

        let unread = queue
            .iter()
            .filter(|sequence| !known.contains_key(sequence));
        let unread = Vec::from_iter(unread.take(BLOCKS_PER_REQUEST));
        if !unread.is_empty() {
            let query = sqlx::query_as(select_blocks!("WHERE sequence = ANY ($1)"));
            let query = query.persistent(false).bind(unread);
            let blocks: Vec<StoredBlock> = query.fetch_all(&self.database.lookups).await?;
            known.extend(
                blocks
                    .iter()
                    .map(|block| (block.sequence, BlockSpend::of(block))),
            );
        }

        let today = request.day.parse().unwrap_or_default();
        for sequence in queue {
            let Some(block) = known.get(sequence) else {
                return Ok(None);
            };
            block.add_to(&mut spend, request, today);
        }
        Ok(Some(spend))
    }
}

impl BlockSpend {
    fn of(block: &StoredBlock) -> Self {
        let mut sums = Self::default();
        for event in split_lines(&block.lines()).filter_map(parse) {
            sums.add(&event);
        }
        sums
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

    fn add_to(&self, spend: &mut Spend, request: &SpendRequest, today: NaiveDate) {
        let session = request
            .session_id
            .as_ref()
            .and_then(|id| self.sessions.get(id));
        let session = session.copied().unwrap_or_default();
        spend.session_calls += session.calls as u64;
        spend.session_cost += session.cost as u64;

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
