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
    #[sqlx(json)]
    shipped: HashMap<String, u64>,
    /// Whether the projections are stuck on what a gateway shipped that is no longer running.
    lacks_ended_run: bool,
}

impl Store {
    /// Reads what a session, a caller and their workspace have spent. It takes one statement, so
    /// that the totals hold exactly the records that the offsets say. A run's offset ends before its
    /// first block that is not projected yet.
    pub async fn spend(&self, request: &SpendRequest) -> Result<Spend> {
        let query = sqlx::query_as(
            "SELECT coalesce(sent_count, 0) AS session_calls, \
                 coalesce(sessions.cost, 0) AS session_cost, spent.*, key_spent.*, shipped,
                 EXISTS (SELECT FROM unprojected_blocks
                     WHERE workspace_id = $1 AND queued_at < now() - interval '5 seconds'
                         AND boot NOT IN (SELECT boot FROM gateways WHERE NOT has_left AND live_until > now())
                 ) AS lacks_ended_run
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
                     WHERE queued.boot = shipments.boot AND workspace_id = $1))), '{}') AS shipped
                 FROM shipments WHERE shipped_at > now() - interval '25 hours') runs
             LEFT JOIN sessions ON workspace_id = $1 AND session_id = $2",
        );
        let row: SpendRow = query
            .bind(&request.workspace_id)
            .bind(&request.session_id)
            .bind(&request.day)
            .bind(&request.key_name)
            .fetch_one(&self.database.lookups)
            .await?;
        // A running gateway counts what the totals lack of its own calls. Nobody may count these.
        if row.lacks_ended_run {
            return Err(Error::Unavailable(
                "the workspace's totals are behind".into(),
            ));
        }
        Ok(Spend {
            session_calls: row.session_calls as u64,
            session_cost: row.session_cost as u64,
            day_cost: row.day_cost as u64,
            month_cost: row.month_cost as u64,
            key_day_calls: row.key_day_calls as u64,
            key_day_cost: row.key_day_cost as u64,
            key_month_cost: row.key_month_cost as u64,
            shipped: row.shipped,
        })
    }
}
