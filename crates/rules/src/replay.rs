//! What settings would have done to calls that have happened, judged by the code that gateways run.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::call::{Call, Plane, SessionSource};
use crate::digest::Digest;
use crate::json;
use crate::local::{self, LocalMode};
use crate::loops::{Detection, History, Matching};
use crate::refusal::Refusal;
use crate::settings::{Overrides, WorkspaceSettings};

/// A call that has happened.
pub struct Recorded {
    pub call: Call,
    /// Whether the answer was an error, and the answer's digest.
    pub answer: Option<(bool, Digest)>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Replay")]
pub struct Report {
    /// The sessions that would have had a call refused.
    pub items: Vec<Refused>,
    pub held: Vec<Held>,
    pub sessions: usize,
    pub calls: usize,
    /// For traces that say how each run ended.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub runs: BTreeMap<String, Share>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Refused {
    pub session_id: String,
    /// The first such call, counted from 1.
    pub refused_at: usize,
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Held {
    pub session_id: String,
    pub held_at: Vec<usize>,
    /// The rule that holds the first of them.
    pub rule: String,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Share {
    pub refused: usize,
    pub total: usize,
}

/// Refuses a change to a setting that a replay does not judge by, since an empty report would make
/// the change look harmless.
pub fn check_settings(changes: &Overrides) -> Result<(), String> {
    for key in changes.keys() {
        let is_replayed = key.starts_with("agentic.loop-detection.")
            || key.starts_with("approval.")
            || key == "local-tools.mode";
        if !is_replayed {
            return Err(format!(
                "a replay judges by loop and approval settings, and `{key}` is neither"
            ));
        }
    }
    Ok(())
}

/// As `check_settings`, for calls from the audit, which keeps only digests of their arguments.
pub fn check_settings_for_audit(changes: &Overrides) -> Result<(), String> {
    const IGNORED: &str = "agentic.loop-detection.ignore-arguments";
    if changes.contains_key(IGNORED) {
        return Err(format!(
            "the audit keeps no arguments, so only a trace file can be replayed with another `{IGNORED}`"
        ));
    }
    check_settings(changes)
}

/// One of a session's loop histories.
#[derive(Default)]
struct ReplayedHistory {
    history: History,
    last_seen_ms: Option<i64>,
}

impl ReplayedHistory {
    fn judge(
        &mut self,
        settings: &WorkspaceSettings,
        recorded: &Recorded,
    ) -> Result<(), Detection> {
        let step = settings.matching.step(&recorded.call);
        let now_ms = recorded.call.received_at.timestamp_millis();
        let ttl_ms = settings.loops.history_ttl.as_millis() as i64;
        if self
            .last_seen_ms
            .is_some_and(|last| now_ms - last >= ttl_ms)
        {
            self.history = History::default();
        }
        self.last_seen_ms = Some(now_ms);

        self.history
            .admit(step, now_ms, &settings.loops.thresholds)?;
        if let Some((is_error, result)) = &recorded.answer
            && let Some(answer) = step.answer(*is_error, result)
        {
            self.history.finish(step, answer);
        }
        Ok(())
    }
}

impl Report {
    /// Replays one session, and returns whether a call is refused. The replay ends at that call,
    /// because the agent would have acted differently from there.
    pub fn add(
        &mut self,
        settings: &WorkspaceSettings,
        session_id: &str,
        calls: &[Recorded],
    ) -> bool {
        self.sessions += 1;
        // An MCP call and the local call that asked for it are one row of the timeline.
        self.calls += calls
            .iter()
            .filter(|recorded| recorded.call.local_call_id.is_none())
            .count();

        let enforces_local_calls = settings.local_mode == LocalMode::Enforce;
        let mut mcp_history = ReplayedHistory::default();
        let mut local_histories: BTreeMap<Option<u32>, ReplayedHistory> = BTreeMap::new();
        let mut held: Option<Held> = None;
        let mut refused = None;
        let mut number = 0;
        for recorded in calls {
            let call = &recorded.call;
            if call.local_call_id.is_none() {
                number += 1;
            }
            let local_history = local_histories.entry(call.sub_agent).or_default();
            if let Some(prompt) = call.prompt {
                local_history.history.note_prompt(prompt);
            }
            let history = match call.plane {
                Plane::Mcp => Some(&mut mcp_history),
                Plane::Local if enforces_local_calls && &*call.target != local::PROVIDER => {
                    Some(local_history)
                }
                Plane::Local => continue,
                // The loop rules for hops are fixed, so no setting changes what they do.
                Plane::Llm | Plane::A2a => None,
            };
            if settings.loops.enabled
                && let Some(history) = history
                && let Err(detection) = history.judge(settings, recorded)
            {
                refused = Some(Refused {
                    session_id: session_id.into(),
                    refused_at: number,
                    reason: Refusal::looping(call, detection).message,
                });
                break;
            }

            if let Some(rule) = settings.approval.matching(call) {
                let held = held.get_or_insert(Held {
                    session_id: session_id.into(),
                    held_at: Vec::new(),
                    rule,
                });
                if held.held_at.last() != Some(&number) {
                    held.held_at.push(number);
                }
            }
        }

        let is_refused = refused.is_some();
        if let Some(refused) = refused {
            self.items.push(refused);
        }
        if let Some(held) = held {
            self.held.push(held);
        }
        is_refused
    }

    /// Replays runs that are given as JSON Lines. They have no times, so the rate rule is left out.
    pub fn of_traces(settings: &WorkspaceSettings, traces: &str) -> Result<Self, String> {
        let mut report = Self::default();
        let mut settings = settings.clone();
        settings.loops.thresholds.calls_per_minute = u32::MAX;

        let traces = traces.trim_start_matches('\u{feff}');
        for run in serde_json::Deserializer::from_str(traces).into_iter() {
            let Run { id, success, calls } = run.map_err(|why| why.to_string())?;
            let id = json::unquoted(id.get());
            let calls: Result<Vec<_>, _> = calls
                .into_iter()
                .map(|call| call.into_recorded(&settings.matching))
                .collect();
            let calls = calls.map_err(|why| format!("run `{id}`: {why}"))?;
            let is_refused = report.add(&settings, &id, &calls);
            if let Some(success) = success {
                let outcome = if success { "successful" } else { "failed" };
                let share = report.runs.entry(outcome.into()).or_default();
                share.refused += usize::from(is_refused);
                share.total += 1;
            }
        }

        if report.sessions == 0 {
            Err("it holds no run".into())
        } else {
            Ok(report)
        }
    }
}

/// One line of a trace file: an agent's run, with its calls.
#[derive(Deserialize)]
struct Run<'a> {
    #[serde(borrow)]
    id: &'a RawValue,
    success: Option<bool>,
    calls: Vec<TracedCall<'a>>,
}

#[derive(Deserialize)]
struct TracedCall<'a> {
    server: Option<String>,
    tool: String,
    #[serde(borrow)]
    args: Option<&'a RawValue>,
    result_sha256: Option<String>,
    is_error: Option<bool>,
}

impl TracedCall<'_> {
    fn into_recorded(self, matching: &Matching) -> Result<Recorded, json::JsonError> {
        let arguments = self.args.map_or("{}", RawValue::get);
        let digest = json::canonical_digest(arguments)?;
        let call = Call::new(
            Plane::Mcp,
            self.server.as_deref().unwrap_or("trace").into(),
            self.tool,
            digest,
        );
        let answer = self
            .result_sha256
            .map(|result| (self.is_error == Some(true), Digest::of(result)));
        Ok(Recorded {
            call: Call {
                session_source: Some(SessionSource::Named),
                compared_digest: matching.compared_digest(&call, arguments),
                ..call
            },
            answer,
        })
    }
}
