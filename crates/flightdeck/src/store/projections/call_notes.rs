//! What the rules said about a call, in words for a person.

use std::collections::BTreeMap;

use arrestor_rules::audit::{CallData, Event, kind};
use arrestor_rules::refusal::Cause;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use sqlx::types::Json;
use uuid::Uuid;

use crate::error::Result;
use crate::store::printable;

/// What one event says about its call.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Note {
    pub text: String,
    /// Whether it tells why the call, or its answer, was stopped.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_reason: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    loop_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<u64>,
}

/// All of a call's notes together.
#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// Why the call was refused, or its answer blocked.
    pub reason: Option<String>,
    /// The policy or the setting behind that.
    pub rule: Option<String>,
    /// The kind of loop that it was part of, even if that was only observed.
    pub loop_type: Option<String>,
    /// If the row stands for refusals that were only counted, how many those are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// What else the rules found, or would have done.
    pub observations: Vec<String>,
}

impl Note {
    /// Returns the note that an event makes. An intent or a result makes none.
    pub fn of(event: &Event<CallData>) -> Option<Self> {
        let data = &event.data;
        let mut note = if let Some(count) = data.count {
            Self {
                text: "These refusals came too fast to be recorded one by one.".into(),
                is_reason: true,
                count: Some(count),
                ..Self::default()
            }
        } else if !data.findings.is_empty() {
            Self::of_findings(&event.kind, data)
        } else {
            Self::of_verdict(data)?
        };
        // Postgres keeps no NUL.
        note.text = note.text.chars().map(printable).collect();
        Some(note)
    }

    fn of_verdict(data: &CallData) -> Option<Self> {
        let reason = data.reason.as_deref()?;
        let text = if data.observed {
            format!("Observed only: {reason}")
        } else {
            reason.to_owned()
        };
        Some(Self {
            text,
            is_reason: !data.observed,
            rule: rule_behind(data, reason),
            loop_type: data.loop_type.as_deref().map(Into::into),
            count: None,
        })
    }

    fn of_findings(kind: &str, data: &CallData) -> Self {
        let (what, rule) = match kind {
            kind::PII_DETECTED => ("Personal data", "pii.action"),
            _ => ("A guardrail's pattern", "guardrail.action"),
        };
        let is_in_answer = data.found_in.as_deref() == Some("response");
        let place = if is_in_answer { "answer" } else { "request" };
        let action = data.action.as_deref().unwrap_or_default();
        let consequence = match action {
            "block" => format!(", so the {place} was blocked"),
            "redact" => ", and was redacted".into(),
            _ => String::new(),
        };

        let findings = list_findings(&data.findings);
        Self {
            text: format!("{what} was found in the {place} ({findings}){consequence}."),
            // A blocked request has a refusal of its own.
            is_reason: is_in_answer && action == "block",
            rule: Some(rule.into()),
            ..Self::default()
        }
    }
}

fn list_findings(findings: &BTreeMap<impl std::fmt::Display, usize>) -> String {
    let describe = |(name, count)| format!("{count} × {name}");
    Vec::from_iter(findings.iter().map(describe)).join(", ")
}

/// Names the policy or the setting that a verdict comes from.
fn rule_behind(data: &CallData, reason: &str) -> Option<String> {
    if let Some(overrun) = &data.overrun {
        return Some(overrun.budget.clone());
    }
    if let Some(rest) = reason.strip_prefix("Policy '") {
        let (id, _) = rest.split_once('\'')?;
        return Some(format!("policy {id}"));
    }

    let has_cause = |cause: Cause| data.code.as_deref() == data.plane.map(|it| cause.code_on(it));
    let rule = match data.loop_type.as_deref() {
        Some("repetition") => "agentic.loop-detection.repetition-threshold",
        Some("rate") => "agentic.loop-detection.max-calls-per-minute",
        Some("stall") => "agentic.loop-detection.stall-threshold",
        Some(_) => "gateway.agentic.loop-detection.cycle-repetitions",
        None if has_cause(Cause::PiiBlocked) => "pii.action",
        None if has_cause(Cause::GuardrailBlocked) => "guardrail.action",
        None => return None,
    };
    Some(rule.into())
}

impl From<Json<Vec<Note>>> for Explanation {
    fn from(Json(notes): Json<Vec<Note>>) -> Self {
        let mut explanation = Self::default();
        for note in notes {
            explanation.loop_type = explanation.loop_type.or(note.loop_type);
            if note.is_reason && explanation.reason.is_none() {
                explanation.reason = Some(note.text);
                explanation.rule = note.rule;
                explanation.count = note.count;
            } else {
                explanation.observations.push(note.text);
            }
        }
        explanation
    }
}

/// The notes of one batch of events.
#[derive(Default)]
pub struct NewNotes {
    call_ids: Vec<Uuid>,
    notes: Vec<Json<Note>>,
}

impl NewNotes {
    pub fn add(&mut self, call_id: Uuid, event: &Event<CallData>) {
        if let Some(note) = Note::of(event) {
            self.call_ids.push(call_id);
            self.notes.push(Json(note));
        }
    }

    pub async fn write(&self, sql: &mut PgConnection) -> Result<()> {
        if self.notes.is_empty() {
            return Ok(());
        }
        sqlx::query("INSERT INTO call_notes SELECT unnest($1::uuid[]), unnest($2::jsonb[])")
            .bind(&self.call_ids)
            .bind(&self.notes)
            .execute(sql)
            .await?;
        Ok(())
    }
}
