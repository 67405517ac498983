//! Warns when a total that a budget counts passes the 80% mark.

use std::collections::HashMap;

use arrestor_rules::audit::kind;
use arrestor_rules::budget::{Budget, KeyBudget, Meter, Scope, needs_warning};
use arrestor_rules::settings::Overrides;
use chrono::{Datelike, NaiveDate};
use serde_json::{Value, json};
use sqlx::types::Json;

use super::key_spend::Added;
use crate::error::Result;
use crate::store::change::{Change, event};
use crate::store::settings::settings_under;

/// What one batch has added in one workspace.
#[derive(Default)]
pub struct Growth<'a> {
    /// The added calls and cost, by session.
    pub sessions: HashMap<&'a str, (i64, i64)>,
    /// The added cost, by day.
    pub days: HashMap<NaiveDate, i64>,
    /// By caller and day.
    pub keys: HashMap<(&'a str, NaiveDate), Added>,
}

/// One total that a budget may cap.
#[derive(PartialEq, Eq, Hash)]
struct Total {
    meter: Meter,
    /// The session's id or the caller's name. Empty for the workspace's own totals.
    subject: String,
    /// The day, or the first of the month. `None` for a session.
    period: Option<NaiveDate>,
}

/// Where a total stands after the batch.
struct Reading {
    cap: u64,
    amount: i64,
    added: i64,
}

/// The totals that the batch has added to, and that have a cap.
#[derive(Default)]
struct Readings(HashMap<Total, Reading>);

impl Readings {
    /// A month is noted once for each of its days in the batch, so what they have added is summed.
    fn note(&mut self, budget: &Budget, total: Total, amount: i64, added: i64) {
        if let Some(cap) = budget.cap(total.meter) {
            let unchanged = Reading {
                cap,
                amount,
                added: 0,
            };
            self.0.entry(total).or_insert(unchanged).added += added;
        }
    }
}

/// The budget that a workspace's stored settings give it, if this release can read that.
pub fn budget_in(settings: Overrides) -> Option<Budget> {
    Some(settings_under("budget.", &settings)?.budget)
}

