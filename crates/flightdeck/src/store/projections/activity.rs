//! Counts calls by the minute, and reads the counts of the last hour.

use std::collections::HashMap;

use arrestor_rules::Time;
use arrestor_rules::audit::{CallData, Event, kind};
use schemars::JsonSchema;
use serde::Serialize;
use sqlx::PgConnection;

use crate::error::Result;
use crate::store::{Store, bind_columns};

#[derive(Default, Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Minute {
    pub minute: Time,
    pub calls: i64,
    pub refused: i64,
    pub untracked: i64,
    /// The approvals that were open at some time in it.
    pub pending_approvals: i64,
}

/// What one batch of events adds, by workspace and minute.
#[derive(Default)]
pub struct Activity<'a>(HashMap<(&'a str, i64), Minute>);

impl<'a> Activity<'a> {
    pub fn add(&mut self, event: &'a Event<CallData>) {
        let (calls, refused) = count(event);
        let minute_number = event.timestamp.timestamp() / 60;
        let minute = self
            .0
            .entry((&event.workspace_id, minute_number))
            .or_default();
        minute.calls += calls;
        minute.refused += refused;
        if event.session_id.is_none() {
            minute.untracked += calls;
        }
    }

    pub async fn write(&self, sql: &mut PgConnection) -> Result<()> {
        let (keys, minutes): (Vec<(&str, i64)>, Vec<_>) = self.0.iter().unzip();
        let (workspace_ids, minute_numbers): (Vec<_>, Vec<_>) = keys.into_iter().unzip();
        let upsert = sqlx::query(
            "INSERT INTO activity AS known
             SELECT to_timestamp(unnest($1::bigint[]) * 60), unnest($2::text[]), \
                 unnest($3::bigint[]), unnest($4::bigint[]), unnest($5::bigint[])
             ON CONFLICT (minute, workspace_id) DO UPDATE SET calls = known.calls + excluded.calls,
                 refused = known.refused + excluded.refused, \
                 untracked = known.untracked + excluded.untracked",
        );
        let upsert = upsert.bind(minute_numbers).bind(workspace_ids);
        bind_columns!(upsert, minutes, calls, refused, untracked)
            .execute(sql)
            .await?;
        Ok(())
    }
}

/// How many calls the event stands for, and how many of those were refused.
pub fn count(event: &Event<CallData>) -> (i64, i64) {
    let data = &event.data;
    let refused = if data.code.is_some() {
        data.count.unwrap_or(1).min(u32::MAX.into()) as i64
    } else {
        0
    };
    let admitted = i64::from(kind::INTENT.is(&event.kind));
    (refused + admitted, refused)
}

impl Store {
    pub async fn activity(&self, workspace_id: Option<&str>) -> Result<Vec<Minute>> {
        let query = sqlx::query_as(
            "WITH recent AS MATERIALIZED (SELECT requested_at, \
                 coalesce(decided_at, 'infinity') AS ended_at FROM approvals
                 WHERE (status = 'pending' OR requested_at > now() - interval '2 hours') \
                 AND ($1::text IS NULL OR workspace_id = $1)
                 AND NOT EXISTS (SELECT FROM workspace_starts start
                     WHERE start.workspace_id = approvals.workspace_id AND started_at > requested_at))
             SELECT series AS minute, coalesce(sum(calls), 0)::bigint AS calls, \
                 coalesce(sum(refused), 0)::bigint AS refused,
                 coalesce(sum(untracked), 0)::bigint AS untracked,
                 (SELECT count(*) FROM recent WHERE requested_at < series + interval '1 minute' \
                 AND ended_at >= series) AS pending_approvals
             FROM generate_series(date_trunc('minute', now()) - interval '59 minutes', now(), \
                 '1 minute') series
                 LEFT JOIN activity ON minute = series AND ($1::text IS NULL OR workspace_id = $1)
             GROUP BY series ORDER BY series",
        );
        Ok(query
            .persistent(false)
            .bind(workspace_id)
            .fetch_all(&self.database.searches)
            .await?)
    }
}
