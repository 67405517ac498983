//! Reads the totals that budgets count, for gateways.

use std::collections::HashMap;

use arrestor_wire::{Spend, SpendRequest};

use super::Store;
use crate::error::{Error, Result};

#[derive(sqlx::FromRow)]
struct SpendRow {
    session_calls: i64,
    session_cost: i64,
    day_cost: i64,
    month_cost: i64,
    key_day_calls: i64,
    key_day_cost: i64,
    key_month_cost: i64,
    /// By run, how far into its spool the totals reach.
    #[sqlx(json)]
    projected: HashMap<String, u64>,
    /// By run, how far the totals and the queue of blocks reach together.
    #[sqlx(json)]
    stored: HashMap<String, u64>,
    /// The workspace's queue of blocks, if it has waited for longer than the projector rests.
    overdue_queue: Vec<i64>,
    /// Whether a gateway that is no longer running has shipped some of those.
    lacks_ended_run: bool,
}

impl SpendRow {
    fn totals(&self, shipped: &HashMap<String, u64>) -> Spend {
        Spend {
            session_calls: self.session_calls as u64,
            session_cost: self.session_cost as u64,
            day_cost: self.day_cost as u64,
            month_cost: self.month_cost as u64,
            key_day_calls: self.key_day_calls as u64,
            key_day_cost: self.key_day_cost as u64,
            key_month_cost: self.key_month_cost as u64,
            shipped: shipped.clone(),
        }
    }
}

impl Store {
    /// Reads what a session, a caller and their workspace have spent, and up to where in each run's
    /// spool that counts. Gateways add what lies beyond.
    pub async fn spend(&self, request: &SpendRequest) -> Result<Spend> {
        let row = self.read_spend(request).await?;
        if row.overdue_queue.is_empty() {
            if let Ok(mut queues) = self.queued_spend.try_lock() {
                queues.remove(&request.workspace_id);
            }
            return Ok(row.totals(&row.projected));
        }

        // It is read again under the lock, so that the sums never have blocks that the row lacks.
        let mut queues = self.queued_spend.lock().await;
        let row = self.read_spend(request).await?;
        let queued = queues.entry(request.workspace_id.clone()).or_default();
        if !row.overdue_queue.is_empty() && queued.follow(self, &row.overdue_queue).await? {
            let mut spend = row.totals(&row.stored);
            queued.add_to(&mut spend, request);
            return Ok(spend);
        }
        // A running gateway counts what the totals lack of its own calls. Nobody may count these.
        if row.lacks_ended_run {
            return Err(Error::Unavailable(
                "the workspace's totals are behind".into(),
            ));
        }
        Ok(row.totals(&row.projected))
    }

    /// It takes one statement, so that the totals hold exactly the records that the offsets say.
    async fn read_spend(&self, request: &SpendRequest) -> Result<SpendRow> {
        let query = sqlx::query_as(
            "SELECT coalesce(sent_count, 0) AS session_calls, \
                 coalesce(sessions.cost, 0) AS session_cost, spent.*, key_spent.*, runs.*, queue.*
             FROM (SELECT coalesce(sum(cost) FILTER (WHERE day = $3::date), 0)::bigint AS day_cost,
                       coalesce(sum(cost), 0)::bigint AS month_cost
                   FROM spend WHERE workspace_id = $1 \
                       AND date_trunc('month', day) = date_trunc('month', $3::date)) spent
             CROSS JOIN (
                 SELECT coalesce(sum(calls) FILTER (WHERE day = $3::date), 0)::bigint AS key_day_calls,
                     coalesce(sum(cost) FILTER (WHERE day = $3::date), 0)::bigint AS key_day_cost,
                     coalesce(sum(cost), 0)::bigint AS key_month_cost
                 FROM key_spend WHERE workspace_id = $1 AND name = $4 AND day > $3::date - 31 \
                     AND date_trunc('month', day) = date_trunc('month', $3::date)) key_spent
             CROSS JOIN (
                 SELECT coalesce(jsonb_object_agg(boot, least(stored_bytes, (
                     SELECT min(spool_offset) FROM unprojected_blocks queued
                     WHERE queued.boot = shipments.boot AND workspace_id = $1))), '{}') AS projected,
                     coalesce(jsonb_object_agg(boot, stored_bytes), '{}') AS stored
                 FROM shipments WHERE shipped_at > now() - interval '25 hours') runs
             CROSS JOIN (
                 SELECT coalesce(array_agg(sequence ORDER BY sequence), '{}') AS overdue_queue,
                     coalesce(bool_or(boot NOT IN (
                         SELECT boot FROM gateways WHERE NOT has_left AND live_until > now())), false)
                         AS lacks_ended_run
                 FROM unprojected_blocks WHERE workspace_id = $1 AND now() - interval '5 seconds' > (
                     SELECT queued_at FROM unprojected_blocks WHERE workspace_id = $1
                     ORDER BY sequence LIMIT 1)) queue
             LEFT JOIN sessions ON workspace_id = $1 AND session_id = $2",
        );
        Ok(query
            .bind(&request.workspace_id)
            .bind(&request.session_id)
            .bind(&request.day)
            .bind(&request.key_name)
            .fetch_one(&self.database.lookups)
            .await?)
    }
}