impl Change<'_> {
    /// Records a warning for each budget whose mark the batch has passed. Call it once the totals
    /// have grown. Only one batch can pass a mark, so each warning comes once.
    pub async fn warn_of_budgets(&mut self, growth: &HashMap<&str, Growth<'_>>) -> Result<()> {
        let query = sqlx::query_as(
            "SELECT id, settings FROM workspaces WHERE id = ANY ($1) AND (settings ?| $2
                 OR EXISTS (SELECT FROM key_budgets WHERE workspace_id = id AND budget <> '{}')
                 OR EXISTS (SELECT FROM token_callers WHERE workspace_id = id AND budget <> '{}'))",
        );
        let query = query
            .bind(Vec::from_iter(growth.keys()))
            .bind(Meter::ALL.map(Meter::setting));
        let budgeted: Vec<(String, Json<Overrides>)> = query.fetch_all(&mut *self.sql).await?;

        for (id, Json(settings)) in budgeted {
            let Some(budget) = budget_in(settings) else {
                continue;
            };
            let growth = &growth[id.as_str()];
            let mut readings = Readings::default();
            self.read_sessions(&id, &budget, growth, &mut readings)
                .await?;
            self.read_keys(&id, &budget, growth, &mut readings).await?;
            self.read_workspace(&id, &budget, growth, &mut readings)
                .await?;
            // A batch may span several periods, whose warnings come in their order.
            let mut readings = Vec::from_iter(readings.0);
            readings.sort_by_key(|(total, _)| total.period);
            for (total, reading) in readings {
                self.warn_if_past_mark(&id, &total, &reading);
            }
        }
        Ok(())
    }

    async fn read_sessions(
        &mut self,
        workspace_id: &str,
        budget: &Budget,
        growth: &Growth<'_>,
        readings: &mut Readings,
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
        for (id, calls, cost) in sessions {
            let (added_calls, added_cost) = growth.sessions[id.as_str()];
            let total = |meter| Total {
                meter,
                subject: id.clone(),
                period: None,
            };
            readings.note(budget, total(Meter::SessionCalls), calls, added_calls);
            readings.note(budget, total(Meter::SessionUsd), cost, added_cost);
        }
        Ok(())
    }

    async fn read_keys(
        &mut self,
        workspace_id: &str,
        budget: &Budget,
        growth: &Growth<'_>,
        readings: &mut Readings,
    ) -> Result<()> {
        let (names, days): (Vec<&str>, Vec<NaiveDate>) = growth.keys.keys().copied().unzip();
        let query = sqlx::query_as(
            "SELECT name, day, calls, cost,
                 (SELECT sum(cost)::bigint FROM key_spend WHERE workspace_id = $1 AND name = own.name \
                  AND day > own.day - 31 AND date_trunc('month', day) = date_trunc('month', own.day)),
                 coalesce((SELECT budget FROM token_callers WHERE workspace_id = $1 AND name = own.name),
                     (SELECT budget FROM key_budgets WHERE workspace_id = $1 AND name = own.name), '{}')
             FROM unnest($2::text[], $3::date[]) AS grown (name, day) JOIN key_spend own USING (name, day)
             WHERE workspace_id = $1",
        );
        let query = query.bind(workspace_id).bind(names).bind(days);
        let keys: Vec<(String, NaiveDate, i64, i64, i64, Value)> =
            query.fetch_all(&mut *self.sql).await?;
        for (name, day, calls, cost, month_cost, own_caps) in keys {
            // A cap of a later release must not block the spool.
            let own_caps: KeyBudget = serde_json::from_value(own_caps).unwrap_or_default();
            let budget = &budget.overridden_by(&own_caps);
            let added = growth.keys[&(name.as_str(), day)];
            let total = |meter, period| Total {
                meter,
                subject: name.clone(),
                period,
            };
            readings.note(
                budget,
                total(Meter::KeyDailyCalls, Some(day)),
                calls,
                added.calls,
            );
            readings.note(
                budget,
                total(Meter::KeyDailyUsd, Some(day)),
                cost,
                added.cost,
            );
            readings.note(
                budget,
                total(Meter::KeyMonthlyUsd, day.with_day(1)),
                month_cost,
                added.cost,
            );
        }
        Ok(())
    }

    async fn read_workspace(
        &mut self,
        workspace_id: &str,
        budget: &Budget,
        growth: &Growth<'_>,
        readings: &mut Readings,
    ) -> Result<()> {
        let query = sqlx::query_as(
            "SELECT day, cost, (SELECT sum(cost)::bigint FROM spend WHERE workspace_id = $1 \
                 AND date_trunc('month', day) = date_trunc('month', own.day))
             FROM spend own WHERE workspace_id = $1 AND day = ANY ($2)",
        );
        let days: Vec<(NaiveDate, i64, i64)> = query
            .bind(workspace_id)
            .bind(Vec::from_iter(growth.days.keys()))
            .fetch_all(&mut *self.sql)
            .await?;
        for (day, cost, month_cost) in days {
            let added = growth.days[&day];
            let total = |meter, period| Total {
                meter,
                subject: String::new(),
                period,
            };
            readings.note(budget, total(Meter::DailyUsd, Some(day)), cost, added);
            readings.note(
                budget,
                total(Meter::MonthlyUsd, day.with_day(1)),
                month_cost,
                added,
            );
        }
        Ok(())
    }

    fn warn_if_past_mark(&mut self, workspace_id: &str, total: &Total, reading: &Reading) {
        let before = (reading.amount - reading.added) as u64;
        let after = reading.amount as u64;
        if !needs_warning(before, after, reading.cap) {
            return;
        }
        let setting = total.meter.setting();
        let limit = total.meter.in_dollars_or_calls(reading.cap);
        let used = total.meter.in_dollars_or_calls(after);
        let data = json!({
            "budget": setting,
            "limit": limit,
            "used": used,
            "reason": format!("{setting}: {used} of {limit}"),
        });
        let warning = event(kind::BUDGET_WARNING, workspace_id, data);
        self.record(&match total.meter.scope() {
            Scope::Session => warning.in_session(Some(&total.subject)),
            Scope::Key => warning.about_key(&total.subject),
            Scope::Workspace => warning,
        });
    }
}
