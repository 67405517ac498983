//! Sums up the tokens and the cost of model calls.

use arrestor_rules::Time;
use chrono::NaiveDate;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use super::Store;
use super::listing::{List, Paging, invalid_cursor};
use crate::error::Result;
use crate::parameters::{Choice, optional, start_time};

/// Sums each amount of `usage`, in the order of its columns.
macro_rules! usage_sums {
    () => {
        "sum(calls), sum(unpriced_calls), sum(estimated_calls), sum(input_tokens), sum(output_tokens),
         sum(cache_read_tokens), sum(cache_write_tokens), sum(cost)"
    };
}
pub(super) use usage_sums;

/// Ends an `ON CONFLICT` clause, by adding each amount to that of the row `known`.
macro_rules! add_to_known_usage {
    () => {
        "DO UPDATE SET calls = known.calls + excluded.calls,
             unpriced_calls = known.unpriced_calls + excluded.unpriced_calls,
             estimated_calls = known.estimated_calls + excluded.estimated_calls,
             input_tokens = known.input_tokens + excluded.input_tokens,
             output_tokens = known.output_tokens + excluded.output_tokens,
             cache_read_tokens = known.cache_read_tokens + excluded.cache_read_tokens,
             cache_write_tokens = known.cache_write_tokens + excluded.cache_write_tokens,
             cost = known.cost + excluded.cost"
    };
}
pub(super) use add_to_known_usage;

/// The usage of the session `$2`. Each day with usage has a row in `spend`, and is looked up alone.
const OF_ONE_SESSION: &str = "(SELECT own.* FROM spend, LATERAL (
    SELECT * FROM usage WHERE (workspace_id, day, session_id) = (spend.workspace_id, spend.day, $2)
    OFFSET 0) own)";
/// Usage without its sessions, which is summed up already, except for a while after an upgrade.
const OF_ALL_SESSIONS: &str = "(
    SELECT workspace_id, day, '' AS session_id, key_name, provider_id, model, calls, unpriced_calls,
        estimated_calls, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost
    FROM usage WHERE (SELECT usage_unsummed_from IS NOT NULL FROM storage_state)
    UNION ALL
    SELECT workspace_id, day, '', key_name, provider_id, model, calls, unpriced_calls,
        estimated_calls, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost
    FROM usage_days WHERE (SELECT usage_unsummed_from IS NULL FROM storage_state))";

/// A column by which usage can be grouped.
#[derive(Clone, Copy, PartialEq, Eq, JsonSchema)]
#[schemars(rename = "UsageGroup", rename_all = "lowercase")]
pub enum Group {
    Workspace,
    Day,
    Session,
    Key,
    Model,
}

impl Choice for Group {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![
            ("workspace", Self::Workspace),
            ("day", Self::Day),
            ("session", Self::Session),
            ("key", Self::Key),
            ("model", Self::Model),
        ]
    }
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Filter {
    pub workspace_id: Option<String>,
    pub session_id: Option<String>,
    pub key_name: Option<String>,
    /// The first day to include, in UTC.
    #[serde(deserialize_with = "start_time")]
    #[schemars(with = "Option<String>")]
    pub from: Option<Time>,
    /// The last day to include.
    #[serde(deserialize_with = "start_time")]
    #[schemars(with = "Option<String>")]
    pub to: Option<Time>,
    /// By default, `key` and `model`.
    #[serde(deserialize_with = "optional")]
    pub group_by: Option<Vec<Group>>,
}

impl Filter {
    pub fn groups(&self) -> Vec<Group> {
        let default = || vec![Group::Key, Group::Model];
        self.group_by.clone().unwrap_or_else(default)
    }
}

/// What it is not grouped by is null.
#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sum {
    pub workspace_id: String,
    pub day: Option<NaiveDate>,
    pub session_id: Option<String>,
    pub key_name: Option<String>,
    pub provider_id: Option<String>,
    pub model: Option<String>,
    pub calls: i64,
    pub unpriced_calls: i64,
    pub estimated_calls: i64,
    pub input_tokens: i64,
    pub output_tokens: i64,
    pub cache_read_tokens: i64,
    pub cache_write_tokens: i64,
    /// Of the calls that have a price. Null if none has.
    pub cost_usd: Option<f64>,
}

impl Store {
    pub async fn usage(&self, filter: Filter, paging: &Paging) -> Result<List<Sum>> {
        let skipped: u32 = match paging.cursor() {
            Some(cursor) => cursor.parse().map_err(|_| invalid_cursor())?,
            None => 0,
        };
        let groups = filter.groups();
        let is_grouped_by = [Group::Day, Group::Session, Group::Key, Group::Model]
            .map(|group| groups.contains(&group));

        let source = if filter.session_id.is_some() {
            OF_ONE_SESSION
        } else if groups.contains(&Group::Session) {
            "(SELECT * FROM usage)"
        } else {
            OF_ALL_SESSIONS
        };

        let query = sqlx::query_as(AssertSqlSafe(format!(
            "WITH used AS {source}
             SELECT workspace_id, CASE WHEN ($5::bool[])[1] THEN day END AS day, \
                 CASE WHEN ($5::bool[])[2] THEN nullif(session_id, '') END AS session_id,
                 CASE WHEN ($5::bool[])[3] THEN key_name END AS key_name, \
                 CASE WHEN ($5::bool[])[4] THEN provider_id END AS provider_id,
                 CASE WHEN ($5::bool[])[4] THEN model END AS model,
                 sum(calls)::bigint AS calls, sum(unpriced_calls)::bigint AS unpriced_calls,
                 sum(estimated_calls)::bigint AS estimated_calls, \
                 sum(input_tokens)::bigint AS input_tokens,
                 sum(output_tokens)::bigint AS output_tokens, \
                 sum(cache_read_tokens)::bigint AS cache_read_tokens,
                 sum(cache_write_tokens)::bigint AS cache_write_tokens,
                 CASE WHEN sum(calls) > sum(unpriced_calls) THEN sum(cost)::float8 / 1e9 END \
                 AS cost_usd
             FROM used WHERE ($1::text IS NULL OR workspace_id = $1) \
                 AND ($2::text IS NULL OR session_id = $2) AND ($8::text IS NULL OR key_name = $8)
                 AND day BETWEEN coalesce($3, '-infinity'::date) AND coalesce($4, 'infinity'::date)
             GROUP BY 1, 2, 3, 4, 5, 6 ORDER BY 1, 2, 3, 4, 5, 6 OFFSET $6 LIMIT $7"
        )));
        let mut items: Vec<Sum> = query
            .persistent(false)
            .bind(filter.workspace_id)
            .bind(filter.session_id)
            .bind(filter.from.map(|time| time.date_naive()))
            .bind(filter.to.map(|time| time.date_naive()))
            .bind(is_grouped_by)
            .bind(i64::from(skipped))
            .bind(paging.limit as i64 + 1)
            .bind(filter.key_name)
            .fetch_all(&self.database.searches)
            .await?;

        let mut next_cursor = None;
        if items.len() > paging.limit {
            items.truncate(paging.limit);
            next_cursor = Some((skipped as usize + paging.limit).to_string());
        }
        Ok(List { items, next_cursor })
    }
}
