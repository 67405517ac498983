//! The configuration as a whole, and the install-wide settings in it.

use std::collections::BTreeMap;

use arrestor_rules::Time;
use arrestor_rules::audit::{PLATFORM, kind};
use arrestor_rules::configuration::{Configuration, Key, Server, Workspace};
use arrestor_rules::digest::Digest;
use arrestor_rules::settings::{InstallSettings, Overrides, WorkspaceSettings};
use serde_json::json;
use sqlx::types::Json;

use super::Store;
use super::change::{Change, event};
use super::credentials::{Credentials, Owner, SERVER};
use crate::error::{Error, Result};

const WORKSPACE_SETTINGS: &str = "SELECT id, settings FROM workspaces";

impl Store {
    /// Read from one snapshot, so that it never holds half of a change.
    pub async fn configuration(&self) -> Result<Configuration> {
        let mut sql = self.pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        let (deployment, epoch, version, Json(settings)) =
            sqlx::query_as("SELECT id, epoch, configuration_version, settings FROM deployment")
                .fetch_one(&mut *sql)
                .await?;
        let workspaces: Vec<(String, Json<Overrides>)> =
            sqlx::query_as(WORKSPACE_SETTINGS).fetch_all(&mut *sql).await?;
        let keys: Vec<(String, String, [u8; 32], Option<Time>)> = sqlx::query_as(
            "SELECT workspace_id, name, digest, expires_at FROM api_keys WHERE revoked_at IS NULL ORDER BY name",
        )
        .fetch_all(&mut *sql)
        .await?;
        let servers: Vec<(String, String, Vec<u8>, bool)> = sqlx::query_as(
            "SELECT workspace_id, id, sealed_credentials, confined FROM mcp_servers ORDER BY id",
        )
        .fetch_all(&mut *sql)
        .await?;
        sql.commit().await?;

        let empty = |(id, Json(settings)): (String, _)| {
            (id.clone(), Workspace { id, settings, keys: Vec::new(), mcp_servers: Vec::new() })
        };
        let mut workspaces: BTreeMap<_, _> = workspaces.into_iter().map(empty).collect();
        for (workspace_id, name, digest, expires_at) in keys {
            let key = Key { name, digest: Digest(digest), expires_at };
            workspaces.entry(workspace_id).and_modify(|workspace| workspace.keys.push(key));
        }
        for (workspace_id, id, sealed, confined) in servers {
            let Credentials { url, headers } =
                self.open_credentials(Owner(SERVER, &workspace_id, &id), &sealed)?;
            let server = Server { id, url, headers, confined };
            workspaces.entry(workspace_id).and_modify(|workspace| workspace.mcp_servers.push(server));
        }
        let (sealing_keys, workspaces) = (self.gateway_sealing.reveal(), workspaces.into_values().collect());
        Ok(Configuration { deployment, epoch, version, settings, sealing_keys, workspaces })
    }

    pub async fn workspace_settings(&self, id: &str) -> Result<WorkspaceSettings> {
        let query =
            sqlx::query_as("SELECT d.settings, w.settings FROM deployment d, workspaces w WHERE w.id = $1");
        let stored: Option<(Json<Overrides>, Json<Overrides>)> =
            query.bind(id).fetch_optional(&self.pool).await?;
        let (install, own) = stored.ok_or_else(|| Error::no_workspace(id))?;
        let settings =
            InstallSettings::resolve(&install).and_then(|install| WorkspaceSettings::resolve(&install, &own));
        settings.map_err(|why| Error::Internal(format!("the settings of workspace `{id}`: {why}")))
    }

    /// Refuses settings under which some workspace's own could not hold.
    pub async fn set_install_settings(&self, settings: Overrides) -> Result<()> {
        let mut change = self.begin_in(&self.chained_workspaces().await?).await?;
        let before = change.install_settings().await?;
        if before == settings {
            return Ok(());
        }
        let install = InstallSettings::resolve(&settings).map_err(|why| Error::Invalid(why.to_string()))?;
        let workspaces: Vec<(String, Json<Overrides>)> =
            sqlx::query_as(WORKSPACE_SETTINGS).fetch_all(&mut *change.sql).await?;
        for (id, Json(own)) in workspaces {
            WorkspaceSettings::resolve(&install, &own)
                .map_err(|why| Error::Invalid(format!("workspace `{id}`: {why}")))?;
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
        let Json(settings) =
            sqlx::query_scalar("SELECT settings FROM deployment").fetch_one(&mut *self.sql).await?;
        Ok(settings)
    }
}
