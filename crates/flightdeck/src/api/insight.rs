//! Reports what recorded calls have cost, and what other settings would have done to them.

use arrestor_rules::replay::Report;
use arrestor_rules::settings::WorkspaceSettings;
use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use chrono::{NaiveTime, TimeDelta, Utc};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::App;
use super::input::{self, Params};
use super::sessions::only_workspace;
use crate::error::{Error, Result};
use crate::store::activity::Minute;
use crate::store::listing::{List, Paging};
use crate::store::usage::{Filter, Group, Sum};

const GROUPS: [(&str, Group); 5] = [
    ("workspace", Group::Workspace),
    ("day", Group::Day),
    ("session", Group::Session),
    ("key", Group::Key),
    ("model", Group::Model),
];

pub async fn usage(State(app): App, mut params: Params) -> Result<Json<List<Sum>>> {
    let filter = Filter {
        workspace_id: params.workspace(&app.store).await?,
        session_id: params.text("session_id"),
        from: params
            .time("from", NaiveTime::MIN)?
            .map(|time| time.date_naive()),
        to: params
            .time("to", NaiveTime::MIN)?
            .map(|time| time.date_naive()),
    };
    let groups = params
        .choices("group_by", &GROUPS)?
        .unwrap_or(vec![Group::Key, Group::Model]);
    let paging = params.only_paging()?;
    app.store.usage(filter, &groups, &paging).await.map(Json)
}

pub async fn activity(State(app): App, mut params: Params) -> Result<Json<List<Minute>>> {
    let workspace_id = params.workspace(&app.store).await?;
    params.finish()?;
    Ok(Json(List {
        items: app.store.activity(workspace_id.as_deref()).await?,
        next_cursor: None,
    }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Proposal {
    #[serde(default)]
    settings: Map<String, Value>,
}

pub async fn replay(State(app): App, mut params: Params, body: Bytes) -> Result<Json<Report>> {
    let workspace_id = match params.workspace(&app.store).await? {
        Some(named) => Some(named),
        None => {
            let workspaces = app.store.workspaces(None, &Paging::ALL).await?.items;
            let ids = workspaces.into_iter().map(|workspace| workspace.id);
            only_workspace(ids.collect())?
        }
    };
    let workspace_id =
        workspace_id.ok_or_else(|| Error::NotFound("there is no workspace yet".into()))?;
    let since = params
        .time("since", NaiveTime::MIN)?
        .unwrap_or(Utc::now() - TimeDelta::days(7));
    params.finish()?;

    let proposal: Proposal = input::json(&body)?;
    let changes = WorkspaceSettings::read(&proposal.settings)
        .map_err(|why| Error::Invalid(why.to_string()))?;
    arrestor_rules::replay::check_settings_for_audit(&changes).map_err(Error::Invalid)?;
    let settings = app.store.proposed_settings(&workspace_id, changes).await?;

    let sessions = app.store.recorded_calls(&workspace_id, since).await?;
    let replay = move || {
        let mut report = Report::default();
        for (id, calls) in sessions.iter() {
            report.add(&settings, id, calls);
        }
        Json(report)
    };
    Ok(tokio::task::spawn_blocking(replay)
        .await
        .expect("a replay does not panic"))
}
