//! The configuration as a whole, and the install-wide settings in it.

use std::collections::BTreeMap;

use arrestor_rules::Time;
use arrestor_rules::audit::{PLATFORM, kind};
use arrestor_rules::call::Plane;
use arrestor_rules::configuration::{Configuration, Key, Upstream, Workspace};
use arrestor_rules::digest::Digest;
use arrestor_rules::settings::{InstallSettings, Overrides, WorkspaceSettings};
use arrestor_rules::upstream::Offer;
use serde_json::json;
use sqlx::types::Json;

use super::Store;
use super::change::{Change, event};
use super::credentials::{Credentials, Kind, Owner};
use crate::error::{Error, Result};

#[derive(sqlx::FromRow)]
struct StoredKey {
    workspace_id: String,
    name: String,
    digest: [u8; 32],
    expires_at: Option<Time>,
    agent: Option<String>,
}

#[derive(sqlx::FromRow)]
struct StoredUpstream {
    workspace_id: String,
    #[sqlx(try_from = "String")]
    plane: Plane,
    id: String,
    sealed_credentials: Vec<u8>,
    #[sqlx(json(nullable))]
    offer: Option<Offer>,
    confined: bool,
}

impl Store {
    /// Read from one snapshot, so that it never holds half of a change.
    pub async fn configuration(&self) -> Result<Configuration> {
        let mut sql = self.pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        let (deployment, epoch, version, Json(settings)) =
            sqlx::query_as("SELECT id, epoch, configuration_version, settings FROM deployment")
                .fetch_one(&mut *sql)
                .await?;
        let workspaces =
            sqlx::query_as("SELECT id, settings, policies FROM workspaces").fetch_all(&mut *sql).await?;
        let keys: Vec<StoredKey> =
            sqlx::query_as("SELECT * FROM api_keys WHERE revoked_at IS NULL ORDER BY name")
                .fetch_all(&mut *sql)
                .await?;
        let upstreams: Vec<StoredUpstream> =
            sqlx::query_as("SELECT * FROM upstreams ORDER BY position").fetch_all(&mut *sql).await?;
        sql.commit().await?;

        let empty = |(id, Json(settings), Json(policies)): (String, _, _)| {
            (id.clone(), Workspace { id, settings, policies, keys: Vec::new(), upstreams: Vec::new() })
        };
        let mut workspaces: BTreeMap<_, _> = workspaces.into_iter().map(empty).collect();
        for StoredKey { workspace_id, name, digest, expires_at, agent } in keys {
            let key = Key { name, digest: Digest(digest), expires_at, agent };
            workspaces.entry(workspace_id).and_modify(|workspace| workspace.keys.push(key));
        }
        for StoredUpstream { workspace_id, plane, id, sealed_credentials, offer, confined } in upstreams {
            let Credentials { url, headers, api_key } =
                self.open_credentials(Owner(Kind::Upstream(plane), &workspace_id, &id), &sealed_credentials)?;
            let upstream = Upstream { plane, id, url, headers, api_key, offer, confined };
            workspaces.entry(workspace_id).and_modify(|workspace| workspace.upstreams.push(upstream));
        }
        let (sealing_keys, workspaces) = (self.gateway_sealing.reveal(), workspaces.into_values().collect());
        Ok(Configuration { deployment, epoch, version, settings, sealing_keys, workspaces })
    }

    pub async fn install_settings(&self) -> Result<InstallSettings> {
        let Json(stored) =
            sqlx::query_scalar("SELECT settings FROM deployment").fetch_one(&self.pool).await?;
        InstallSettings::resolve(&stored).map_err(|why| Error::Internal(why.to_string()))
    }

    pub async fn workspace_settings(&self, id: &str) -> Result<WorkspaceSettings> {
        self.proposed_settings(id, Overrides::new()).await
    }

    /// The workspace's settings as they would be after these changes.
    pub async fn proposed_settings(&self, id: &str, changes: Overrides) -> Result<WorkspaceSettings> {
        let query =
            sqlx::query_as("SELECT d.settings, w.settings FROM deployment d, workspaces w WHERE w.id = $1");
        let stored: Option<(Json<Overrides>, Json<Overrides>)> =
            query.bind(id).fetch_optional(&self.pool).await?;
        let (install, mut own) = stored.ok_or_else(|| Error::no_workspace(id))?;
        own.extend(changes);
        let settings =
            InstallSettings::resolve(&install).and_then(|install| WorkspaceSettings::resolve(&install, &own));
        settings.map_err(|why| Error::Invalid(format!("the settings of workspace `{id}`: {why}")))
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
            sqlx::query_as("SELECT id, settings FROM workspaces").fetch_all(&mut *change.sql).await?;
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
