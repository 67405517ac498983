//! Keeps the names of the tools that gateways have seen servers list, to tell which rules cannot match.

use arrestor_rules::local::{ListedTools, idle_rules};
use arrestor_rules::policy::PolicySpec;
use arrestor_rules::settings::{CaptureMode, WorkspaceSettings};
use arrestor_wire::ToolListing;
use serde_json::Value;
use sqlx::PgConnection;

use super::{Store, indexable};
use crate::error::Result;

impl Store {
    pub async fn note_listed_tools(&self, listings: &[ToolListing]) -> Result<()> {
        for listing in listings {
            let names = Vec::from_iter(listing.names.iter().map(|name| indexable(name)));
            let upsert = sqlx::query(
                "INSERT INTO listed_tools AS known
                 SELECT DISTINCT $1, $2, unnest($3::text[]), current_date ORDER BY 3
                 ON CONFLICT (workspace_id, server_id, name) DO UPDATE SET seen_on = current_date
                 WHERE known.seen_on < current_date",
            );
            upsert
                .bind(indexable(&listing.workspace_id))
                .bind(indexable(&listing.server_id))
                .bind(names)
                .execute(&self.database.urgent)
                .await?;
        }
        Ok(())
    }

    /// One sentence for each of the workspace's rules that cannot match as things stand.
    pub async fn idle_rules(&self, workspace_id: &str) -> Result<Vec<String>> {
        let settings = self.workspace_settings(workspace_id).await?;
        let mut connection = self.database.lookups.connection().await?;
        find_idle_rules(&mut connection, workspace_id, &settings).await
    }
}

pub(super) async fn find_idle_rules(
    sql: &mut PgConnection,
    workspace_id: &str,
    settings: &WorkspaceSettings,
) -> Result<Vec<String>> {
    let query = sqlx::query_as(
        "WITH listed AS (
             SELECT name FROM upstreams LEFT JOIN listed_tools
                 ON listed_tools.workspace_id = $1 AND server_id = id
             WHERE upstreams.workspace_id = $1 AND plane = 'mcp'
         )
         SELECT policies, ARRAY(SELECT name FROM listed WHERE name IS NOT NULL),
             NOT EXISTS (SELECT FROM listed WHERE name IS NULL),
             (SELECT first_release_seen_at IS NOT NULL FROM storage_state)
         FROM workspaces WHERE id = $1",
    );
    let (policies, names, is_complete, keeps_first_format): (Value, _, _, bool) =
        query.bind(workspace_id).fetch_one(sql).await?;
    // A later release may have written rules that this one cannot read, or judge.
    let policies: Vec<PolicySpec> = serde_json::from_value(policies).unwrap_or_default();
    let mut sentences = idle_rules(settings, &policies, &ListedTools { names, is_complete });

    let retention = settings.retention;
    let needs_new_format =
        settings.capture.mode != CaptureMode::Off || retention.calls.or(retention.audit).is_some();
    if needs_new_format && keeps_first_format {
        sentences.push(
            "nothing is captured, and no session or audit record expires, until a minute after the \
             last Flightdeck of the first release, or with --keep-first-format, has stopped"
                .into(),
        );
    }
    Ok(sentences)
}
