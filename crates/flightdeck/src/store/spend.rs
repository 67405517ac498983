//! Reads the totals that budgets count, for gateways, and warns when one passes the 80% mark.

use std::collections::HashMap;

use arrestor_rules::abilities::known_settings;
use arrestor_rules::audit::kind;
use arrestor_rules::budget::{Budget, Meter, needs_warning};
use arrestor_rules::settings::{InstallSettings, Overrides, WorkspaceSettings};
use arrestor_wire::{Spend, SpendRequest};
use chrono::Datelike;
use chrono::NaiveDate;
use serde_json::json;
use sqlx::types::Json;

use super::Store;
use super::change::{Change, event};
use crate::error::Result;

/// What one batch has added in one workspace.
#[derive(Default)]
pub struct Growth<'a> {
    /// The added calls and cost, by session.
    pub sessions: HashMap<&'a str, (i64, i64)>,
    /// The added cost, by day.
    pub days: HashMap<NaiveDate, i64>,
}

/// One total that a budget may cap, and how much of it the batch has added.
struct Reading<'a> {
    meter: Meter,
    session_id: Option<&'a str>,
    total: i64,
    added: i64,
}

impl Store {
    /// Reads what a session and its workspace have spent. It takes one statement, so that the
    /// totals hold exactly the records that the offsets say.
    pub async fn spend(&self, request: &SpendRequest) -> Result<Spend> {
        let query = sqlx::query_as(
            "SELECT coalesce(sent_count, 0), coalesce(sessions.cost, 0), day_cost, month_cost, \
                 shipped FROM
                 (SELECT coalesce(sum(cost) FILTER (WHERE day = $3::date), 0)::bigint \
                 AS day_cost, coalesce(sum(cost), 0)::bigint AS month_cost
                  FROM spend WHERE workspace_id = $1 AND date_trunc('month', \
                  day) = date_trunc('month', $3::date)) spent
                 CROSS JOIN (SELECT coalesce(jsonb_object_agg(boot, stored_bytes), '{}') AS shipped
                  FROM shipments WHERE shipped_at > now() - interval '25 hours') runs
                 LEFT JOIN sessions ON workspace_id = $1 AND session_id = $2",
        );
        let (calls, cost, day, month, Json(shipped)): (i64, i64, i64, i64, _) = query
            .bind(&request.workspace_id)
            .bind(&request.session_id)
            .bind(&request.day)
            .fetch_one(&self.database.lookups)
            .await?;
        Ok(Spend {
            session_calls: calls as u64,
            session_cost: cost as u64,
            day_cost: day as u64,
            month_cost: month as u64,
            shipped,
        })
    }
}

impl Change<'_> {
    /// Records a warning for each budget whose mark the batch has passed. Call it once the totals
    /// have grown. Only one batch can pass a mark, so each warning comes once.
    pub(super) async fn warn_of_budgets(
        &mut self,
        growth: &HashMap<&str, Growth<'_>>,
    ) -> Result<()> {
        let query = sqlx::query_as(
            "SELECT id, settings FROM workspaces WHERE id = ANY ($1) AND settings ?| $2",
        );
        let query = query
            .bind(Vec::from_iter(growth.keys()))
            .bind(Meter::ALL.map(Meter::setting));
        let budgeted: Vec<(String, Json<Overrides>)> = query.fetch_all(&mut *self.sql).await?;

        for (id, Json(mut settings)) in budgeted {
            settings.retain(|key, _| key.starts_with("budget."));
            let resolved =
                WorkspaceSettings::resolve(&InstallSettings::default(), &known_settings(&settings));
            if let Ok(settings) = resolved {
                self.warn_in(&id, settings.budget, &growth[id.as_str()])
                    .await?;
            }
        }
        Ok(())
    }

    async fn warn_in(
        &mut self,
        workspace_id: &str,
        budget: Budget,
        growth: &Growth<'_>,
    ) -> Result<()> {
        let query = sqlx::query_as(
            "SELECT session_id, sent_count, cost FROM sessions \
             WHERE workspace_id = $1 AND session_id = ANY ($2)",
        );
        let sessions: Vec<(String, i64, i64)> = query
            .persistent(false)
            .bind(workspace_id)
            .bind(Vec::from_iter(growth.sessions.keys()))
            .fetch_all(&mut *self.sql)
            .await?;

        let query = sqlx::query_as(
            "SELECT day, cost, (SELECT sum(cost)::bigint FROM spend
                 WHERE workspace_id = $1 AND date_trunc('month', day) = date_trunc('month', \
                 own.day))
             FROM spend own WHERE workspace_id = $1 AND day = ANY ($2)",
        );
        let days: Vec<(NaiveDate, i64, i64)> = query
            .bind(workspace_id)
            .bind(Vec::from_iter(growth.days.keys()))
            .fetch_all(&mut *self.sql)
            .await?;

        let mut readings = Vec::new();
        for (id, calls, cost) in &sessions {
            let (added_calls, added_cost) = growth.sessions[id.as_str()];
            readings.push(Reading {
                meter: Meter::SessionCalls,
                session_id: Some(id.as_str()),
                total: *calls,
                added: added_calls,
            });
            readings.push(Reading {
                meter: Meter::SessionUsd,
                session_id: Some(id.as_str()),
                total: *cost,
                added: added_cost,
            });
        }

        let mut months = HashMap::new();
        for (day, cost, month_cost) in days {
            let added = growth.days[&day];
            readings.push(Reading {
                meter: Meter::DailyUsd,
                session_id: None,
                total: cost,
                added,
            });
            let month = months.entry(day.with_day(1)).or_insert(Reading {
                meter: Meter::MonthlyUsd,
                session_id: None,
                total: month_cost,
                added: 0,
            });
            month.added += added;
        }
        readings.extend(months.into_values());

        for reading in readings {
            let meter = reading.meter;
            let Some((_, cap)) = budget.caps().find(|(capped, _)| *capped == meter) else {
                continue;
            };
            let before = (reading.total - reading.added) as u64;
            let after = reading.total as u64;
            if !needs_warning(before, after, cap) {
                continue;
            }

            let setting = meter.setting();
            let limit = meter.in_dollars_or_calls(cap);
            let used = meter.in_dollars_or_calls(after);
            let data = json!({
                "budget": setting,
                "limit": limit,
                "used": used,
                "reason": format!("{setting}: {used} of {limit}"),
            });
            let warning = event(kind::BUDGET_WARNING, workspace_id, data);
            self.record(&warning.in_session(reading.session_id));
        }
        Ok(())
    }
}
