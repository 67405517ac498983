//! What budgets count: told to gateways, and watched for the 80% mark.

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
    /// Calls and cost.
    pub sessions: HashMap<&'a str, (i64, i64)>,
    pub days: HashMap<NaiveDate, i64>,
}

impl Store {
    /// One statement, so that the totals hold exactly the records that the offsets say.
    pub async fn spend(&self, request: &SpendRequest) -> Result<Spend> {
        let query = sqlx::query_as(
            "SELECT coalesce(sent_count, 0), coalesce(sessions.cost, 0), day_cost, month_cost, shipped FROM
                 (SELECT coalesce(sum(cost) FILTER (WHERE day = $3::date), 0)::bigint AS day_cost, coalesce(sum(cost), 0)::bigint AS month_cost
                  FROM spend WHERE workspace_id = $1 AND date_trunc('month', day) = date_trunc('month', $3::date)) spent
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
        let [session_calls, session_cost, day_cost, month_cost] =
            [calls, cost, day, month].map(|total| total as u64);
        Ok(Spend {
            session_calls,
            session_cost,
            day_cost,
            month_cost,
            shipped,
        })
    }
}

impl Change<'_> {
    /// Call it once the totals have grown. Only one batch can pass a mark, so each warning comes once.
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
            if let Ok(settings) =
                WorkspaceSettings::resolve(&InstallSettings::default(), &known_settings(&settings))
            {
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
            "SELECT session_id, sent_count, cost FROM sessions WHERE workspace_id = $1 AND session_id = ANY ($2)",
        );
        let sessions: Vec<(String, i64, i64)> = query
            .persistent(false)
            .bind(workspace_id)
            .bind(Vec::from_iter(growth.sessions.keys()))
            .fetch_all(&mut *self.sql)
            .await?;
        let query = sqlx::query_as(
            "SELECT day, cost, (SELECT sum(cost)::bigint FROM spend
                 WHERE workspace_id = $1 AND date_trunc('month', day) = date_trunc('month', own.day))
             FROM spend own WHERE workspace_id = $1 AND day = ANY ($2)",
        );
        let days: Vec<(NaiveDate, i64, i64)> = query
            .bind(workspace_id)
            .bind(Vec::from_iter(growth.days.keys()))
            .fetch_all(&mut *self.sql)
            .await?;

        let mut readings = Vec::new();
        for (id, calls, cost) in &sessions {
            let (more_calls, more_cost) = growth.sessions[id.as_str()];
            readings.extend([
                (Meter::SessionCalls, Some(id), *calls, more_calls),
                (Meter::SessionUsd, Some(id), *cost, more_cost),
            ]);
        }
        let mut months = HashMap::new();
        for (day, cost, month_cost) in days {
            readings.push((Meter::DailyUsd, None, cost, growth.days[&day]));
            months.entry(day.with_day(1)).or_insert((month_cost, 0)).1 += growth.days[&day];
        }
        readings.extend(
            months
                .into_values()
                .map(|(cost, added)| (Meter::MonthlyUsd, None, cost, added)),
        );
        for (meter, session_id, total, added) in readings {
            let Some((_, cap)) = budget.caps().find(|(capped, _)| *capped == meter) else {
                continue;
            };
            if needs_warning((total - added) as u64, total as u64, cap) {
                let (setting, [limit, used]) = (
                    meter.setting(),
                    [cap, total as u64].map(|it| meter.in_dollars_or_calls(it)),
                );
                let data = json!({ "budget": setting, "limit": limit, "used": used, "reason": format!("{setting}: {used} of {limit}") });
                self.record(
                    &event(kind::BUDGET_WARNING, workspace_id, data)
                        .in_session(session_id.map(String::as_str)),
                );
            }
        }
        Ok(())
    }
}
