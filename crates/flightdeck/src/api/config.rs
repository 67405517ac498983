//! Fleet files in and out.

use arrestor_rules::configuration::{Key, Upstream, Workspace};
use arrestor_rules::fleet::{Fleet, KeySpec, WorkspaceSpec, blank_rule_fields};
use arrestor_rules::upstream::UpstreamSpec;
use arrestor_rules::webhook::WebhookSpec;
use arrestor_rules::yaml;
use axum::Json;
use axum::body::Bytes;
use axum::extract::State;

use super::confirm::{Changed, Wait};
use super::input::Params;
use super::{App, By};
use crate::Shared;
use crate::error::{Error, Result};
use crate::store::credentials::shown_url;
use crate::store::edit::Report;
use crate::store::listing::Paging;
use crate::store::workspaces::Webhook;

const MAX_PROBLEMS_SHOWN: usize = 20;

/// Refuses the workspaces with all of their mistakes at once.
pub fn check(app: &Shared, workspaces: &[WorkspaceSpec]) -> Result<()> {
    let mut problems = WorkspaceSpec::problems(workspaces);
    let is_token =
        |secret: &str| app.owner_tokens.contains(secret) || app.fleet_tokens.contains(secret);
    for WorkspaceSpec { id, keys, .. } in workspaces {
        let reused = keys
            .iter()
            .filter(|key| key.secret.as_deref().is_some_and(is_token));
        problems.extend(reused.map(|key| {
            format!(
                "workspace `{id}`: key `{}`: the secret is the owner token or the fleet token",
                key.name
            )
        }));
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
    by: By,
    mut params: Params,
    body: Bytes,
) -> Result<Json<Changed<Report>>> {
    let (dry_run, prune) = (
        params.switch("dry_run")? == Some(true),
        params.switch("prune")? == Some(true),
    );
    let wait = Wait::read(params, true)?;
    let Fleet { workspaces } = yaml::parse(&body)
        .map_err(|why| Error::Invalid(format!("the fleet file is invalid: {why}")))?;
    workspaces
        .iter()
        .try_for_each(|workspace| by.enter(&workspace.id))?;
    check(&app, &workspaces)?;
    let blanks = blank_rule_fields(&body);

    let mut edit = app.store.import(&by, &workspaces, prune).await?;
    edit.add_notes(blanks);
    edit.note_gaps().await?;
    if dry_run {
        return Ok(Json(Changed::unconfirmed(edit.abandon())));
    }
    let (report, versions) = edit.commit().await?;
    wait.answer(&app.store, versions, report).await
}

pub async fn export(State(app): App, mut params: Params) -> Result<Json<Fleet>> {
    let only = params.workspace(&app.store).await?;
    params.finish()?;
    let all = app
        .store
        .whole_configuration(only.clone())
        .await?
        .workspaces
        .into_iter();
    let chosen = all.filter(|workspace| only.as_ref().is_none_or(|id| *id == workspace.id));
    let webhooks = app
        .store
        .webhooks(only.as_deref(), &Paging::ALL)
        .await?
        .items;
    Ok(Json(Fleet {
        workspaces: chosen
            .map(|workspace| without_secrets(workspace, &webhooks))
            .collect(),
    }))
}

fn without_secrets(workspace: Workspace, webhooks: &[Webhook]) -> WorkspaceSpec {
    let webhook = |Webhook {
                       id, format, events, ..
                   }: &Webhook| WebhookSpec {
        id: id.clone(),
        format: *format,
        events: events.clone(),
        ..WebhookSpec::default()
    };
    let key = |Key {
                   name,
                   expires_at,
                   agent,
                   ..
               }| KeySpec {
        name,
        secret: None,
        expires_at,
        agent,
    };
    let mut spec = WorkspaceSpec {
        webhooks: webhooks
            .iter()
            .filter(|webhook| webhook.workspace_id == workspace.id)
            .map(webhook)
            .collect(),
        settings: workspace.settings.into_iter().collect(),
        keys: workspace.keys.into_iter().map(key).collect(),
        policies: Some(workspace.policies),
        ..WorkspaceSpec::named(workspace.id)
    };
    for Upstream {
        plane,
        id,
        url,
        offer,
        ..
    } in workspace.upstreams
    {
        let (api, models, prices) = offer
            .map(|it| (Some(it.api), it.models, it.prices))
            .unwrap_or_default();
        spec.upstreams_mut(plane).push(UpstreamSpec {
            id,
            url: shown_url(&url),
            headers: None,
            api_key: None,
            api,
            models,
            prices,
        });
    }
    spec
}
