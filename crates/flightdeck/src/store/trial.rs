//! Reads the recent calls on which a new rule is tried.

use std::collections::HashMap;

use arrestor_rules::call::Plane;
use arrestor_rules::policy::trial::{Evidence, Sample};
use chrono::{TimeDelta, Utc};

use super::Store;
use super::calls::Filter;
use super::listing::{Direction, Paging};
use crate::error::Result;

#[derive(sqlx::FromRow)]
struct SampleRow {
    #[sqlx(try_from = "String")]
    plane: Plane,
    server_id: String,
    tool_name: String,
    key_name: Option<String>,
    arguments: Option<String>,
    count: i64,
}

impl From<SampleRow> for Sample {
    fn from(row: SampleRow) -> Self {
        Self {
            plane: row.plane,
            target: row.server_id,
            operation: row.tool_name,
            key_name: row.key_name.unwrap_or_default(),
            arguments: row.arguments,
            count: row.count as u64,
        }
    }
}

impl Store {
    /// Reads up to 10,000 calls of the last week, and up to 200 held calls with their arguments.
    pub async fn trial_evidence(&self, workspace_id: &str) -> Result<Evidence> {
        let held = "SELECT plane, server_id, tool AS tool_name, key_name, arguments,
                 1::bigint AS count
             FROM approvals WHERE workspace_id = $1 AND requested_at > now() - interval '7 days'
                 AND NOT EXISTS (SELECT FROM workspace_starts start
                     WHERE start.workspace_id = approvals.workspace_id AND started_at > requested_at)
                 AND octet_length(arguments) <= 65536 AND arguments <> 'null'
             ORDER BY requested_at DESC LIMIT 200";
        let listed = sqlx::query_scalar("SELECT name FROM listed_tools WHERE workspace_id = $1");

        Ok(Evidence {
            calls: self.recent_calls(workspace_id).await?,
            with_arguments: self.samples(held, workspace_id).await?,
            example: None,
            listed_tools: listed
                .bind(workspace_id)
                .fetch_all(&self.database.searches)
                .await?,
            now: Utc::now(),
        })
    }

    /// Counts the workspace's recent calls by what was called and by whom, the most frequent first.
    async fn recent_calls(&self, workspace_id: &str) -> Result<Vec<Sample>> {
        let filter = Filter {
            workspace_id: Some(workspace_id.into()),
            from: Some(Utc::now() - TimeDelta::days(7)),
            without_held: true,
            ..Filter::default()
        };
        let paging = Paging::first(10_000);
        let calls = self.calls(filter, Direction::Descending, &paging).await?;

        let mut counts: HashMap<_, i64> = HashMap::new();
        for call in calls.items {
            // Refusals that were only counted name nothing.
            if !call.server_id.is_empty() {
                let called = (call.plane, call.server_id, call.tool_name, call.key_name);
                *counts.entry(called).or_default() += 1;
            }
        }
        let mut rows = Vec::new();
        for ((plane, server_id, tool_name, key_name), count) in counts {
            rows.push(SampleRow {
                plane,
                server_id,
                tool_name,
                key_name,
                arguments: None,
                count,
            });
        }
        rows.sort_by_key(|row| (-row.count, row.tool_name.clone()));
        Ok(rows.into_iter().map(Sample::from).collect())
    }

    async fn samples(&self, query: &'static str, workspace_id: &str) -> Result<Vec<Sample>> {
        let rows: Vec<SampleRow> = sqlx::query_as(query)
            .persistent(false)
            .bind(workspace_id)
            .fetch_all(&self.database.searches)
            .await?;
        Ok(rows.into_iter().map(Sample::from).collect())
    }
}
