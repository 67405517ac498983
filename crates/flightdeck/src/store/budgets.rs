//! Reads how much of each budget is used.

use std::collections::{HashMap, HashSet};

use arrestor_rules::Time;
use arrestor_rules::budget::{Budget, KeyBudget, Meter, Overrun};
use arrestor_rules::settings::Overrides;
use chrono::Utc;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use sqlx::AssertSqlSafe;
use sqlx::types::Json;

use super::Store;
use super::projections::warnings::budget_in;
use super::session_search::{sessions_named, sessions_of_last_day};
use crate::error::Result;

/// How many sessions of a workspace are listed against each of their caps.
const FULLEST_SESSIONS: i64 = 5;

/// One cap, and what counts against it now.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BudgetUse {
    pub workspace_id: String,
    /// The key of the cap's setting.
    pub budget: &'static str,
    /// The caller whose cap it is, if it is not the whole workspace's.
    pub key_name: Option<String>,
    pub session_id: Option<String>,
    /// The day or the month, in UTC. Null for a session.
    pub period: Option<String>,
    /// In dollars or in calls.
    pub limit: f64,
    pub used: f64,
    /// Whether it is reached, or has refused a call that did not fit.
    pub used_up: bool,
    #[serde(skip)]
    pub meter: Meter,
    /// Whether it is a session's, and that has made no call for five minutes.
    #[serde(skip)]
    pub is_of_idle_session: bool,
    /// Names the announcement of its first refusal.
    #[serde(skip)]
    topic: [u8; 32],
}

/// Whose use is counted: a workspace's, and in it a caller's or a session's.
#[derive(Clone, Copy)]
struct Spender<'a> {
    workspace_id: &'a str,
    key_name: Option<&'a str>,
    session_id: Option<&'a str>,
    is_idle_session: bool,
}

impl<'a> Spender<'a> {
    fn workspace(workspace_id: &'a str) -> Self {
        Self {
            workspace_id,
            key_name: None,
            session_id: None,
            is_idle_session: false,
        }
    }
}

struct Uses {
    now: Time,
    found: Vec<BudgetUse>,
}

impl Uses {
    fn as_of_now() -> Self {
        Self {
            now: Utc::now(),
            found: Vec::new(),
        }
    }

    /// Adds an amount, if the budget has a cap on its meter.
    fn add(&mut self, spender: Spender, budget: &Budget, meter: Meter, amount: i64) {
        let Some(cap) = budget.cap(meter) else {
            return;
        };
        let amount = amount.max(0) as u64;
        let overrun = Overrun::new(meter, cap, Some(amount), self.now);
        let topic = overrun.topic(
            spender.key_name.unwrap_or_default(),
            spender.session_id.unwrap_or_default(),
        );
        let shown = |amount| meter.in_dollars_or_calls(amount).as_f64();
        self.found.push(BudgetUse {
            workspace_id: spender.workspace_id.into(),
            budget: meter.setting(),
            key_name: spender.key_name.map(Into::into),
            session_id: spender.session_id.map(Into::into),
            period: overrun.period,
            limit: shown(cap).unwrap_or_default(),
            used: shown(amount).unwrap_or_default(),
            used_up: amount >= cap,
            meter,
            is_of_idle_session: spender.is_idle_session,
            topic: topic.0,
        });
    }
}

#[derive(sqlx::FromRow)]
struct WorkspaceRow {
    id: String,
    settings: Json<Overrides>,
    day_cost: i64,
    month_cost: i64,
}

#[derive(sqlx::FromRow)]
struct CallerRow {
    workspace_id: String,
    name: String,
    own_caps: Value,
    day_calls: i64,
    day_cost: i64,
    month_cost: i64,
}

impl Store {
    /// Lists the caps of one workspace, or of all: its own, those of each caller that has called
    /// this month or has caps of its own, and those of the fullest sessions of the last day.
    pub async fn budget_uses(&self, workspace_id: Option<&str>) -> Result<Vec<BudgetUse>> {
        let mut uses = Uses::as_of_now();
        let budgets = self.add_workspaces(&mut uses, workspace_id).await?;
        self.add_callers(&mut uses, &budgets).await?;
        self.add_sessions(&mut uses, &budgets).await?;
        self.mark_refusing(&mut uses.found).await?;
        Ok(uses.found)
    }

    /// Lists only the caps of a workspace's callers, which needs no pass over its sessions.
    pub async fn caller_budget_uses(&self, workspace_id: &str) -> Result<Vec<BudgetUse>> {
        let mut uses = Uses::as_of_now();
        let budgets = self.add_workspaces(&mut uses, Some(workspace_id)).await?;
        uses.found.clear();
        self.add_callers(&mut uses, &budgets).await?;
        self.mark_refusing(&mut uses.found).await?;
        Ok(uses.found)
    }

    /// Adds the workspaces' own caps, and returns each one's budget.
    async fn add_workspaces(
        &self,
        uses: &mut Uses,
        only: Option<&str>,
    ) -> Result<HashMap<String, Budget>> {
        let query = sqlx::query_as(
            "SELECT id, settings, coalesce(sum(cost) FILTER (WHERE day = $2), 0)::bigint AS day_cost,
                 coalesce(sum(cost), 0)::bigint AS month_cost
             FROM workspaces LEFT JOIN spend ON workspace_id = id AND day >= date_trunc('month', $2)::date
             WHERE $1::text IS NULL OR id = $1 GROUP BY id ORDER BY id",
        );
        let query = query.bind(only).bind(uses.now.date_naive());
        let rows: Vec<WorkspaceRow> = query.fetch_all(&self.database.searches).await?;

        let mut budgets = HashMap::new();
        for row in rows {
            let budget = budget_in(row.settings.0).unwrap_or_default();
            let spender = Spender::workspace(&row.id);
            uses.add(spender, &budget, Meter::DailyUsd, row.day_cost);
            uses.add(spender, &budget, Meter::MonthlyUsd, row.month_cost);
            budgets.insert(row.id, budget);
        }
        Ok(budgets)
    }

