//! Lists the calls of every plane, both admitted and refused.

use arrestor_rules::Time;
use arrestor_rules::call::Plane;
use arrestor_rules::digest::Digest;
use arrestor_rules::usage::Usage;
use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::listing::{Direction, List, Listing, Paging};
use super::{Store, indexable};
use crate::error::Result;

/// A local call that an MCP call has carried out is left out. `OFFSET 0` makes Postgres look up each one,
/// where it might otherwise read that whole table.
const CALLS: &str = "(SELECT *, CASE WHEN code IS NULL THEN 'ALLOW' ELSE 'DENY' END AS decision,
    replace(trace_id::text, '-', '') AS trace,
    CASE plane WHEN 'a2a' THEN server_id END AS agent_id, \
    CASE plane WHEN 'a2a' THEN tool_name END AS skill,
    CASE plane WHEN 'llm' THEN server_id END AS provider_id, \
    CASE plane WHEN 'llm' THEN tool_name END AS model
    FROM calls WHERE plane <> 'local' OR NOT EXISTS (SELECT FROM carried_out_calls \
    WHERE carried_out_calls.id = calls.id OFFSET 0))";

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Call {
    id: Uuid,
    #[serde(rename = "timestamp")]
    started_at: Time,
    workspace_id: String,
    session_id: Option<String>,
    key_name: Option<String>,
    #[serde(rename = "traceId")]
    trace: Option<String>,
    gateway: Option<String>,
    plane: String,
    server_id: String,
    tool_name: String,
    /// These four repeat those two in the words of their planes.
    #[serde(skip_serializing_if = "Option::is_none")]
    agent_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    skill: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    provider_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<String>,
    #[sqlx(try_from = "[u8; 32]")]
    arguments_digest: Digest,
    approval_id: Option<Uuid>,
    decision: String,
    code: Option<String>,
    outcome: Option<String>,
    status: Option<i32>,
    latency_ms: Option<i64>,
    #[serde(flatten)]
    #[sqlx(json(nullable))]
    usage: Option<Usage>,
}

#[derive(Default)]
pub struct Filter {
    pub workspace_id: Option<String>,
    pub session_id: Option<String>,
    pub plane: Option<Plane>,
    pub before: Option<Time>,
    pub server_id: Option<String>,
    pub tool_name: Option<String>,
}

impl Store {
    pub async fn calls(
        &self,
        filter: Filter,
        direction: Direction,
        paging: &Paging,
    ) -> Result<List<Call>> {
        Listing::new(
            CALLS,
            &[("started_at", "timestamptz"), ("id", "uuid")],
            direction,
        )
        .filter("workspace_id = ?", filter.workspace_id)
        .filter("session_id = ?", filter.session_id)
        .filter("started_at < ?", filter.before)
        .filter("plane = ?", filter.plane.map(Plane::name))
        .filter("server_id = ?", filter.server_id)
        .filter("tool_name = ?", filter.tool_name.as_deref().map(indexable))
        .page(&self.database.searches, paging)
        .await
    }
}
