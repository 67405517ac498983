//! The install-wide settings, and a workspace's on top of them.

use arrestor_rules::abilities::known_settings;
use arrestor_rules::audit::{PLATFORM, kind};
use arrestor_rules::settings::{InstallSettings, Overrides, Retention, WorkspaceSettings};
use serde_json::json;
use sqlx::types::Json;

use super::Store;
use super::change::{Change, event};
use crate::error::{Error, Result};

/// Resolves the stored install-wide settings, leaving out those that this release does not know.
pub fn install_settings_from(stored: &Overrides) -> Result<InstallSettings> {
    InstallSettings::resolve(&known_settings(stored))
        .map_err(|why| Error::Internal(format!("the install-wide settings: {why}")))
}

/// A workspace's settings with only those applied whose keys have this prefix, if this release can
/// read them.
pub fn settings_under(prefix: &str, stored: &Overrides) -> Option<WorkspaceSettings> {
    let mut chosen = known_settings(stored);
    chosen.retain(|key, _| key.starts_with(prefix));
    WorkspaceSettings::resolve(&InstallSettings::default(), &chosen).ok()
}

/// The retention that a workspace's settings give. What cannot be read counts as not set.
pub fn retention_in(stored: &Overrides) -> Retention {
    let settings = settings_under("retention.", stored);
    settings.map(|it| it.retention).unwrap_or_default()
}

impl Store {
    pub async fn install_settings(&self) -> Result<InstallSettings> {
        let Json(stored) = sqlx::query_scalar("SELECT settings FROM deployment")
            .fetch_one(&self.database.urgent)
            .await?;
        install_settings_from(&stored)
    }

    pub async fn workspace_settings(&self, id: &str) -> Result<WorkspaceSettings> {
        self.proposed_settings(id, Overrides::new()).await
    }

    /// Returns the workspace's settings as they would be after these changes.
    pub async fn proposed_settings(
        &self,
        id: &str,
        changes: Overrides,
    ) -> Result<WorkspaceSettings> {
        let query = sqlx::query_as(
            "SELECT d.settings, w.settings FROM deployment d, workspaces w WHERE w.id = $1",
        );
        let stored: Option<(Json<Overrides>, Json<Overrides>)> =
            query.bind(id).fetch_optional(&self.database.urgent).await?;
        let (install, own) = stored.ok_or_else(|| Error::no_workspace(id))?;
        let mut own = known_settings(&own);
        own.extend(changes);
        WorkspaceSettings::resolve(&install_settings_from(&install)?, &own)
            .map_err(|why| Error::Invalid(format!("the settings of workspace `{id}`: {why}")))
    }

    /// Replaces the install-wide settings. It refuses settings under which some workspace's own
    /// would become invalid.
    pub async fn set_install_settings(&self, settings: Overrides) -> Result<()> {
        let mut change = self.begin_in(&self.chained_workspaces().await?).await?;
        let before = change.install_settings().await?;
        if before == settings {
            return Ok(());
        }

        let install =
            InstallSettings::resolve(&settings).map_err(|why| Error::Invalid(why.to_string()))?;
        let workspaces: Vec<(String, Json<Overrides>)> =
            sqlx::query_as("SELECT id, settings FROM workspaces")
                .fetch_all(&mut *change.sql)
                .await?;
        let install_before = install_settings_from(&before).unwrap_or_default();
        for (id, Json(own)) in workspaces {
            let own = known_settings(&own);
            // If a workspace's settings were invalid before, the new settings are not at fault.
            if let Err(why) = WorkspaceSettings::resolve(&install, &own)
                && WorkspaceSettings::resolve(&install_before, &own).is_ok()
            {
                return Err(Error::Invalid(format!("workspace `{id}`: {why}")));
            }
        }

        sqlx::query("UPDATE deployment SET settings = $1")
            .bind(Json(&settings))
            .execute(&mut *change.sql)
            .await?;
        let data = json!({ "from": before, "to": settings });
        change.record(&event(kind::INSTALL_SETTINGS_CHANGED, PLATFORM, data).by("config-file"));
        change.reconfigures = true;
        change.commit().await.map(drop)
    }
}

impl Change<'_> {
    pub async fn install_settings(&mut self) -> Result<Overrides> {
        let Json(settings) = sqlx::query_scalar("SELECT settings FROM deployment")
            .fetch_one(&mut *self.sql)
            .await?;
        Ok(settings)
    }
}
