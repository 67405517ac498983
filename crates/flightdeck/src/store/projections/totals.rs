//! Adds a batch of events to the totals of sessions, callers, usage and spend.

use std::borrow::Cow;
use std::collections::HashMap;

use arrestor_rules::Time;
use arrestor_rules::audit::{CallData, Event, Outcome};
use arrestor_rules::call::Plane;
use arrestor_rules::usage::Usage;
use chrono::NaiveDate;
use sqlx::PgConnection;

use super::activity::{self, Activity};
use super::key_spend::KeySpend;
use super::warnings::Growth;
use crate::error::Result;
use crate::store::change::Change;
use crate::store::usage::{add_to_known_usage, usage_sums};
use crate::store::{bind_columns, indexable};

type Text<'a> = Cow<'a, str>;

/// What one batch of events adds to the totals.
#[derive(Default)]
pub struct Totals<'a> {
    sessions: HashMap<(&'a str, Text<'a>), SessionTotals<'a>>,
    usage: HashMap<UsageKey<'a>, TokenTotals>,
    activity: Activity<'a>,
    key_spend: KeySpend<'a>,
    /// The refusals by a budget.
    overruns: Vec<&'a Event<'a, CallData<'a>>>,
}

/// What the batch adds to one session.
#[derive(Default)]
struct SessionTotals<'a> {
    tool_calls: i64,
    model_calls: i64,
    a2a_calls: i64,
    sent: i64,
    errors: i64,
    refused: i64,
    latency_ms: i64,
    tokens: TokenTotals,
    servers: Names<'a>,
    tools: Names<'a>,
    keys: Names<'a>,
    planes: Names<'a>,
    /// The times of the first and the last event.
    seen: Option<(Time, Time)>,
}

/// The primary key of a row of the `usage` table.
#[derive(PartialEq, Eq, Hash)]
struct UsageKey<'a> {
    workspace_id: &'a str,
    day: NaiveDate,
    session_id: Text<'a>,
    key_name: Text<'a>,
    provider_id: Text<'a>,
    model: Text<'a>,
}

/// The sums of some model calls' tokens and cost.
#[derive(Default)]
struct TokenTotals {
    calls: i64,
    unpriced: i64,
    estimated: i64,
    input: i64,
    output: i64,
    cache_read: i64,
    cache_write: i64,
    cost: i64,
}

impl TokenTotals {
    fn add(&mut self, usage: Usage) {
        self.calls += 1;
        self.unpriced += i64::from(usage.cost_usd.is_none());
        self.estimated += i64::from(usage.estimated);
        self.input += usage.input_tokens as i64;
        self.output += usage.output_tokens as i64;
        self.cache_read += usage.cache_read_tokens as i64;
        self.cache_write += usage.cache_write_tokens as i64;
        self.cost += usage.cost_usd.unwrap_or_default().0 as i64;
    }
}

impl<'a> SessionTotals<'a> {
    fn add(&mut self, event: &'a Event<CallData>) {
        if let Some(key_name) = event.key_name.as_deref() {
            self.keys.insert(key_name);
        }
        if let Some(plane) = event.data.plane {
            self.planes.insert(plane.name());
        }
        let at = event.timestamp;
        let (first, last) = self.seen.unwrap_or((at, at));
        self.seen = Some((first.min(at), last.max(at)));

        // Local calls have a count of their own, and no budget counts them.
        if event.data.plane != Some(Plane::Local) {
            self.count(event);
        }
    }

    fn count(&mut self, event: &'a Event<CallData>) {
        let data = &event.data;
        let (calls, refused) = activity::count(event);
        match data.plane {
            Some(Plane::Llm) => self.model_calls += calls,
            Some(Plane::A2a) => self.a2a_calls += calls,
            _ => {
                self.tool_calls += calls;
                self.servers.insert(&data.server_id);
                self.tools.insert(&data.tool_name);
            }
        }

        self.refused += refused;
        self.errors += refused;
        if let Some(outcome) = data.outcome {
            if outcome != Outcome::NotSent {
                self.sent += 1;
            }
            if outcome != Outcome::Success {
                self.errors += 1;
            }
        }
        self.latency_ms += data.latency_ms.map_or(0, i64::from);
        if let Some(usage) = data.usage {
            self.tokens.add(usage);
        }
    }
}

/// A sorted set of names. Most have one or two, for which a list is far cheaper than a tree.
#[derive(Default)]
struct Names<'a>(Vec<Text<'a>>);

impl<'a> Names<'a> {
    /// Adds a name, unless it is empty.
    fn insert(&mut self, name: &'a str) {
        let name = indexable(name);
        if !name.is_empty()
            && let Err(place) = self.0.binary_search(&name)
        {
            self.0.insert(place, name);
        }
    }

