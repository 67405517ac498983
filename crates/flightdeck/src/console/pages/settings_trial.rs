//! Shows what changed settings would have done to recent calls, before they are saved.

use std::collections::HashSet;

use arrestor_rules::replay::{self, Held, Refused, Report};
use arrestor_rules::settings::Overrides;
use axum::response::Html;
use chrono::{TimeDelta, Utc};
use serde_json::{Map, Value};

use super::prelude::*;
use crate::api::input::Body;
use crate::console::setting_fields;
use crate::error::{Error, Result};
use crate::service::Service;
use crate::store::settings::retention_in;

/// The periods on which settings are tried. One with too many calls gives way to the next.
const PERIODS: [(&str, TimeDelta); 3] = [
    ("7 days", TimeDelta::days(7)),
    ("day", TimeDelta::days(1)),
    ("hour", TimeDelta::hours(1)),
];

#[derive(Template)]
#[template(path = "settings_trial.html")]
struct TrialReport {
    changes: Vec<Change>,
    unknown_names: Vec<String>,
    /// What a shorter retention would delete.
    losses: Vec<String>,
    /// `None` if no change can be tried.
    effect: Option<Result<Effect>>,
}

struct Change {
    label: &'static str,
    from: String,
    to: String,
    is_tried: bool,
}

/// How recent sessions would have fared under the new settings, beside the present ones.
struct Effect {
    period: &'static str,
    sessions: usize,
    newly_refused: Vec<Refused>,
    newly_held: Vec<Held>,
    /// How many sessions would no longer have a call refused.
    spared_sessions: usize,
    /// How many calls would no longer be held.
    released_calls: usize,
}

impl Effect {
    fn between(period: &'static str, before: &Report, mut after: Report) -> Self {
        let refused_before = refused_sessions(before);
        let held_before = held_calls(before);
        let spared_sessions = refused_before.difference(&refused_sessions(&after)).count();
        let released_calls = held_before.difference(&held_calls(&after)).count();

        after
            .items
            .retain(|it| !refused_before.contains(it.session_id.as_str()));
        after.held.retain(|it| {
            let is_new = |place: &usize| !held_before.contains(&(it.session_id.as_str(), *place));
            it.held_at.iter().any(is_new)
        });
        Self {
            period,
            sessions: after.sessions,
            newly_refused: after.items,
            newly_held: after.held,
            spared_sessions,
            released_calls,
        }
    }
}

fn refused_sessions(report: &Report) -> HashSet<&str> {
    report
        .items
        .iter()
        .map(|it| it.session_id.as_str())
        .collect()
}

/// Each held call, as its session and its place there.
fn held_calls(report: &Report) -> HashSet<(&str, usize)> {
    let mut calls = HashSet::new();
    for held in &report.held {
        calls.extend(
            held.held_at
                .iter()
                .map(|place| (held.session_id.as_str(), *place)),
        );
    }
    calls
}

/// Renders what the dialog shows. An error is JSON, as the save's would be.
pub async fn report(
    WorkspaceRequest(request, id): WorkspaceRequest,
    body: Body<Map<String, Value>>,
) -> Result<Html<String>> {
    let service = &request.service;
    let proposed = service.check_settings(&id, &body.read()?).await?;
    let own = service.workspace(&id).await?.settings;
    let install = service.install_settings().await?;

    let mut changes = Vec::new();
    let mut tried = Map::new();
    for (key, value) in &proposed {
        let field = setting_fields::field(key).expect("every setting has a field");
        let alone = Overrides::from([(key.clone(), value.clone())]);
        let is_tried = replay::check_settings_for_audit(&alone).is_ok();
        if is_tried {
            tried.extend(alone);
        }
        changes.push(Change {
            label: &field.label,
            from: field.in_force(&own, &install),
            to: field.in_force(&proposed, &install),
            is_tried,
        });
    }

    let mut effect = None;
    if !tried.is_empty() {
        effect = Some(effect_in_longest_period(service, &id, &tried).await);
    }
    let mut merged = own.clone();
    merged.extend(proposed.clone());
    Ok(render(&TrialReport {
        changes,
        losses: retention_in(&merged).losses_since(&retention_in(&own)),
        unknown_names: service.unknown_names(&id, &proposed).await?,
        effect,
    }))
}

async fn effect_in_longest_period(
    service: &Service,
    workspace_id: &str,
    settings: &Map<String, Value>,
) -> Result<Effect> {
    let mut refusal = String::new();
    for (period, length) in PERIODS {
        let since = Some(Utc::now() - length);
        let replay = async |settings| {
            service
                .replay(Some(workspace_id.into()), since, settings)
                .await
        };
        let no_change = Map::new();
        match replay(&no_change).await {
            Err(Error::Invalid(why)) => refusal = why,
            before => return Ok(Effect::between(period, &before?, replay(settings).await?)),
        }
    }
    Err(Error::Invalid(refusal))
}
