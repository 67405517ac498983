//! Reads sessions, each with the totals of its calls and its kill, if it has one.

use arrestor_rules::Time;
use arrestor_rules::call::Plane;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Store;
use super::database::ConnectionPool;
use super::listing::{Direction, Listing, SortKey};
use crate::error::{Error, Result};
use crate::parameters::{Choice, optional, start_time};

/// Adds to a table or a subquery of sessions what the API says of each. `State` explains the cases
/// of `state`.
pub(super) fn described(sessions: &str) -> String {
    format!("(
    SELECT sessions.*, workspace_id AS tenant_id, ends_at IS NULL OR ends_at <= now() AS active,
        CASE WHEN ends_at > now() THEN 'killed'
            WHEN last_seen > now() - interval '5 minutes' AND EXISTS (
                SELECT FROM (
                    SELECT id, code FROM calls
                    WHERE calls.session_id = sessions.session_id
                        AND calls.workspace_id = sessions.workspace_id
                        AND started_at > now() - interval '5 minutes'
                    ORDER BY started_at DESC LIMIT 10) latest
                WHERE lower(code) LIKE '%loop_detected' OR code = 'A2A_SESSION_RATE_LIMITED'
                    OR EXISTS (SELECT FROM call_notes
                        WHERE call_id = latest.id AND note ->> 'loopType' IS NOT NULL OFFSET 0)
            ) THEN 'looping'
            WHEN (session_id, workspace_id) IN (
                SELECT session_id, workspace_id FROM approvals WHERE status = 'pending'
            ) THEN 'waiting'
            WHEN last_seen > now() - interval '1 minute' OR (session_id, workspace_id) IN (
                SELECT session_id, workspace_id FROM calls WHERE outcome IS NULL AND plane <> 'local'
            ) THEN 'running'
            ELSE 'idle' END AS state,
        ARRAY(SELECT name FROM pauses WHERE pauses.workspace_id = sessions.workspace_id
            AND name = ANY (key_names) AND pauses.ends_at > now()) AS paused_key_names,
        (SELECT greatest(0, sum(count))::bigint FROM local_call_counts counts
         WHERE (counts.session_id, counts.workspace_id) = (sessions.session_id, sessions.workspace_id))
            AS local_tool_call_count,
        tool_call_count + model_call_count + hop_count AS call_count,
        CASE WHEN cost > 0 OR unpriced_count = 0 THEN cost::float8 / 1e9 END AS cost_usd,
        CASE WHEN ends_at > now() THEN jsonb_build_object(
            'source', source, 'reason', reason, 'killedBy', killed_by, 'killedAt', killed_at,
            'expiresAt', nullif(ends_at, 'infinity'),
            'message', (SELECT entry #> '{{kill,message}}' FROM revocations listed
                WHERE listed.workspace_id = sessions.workspace_id
                    AND subject = 'session ' || sessions.session_id)) END AS kill
    FROM {sessions} sessions LEFT JOIN kills USING (session_id, workspace_id))")
}

