//! What settings would have done to calls that have happened, judged by the code that gateways run.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::call::{Call, Plane, SessionSource};
use crate::digest::Digest;
use crate::json;
use crate::loops::History;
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
        let is_replayed =
            key.starts_with("agentic.loop-detection.") || key.starts_with("approval.");
        if !is_replayed {
            return Err(format!(
                "a replay judges by loop and approval settings, and `{key}` is neither"
            ));
        }
    }
    Ok(())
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
        self.calls += calls.len();

        let mut history = History::default();
        let mut held: Option<Held> = None;
        let mut refused = None;
        let mut last_seen_ms: Option<i64> = None;
        for (Recorded { call, answer }, number) in calls.iter().zip(1..) {
            // The loop rules for hops are fixed, so no setting changes what they do.
            if settings.loops.enabled && call.plane == Plane::Mcp {
                let step = settings.matching.step(call);
                let now_ms = call.received_at.timestamp_millis();
                let ttl_ms = settings.loops.history_ttl.as_millis() as i64;
                if last_seen_ms.is_some_and(|last| now_ms - last >= ttl_ms) {
                    history = History::default();
                }
                last_seen_ms = Some(now_ms);

                if let Err(detection) = history.admit(step, now_ms, &settings.loops.thresholds) {
                    let reason = Refusal::looping(call, detection).message;
                    refused = Some(Refused {
                        session_id: session_id.into(),
                        refused_at: number,
                        reason,
                    });
                    break;
                }
                if let Some((is_error, result)) = answer
                    && let Some(answer) = step.answer(*is_error, result)
                {
                    history.finish(step, answer);
                }
            }

            if let Some(rule) = settings.approval.matching(call) {
                let held = held.get_or_insert(Held {
                    session_id: session_id.into(),
                    held_at: Vec::new(),
                    rule,
                });
                held.held_at.push(number);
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
            let calls: Result<Vec<_>, _> =
                calls.into_iter().map(TracedCall::into_recorded).collect();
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
    fn into_recorded(self) -> Result<Recorded, json::JsonError> {
        let digest = json::canonical_digest(self.args.map_or("{}", RawValue::get))?;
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
                ..call
            },
            answer,
        })
    }
}
