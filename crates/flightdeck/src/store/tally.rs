//! Derives the `calls` and `sessions` rows from a batch of events.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use arrestor_rules::Time;
use arrestor_rules::audit::{CallData, Event, Outcome, kind};
use arrestor_rules::call::Plane;
use sqlx::PgConnection;
use uuid::Uuid;

use super::{bind_columns, indexable};
use crate::error::Result;

type Text<'a> = Cow<'a, str>;

#[derive(Default)]
pub struct Tally<'a> {
    started: Vec<Call<'a>>,
    /// Where in `started` each call is, so that its result costs no second write.
    places: HashMap<Uuid, usize>,
    /// Results of calls that an earlier batch started.
    ended: Vec<Call<'a>>,
    sessions: HashMap<(&'a str, Text<'a>), Totals<'a>>,
}

struct Call<'a> {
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
}

#[derive(Default)]
struct Totals<'a> {
    calls: i64,
    errors: i64,
    refused: i64,
    latency_ms: i64,
    servers: BTreeSet<Text<'a>>,
    tools: BTreeSet<Text<'a>>,
    keys: BTreeSet<Text<'a>>,
    planes: BTreeSet<Text<'a>>,
    seen: Option<(Time, Time)>,
}

impl<'a> Call<'a> {
    fn of(event: &'a Event<CallData>) -> Option<Self> {
        let data = &event.data;
        Some(Self {
            id: data.call_id?,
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
            outcome: data.code.as_ref().map(|_| "refused").or(data.outcome.map(Outcome::name)),
            status: data.status.map(i32::from),
            latency_ms: data.latency_ms.map(i64::from),
        })
    }
}

impl<'a> Totals<'a> {
    fn add(&mut self, event: &'a Event<CallData>) {
        let (data, at) = (&event.data, event.timestamp);
        let refused =
            if data.code.is_some() { data.count.unwrap_or(1).min(u32::MAX.into()) as i64 } else { 0 };
        self.calls += refused + i64::from(event.kind == kind::MCP_TOOL_INTENT);
        self.errors += refused + i64::from(data.outcome.is_some_and(|outcome| outcome != Outcome::Success));
        self.refused += refused;
        self.latency_ms += data.latency_ms.map_or(0, i64::from);
        let named = |name: &'a str| (!name.is_empty()).then(|| indexable(name));
        self.servers.extend(named(&data.server_id));
        self.tools.extend(named(&data.tool_name));
        self.keys.extend(event.key_name.as_deref().and_then(named));
        self.planes.extend(data.plane.map(Plane::name).and_then(named));
        self.seen = Some(self.seen.map_or((at, at), |(first, last)| (first.min(at), last.max(at))));
    }
}

impl<'a> Tally<'a> {
    pub fn add(&mut self, event: &'a Event<CallData>) {
        if let Some(session_id) = &event.session_id {
            self.sessions.entry((&event.workspace_id, indexable(session_id))).or_default().add(event);
        }
        let Some(call) = Call::of(event) else { return };
        if event.kind == kind::MCP_TOOL_INTENT || call.code.is_some() {
            self.places.insert(call.id, self.started.len());
            self.started.push(call);
        } else if event.kind == kind::MCP_TOOL_RESULT {
            match self.places.get(&call.id).map(|place| &mut self.started[*place]) {
                Some(row) => {
                    (row.outcome, row.status, row.latency_ms) = (call.outcome, call.status, call.latency_ms)
                }
                None => self.ended.push(call),
            }
        }
    }

