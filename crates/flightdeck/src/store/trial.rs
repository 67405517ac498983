//! Reads the recent calls on which a new rule is tried.

use arrestor_rules::call::Plane;
use arrestor_rules::policy::trial::{Evidence, Sample};
use chrono::Utc;

use super::Store;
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
        let calls = "SELECT plane, server_id, tool_name, key_name, NULL AS arguments, count(*)
             FROM (SELECT * FROM calls
                   WHERE workspace_id = $1 AND started_at > now() - interval '7 days'
                       AND server_id <> ''
                   ORDER BY started_at DESC LIMIT 10000) recent
             GROUP BY 1, 2, 3, 4 ORDER BY count(*) DESC, 3";
        let held = "SELECT plane, server_id, tool AS tool_name, key_name, arguments,
                 1::bigint AS count
             FROM approvals WHERE workspace_id = $1 AND requested_at > now() - interval '7 days'
                 AND octet_length(arguments) <= 65536
             ORDER BY requested_at DESC LIMIT 200";
        let listed = sqlx::query_scalar("SELECT name FROM listed_tools WHERE workspace_id = $1");

        Ok(Evidence {
            calls: self.samples(calls, workspace_id).await?,
            with_arguments: self.samples(held, workspace_id).await?,
            example: None,
            listed_tools: listed
                .bind(workspace_id)
                .fetch_all(&self.database.searches)
                .await?,
            now: Utc::now(),
        })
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