    async fn add_callers(&self, uses: &mut Uses, budgets: &HashMap<String, Budget>) -> Result<()> {
        let query = sqlx::query_as(
            "WITH own AS (
                 SELECT workspace_id, name, budget FROM token_callers
                 UNION ALL
                 SELECT workspace_id, name, budget FROM key_budgets JOIN api_keys USING (workspace_id, name)
                 WHERE revoked_at IS NULL AND budget <> '{}'
             ), spent AS (
                 SELECT workspace_id, name, sum(calls) FILTER (WHERE day = $2) AS day_calls,
                     sum(cost) FILTER (WHERE day = $2) AS day_cost, sum(cost) AS month_cost
                 FROM key_spend WHERE workspace_id = ANY ($1) AND day >= date_trunc('month', $2)::date
                 GROUP BY 1, 2
             )
             SELECT workspace_id, name, coalesce(budget, '{}') AS own_caps,
                 coalesce(day_calls, 0)::bigint AS day_calls, coalesce(day_cost, 0)::bigint AS day_cost,
                 coalesce(month_cost, 0)::bigint AS month_cost
             FROM own FULL JOIN spent USING (workspace_id, name)
             WHERE workspace_id = ANY ($1) ORDER BY 1, 2",
        );
        let query = query
            .bind(Vec::from_iter(budgets.keys()))
            .bind(uses.now.date_naive());
        let rows: Vec<CallerRow> = query.fetch_all(&self.database.searches).await?;

        for row in rows {
            let own_caps: KeyBudget = serde_json::from_value(row.own_caps).unwrap_or_default();
            let budget = budgets[&row.workspace_id].overridden_by(&own_caps);
            let spender = Spender {
                key_name: Some(&row.name),
                ..Spender::workspace(&row.workspace_id)
            };
            uses.add(spender, &budget, Meter::KeyDailyUsd, row.day_cost);
            uses.add(spender, &budget, Meter::KeyMonthlyUsd, row.month_cost);
            uses.add(spender, &budget, Meter::KeyDailyCalls, row.day_calls);
        }
        Ok(())
    }

    /// Adds the fullest sessions of the last day, and of those first the ones that are still calling.
    /// One pass over the sessions serves all workspaces.
    async fn add_sessions(&self, uses: &mut Uses, budgets: &HashMap<String, Budget>) -> Result<()> {
        let meters = [Meter::SessionUsd, Meter::SessionCalls];
        let caps_sessions = |id: &&String| meters.iter().any(|it| budgets[*id].cap(*it).is_some());
        let workspace_ids = Vec::from_iter(budgets.keys().filter(caps_sessions));
        if workspace_ids.is_empty() {
            return Ok(());
        }

        let recent = if self.has_indexed_all_sessions().await? {
            sessions_named(&sessions_of_last_day())
        } else {
            "sessions".into()
        };
        let query = sqlx::query_as(AssertSqlSafe(format!(
            "SELECT workspace_id, session_id, is_money, amount, is_idle FROM (
                 SELECT *, row_number() OVER (PARTITION BY workspace_id, is_money
                     ORDER BY is_idle, amount DESC, session_id) AS place
                 FROM {recent} sessions,
                     LATERAL (VALUES (true, cost), (false, sent_count)) used (is_money, amount),
                     LATERAL (SELECT last_seen < now() - interval '5 minutes' AS is_idle) recency
                 WHERE workspace_id = ANY ($1) AND last_seen > now() - interval '1 day' AND amount > 0
             ) ranked WHERE place <= $2 ORDER BY workspace_id, is_money DESC, place"
        )));
        let query = query
            .persistent(false)
            .bind(workspace_ids)
            .bind(FULLEST_SESSIONS);
        let rows: Vec<(String, String, bool, i64, bool)> =
            query.fetch_all(&self.database.searches).await?;
        for (workspace_id, session_id, is_money, amount, is_idle_session) in rows {
            let spender = Spender {
                session_id: Some(&session_id),
                is_idle_session,
                ..Spender::workspace(&workspace_id)
            };
            let meter = if is_money {
                Meter::SessionUsd
            } else {
                Meter::SessionCalls
            };
            uses.add(spender, &budgets[&workspace_id], meter, amount);
        }
        Ok(())
    }

    /// A cap refuses the first call that does not fit, which is usually before it is reached.
    async fn mark_refusing(&self, uses: &mut [BudgetUse]) -> Result<()> {
        let query = sqlx::query_as(
            "SELECT workspace_id, topic FROM exceeded_budgets
             WHERE (workspace_id, topic) IN (SELECT unnest($1::text[]), unnest($2::bytea[]))",
        );
        let query = super::bind_columns!(query.persistent(false), uses, workspace_id, topic);
        let refusing: Vec<(String, [u8; 32])> = query.fetch_all(&self.database.searches).await?;

        let refusing: HashSet<_> = refusing.into_iter().collect();
        for each in uses {
            each.used_up |= refusing.contains(&(each.workspace_id.clone(), each.topic));
        }
        Ok(())
    }
}
