//! Derives the rows of calls from a batch of events.
//!
//! A call waits in `running_calls` only if its result is in a later batch. It is written to
//! `finished_calls`, with that table's indexes, once.

use std::borrow::Cow;
use std::collections::HashMap;

use arrestor_rules::Time;
use arrestor_rules::audit::{Outcome, kind};
use arrestor_rules::call::Plane;
use arrestor_rules::usage::Usage;
use chrono::TimeDelta;
use serde_json::{Value, json};
use sqlx::PgConnection;
use uuid::Uuid;

use super::call_notes::NewNotes;
use super::local_calls::local_boot;
use crate::error::Result;
use crate::store::ledger::ingest::CallEvent;
use crate::store::{bind_columns, indexable};

type Text<'a> = Cow<'a, str>;

/// The columns that every table of calls has.
macro_rules! call_columns {
    () => {
        "id, boot, started_at, workspace_id, session_id, key_name, trace_id, gateway, plane, server_id,
         tool_name, arguments_digest, approval_id, code, outcome, status, latency_ms, usage"
    };
}
pub(super) use call_columns;

/// A statement that adds [`CallRow`]s to a table.
macro_rules! insert_into {
    ($table:literal) => {
        concat!(
            "INSERT INTO ",
            $table,
            " (",
            call_columns!(),
            ") SELECT * FROM unnest($1::uuid[], $2::uuid[], $3::timestamptz[], $4::text[], $5::text[],
                 $6::text[], $7::uuid[], $8::text[], $9::text[], $10::text[], $11::text[], $12::bytea[],
                 $13::uuid[], $14::text[], $15::text[], $16::integer[], $17::bigint[], $18::jsonb[])"
        )
    };
}

/// A statement that takes calls out of a table, and writes them to `finished_calls` with their
/// results. It returns each with the outcome that it had before.
macro_rules! finish_calls_in {
    ($table:literal) => {
        concat!(
            "WITH taken AS (DELETE FROM ",
            $table,
            " WHERE id = ANY ($1) RETURNING *), finished AS (
                 INSERT INTO finished_calls (",
            call_columns!(),
            ") SELECT id, boot, started_at, workspace_id, session_id, key_name, trace_id, gateway, plane,
                     server_id, tool_name, arguments_digest, approval_id, code, ended.outcome,
                     ended.status, ended.latency_ms, ended.usage
                 FROM taken JOIN unnest($1::uuid[], $2::text[], $3::integer[], $4::bigint[], $5::jsonb[])
                     AS ended (id, outcome, status, latency_ms, usage) USING (id)
             )
             SELECT id, outcome FROM taken"
        )
    };
}

#[derive(Default)]
pub struct CallRows<'a> {
    /// The calls that were admitted or refused in this batch.
    started: Vec<CallRow<'a>>,
    /// The place of each in `started`.
    started_index: HashMap<Uuid, usize>,
    results: Vec<(CallRow<'a>, &'a CallEvent<'a>)>,
    notes: NewNotes,
    /// Whether any call may have a row already, as in a rebuild.
    pub may_repeat: bool,
}

/// A row of the `calls` table.
struct CallRow<'a> {
    id: Uuid,
    boot: Uuid,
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
    usage: Option<Value>,
}

impl<'a> CallRow<'a> {
    fn of(event: &'a CallEvent, boot: Uuid) -> Option<Self> {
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
            boot: match data.plane? {
                Plane::Local => local_boot(boot),
                _ => boot,
            },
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
            usage: data.usage.map(without_defaults),
        })
    }

    fn is_local(&self) -> bool {
        self.plane == Plane::Local.name()
    }

    fn end_with(&mut self, result: Self) {
        self.outcome = result.outcome;
        self.status = result.status;
        self.latency_ms = result.latency_ms;
        self.usage = result.usage;
    }
}

/// Leaves out the members that a reader fills in by itself, which halves a model call's usage.
fn without_defaults(usage: Usage) -> Value {
    let mut json = json!(usage);
    if let Value::Object(members) = &mut json {
        members.retain(|name, value| name == "costUsd" || (*value != 0 && *value != false));
    }
    json
}

/// Whether a result that follows this outcome takes the place of one that the totals have counted.
fn replaces_unknown(outcome_before: Option<&str>, result: &CallRow) -> bool {
    outcome_before == Some(Outcome::Unknown.name()) && !result.is_local()
}