    /// Joins the names with line breaks, which indexable text never contains.
    fn as_lines(&self) -> String {
        self.0.join("\n")
    }
}

/// The day that a call is charged to. That is the day on which it was reserved, which its id tells.
pub fn day_of(event: &Event<CallData>) -> NaiveDate {
    let began = event.data.call_id.and_then(|id| {
        let (seconds, _) = id.get_timestamp()?.to_unix();
        Time::from_timestamp(seconds as i64, 0)
    });
    began.unwrap_or(event.timestamp).date_naive()
}

impl<'a> Totals<'a> {
    pub fn add(&mut self, event: &'a Event<CallData>) {
        let workspace_id = &*event.workspace_id;
        let session_id = event.session_id.as_deref().map(indexable);
        let data = &event.data;
        if let Some(session_id) = session_id.clone() {
            self.sessions
                .entry((workspace_id, session_id))
                .or_default()
                .add(event);
        }
        if data.plane != Some(Plane::Local) {
            self.activity.add(event);
        }

        self.key_spend.add(event);
        if data.overrun.is_some() {
            self.overruns.push(event);
        }

        let Some(usage) = data.usage else { return };
        let usage_key = UsageKey {
            workspace_id,
            day: day_of(event),
            session_id: session_id.unwrap_or_default(),
            key_name: indexable(event.key_name.as_deref().unwrap_or_default()),
            provider_id: indexable(&data.server_id),
            model: indexable(&data.tool_name),
        };
        self.usage.entry(usage_key).or_default().add(usage);
    }

    /// Takes back what was counted for the unknown result that this one has replaced.
    pub fn take_back_unknown_result(&mut self, result: &'a Event<CallData>) {
        self.key_spend.take_back_call(result);
        if let Some(session_id) = result.session_id.as_deref() {
            let session = (&*result.workspace_id, indexable(session_id));
            let session = self.sessions.entry(session).or_default();
            session.sent -= 1;
            session.errors -= 1;
        }
    }

    pub async fn write(&self, sql: &mut PgConnection) -> Result<()> {
        if !self.sessions.is_empty() {
            self.write_sessions(sql).await?;
        }
        self.activity.write(sql).await?;
        self.key_spend.write(sql).await?;
        if !self.usage.is_empty() {
            self.write_usage(sql).await?;
        }
        Ok(())
    }

    /// Records the budgets whose marks the batch has passed, or that it was first to be refused by.
    /// Call it once the totals are written.
    pub async fn announce(&self, change: &mut Change<'_>) -> Result<()> {
        let mut growth: HashMap<&str, Growth> = HashMap::new();
        for ((workspace_id, session_id), session) in &self.sessions {
            if session.sent > 0 || session.tokens.cost > 0 {
                let workspace = growth.entry(*workspace_id).or_default();
                workspace
                    .sessions
                    .insert(session_id, (session.sent, session.tokens.cost));
            }
        }
        for (usage_key, tokens) in &self.usage {
            let workspace = growth.entry(usage_key.workspace_id).or_default();
            *workspace.days.entry(usage_key.day).or_default() += tokens.cost;
        }
        for (key_day, added) in &self.key_spend.0 {
            let workspace = growth.entry(key_day.workspace_id).or_default();
            workspace.keys.insert((&key_day.name, key_day.day), *added);
        }
        change.warn_of_budgets(&growth).await?;
        change.announce_overruns(&self.overruns).await
    }

    async fn write_usage(&self, sql: &mut PgConnection) -> Result<()> {
        let (usage_keys, tokens): (Vec<_>, Vec<_>) = self.usage.iter().unzip();
        let upsert = sqlx::query(concat!(
            "WITH added (workspace_id, day, session_id, key_name, provider_id, model, calls,
                 unpriced_calls, estimated_calls, input_tokens, output_tokens, cache_read_tokens,
                 cache_write_tokens, cost) AS (
                 SELECT * FROM unnest($1::text[], $2::date[], $3::text[], $4::text[], $5::text[],
                     $6::text[], $7::bigint[], $8::bigint[], $9::bigint[], $10::bigint[],
                     $11::bigint[], $12::bigint[], $13::bigint[], $14::bigint[])
             ), by_day AS (
                 INSERT INTO spend AS known SELECT workspace_id, day, sum(cost) FROM added GROUP BY 1, 2
                 ON CONFLICT (workspace_id, day) DO UPDATE SET cost = known.cost + excluded.cost
             ), over_sessions AS (
                 INSERT INTO usage_days AS known
                 SELECT workspace_id, day, key_name, provider_id, model, ",
            usage_sums!(),
            " FROM added GROUP BY 1, 2, 3, 4, 5
                 ON CONFLICT (workspace_id, day, key_name, provider_id, model) ",
            add_to_known_usage!(),
            ")
             INSERT INTO usage AS known SELECT * FROM added
             ON CONFLICT (workspace_id, day, session_id, key_name, provider_id, model) ",
            add_to_known_usage!()
        ));
        let upsert = bind_columns!(
            upsert,
            usage_keys,
            workspace_id,
            day,
            session_id,
            key_name,
            provider_id,
            model
        );
        bind_columns!(
            upsert,
            tokens,
            calls,
            unpriced,
            estimated,
            input,
            output,
            cache_read,
            cache_write,
            cost
        )
        .execute(sql)
        .await?;
        Ok(())
    }

