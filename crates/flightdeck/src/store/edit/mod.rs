//! Changes to the configuration. An import and a single API call go the same way: each step
//! compares, writes, and records the difference, and all commit together.

mod approvers;
mod issuers;
mod keys;
mod parts;
mod policies;
mod token_callers;
mod upstream_auth;
mod upstreams;
mod webhooks;
mod workspaces;

use arrestor_rules::call::Plane;
use arrestor_rules::fleet::{KeySpec, WorkspaceSpec};
use arrestor_rules::issuer;
use arrestor_rules::roles::Need;
use arrestor_rules::upstream::upstream_uri;
pub use parts::Part;
pub use policies::marked_ids;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::change::{Change, event, with_reason};
use super::listed_tools::find_idle_rules;
use super::settings::install_settings_from;
use super::{Store, Versions};
use crate::actor::Actor;
use crate::error::{Error, Result};

/// A change to the configuration that is not committed yet. Dropping it changes nothing.
pub struct Edit<'a> {
    change: Change<'a>,
    actor: &'a Actor,
    /// The workspaces whose configuration was given, whether or not that changes it.
    applied_to: Vec<String>,
    /// The workspaces that it creates under the id of a deleted one.
    successors: Vec<String>,
    /// Why the actor makes it, for the audit.
    pub reason: Option<String>,
    report: Report,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Report {
    pub changes: Vec<Difference>,
    /// What was left as it is, or looks like a mistake.
    pub notes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Difference {
    /// The audit event that records it.
    #[serde(rename = "type")]
    kind: &'static str,
    workspace_id: String,
    data: Value,
    summary: String,
}

impl Store {
    /// Begins an edit of these workspaces, which need not exist yet.
    pub async fn edit<'a>(
        &'a self,
        actor: &'a Actor,
        workspace_ids: &[impl AsRef<str>],
    ) -> Result<Edit<'a>> {
        let change = self.begin_in(workspace_ids).await?;
        Ok(Edit {
            change,
            actor,
            applied_to: Vec::new(),
            successors: Vec::new(),
            reason: None,
            report: Report::default(),
        })
    }

    /// Applies a fleet file. It tries each workspace alone first, so that a long file locks only
    /// the ones that it changes.
    pub async fn import<'a>(
        &'a self,
        actor: &'a Actor,
        specs: &[WorkspaceSpec],
        prune: bool,
        reason: Option<String>,
    ) -> Result<Edit<'a>> {
        let mut changed = Vec::new();
        let mut notes = Vec::new();
        for spec in specs {
            let mut trial = self.edit(actor, &[&spec.id]).await?;
            trial.apply(spec, prune).await?;
            if trial.report.changes.is_empty() {
                notes.append(&mut trial.report.notes);
            } else {
                changed.push(spec);
            }
        }

        let changed_ids: Vec<&String> = changed.iter().map(|spec| &spec.id).collect();
        let mut edit = self.edit(actor, &changed_ids).await?;
        edit.report.notes = notes;
        edit.reason = reason;
        for spec in changed {
            edit.apply(spec, prune).await?;
        }
        edit.applied_to = specs.iter().map(|spec| spec.id.clone()).collect();
        Ok(edit)
    }

    /// Begins an edit of a workspace that must exist.
    pub async fn edit_workspace<'a>(&'a self, actor: &'a Actor, id: &str) -> Result<Edit<'a>> {
        let mut edit = self.edit(actor, &[id]).await?;
        let exists = edit.is_disabled(id).await?.is_some();
        if !exists {
            return Err(Error::no_workspace(id));
        }
        Ok(edit)
    }
}

