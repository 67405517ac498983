//! Imports and exports fleet files.

use std::collections::BTreeMap;

use arrestor_rules::configuration::{Key, TokenCaller, Upstream, Workspace};
use arrestor_rules::fleet::{Fleet, KeySpec, WorkspaceSpec, blank_rule_fields};
use arrestor_rules::roles::Need;
use arrestor_rules::upstream::{UpstreamSpec, shown_url};
use arrestor_rules::webhook::WebhookSpec;
use arrestor_rules::yaml;
use schemars::JsonSchema;
use serde::Deserialize;

use super::change::{Awaited, Changed};
use super::{Service, remarks};
use crate::error::{Error, Result};
use crate::parameters::required;
use crate::store::edit::Report;
use crate::store::listing::Paging;
use crate::store::workspaces::Webhook;

const MAX_PROBLEMS_SHOWN: usize = 20;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
pub struct ImportMode {
    /// Report the changes, and make none.
    #[serde(deserialize_with = "required")]
    pub dry_run: bool,
    /// Also remove what the file does not list. A fleet file does so only in its own workspaces.
    #[serde(deserialize_with = "required")]
    pub prune: bool,
    /// Wait until the gateways have confirmed the changes.
    #[serde(deserialize_with = "required")]
    pub wait: bool,
    /// Why, for the audit.
    pub reason: Option<String>,
}

impl Default for ImportMode {
    fn default() -> Self {
        Self {
            dry_run: false,
            prune: false,
            wait: true,
            reason: None,
        }
    }
}

impl Service {
    /// Checks the workspaces, and reports all of their mistakes in one error.
    pub(super) fn check_specs(&self, workspaces: &[WorkspaceSpec]) -> Result<()> {
        let app = &self.app;
        let mut problems = WorkspaceSpec::problems(workspaces);
        let is_token =
            |secret: &str| app.owner_tokens.contains(secret) || app.fleet_tokens.contains(secret);
        for WorkspaceSpec { id, keys, .. } in workspaces {
            for key in keys {
                if key.secret.as_deref().is_some_and(is_token) {
                    let problem = "the secret is the owner token or the fleet token";
                    problems.push(format!("workspace `{id}`: key `{}`: {problem}", key.name));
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

    /// Reads a fleet file, in each of whose workspaces the actor must have this permission.
    pub(super) fn read_fleet_file(&self, file: &[u8], need: Need) -> Result<Vec<WorkspaceSpec>> {
        let Fleet { workspaces } = yaml::parse(file)
            .map_err(|why| Error::Invalid(format!("the fleet file is invalid: {why}")))?;
        for workspace in &workspaces {
            self.in_workspace(&workspace.id)?.actor.require(need)?;
        }
        self.check_specs(&workspaces)?;
        Ok(workspaces)
    }

    pub async fn import(&self, file: &[u8], mode: ImportMode) -> Result<Changed<Report>> {
        self.actor.require(Need::Configure)?;
        let workspaces = self.read_fleet_file(file, Need::Configure)?;
        let reason = remarks::reason(mode.reason.as_deref())?.map(Into::into);
        let blanks = blank_rule_fields(file);

        let store = self.store();
        let mut edit = store
            .import(&self.actor, &workspaces, mode.prune, reason)
            .await?;
        edit.add_notes(blanks);
        edit.note_gaps().await?;
        if mode.dry_run {
            return Ok(Changed::unconfirmed(edit.abandon()));
        }
        let (report, versions) = edit.commit().await?;
        self.confirm(report, versions, Awaited::Everything, mode.wait)
            .await
    }

    /// Describes one workspace, or all, as a fleet file without secrets.
    pub async fn export_fleet(&self, only: Option<String>) -> Result<Fleet> {
        let only = self.scope(only).await?;
        let configuration = self.store().whole_configuration(only.clone()).await?;
        let webhooks = self.store().webhooks(only.as_deref(), &Paging::ALL).await?;
        let workspaces = configuration
            .workspaces
            .into_iter()
            .filter(|workspace| only.as_ref().is_none_or(|id| *id == workspace.id))
            .map(|workspace| without_secrets(workspace, &webhooks.items))
            .collect();
        Ok(Fleet { workspaces })
    }
}

/// Describes a workspace as a fleet file does, but leaves out its secrets.
pub(super) fn without_secrets(workspace: Workspace, webhooks: &[Webhook]) -> WorkspaceSpec {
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
        show_arguments: webhook.show_arguments.clone(),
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
        auth: upstream.auth.map(|auth| auth.without_secret()),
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
