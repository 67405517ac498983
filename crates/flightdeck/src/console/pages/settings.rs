//! The form of a workspace's settings, and their trial on recent calls.

use arrestor_rules::replay::{self, Report};
use arrestor_rules::settings::{InstallSettings, Overrides};
use axum::response::Html;
use chrono::{TimeDelta, Utc};
use serde_json::{Map, Value};

use super::prelude::*;
use crate::api::input::Body;
use crate::console::setting_fields::{self, Control, GROUPS, Group};
use crate::error::{Error, Result};
use crate::service::Service;
use crate::store::tag::Tag;

/// The periods on which settings are tried. One with too many calls gives way to the next.
const PERIODS: [(&str, TimeDelta); 3] = [
    ("7 days", TimeDelta::days(7)),
    ("day", TimeDelta::days(1)),
    ("hour", TimeDelta::hours(1)),
];

#[derive(Template)]
#[template(path = "settings.html")]
struct Form<'a> {
    request: &'a PageRequest,
    workspace_id: &'a str,
    groups: &'static [Group],
    own: Overrides,
    install: InstallSettings,
}

pub async fn form(InWorkspace(request, id): InWorkspace) -> Page {
    Ok(render(&Form {
        request: &request,
        workspace_id: &id,
        groups: &GROUPS,
        own: request.service.workspace(&id).await?.settings,
        install: request.service.install_settings().await?,
    }))
}

#[derive(Template)]
#[template(path = "settings_trial.html")]
struct TrialReport {
    changes: Vec<Change>,
    /// The period and what would have happened in it. `None` if no change can be tried.
    replay: Option<Result<(&'static str, Report)>>,
}

struct Change {
    label: &'static str,
    from: String,
    to: String,
    is_tried: bool,
}

/// Renders what the dialog shows before settings are saved. An error is JSON, as the save's would be.
pub async fn trial(
    InWorkspace(request, id): InWorkspace,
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

    let mut replay = None;
    if !tried.is_empty() {
        replay = Some(replay_longest_period(service, &id, &tried).await);
    }
    Ok(render(&TrialReport { changes, replay }))
}

async fn replay_longest_period(
    service: &Service,
    workspace_id: &str,
    settings: &Map<String, Value>,
) -> Result<(&'static str, Report)> {
    let mut refusal = String::new();
    for (name, length) in PERIODS {
        let since = Some(Utc::now() - length);
        match service
            .replay(Some(workspace_id.into()), since, settings)
            .await
        {
            Err(Error::Invalid(why)) => refusal = why,
            replayed => return Ok((name, replayed?)),
        }
    }
    Err(Error::Invalid(refusal))
}