impl Edit<'_> {
    /// Creates or updates what `spec` names. With `prune`, it deletes all else in the workspace,
    /// except settings.
    pub async fn apply(&mut self, spec: &WorkspaceSpec, prune: bool) -> Result<()> {
        let id = &spec.id;
        self.actor.enter(id)?;
        self.applied_to.push(id.clone());
        match self.is_disabled(id).await? {
            None => self.create_workspace(id).await?,
            Some(true) => self.add_note(id, "it is disabled, and stays so until it is enabled"),
            Some(false) => {}
        }

        let settings = self.merge_settings(id, &spec.settings).await?;
        // Issuers come before keys, since a key's entry may be for one of their callers.
        for issuer in &spec.issuers {
            self.put_issuer(id, issuer).await?;
        }
        for key in &spec.keys {
            match self.put_key(id, key).await {
                // A file that still lists a revoked key must stay usable.
                Err(Error::Conflict(revoked)) => self.add_note(id, &revoked),
                other => other?,
            }
        }
        for plane in Plane::WITH_UPSTREAMS {
            self.put_upstreams(id, plane, spec.upstreams(plane)).await?;
        }
        if let Some(policies) = &spec.policies {
            self.replace_policies(id, policies).await?;
        }
        for webhook in &spec.webhooks {
            self.put_webhook(id, webhook).await?;
        }
        if prune {
            self.prune(spec).await?;
        }

        for note in find_idle_rules(&mut self.change.sql, id, &settings).await? {
            self.add_note(id, &note);
        }

        for name in self.change.paused_names(id).await? {
            if spec.keys.iter().any(|key| key.name == name) {
                self.add_note(id, &format!("key `{name}` is paused, and stays so"));
            }
        }

        // Point out references to upstreams that the workspace does not have.
        let approval = settings.approval;
        let key_agents = Vec::from_iter(spec.keys.iter().filter_map(|key| key.agent.clone()));
        let references = [
            (Plane::Mcp, "`approval.required-servers`", approval.servers),
            (Plane::A2a, "`approval.required-agents`", approval.agents),
            (Plane::A2a, "a key", key_agents),
        ];
        for (plane, place, names) in references {
            let known = self.upstream_ids(id, plane).await?;
            let what = if plane == Plane::Mcp {
                "servers"
            } else {
                "agents"
            };
            for unknown in names.iter().filter(|name| !known.contains(name)) {
                let note = format!("{place} names `{unknown}`, which is not one of its {what}");
                self.add_note(id, &note);
            }
        }
        Ok(())
    }

    /// Removes the keys, issuers, upstreams, policies and webhooks that `keep` does not name.
    async fn prune(&mut self, keep: &WorkspaceSpec) -> Result<()> {
        for name in self.key_names(&keep.id).await? {
            if !keep.keys.iter().any(|key| key.name == name) {
                self.revoke_key(&keep.id, &name).await?;
            }
        }
        for name in self.token_caller_names(&keep.id).await? {
            if !keep.keys.iter().any(|key| key.name == name) {
                let nothing_set = KeySpec {
                    name,
                    ..KeySpec::default()
                };
                self.put_token_caller(&keep.id, &nothing_set).await?;
            }
        }
        for id in self.issuer_ids(&keep.id).await? {
            if keep.issuers.iter().any(|issuer| issuer.id == id) {
                continue;
            }
            let is_its_caller = |key: &&KeySpec| issuer::id_in(&key.name) == Some(&id);
            if let Some(KeySpec { name, .. }) = keep.keys.iter().find(is_its_caller) {
                let problem =
                    format!("`keys` lists `{name}`, but its issuer `{id}` would be deleted");
                return Err(invalid(&keep.id, problem));
            }
            self.delete_issuer(&keep.id, &id).await?;
        }
        for plane in Plane::WITH_UPSTREAMS {
            for id in self.upstream_ids(&keep.id, plane).await? {
                let kept = keep.upstreams(plane);
                if !kept.iter().any(|upstream| upstream.id == id) {
                    self.delete_upstream(&keep.id, plane, &id).await?;
                }
            }
        }
        let policies = keep.policies.as_deref().unwrap_or_default();
        self.replace_policies(&keep.id, policies).await?;
        for id in self.webhook_ids(&keep.id).await? {
            if !keep.webhooks.iter().any(|webhook| webhook.id == id) {
                self.delete_webhook(&keep.id, &id).await?;
            }
        }
        Ok(())
    }

    /// Returns whether a URL that is set now is confined, which means that it may not lead to a
    /// private address. It refuses a URL that plainly does.
    async fn check_confinement(&mut self, workspace_id: &str, url: &str) -> Result<bool> {
        let install = install_settings_from(&self.change.install_settings().await?)?;
        let is_confined = !self.actor.may(Need::Platform);
        let uri = upstream_uri(url).map_err(|why| invalid(workspace_id, why))?;
        install
            .reach(is_confined)
            .check_literal(uri.host().unwrap_or_default())
            .map_err(|why| invalid(workspace_id, why))?;
        Ok(is_confined)
    }

    /// Records one difference, both in the audit chain and in the report.
    fn record_difference(
        &mut self,
        kind: &'static str,
        workspace_id: &str,
        data: Value,
        summary: String,
    ) {
        let recorded = with_reason(data.clone(), self.reason.as_deref());
        self.change
            .record(&event(kind, workspace_id, recorded).by(&self.actor.name));
        self.report.changes.push(Difference {
            kind,
            workspace_id: workspace_id.into(),
            data,
            summary,
        });
    }

    pub fn add_notes(&mut self, notes: Vec<String>) {
        self.report.notes.extend(notes);
    }

    fn add_note(&mut self, workspace_id: &str, note: &str) {
        self.report
            .notes
            .push(format!("workspace `{workspace_id}`: {note}"));
    }

    /// Adds notes about what the running gateways would not enforce as it is now written.
    pub async fn note_gaps(&mut self) -> Result<()> {
        if !self.applied_to.is_empty() {
            let notes = self.change.gaps_in(&self.applied_to).await?;
            self.add_notes(notes);
        }
        Ok(())
    }

    /// Rolls the edit back, and returns what it would have changed.
    pub fn abandon(self) -> Report {
        self.report
    }

    /// Commits, and returns the report and the versions as they then are, whether or not anything
    /// changed.
    pub async fn commit(mut self) -> Result<(Report, Versions)> {
        for id in &self.successors {
            self.change.start_afresh(id, &self.actor.name).await?;
        }
        self.change.reconfigures = !self.report.changes.is_empty();
        let store = self.change.store;
        self.change.commit().await?;
        Ok((self.report, store.versions().await?))
    }
}

fn invalid(workspace_id: &str, problem: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("workspace `{workspace_id}`: {problem}"))
}