impl<'a> CallRows<'a> {
    pub fn add(&mut self, event: &'a CallEvent, boot: Uuid) {
        let Some(call) = CallRow::of(event, boot) else {
            return;
        };
        self.notes.add(call.id, event);

        if kind::INTENT.is(&event.kind) || call.code.is_some() {
            // If a call is started twice, its first row stands.
            self.started_index.entry(call.id).or_insert_with(|| {
                self.started.push(call);
                self.started.len() - 1
            });
        } else if kind::RESULT.is(&event.kind) && call.outcome.is_some() {
            self.results.push((call, event));
        }
    }

    /// Writes the rows, and returns the results that have replaced an unknown one.
    pub async fn write(&mut self, sql: &mut PgConnection) -> Result<Vec<&'a CallEvent<'a>>> {
        self.drop_known_calls(sql).await?;

        // 1. The results of this batch's own calls cost no second write.
        let mut replacements = Vec::new();
        let mut of_earlier_calls: HashMap<Uuid, (CallRow, &CallEvent)> = HashMap::new();
        for (result, event) in std::mem::take(&mut self.results) {
            let started = self.started_index.get(&result.id);
            let started = started.map(|index| &mut self.started[*index]);
            let earlier_result = of_earlier_calls.get(&result.id).map(|(earlier, _)| earlier);
            let known = started.as_deref().or(earlier_result);
            if replaces_unknown(known.and_then(|call| call.outcome), &result) {
                replacements.push(event);
            }
            match started {
                Some(started) => started.end_with(result),
                None => drop(of_earlier_calls.insert(result.id, (result, event))),
            }
        }

        // 2. Nearly all other results are of running calls. The rest are late, or from before an upgrade.
        for statement in [finish_calls_in!("running_calls"), finish_calls_in!("calls")] {
            let results = Vec::from_iter(of_earlier_calls.values().map(|(result, _)| result));
            for (id, outcome_before) in finish(sql, statement, &results).await? {
                if let Some((result, event)) = of_earlier_calls.remove(&id)
                    && replaces_unknown(outcome_before.as_deref(), &result)
                {
                    replacements.push(event);
                }
            }
        }

        // 3. A local call's intent may still be on its way, from another gateway.
        for (mut result, _) in of_earlier_calls.into_values() {
            if result.is_local() {
                result.started_at -= TimeDelta::milliseconds(result.latency_ms.unwrap_or(0));
                self.started.push(result);
            }
        }

        let (finished, running): (Vec<_>, Vec<_>) =
            self.started.iter().partition(|call| call.outcome.is_some());
        insert(sql, insert_into!("finished_calls"), &finished).await?;
        insert(sql, insert_into!("running_calls"), &running).await?;
        self.notes.write(sql).await?;
        Ok(replacements)
    }

    /// Forgets the started calls that have a row already. No index keeps ids apart across the
    /// tables, and only a local call or a refusal can be started twice.
    async fn drop_known_calls(&mut self, sql: &mut PgConnection) -> Result<()> {
        let may_be_known =
            |call: &&CallRow| self.may_repeat || call.is_local() || call.code.is_some();
        let ids = Vec::from_iter(self.started.iter().filter(may_be_known).map(|call| call.id));
        if ids.is_empty() {
            return Ok(());
        }
        let query = sqlx::query_scalar("SELECT id FROM calls WHERE id = ANY ($1)");
        let known: Vec<Uuid> = query.persistent(false).bind(ids).fetch_all(sql).await?;
        if known.is_empty() {
            return Ok(());
        }

        for id in &known {
            self.started_index.remove(id);
        }
        self.started
            .retain(|call| self.started_index.contains_key(&call.id));
        for (index, call) in self.started.iter().enumerate() {
            self.started_index.insert(call.id, index);
        }
        Ok(())
    }
}

async fn finish(
    sql: &mut PgConnection,
    statement: &'static str,
    results: &[&CallRow<'_>],
) -> Result<Vec<(Uuid, Option<String>)>> {
    if results.is_empty() {
        return Ok(Vec::new());
    }
    // A plan cached while a table was small would scan all of it.
    let query = sqlx::query_as(statement).persistent(false);
    let query = bind_columns!(query, results, id, outcome, status, latency_ms, usage);
    Ok(query.fetch_all(sql).await?)
}

async fn insert(
    sql: &mut PgConnection,
    statement: &'static str,
    calls: &[&CallRow<'_>],
) -> Result<()> {
    if calls.is_empty() {
        return Ok(());
    }
    bind_columns!(
        sqlx::query(statement),
        calls,
        id,
        boot,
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
    .execute(sql)
    .await?;
    Ok(())
}
