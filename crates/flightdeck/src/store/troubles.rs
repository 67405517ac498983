//! Finds the stored things that are in a bad state, in all of a reader's workspaces at once.

use arrestor_rules::Time;

use super::Store;
use crate::error::Result;

/// One thing in a bad state.
#[derive(sqlx::FromRow)]
pub struct Trouble {
    pub workspace_id: String,
    /// The caller's name, or the upstream's or the webhook's id. It is empty for a workspace as a whole.
    pub name: String,
    /// Who or what has caused it, where that is known.
    pub cause: Option<String>,
    /// How many approvals, calls or deliveries it is about.
    pub count: i64,
    pub since: Option<Time>,
}

impl Store {
    /// For each workspace in which calls wait for approval, how many do.
    pub async fn waiting_approvals(&self, workspace_id: Option<&str>) -> Result<Vec<Trouble>> {
        let query = "SELECT workspace_id, '' AS name, NULL AS cause, count(*),
                 min(requested_at) AS since
             FROM approvals WHERE status = 'pending' AND ($1::text IS NULL OR workspace_id = $1)
             GROUP BY 1 ORDER BY 1";
        self.troubles(query, workspace_id).await
    }

    pub async fn disabled_workspaces(&self, workspace_id: Option<&str>) -> Result<Vec<Trouble>> {
        let query = "SELECT id AS workspace_id, '' AS name, NULL AS cause, 1::bigint AS count,
                 NULL::timestamptz AS since
             FROM workspaces WHERE disabled AND ($1::text IS NULL OR id = $1) ORDER BY 1";
        self.troubles(query, workspace_id).await
    }

    pub async fn paused_callers(&self, workspace_id: Option<&str>) -> Result<Vec<Trouble>> {
        let query = "SELECT workspace_id, name, concat_ws(': ', paused_by, reason) AS cause,
                 1::bigint AS count, paused_at AS since
             FROM pauses WHERE ends_at > now() AND ($1::text IS NULL OR workspace_id = $1)
             ORDER BY paused_at DESC LIMIT 100";
        self.troubles(query, workspace_id).await
    }

    /// The upstreams that have failed most of their calls in the last five minutes, and at least three.
    pub async fn failing_upstreams(&self, workspace_id: Option<&str>) -> Result<Vec<Trouble>> {
        let query = "SELECT workspace_id, server_id AS name, NULL AS cause,
                 count(*) FILTER (WHERE status >= 500), NULL::timestamptz AS since
             FROM calls WHERE started_at > now() - interval '5 minutes'
                 AND code IS NULL AND status IS NOT NULL AND ($1::text IS NULL OR workspace_id = $1)
             GROUP BY 1, 2
             HAVING count(*) FILTER (WHERE status >= 500) > greatest(2, count(*) / 2) ORDER BY 1, 2";
        self.troubles(query, workspace_id).await
    }

    /// The upstreams that have no token that can be renewed.
    pub async fn unconnected_upstreams(&self, workspace_id: Option<&str>) -> Result<Vec<Trouble>> {
        let query = "SELECT workspace_id, id AS name, problem AS cause, 1::bigint AS count,
                 NULL::timestamptz AS since
             FROM upstream_connections WHERE state NOT IN ('connecting', 'connected')
                 AND ($1::text IS NULL OR workspace_id = $1) ORDER BY 1, 2";
        self.troubles(query, workspace_id).await
    }

    /// The workspaces whose projections are more than a minute behind their ledger.
    pub async fn lagging_workspaces(&self, workspace_id: Option<&str>) -> Result<Vec<Trouble>> {
        let query = "SELECT workspace_id, '' AS name, NULL AS cause, sum(records) AS count,
                 min(queued_at) AS since
             FROM unprojected_blocks WHERE $1::text IS NULL OR workspace_id = $1
             GROUP BY 1 HAVING min(queued_at) < now() - interval '1 minute' ORDER BY 1";
        self.troubles(query, workspace_id).await
    }

    /// The keys that have expired in the last week, and are not revoked.
    pub async fn expired_keys(&self, workspace_id: Option<&str>) -> Result<Vec<Trouble>> {
        let query = "SELECT workspace_id, name, NULL AS cause, 1::bigint AS count,
                 expires_at AS since
             FROM api_keys WHERE revoked_at IS NULL
                 AND expires_at BETWEEN now() - interval '7 days' AND now()
                 AND ($1::text IS NULL OR workspace_id = $1)
             ORDER BY expires_at DESC LIMIT 100";
        self.troubles(query, workspace_id).await
    }

    /// The webhooks that are retrying a delivery or have given one up. A test that failed counts
    /// only until something else is delivered.
    pub async fn failing_webhooks(&self, workspace_id: Option<&str>) -> Result<Vec<Trouble>> {
        let query = "SELECT workspace_id, webhook_id AS name, count(*), min(created_at) AS since,
                 (array_agg(last_error ORDER BY last_attempt_at DESC))[1] AS cause
             FROM webhook_deliveries own
             WHERE last_error IS NOT NULL AND ($1::text IS NULL OR workspace_id = $1)
                 AND (type <> 'WEBHOOK_TEST' OR NOT EXISTS (
                     SELECT FROM webhook_deliveries WHERE workspace_id = own.workspace_id
                         AND webhook_id = own.webhook_id AND sequence > own.sequence
                         AND status = 'delivered'))
             GROUP BY 1, 2 ORDER BY 1, 2";
        self.troubles(query, workspace_id).await
    }

    async fn troubles(
        &self,
        query: &'static str,
        workspace_id: Option<&str>,
    ) -> Result<Vec<Trouble>> {
        let query = sqlx::query_as(query).bind(workspace_id);
        Ok(query.fetch_all(&self.database.searches).await?)
    }
}
