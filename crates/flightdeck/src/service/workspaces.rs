//! Workspaces and their settings.

use std::slice;

use arrestor_rules::Time;
use arrestor_rules::audit::PLATFORM;
use arrestor_rules::call::Plane;
use arrestor_rules::fleet::WorkspaceSpec;
use arrestor_rules::replay;
use arrestor_rules::roles::Need;
use arrestor_rules::settings::{InstallSettings, Overrides, WorkspaceSettings};
use chrono::{TimeDelta, Utc};
use serde_json::{Map, Value};

use super::change::{Changed, Options, Saving};
use super::{Service, no_workspace_yet, only_workspace};
use crate::error::{Error, Result};
use crate::store::edit::{Part, Report};
use crate::store::listing::{List, Paging};
use crate::store::workspaces::Workspace;

const DEFAULT_REPLAY_PERIOD: TimeDelta = TimeDelta::days(7);

impl Service {
    pub async fn workspaces(
        &self,
        only: Option<String>,
        paging: &Paging,
    ) -> Result<List<Workspace>> {
        let within = match only {
            Some(id) => self.scope(Some(id)).await?.map(|id| vec![id]),
            None => self.actor.workspace_ids(),
        };
        self.store().workspaces(within, paging).await
    }

    /// The ids of the workspaces that the actor may see.
    pub async fn workspace_ids(&self) -> Result<Vec<String>> {
        let own = self.actor.own_workspace()?;
        self.store().workspace_ids(own).await
    }

    pub async fn workspace(&self, id: &str) -> Result<Workspace> {
        self.actor.enter(id)?;
        self.store().workspace(id).await
    }

    /// The settings from which workspaces take some of their defaults.
    pub async fn install_settings(&self) -> Result<InstallSettings> {
        self.store().install_settings().await
    }

    pub async fn create_workspace(
        &self,
        spec: WorkspaceSpec,
        options: &Options,
    ) -> Result<Changed<Workspace>> {
        self.actor.require(Need::Platform)?;
        self.check_specs(slice::from_ref(&spec))?;
        let id = &spec.id;

        let mut edit = self.store().edit(&self.actor, &[id]).await?;
        if edit.is_disabled(id).await?.is_some() {
            return Err(Error::Conflict(format!("workspace `{id}` already exists")));
        }
        let mut save = self.begin_with(edit, id, Part::Workspace, options).await?;
        save.edit.apply(&spec, false).await?;
        save.commit(self.workspace(id)).await
    }

    pub async fn update_workspace(
        &self,
        spec: WorkspaceSpec,
        options: &Options,
    ) -> Result<Changed<Workspace>> {
        let read_back = self.workspace(&spec.id);
        self.save(
            &spec,
            Part::Workspace,
            Saving::InAnyCase,
            options,
            read_back,
        )
        .await
    }

    /// Merges settings into a workspace's own. Null takes one back to its default.
    pub async fn merge_settings(
        &self,
        id: &str,
        settings: Map<String, Value>,
        options: &Options,
    ) -> Result<Changed<Workspace>> {
        let spec = WorkspaceSpec {
            settings,
            ..WorkspaceSpec::named(id.into())
        };
        self.save(
            &spec,
            Part::Settings,
            Saving::InAnyCase,
            options,
            self.workspace(id),
        )
        .await
    }

    pub async fn delete_workspace(&self, id: &str, options: &Options) -> Result<Changed<Report>> {
        self.actor.require(Need::Platform)?;
        let edit = self.store().edit(&self.actor, &[PLATFORM, id]).await?;
        let mut save = self.begin_with(edit, id, Part::Workspace, options).await?;
        save.edit.delete_workspace(id).await?;
        save.commit_with_report().await
    }

    pub async fn set_disabled(
        &self,
        id: &str,
        disabled: bool,
        options: &Options,
    ) -> Result<Changed<Workspace>> {
        if !disabled {
            self.actor.require(Need::Platform)?;
        }
        let mut save = self.begin(id, Part::Workspace, options).await?;
        save.edit.set_disabled(id, disabled).await?;
        save.commit(self.workspace(id)).await
    }

    /// Checks a change of settings against the workspace's others, and returns it as it would be
    /// stored.
    pub async fn check_settings(
        &self,
        id: &str,
        settings: &Map<String, Value>,
    ) -> Result<Overrides> {
        self.actor.enter(id)?;
        let changes = read_settings(settings)?;
        self.store().proposed_settings(id, changes.clone()).await?;
        Ok(changes)
    }

    /// One sentence for each name in a change of the approval settings that matches nothing known.
    pub async fn unknown_names(&self, id: &str, changes: &Overrides) -> Result<Vec<String>> {
        self.actor.enter(id)?;
        let names_in = |key: &str| -> Vec<String> {
            let names = changes.get(key).cloned().unwrap_or_default();
            serde_json::from_value(names).unwrap_or_default()
        };

        let mut sentences = Vec::new();
        let tools = names_in("approval.required-tools");
        if !tools.is_empty() {
            sentences = self.store().trial_evidence(id).await?.unknown_tools(&tools);
        }
        for (plane, key) in [
            (Plane::Mcp, "approval.required-servers"),
            (Plane::A2a, "approval.required-agents"),
        ] {
            let known = self.upstreams(id, plane, &Paging::ALL).await?.items;
            for name in names_in(key) {
                if known.iter().all(|upstream| upstream.id != name) {
                    sentences.push(format!("The workspace has no {} `{name}`.", plane.noun()));
                }
            }
        }
        Ok(sentences)
    }

    /// Reports what other settings would have done to the calls since some time.
    pub async fn replay(
        &self,
        workspace_id: Option<String>,
        since: Option<Time>,
        settings: &Map<String, Value>,
    ) -> Result<replay::Report> {
        let id = match self.scope(workspace_id).await? {
            Some(named) => named,
            None => only_workspace(self.workspace_ids().await?)?.ok_or_else(no_workspace_yet)?,
        };
        let changes = read_settings(settings)?;
        replay::check_settings_for_audit(&changes).map_err(Error::Invalid)?;
        let settings = self.store().proposed_settings(&id, changes).await?;
        let since = since.unwrap_or(Utc::now() - DEFAULT_REPLAY_PERIOD);
        let sessions = self.store().recorded_calls(&id, since).await?;

        let replay = move || {
            let mut report = replay::Report::default();
            for (id, calls) in &sessions {
                report.add(&settings, id, calls);
            }
            report
        };
        let report = tokio::task::spawn_blocking(replay).await;
        Ok(report.expect("a replay does not panic"))
    }
}

fn read_settings(document: &Map<String, Value>) -> Result<Overrides> {
    WorkspaceSettings::read(document).map_err(|why| Error::Invalid(why.to_string()))
}
