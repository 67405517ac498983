//! Tool calls, admitted and refused.

use arrestor_rules::Time;
use arrestor_rules::digest::Digest;
use serde::Serialize;
use uuid::Uuid;

use super::listing::{Direction, List, Listing, Paging};
use super::{Store, indexable};
use crate::error::Result;

const CALLS: &str = "(SELECT *, CASE WHEN code IS NULL THEN 'ALLOW' ELSE 'DENY' END AS decision,
    replace(trace_id::text, '-', '') AS trace FROM calls)";

#[derive(Serialize, sqlx::FromRow)]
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
    server_id: String,
    tool_name: String,
    #[sqlx(try_from = "[u8; 32]")]
    arguments_digest: Digest,
    approval_id: Option<Uuid>,
    decision: String,
    code: Option<String>,
    outcome: Option<String>,
    status: Option<i32>,
    latency_ms: Option<i64>,
}

#[derive(Default)]
pub struct Filter {
    pub workspace_id: Option<String>,
    pub session_id: Option<String>,
    pub server_id: Option<String>,
    pub tool_name: Option<String>,
}

impl Store {
    pub async fn calls(&self, filter: Filter, direction: Direction, paging: &Paging) -> Result<List<Call>> {
        Listing::new(CALLS, &[("started_at", "timestamptz"), ("id", "uuid")], direction)
            .filter("workspace_id = ?", filter.workspace_id)
            .filter("session_id = ?", filter.session_id)
            .filter("server_id = ?", filter.server_id)
            .filter("tool_name = ?", filter.tool_name.as_deref().map(indexable))
            .page(&self.pool, paging)
            .await
    }
}
