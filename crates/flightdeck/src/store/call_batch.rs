//! Derives the `calls` rows, and the totals, from a batch of events.

use std::borrow::Cow;
use std::collections::HashMap;

use arrestor_rules::Time;
use arrestor_rules::audit::{CallData, Event, Outcome, kind};
use arrestor_rules::call::Plane;
use arrestor_rules::usage::Usage;
use chrono::TimeDelta;
use sqlx::types::Json;
use uuid::Uuid;

use super::call_notes::NewNotes;
use super::change::Change;
use super::local_calls::{LocalCalls, local_boot};
use super::totals::Totals;
use super::{bind_columns, indexable};
use crate::error::Result;

type Text<'a> = Cow<'a, str>;

/// What a batch of events adds to the `calls` table and to the totals.
#[derive(Default)]
pub struct CallBatch<'a> {
    started: Vec<CallRow<'a>>,
    /// The index of each call in `started`, so that its result costs no second write.
    started_index: HashMap<Uuid, usize>,
    /// The results of calls that an earlier batch started.
    ended: Vec<CallRow<'a>>,
    notes: NewNotes,
    totals: Totals<'a>,
    local_calls: LocalCalls<'a>,
}

/// A row of the `calls` table.
#[derive(Clone)]
struct CallRow<'a> {
    id: Uuid,
    started_at: Time,
    workspace_id: &'a str,
    session_id: Option<Text<'a>>,
    key_name: Option<Text<'a>>,
    trace_id: Option<Uuid>,
    gateway: Option<Text<'a>>,
    plane: &'static str,
    server_id: Text<'a>,
    tool_name: Text<'a>,
    digest: [u8; 32],
    approval_id: Option<Uuid>,
    code: Option<Text<'a>>,
    outcome: Option<&'static str>,
    status: Option<i32>,
    latency_ms: Option<i64>,
    usage: Option<Json<Usage>>,
}

impl<'a> CallRow<'a> {
    fn of(event: &'a Event<CallData>) -> Option<Self> {
        let data = &event.data;
        let outcome = if data.code.is_some() {
            Some("refused")
        } else {
            data.outcome.map(Outcome::name)
        };
        // Refusals that were only counted share one row, which no gateway has given an id.
        let id = match data.count {
            Some(_) => Uuid::now_v7(),
            None => data.call_id?,
        };
        Some(Self {
            id,
            started_at: event.timestamp,
            workspace_id: &event.workspace_id,
            session_id: event.session_id.as_deref().map(indexable),
            key_name: event.key_name.as_deref().map(indexable),
            trace_id: event.trace_id.map(Uuid::from),
            gateway: event.gateway.as_deref().map(indexable),
            plane: data.plane?.name(),
            server_id: indexable(&data.server_id),
            tool_name: indexable(&data.tool_name),
            digest: data.arguments_digest.unwrap_or_default().0,
            approval_id: data.approval_id,
            code: data.code.as_deref().map(indexable),
            outcome,
            status: data.status.map(i32::from),
            latency_ms: data.latency_ms.map(i64::from),
            usage: data.usage.map(Json),
        })
    }
}

impl<'a> CallBatch<'a> {
    pub fn add(&mut self, event: &'a Event<CallData>) {
        self.totals.add(event);
        self.local_calls.add(event);
        let Some(call) = CallRow::of(event) else {
            return;
        };
        self.notes.add(call.id, event);

        if kind::INTENT.is(&event.kind) || call.code.is_some() {
            self.started_index.insert(call.id, self.started.len());
            self.started.push(call);
        } else if kind::RESULT.is(&event.kind) {
            let Some(&index) = self.started_index.get(&call.id) else {
                // A local call's intent may still be on its way, from another gateway.
                if event.data.plane == Some(Plane::Local) {
                    let took = TimeDelta::milliseconds(call.latency_ms.unwrap_or(0));
                    self.started.push(CallRow {
                        started_at: call.started_at - took,
                        ..call.clone()
                    });
                }
                self.ended.push(call);
                return;
            };
            let started = &mut self.started[index];
            started.outcome = call.outcome;
            started.status = call.status;
            started.latency_ms = call.latency_ms;
            started.usage = call.usage;
        }
    }

    /// Writes the calls of the gateway run `boot`, and then the totals.
    pub async fn write(self, change: &mut Change<'_>, boot: Uuid) -> Result<()> {
        let sql = &mut *change.sql;
        let boot_of = |call: &CallRow| {
            if call.plane == Plane::Local.name() {
                local_boot(boot)
            } else {
                boot
            }
        };
        let boots = Vec::from_iter(self.started.iter().map(boot_of));
        let insert = sqlx::query(
            "INSERT INTO calls (boot, id, started_at, workspace_id, session_id, key_name, \
                 trace_id, gateway, plane,
                 server_id, tool_name, arguments_digest, approval_id, code, outcome, status, \
                 latency_ms, usage)
             SELECT * FROM unnest($1::uuid[], $2::uuid[], $3::timestamptz[], $4::text[], $5::text[], \
                 $6::text[], $7::uuid[],
                 $8::text[], $9::text[], $10::text[], $11::text[], $12::bytea[], $13::uuid[], \
                 $14::text[],
                 $15::text[], $16::integer[], $17::bigint[], $18::jsonb[])
             ON CONFLICT DO NOTHING",
        );
        bind_columns!(
            insert.bind(boots),
            self.started,
            id,
            started_at,
            workspace_id,
            session_id,
            key_name,
            trace_id,
            gateway,
            plane,
            server_id,
            tool_name,
            digest,
            approval_id,
            code,
            outcome,
            status,
            latency_ms,
            usage
        )
        .execute(&mut *sql)
        .await?;

        // A gateway that was silent for long had its calls closed as unknown. Their true results
        // now replace those, so what the sessions have counted for them is taken back. Both parts
        // see the rows as they were.
        let update = sqlx::query(
            "WITH replaced AS (
                 UPDATE sessions SET sent_count = sent_count - closed.count, \
                 error_count = error_count - closed.count
                 FROM (SELECT workspace_id, session_id, count(*) FROM calls
                       WHERE id = ANY ($1) AND outcome = 'unknown' AND plane <> 'local'
                       GROUP BY 1, 2) closed
                 WHERE (sessions.workspace_id, sessions.session_id) = (closed.workspace_id, \
                 closed.session_id)
             )
             UPDATE calls SET outcome = ended.outcome, status = ended.status, \
                 latency_ms = ended.latency_ms,
                 usage = ended.usage
             FROM unnest($1::uuid[], $2::text[], $3::integer[], $4::bigint[], $5::jsonb[])
                 AS ended (id, outcome, status, latency_ms, usage)
             WHERE calls.id = ended.id",
        );
        // A plan cached while the table was small would scan all of it.
        bind_columns!(
            update.persistent(false),
            self.ended,
            id,
            outcome,
            status,
            latency_ms,
            usage
        )
        .execute(&mut *sql)
        .await?;

        self.notes.write(sql).await?;
        self.local_calls.write(sql).await?;
        self.totals.write(change).await
    }
}
