//! Imports and exports fleet files.

use std::collections::BTreeMap;

use arrestor_rules::configuration::{Key, TokenCaller, Upstream, Workspace};
use arrestor_rules::fleet::{Fleet, KeySpec, WorkspaceSpec, blank_rule_fields};
use arrestor_rules::upstream::UpstreamSpec;
use arrestor_rules::webhook::WebhookSpec;
use arrestor_rules::yaml;
use axum::Json;
use axum::body::Bytes;
use axum::extract::State;

use super::confirm::{Changed, Wait};
use super::input::Params;
use super::{App, Caller};
use crate::Shared;
use crate::error::{Error, Result};
use crate::store::credentials::shown_url;
use crate::store::edit::Report;
use crate::store::listing::Paging;
use crate::store::workspaces::Webhook;

const MAX_PROBLEMS_SHOWN: usize = 20;

/// Checks the workspaces, and reports all of their mistakes in one error.
pub fn check(app: &Shared, workspaces: &[WorkspaceSpec]) -> Result<()> {
    let mut problems = WorkspaceSpec::problems(workspaces);
    let is_token =
        |secret: &str| app.owner_tokens.contains(secret) || app.fleet_tokens.contains(secret);
    for WorkspaceSpec { id, keys, .. } in workspaces {
        for key in keys {
            if key.secret.as_deref().is_some_and(is_token) {
                problems.push(format!(
                    "workspace `{id}`: key `{}`: the secret is the owner token or the fleet token",
                    key.name
                ));
            }
        }
    }

    if problems.len() > MAX_PROBLEMS_SHOWN {
        let more = problems.drain(MAX_PROBLEMS_SHOWN..).count();
        problems.push(format!("and {more} more"));
    }
    if problems.is_empty() {
        Ok(())
    } else {
        Err(Error::Invalid(problems.join("\n")))
    }
}

pub async fn import(
    State(app): App,
    caller: Caller,
    mut params: Params,
    body: Bytes,
) -> Result<Json<Changed<Report>>> {
    let dry_run = params.switch("dry_run")?.unwrap_or(false);
    let prune = params.switch("prune")?.unwrap_or(false);
    let wait = Wait::read(params, true)?;
    let Fleet { workspaces } = yaml::parse(&body)
        .map_err(|why| Error::Invalid(format!("the fleet file is invalid: {why}")))?;
    for workspace in &workspaces {
        caller.enter(&workspace.id)?;
    }
    check(&app, &workspaces)?;
    let blanks = blank_rule_fields(&body);

    let mut edit = app.store.import(&caller, &workspaces, prune).await?;
    edit.add_notes(blanks);
    edit.note_gaps().await?;
    if dry_run {
        return Ok(Json(Changed::unconfirmed(edit.abandon())));
    }
    let (report, versions) = edit.commit().await?;
    wait.respond(&app.store, versions, report).await
}

pub async fn export(State(app): App, mut params: Params) -> Result<Json<Fleet>> {
    let only = params.workspace(&app.store).await?;
    params.finish()?;

    let configuration = app.store.whole_configuration(only.clone()).await?;
    let webhooks = app.store.webhooks(only.as_deref(), &Paging::ALL).await?;
    let workspaces = configuration
        .workspaces
        .into_iter()
        .filter(|workspace| only.as_ref().is_none_or(|id| *id == workspace.id))
        .map(|workspace| without_secrets(workspace, &webhooks.items))
        .collect();
    Ok(Json(Fleet { workspaces }))
}

/// Describes a workspace as a fleet file does, but leaves out its secrets.
fn without_secrets(workspace: Workspace, webhooks: &[Webhook]) -> WorkspaceSpec {
    let keys = workspace.keys.into_iter().map(key_spec);
    let token_callers = workspace.token_callers.into_iter().map(token_caller_spec);
    let mut spec = WorkspaceSpec {
        webhooks: webhooks
            .iter()
            .filter(|webhook| webhook.workspace_id == workspace.id)
            .map(webhook_spec)
            .collect(),
        settings: workspace.settings.into_iter().collect(),
        keys: keys.chain(token_callers).collect(),
        issuers: workspace
            .issuers
            .into_iter()
            .map(|issuer| issuer.spec)
            .collect(),
        policies: Some(workspace.policies),
        ..WorkspaceSpec::named(workspace.id)
    };
    for upstream in workspace.upstreams {
        let plane = upstream.plane;
        spec.upstreams_mut(plane).push(upstream_spec(upstream));
    }
    spec
}

fn webhook_spec(webhook: &Webhook) -> WebhookSpec {
    WebhookSpec {
        id: webhook.id.clone(),
        format: webhook.format,
        events: webhook.events.clone(),
        ..WebhookSpec::default()
    }
}

fn key_spec(key: Key) -> KeySpec {
    KeySpec {
        name: key.name,
        secret: None,
        expires_at: key.expires_at,
        agent: key.agent,
        budget: key.budget,
    }
}

fn token_caller_spec(caller: TokenCaller) -> KeySpec {
    KeySpec {
        name: caller.name,
        agent: caller.agent,
        budget: caller.budget,
        ..KeySpec::default()
    }
}

fn upstream_spec(upstream: Upstream) -> UpstreamSpec {
    let mut spec = UpstreamSpec {
        id: upstream.id,
        url: shown_url(&upstream.url),
        headers: None,
        api_key: None,
        api: None,
        models: Vec::new(),
        prices: BTreeMap::new(),
    };
    if let Some(offer) = upstream.offer {
        spec.api = Some(offer.api);
        spec.models = offer.models;
        spec.prices = offer.prices;
    }
    spec
}