/// The session `$2` of the workspace `$1` after a kill, which does not wait for someone else who is
/// just then writing its first row.
const STORED_OR_NEW: &str = "(
    SELECT * FROM jsonb_populate_record(NULL::sessions, coalesce(
        (SELECT to_jsonb(stored) FROM sessions stored WHERE workspace_id = $1 AND session_id = $2),
        jsonb_build_object('workspace_id', $1, 'session_id', $2, 'first_seen', now(), 'last_seen', now())
            || '{\"tool_call_count\": 0, \"model_call_count\": 0, \"hop_count\": 0, \"input_tokens\": 0,
                \"output_tokens\": 0, \"cost\": 0, \"unpriced_count\": 0, \"error_count\": 0,
                \"refused_count\": 0, \"total_latency_ms\": 0, \"distinct_servers\": [],
                \"distinct_tools\": [], \"key_names\": [], \"planes\": []}')))";

/// What a session is doing. The first of these that applies is its state.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, sqlx::Type, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[sqlx(type_name = "text", rename_all = "lowercase")]
#[schemars(rename = "SessionState")]
pub enum State {
    Killed,
    /// A loop rule has fired on one of its last ten calls, in the last five minutes.
    Looping,
    /// One of its calls waits for approval.
    Waiting,
    /// It has a call under way, or had one in the last minute.
    Running,
    Idle,
}

impl Choice for State {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![
            ("running", Self::Running),
            ("idle", Self::Idle),
            ("looping", Self::Looping),
            ("waiting", Self::Waiting),
            ("killed", Self::Killed),
        ]
    }
}

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Session {
    pub session_id: String,
    pub workspace_id: String,
    pub tenant_id: String,
    pub call_count: i64,
    pub tool_call_count: i64,
    pub model_call_count: i64,
    pub hop_count: i64,
    /// The other counts leave these out.
    pub local_tool_call_count: i64,
    pub input_tokens: i64,
    pub output_tokens: i64,
    /// Of the model calls that have a price. Null if there are some, and none has.
    pub cost_usd: Option<f64>,
    pub unpriced_count: i64,
    pub error_count: i64,
    pub refused_count: i64,
    pub total_latency_ms: i64,
    pub distinct_servers: Vec<String>,
    pub distinct_tools: Vec<String>,
    pub key_names: Vec<String>,
    /// Those of `keyNames` that are paused.
    pub paused_key_names: Vec<String>,
    pub planes: Vec<String>,
    pub first_seen: Time,
    pub last_seen: Time,
    pub active: bool,
    pub state: State,
    #[sqlx(json(nullable))]
    pub kill: Option<Kill>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Kill {
    pub source: String,
    pub reason: Option<String>,
    /// What the session's callers are told.
    pub message: Option<String>,
    pub killed_by: String,
    pub killed_at: Time,
    pub expires_at: Option<Time>,
}

#[derive(Clone, Copy, Default, JsonSchema)]
#[schemars(rename = "SessionSort", rename_all = "camelCase")]
pub enum Sort {
    #[default]
    LastSeen,
    Calls,
    Errors,
    Cost,
}

impl Choice for Sort {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![
            ("lastSeen", Self::LastSeen),
            ("calls", Self::Calls),
            ("errors", Self::Errors),
            ("cost", Self::Cost),
        ]
    }
}

impl Sort {
    pub(super) fn key(self) -> SortKey {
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

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Filter {
    pub workspace_id: Option<String>,
    /// Any part of an id, in any letter case.
    pub search: Option<String>,
    pub key_name: Option<String>,
    #[serde(deserialize_with = "optional")]
    pub state: Option<State>,
    /// Whether the session is not killed.
    #[serde(deserialize_with = "optional")]
    pub active: Option<bool>,
    #[serde(deserialize_with = "optional")]
    pub plane: Option<Plane>,
    /// The date or time since which it has been seen.
    #[serde(deserialize_with = "start_time")]
    #[schemars(with = "Option<String>")]
    pub since: Option<Time>,
    /// The highest or newest comes first.
    #[serde(deserialize_with = "optional")]
    pub sort: Option<Sort>,
}

impl Store {
    pub async fn session(&self, workspace_id: &str, id: &str) -> Result<Session> {
        Self::read_session(&self.database.lookups, "sessions", workspace_id, id).await
    }

    /// Reads a session for the response to a kill or a revival, which must not wait behind other
    /// reads.
    pub async fn changed_session(&self, workspace_id: &str, id: &str) -> Result<Session> {
        Self::read_session(&self.database.urgent, STORED_OR_NEW, workspace_id, id).await
    }

    async fn read_session(
        pool: &ConnectionPool,
        sessions: &str,
        workspace_id: &str,
        id: &str,
    ) -> Result<Session> {
        let session = Listing::new(
            described(sessions),
            Sort::LastSeen.key(),
            Direction::Descending,
        )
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
