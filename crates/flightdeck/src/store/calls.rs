//! Lists the calls of every plane: admitted, refused and held.

use arrestor_rules::Time;
use arrestor_rules::audit::{CallData, Event, kind};
use arrestor_rules::call::Plane;
use arrestor_rules::digest::Digest;
use arrestor_rules::text::excerpt;
use arrestor_rules::usage::Usage;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use uuid::Uuid;

use super::listing::{Direction, Listing, encode_cursor};
use super::projections::call_notes::{Explanation, Note};
use super::{Store, approvals};
use crate::error::{Error, Result};
use crate::parameters::{Choice, end_time, optional, start_time};

/// The columns of a stored call that a list needs, after its id and its time.
pub(super) const DETAILS: &str = "workspace_id, session_id, key_name, trace_id, gateway, plane,
    server_id, tool_name, arguments_digest, approval_id, code, outcome, status, latency_ms, usage";

/// The calls that wait for approval, and so have no record yet.
pub(super) const HELD_CALLS: &str = "
    SELECT id, requested_at, workspace_id, session_id, key_name, trace_id, NULL, plane, server_id,
        tool, arguments_digest, id, NULL, 'held', NULL, NULL, NULL
    FROM approvals WHERE status = 'pending'
        AND NOT EXISTS (SELECT FROM calls WHERE calls.id = approvals.id OFFSET 0)";

/// Adds to a query for calls all that lists show and filter by.
///
/// `outcomes` holds each outcome by which a filter finds the call. `OFFSET 0` makes Postgres look
/// up each call, where it might otherwise read a whole table.
pub(super) fn described(calls: &str) -> String {
    format!("(
    SELECT *,
        CASE WHEN outcome = 'held' THEN 'HOLD' WHEN code IS NULL THEN 'ALLOW' ELSE 'DENY' END
            AS decision,
        (outcome = 'success' AND status = 403) IS TRUE AS blocked,
        ARRAY[coalesce(outcome, 'running'),
            CASE WHEN outcome = 'success' AND status = 403 THEN 'blocked' END] AS outcomes,
        replace(trace_id::text, '-', '') AS trace,
        CASE plane WHEN 'a2a' THEN server_id END AS agent_id,
        CASE plane WHEN 'a2a' THEN tool_name END AS skill,
        CASE plane WHEN 'llm' THEN server_id END AS provider_id,
        CASE plane WHEN 'llm' THEN tool_name END AS model,
        (SELECT rule FROM approvals WHERE approvals.id = approval_id) AS held_by,
        (SELECT approvals.status FROM approvals WHERE approvals.id = approval_id) AS approval_status,
        (SELECT coalesce(jsonb_agg(note), '[]') FROM call_notes WHERE call_id = known.id)
            AS explanation,
        plane = 'local' AND EXISTS (SELECT FROM carried_out_calls
            WHERE carried_out_calls.id = known.id OFFSET 0) AS is_carried_out
    FROM ({calls}) known)")
}

/// How many of the calls before one are searched for its twins.
const COMPARED_CALLS: i64 = 100;

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Call {
    pub id: Uuid,
    #[serde(rename = "timestamp")]
    pub started_at: Time,
    pub workspace_id: String,
    pub session_id: Option<String>,
    pub key_name: Option<String>,
    #[serde(rename = "traceId")]
    pub trace: Option<String>,
    pub gateway: Option<String>,
    #[sqlx(try_from = "String")]
    pub plane: Plane,
    pub server_id: String,
    pub tool_name: String,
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
    pub arguments_digest: Digest,
    pub approval_id: Option<Uuid>,
    /// The rule that asked for that approval.
    pub held_by: Option<String>,
    /// The status that the approval has now.
    pub approval_status: Option<approvals::Status>,
    decision: String,
    pub code: Option<String>,
    /// Null while it runs.
    pub outcome: Option<Outcome>,
    /// Whether it ran, but a content rule kept its answer from the caller.
    pub blocked: bool,
    pub status: Option<i32>,
    pub latency_ms: Option<i64>,
    #[serde(flatten)]
    #[sqlx(try_from = "Json<Vec<Note>>")]
    pub explanation: Explanation,
    #[serde(flatten)]
    #[sqlx(json(nullable))]
    pub usage: Option<Usage>,
}

impl Call {
    /// The cursor of a list whose page ends with this call.
    pub fn cursor(&self) -> String {
        encode_cursor(&[self.started_at.to_rfc3339(), self.id.to_string()])
    }
}

/// How a call has ended. `running` and `blocked` are only for filters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, sqlx::Type, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
#[schemars(rename = "CallOutcome")]
pub enum Outcome {
    Success,
    Error,
    Refused,
    NotSent,
    Unknown,
    Held,
    Running,
    Blocked,
}

