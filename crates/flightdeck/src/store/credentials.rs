//! The credentials of upstreams and webhooks, which are stored only in sealed form.

use std::collections::BTreeMap;
use std::fmt;

use arrestor_net::seal::Unsealable;
use arrestor_rules::call::Plane;
use arrestor_rules::digest::Digest;
use arrestor_rules::upstream_auth::AuthSpec;
use arrestor_rules::webhook::Destination;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Store;
use super::change::Change;
use super::ledger::chains::wrong_master_key;
use crate::error::{Error, Result};

/// The secrets with which a gateway reaches an upstream.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    /// The whole URL, with its query.
    pub url: String,
    pub headers: BTreeMap<String, String>,
    pub api_key: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub auth: Option<AuthSpec>,
}

/// A kind of thing that has `sealed_credentials`.
#[derive(Clone, Copy)]
pub enum Kind {
    Upstream(Plane),
    /// The tokens of an upstream.
    Connection(Plane),
    Webhook,
}

/// The upstream or webhook that credentials belong to: its kind, workspace and id. They can be
/// unsealed for no other owner.
#[derive(Clone, Copy)]
pub struct Owner<'a>(pub Kind, pub &'a str, pub &'a str);

impl fmt::Display for Owner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(kind, workspace_id, id) = self;
        let noun = match kind {
            Kind::Upstream(plane) => plane.noun(),
            Kind::Connection(plane) => &format!("connection to the {}", plane.noun()),
            Kind::Webhook => "webhook",
        };
        write!(f, "{noun} `{id}` of workspace `{workspace_id}`")
    }
}

/// Changes whenever the credentials do. It is made from their sealed form, so it tells nothing
/// about them.
#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub struct CredentialsVersion(Digest);

impl From<Vec<u8>> for CredentialsVersion {
    fn from(sealed: Vec<u8>) -> Self {
        Self(Digest::of(sealed))
    }
}

impl Store {
    /// Reads where each of a workspace's webhooks goes, by its id.
    pub async fn webhook_destinations(
        &self,
        workspace_id: &str,
    ) -> Result<Vec<(String, Destination)>> {
        let query =
            sqlx::query_as("SELECT id, sealed_credentials FROM webhooks WHERE workspace_id = $1");
        let rows: Vec<(String, Vec<u8>)> = query
            .bind(workspace_id)
            .fetch_all(&self.database.lookups)
            .await?;

        let mut destinations = Vec::new();
        for (id, sealed) in rows {
            let destination =
                self.open_credentials(Owner(Kind::Webhook, workspace_id, &id), &sealed)?;
            destinations.push((id, destination));
        }
        Ok(destinations)
    }

    pub(super) fn seal_credentials(&self, owner: Owner, credentials: &impl Serialize) -> Vec<u8> {
        let plain = serde_json::to_vec(credentials).expect("credentials are text");
        self.vault.seal(owner.to_string().as_bytes(), &plain)
    }

    pub(super) fn open_credentials<T: DeserializeOwned>(
        &self,
        owner: Owner,
        sealed: &[u8],
    ) -> Result<T> {
        let damaged = || {
            Error::Internal(format!(
                "the stored credentials of {owner} are damaged; delete it"
            ))
        };
        match self.vault.open(owner.to_string().as_bytes(), sealed) {
            Ok(plain) => serde_json::from_slice(&plain).map_err(|_| damaged()),
            Err(Unsealable::UnknownKey) => Err(wrong_master_key(&owner.to_string())),
            Err(Unsealable::Damaged) => Err(damaged()),
        }
    }
}

impl Change<'_> {
    /// Seals all credentials again, under the first master key.
    pub async fn reseal_credentials(&mut self) -> Result<()> {
        // Each kind has a table, and a condition that picks its rows there.
        let mut sources = Vec::new();
        for plane in Plane::WITH_UPSTREAMS {
            let of_plane = format!("plane = '{}'", plane.name());
            let with_tokens = format!("{of_plane} AND sealed_credentials IS NOT NULL");
            sources.push((Kind::Upstream(plane), "upstreams", of_plane));
            sources.push((Kind::Connection(plane), "upstream_connections", with_tokens));
        }
        sources.push((Kind::Webhook, "webhooks", "true".into()));

        for (kind, table, of_kind) in sources {
            let select =
                format!("SELECT workspace_id, id, sealed_credentials FROM {table} WHERE {of_kind}");
            let rows: Vec<(String, String, Vec<u8>)> = sqlx::query_as(sqlx::AssertSqlSafe(select))
                .fetch_all(&mut *self.sql)
                .await?;
            for (workspace_id, id, sealed) in &rows {
                let owner = Owner(kind, workspace_id, id);
                // One damaged row must not keep Flightdeck, and with it every kill, from starting.
                let Ok(credentials) = self.store.open_credentials::<Value>(owner, sealed) else {
                    continue;
                };
                // A renewal may have stored newer tokens since these were read.
                let update = format!(
                    "UPDATE {table} SET sealed_credentials = $3 \
                     WHERE workspace_id = $1 AND id = $2 AND {of_kind} AND sealed_credentials = $4"
                );
                sqlx::query(sqlx::AssertSqlSafe(update))
                    .bind(workspace_id)
                    .bind(id)
                    .bind(self.store.seal_credentials(owner, &credentials))
                    .bind(sealed)
                    .execute(&mut *self.sql)
                    .await?;
            }
        }
        Ok(())
    }
}
