//! Reads sessions, each with the totals of its calls and its kill, if it has one.

use arrestor_rules::Time;
use schemars::JsonSchema;
use serde::Serialize;

use super::Store;
use super::database::ConnectionPool;
use super::listing::{Direction, List, Listing, Paging, SortKey};
use crate::error::{Error, Result};

const SESSIONS: &str = "(
    SELECT sessions.*, workspace_id AS tenant_id, ends_at IS NULL OR ends_at <= now() AS active,
        (SELECT greatest(0, sum(count))::bigint FROM local_call_counts counts
         WHERE (counts.session_id, counts.workspace_id) = (sessions.session_id, sessions.workspace_id))
            AS local_tool_call_count,
        tool_call_count + model_call_count + hop_count AS call_count,
        CASE WHEN cost > 0 OR unpriced_count = 0 THEN cost::float8 / 1e9 END AS cost_usd,
        CASE WHEN ends_at > now() THEN jsonb_build_object(
            'source', source, 'reason', reason, 'killedBy', killed_by, 'killedAt', killed_at,
            'expiresAt', nullif(ends_at, 'infinity'),
            'message', (SELECT entry #> '{kill,message}' FROM revocations listed
                WHERE listed.workspace_id = sessions.workspace_id
                    AND subject = 'session ' || sessions.session_id)) END AS kill
    FROM sessions LEFT JOIN kills USING (session_id, workspace_id))";

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Session {
    pub session_id: String,
    pub workspace_id: String,
    tenant_id: String,
    call_count: i64,
    tool_call_count: i64,
    model_call_count: i64,
    hop_count: i64,
    /// The other counts leave these out.
    local_tool_call_count: i64,
    input_tokens: i64,
    output_tokens: i64,
    /// Of the model calls that have a price. Null if there are some, and none has.
    cost_usd: Option<f64>,
    unpriced_count: i64,
    error_count: i64,
    refused_count: i64,
    total_latency_ms: i64,
    distinct_servers: Vec<String>,
    distinct_tools: Vec<String>,
    key_names: Vec<String>,
    planes: Vec<String>,
    first_seen: Time,
    last_seen: Time,
    active: bool,
    #[sqlx(json(nullable))]
    kill: Option<Kill>,
}

#[derive(Serialize, serde::Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Kill {
    source: String,
    reason: Option<String>,
    /// What the session's callers are told.
    message: Option<String>,
    killed_by: String,
    killed_at: Time,
    expires_at: Option<Time>,
}

#[derive(Clone, Copy)]
pub enum Sort {
    LastSeen,
    Calls,
    Errors,
    Cost,
}

impl Sort {
    fn key(self) -> SortKey {
        match self {
            Self::LastSeen => &[
                ("last_seen", "timestamptz"),
                ("session_id", "text"),
                ("workspace_id", "text"),
            ],
            Self::Calls => &[
                ("call_count", "bigint"),
                ("session_id", "text"),
                ("workspace_id", "text"),
            ],
            Self::Cost => &[
                ("cost", "bigint"),
                ("session_id", "text"),
                ("workspace_id", "text"),
            ],
            Self::Errors => &[
                ("error_count", "bigint"),
                ("session_id", "text"),
                ("workspace_id", "text"),
            ],
        }
    }
}

pub struct Filter {
    pub workspace_id: Option<String>,
    pub active: Option<bool>,
    pub plane: Option<&'static str>,
    pub since: Option<Time>,
}

impl Store {
    pub async fn sessions(
        &self,
        filter: Filter,
        sort: Sort,
        paging: &Paging,
    ) -> Result<List<Session>> {
        Listing::new(SESSIONS, sort.key(), Direction::Descending)
            .filter("workspace_id = ?", filter.workspace_id)
            .filter("active = ?", filter.active)
            .filter("? = ANY (planes)", filter.plane)
            .filter("last_seen >= ?", filter.since)
            .page(&self.database.searches, paging)
            .await
    }

    pub async fn session(&self, workspace_id: &str, id: &str) -> Result<Session> {
        Self::read_session(&self.database.lookups, workspace_id, id).await
    }

    /// Reads a session for the response to a kill or a revival, which must not wait behind other
    /// reads.
    pub async fn changed_session(&self, workspace_id: &str, id: &str) -> Result<Session> {
        Self::read_session(&self.database.urgent, workspace_id, id).await
    }

    async fn read_session(pool: &ConnectionPool, workspace_id: &str, id: &str) -> Result<Session> {
        let session = Listing::new(SESSIONS, Sort::LastSeen.key(), Direction::Descending)
            .filter("workspace_id = ?", Some(workspace_id))
            .filter("session_id = ?", Some(id));
        session
            .first(pool)
            .await?
            .ok_or_else(|| Error::not_in(workspace_id, "session", id))
    }

    /// Returns the existing workspaces that know this session, or all of them if none does.
    pub async fn workspaces_to_act_in(&self, id: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "WITH knowing AS (SELECT id FROM workspaces JOIN sessions ON workspace_id = id \
                 WHERE session_id = $1)
             SELECT id FROM knowing UNION SELECT id FROM workspaces \
                 WHERE NOT EXISTS (SELECT FROM knowing) ORDER BY 1",
        );
        Ok(query.bind(id).fetch_all(&self.database.urgent).await?)
    }

    /// Returns the workspaces that know this session, deleted ones too.
    pub async fn workspaces_with_session(&self, id: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT workspace_id FROM sessions WHERE session_id = $1 ORDER BY 1",
        );
        Ok(query.bind(id).fetch_all(&self.database.lookups).await?)
    }
}