    async fn write_sessions(&self, sql: &mut PgConnection) -> Result<()> {
        let (ids, sessions): (Vec<_>, Vec<&SessionTotals>) = self.sessions.iter().unzip();
        // Arrays cannot nest unevenly, so each set of names is sent as one text of lines.
        let mut servers = Vec::new();
        let mut tools = Vec::new();
        let mut keys = Vec::new();
        let mut planes = Vec::new();
        for session in &sessions {
            servers.push(session.servers.as_lines());
            tools.push(session.tools.as_lines());
            keys.push(session.keys.as_lines());
            planes.push(session.planes.as_lines());
        }
        let (first_seen, last_seen): (Vec<_>, Vec<_>) =
            sessions.iter().map(|session| session.seen.unzip()).unzip();

        let upsert = sqlx::query(
            "INSERT INTO sessions AS known (workspace_id, session_id, first_seen, last_seen, \
                 distinct_servers,
                  distinct_tools, key_names, planes, tool_call_count, model_call_count, \
                  hop_count, sent_count, error_count,
                  refused_count, total_latency_ms, input_tokens, output_tokens, cost, \
                  unpriced_count)
              SELECT unnest($1::text[]), unnest($2::text[]), unnest($3::timestamptz[]), \
                 unnest($4::timestamptz[]),
                  string_to_array(unnest($5::text[]), E'\\n'), \
                  string_to_array(unnest($6::text[]), E'\\n'),
                  string_to_array(unnest($7::text[]), E'\\n'), \
                  string_to_array(unnest($8::text[]), E'\\n'),
                  unnest($9::bigint[]), unnest($10::bigint[]), unnest($11::bigint[]), \
                  unnest($12::bigint[]),
                  unnest($13::bigint[]), unnest($14::bigint[]), unnest($15::bigint[]), \
                  unnest($16::bigint[]),
                  unnest($17::bigint[]), unnest($18::bigint[]), unnest($19::bigint[])
              ON CONFLICT (session_id, workspace_id) DO UPDATE SET
                  first_seen = least(known.first_seen, excluded.first_seen),
                  last_seen = greatest(known.last_seen, excluded.last_seen),
                  distinct_servers = merge_names(known.distinct_servers, excluded.distinct_servers),
                  distinct_tools = merge_names(known.distinct_tools, excluded.distinct_tools),
                  key_names = merge_names(known.key_names, excluded.key_names),
                  planes = merge_names(known.planes, excluded.planes),
                  tool_call_count = known.tool_call_count + excluded.tool_call_count,
                  model_call_count = known.model_call_count + excluded.model_call_count,
                  hop_count = known.hop_count + excluded.hop_count,
                  sent_count = known.sent_count + excluded.sent_count,
                  error_count = known.error_count + excluded.error_count,
                  refused_count = known.refused_count + excluded.refused_count,
                  total_latency_ms = known.total_latency_ms + excluded.total_latency_ms,
                  input_tokens = known.input_tokens + excluded.input_tokens,
                  output_tokens = known.output_tokens + excluded.output_tokens,
                  cost = known.cost + excluded.cost,
                  unpriced_count = known.unpriced_count + excluded.unpriced_count",
        )
        .bind(Vec::from_iter(
            ids.iter().map(|(workspace_id, _)| workspace_id),
        ))
        .bind(Vec::from_iter(ids.iter().map(|(_, session_id)| session_id)))
        .bind(first_seen)
        .bind(last_seen)
        .bind(servers)
        .bind(tools)
        .bind(keys)
        .bind(planes);
        let upsert = bind_columns!(
            upsert,
            sessions,
            tool_calls,
            model_calls,
            a2a_calls,
            sent,
            errors,
            refused,
            latency_ms
        );
        let tokens = Vec::from_iter(sessions.iter().map(|session| &session.tokens));
        bind_columns!(upsert, tokens, input, output, cost, unpriced)
            .execute(sql)
            .await?;
        Ok(())
    }
}