    pub async fn write(self, sql: &mut PgConnection, boot: Uuid) -> Result<()> {
        let insert = sqlx::query(
            "INSERT INTO calls (boot, id, started_at, workspace_id, session_id, key_name, trace_id, gateway, plane,
                 server_id, tool_name, arguments_digest, approval_id, code, outcome, status, latency_ms)
             SELECT $1, * FROM unnest($2::uuid[], $3::timestamptz[], $4::text[], $5::text[], $6::text[], $7::uuid[],
                 $8::text[], $9::text[], $10::text[], $11::text[], $12::bytea[], $13::uuid[], $14::text[],
                 $15::text[], $16::integer[], $17::bigint[])
             ON CONFLICT DO NOTHING",
        );
        bind_columns!(
            insert.bind(boot),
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
            latency_ms
        )
        .execute(&mut *sql)
        .await?;

        // A plan cached while the table was small would scan all of it.
        let update = sqlx::query(
            "UPDATE calls SET outcome = ended.outcome, status = ended.status, latency_ms = ended.latency_ms
             FROM unnest($1::uuid[], $2::text[], $3::integer[], $4::bigint[]) AS ended (id, outcome, status, latency_ms)
             WHERE calls.id = ended.id",
        );
        bind_columns!(update.persistent(false), self.ended, id, outcome, status, latency_ms)
            .execute(&mut *sql)
            .await?;

        self.write_sessions(sql).await
    }

    async fn write_sessions(&self, sql: &mut PgConnection) -> Result<()> {
        let (ids, totals): (Vec<_>, Vec<_>) = self.sessions.iter().unzip();
        // Arrays cannot nest unevenly, so each set travels as lines. Indexable text has no line breaks.
        let lines = |set: for<'t> fn(&'t Totals<'a>) -> &'t BTreeSet<Text<'a>>| -> Vec<String> {
            totals
                .iter()
                .map(|totals| Vec::from_iter(set(totals).iter().map(AsRef::as_ref)).join("\n"))
                .collect()
        };
        let (first_seen, last_seen): (Vec<_>, Vec<_>) =
            totals.iter().map(|totals| totals.seen.unzip()).unzip();
        let upsert = sqlx::query(
            r"INSERT INTO sessions AS known (workspace_id, session_id, first_seen, last_seen, distinct_servers,
                  distinct_tools, key_names, planes, tool_call_count, error_count, refused_count, total_latency_ms)
              SELECT unnest($1::text[]), unnest($2::text[]), unnest($3::timestamptz[]), unnest($4::timestamptz[]),
                  string_to_array(unnest($5::text[]), E'\n'), string_to_array(unnest($6::text[]), E'\n'),
                  string_to_array(unnest($7::text[]), E'\n'), string_to_array(unnest($8::text[]), E'\n'),
                  unnest($9::bigint[]), unnest($10::bigint[]), unnest($11::bigint[]), unnest($12::bigint[])
              ON CONFLICT (session_id, workspace_id) DO UPDATE SET
                  first_seen = least(known.first_seen, excluded.first_seen),
                  last_seen = greatest(known.last_seen, excluded.last_seen),
                  distinct_servers = merge_names(known.distinct_servers, excluded.distinct_servers),
                  distinct_tools = merge_names(known.distinct_tools, excluded.distinct_tools),
                  key_names = merge_names(known.key_names, excluded.key_names),
                  planes = merge_names(known.planes, excluded.planes),
                  tool_call_count = known.tool_call_count + excluded.tool_call_count,
                  error_count = known.error_count + excluded.error_count,
                  refused_count = known.refused_count + excluded.refused_count,
                  total_latency_ms = known.total_latency_ms + excluded.total_latency_ms",
        )
        .bind(Vec::from_iter(ids.iter().map(|(workspace_id, _)| workspace_id)))
        .bind(Vec::from_iter(ids.iter().map(|(_, session_id)| session_id)))
        .bind(first_seen)
        .bind(last_seen)
        .bind(lines(|totals| &totals.servers))
        .bind(lines(|totals| &totals.tools))
        .bind(lines(|totals| &totals.keys))
        .bind(lines(|totals| &totals.planes));
        bind_columns!(upsert, totals, calls, errors, refused, latency_ms).execute(sql).await?;
        Ok(())
    }
}