impl Choice for Outcome {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![
            ("success", Self::Success),
            ("error", Self::Error),
            ("refused", Self::Refused),
            ("not_sent", Self::NotSent),
            ("unknown", Self::Unknown),
            ("held", Self::Held),
            ("running", Self::Running),
            ("blocked", Self::Blocked),
        ]
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Filter {
    pub workspace_id: Option<String>,
    pub session_id: Option<String>,
    pub key_name: Option<String>,
    /// A server, a provider or an agent.
    pub server_id: Option<String>,
    /// A tool, a model or a skill.
    pub tool_name: Option<String>,
    #[serde(deserialize_with = "optional")]
    pub outcome: Option<Vec<Outcome>>,
    /// The code of a refusal.
    pub code: Option<String>,
    /// Any part of the call's tool, server, session, key, code, id or trace id, in any letter case.
    pub search: Option<String>,
    /// The first date or time to include.
    #[serde(deserialize_with = "start_time")]
    #[schemars(with = "Option<String>")]
    pub from: Option<Time>,
    /// The last date or time to include.
    #[serde(deserialize_with = "end_time")]
    #[schemars(with = "Option<String>")]
    pub to: Option<Time>,
    #[serde(skip)]
    pub plane: Option<Plane>,
    /// Whether to leave out the calls that wait for approval.
    #[serde(skip)]
    pub without_held: bool,
}

/// How a call compares with those just before it in its session.
#[derive(Default, Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Repetition {
    /// How many of the 100 calls before it were to the same tool.
    pub same_tool: i64,
    /// How many of those also had the same arguments.
    pub same_arguments: i64,
}

pub(super) fn listing(direction: Direction) -> Listing {
    let all = format!("SELECT id, started_at, {DETAILS} FROM calls UNION ALL {HELD_CALLS}");
    Listing::new(
        described(&all),
        &[("started_at", "timestamptz"), ("id", "uuid")],
        direction,
    )
}

impl Store {
    pub async fn call(&self, workspace_id: Option<&str>, id: &str) -> Result<Call> {
        let missing = || Error::NotFound(format!("there is no call `{}`", excerpt(id)));
        let id: Uuid = id.parse().map_err(|_| missing())?;
        let found = listing(Direction::Descending)
            .filter("id = ?", Some(id))
            .filter("workspace_id = ?", workspace_id)
            .first(&self.database.lookups)
            .await?;
        let mut call: Call = found.ok_or_else(missing)?;

        let was_stopped = call.code.is_some() || call.blocked;
        if was_stopped && call.explanation.reason.is_none() {
            call.explanation = self.explanation_from_audit(&call).await?;
        }
        Ok(call)
    }

    /// Explains a call that the first release has stored, which wrote no notes.
    async fn explanation_from_audit(&self, call: &Call) -> Result<Explanation> {
        let is_verdict = |kind: &&str| !kind::Group::Calls.holds(kind);
        let query = sqlx::query_scalar(
            "SELECT event FROM audit_records
             WHERE workspace_id = $1 AND (session_id = $2 OR $2 IS NULL) AND type = ANY ($3)
                 AND occurred_at BETWEEN $4 AND $4 + ($5 + 1000) * interval '1 ms'
                 AND position(convert_to($6, 'UTF8') IN event) > 0",
        );
        let records: Vec<Vec<u8>> = query
            .persistent(false)
            .bind(&call.workspace_id)
            .bind(&call.session_id)
            .bind(Vec::from_iter(kind::ALL.iter().copied().filter(is_verdict)))
            .bind(call.started_at)
            .bind(call.latency_ms.unwrap_or(0))
            .bind(format!(r#""callId":"{}""#, call.id))
            .fetch_all(&self.database.searches)
            .await?;

        let note = |record: &Vec<u8>| {
            let event: Event<CallData> = serde_json::from_slice(record).ok()?;
            Note::of(&event)
        };
        Ok(Json(Vec::from_iter(records.iter().filter_map(note))).into())
    }

    pub async fn repetition(&self, call: &Call) -> Result<Repetition> {
        let query = sqlx::query_as(
            "SELECT count(*) AS same_tool,
                 count(*) FILTER (WHERE arguments_digest = $7) AS same_arguments
             FROM (SELECT plane, server_id, tool_name, arguments_digest FROM calls
                   WHERE workspace_id = $1 AND session_id = $2 AND started_at < $3
                   ORDER BY started_at DESC LIMIT $8) earlier
             WHERE plane = $4 AND server_id = $5 AND tool_name = $6",
        );
        Ok(query
            .bind(&call.workspace_id)
            .bind(&call.session_id)
            .bind(call.started_at)
            .bind(call.plane.name())
            .bind(&call.server_id)
            .bind(&call.tool_name)
            .bind(call.arguments_digest.0)
            .bind(COMPARED_CALLS)
            .fetch_one(&self.database.lookups)
            .await?)
    }
}
