//! Reads the totals that budgets count, for gateways.

use std::collections::HashMap;

use arrestor_wire::{Spend, SpendRequest};

use super::Store;
use crate::error::{Error, Result};

const SHORT_QUEUE_RECORDS: i64 = 2000;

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
    /// The workspace's blocks that wait for the projector.
    queue: Vec<i64>,
    queued_records: i64,
    /// Whether they have waited for longer than the projector rests.
    is_overdue: bool,
    /// Whether a gateway that is no longer running has shipped some of them.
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
        // Under heavy load the queue is long, and is about to be projected anyway.
        let is_short = row.queued_records <= SHORT_QUEUE_RECORDS;
        if !row.queue.is_empty() && (is_short || row.is_overdue || row.lacks_ended_run) {
            let totals = row.totals(&row.stored);
            if let Some(spend) = self.with_queued_spend(totals, request, &row.queue).await? {
                return Ok(spend);
            }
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
                 coalesce(sessions.cost, 0) AS session_cost, spent.*, key_spent.*, runs.*, waiting.*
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
                 SELECT coalesce(array_agg(sequence ORDER BY sequence), '{}') AS queue,
                     coalesce(sum(records), 0) AS queued_records,
                     coalesce(min(queued_at) < now() - interval '5 seconds', false) AS is_overdue,
                     coalesce(bool_or(boot NOT IN (
                         SELECT boot FROM gateways WHERE NOT has_left AND live_until > now())), false)
                         AS lacks_ended_run
                 FROM unprojected_blocks WHERE workspace_id = $1) waiting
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
