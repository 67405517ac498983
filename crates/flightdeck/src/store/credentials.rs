//! What an upstream or a webhook takes as proof, which rests only in sealed form.

use std::collections::BTreeMap;
use std::fmt;

use arrestor_net::seal::Unsealable;
use arrestor_rules::call::Plane;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Store;
use super::chains::wrong_master_key;
use super::change::Change;
use crate::error::{Error, Result};

/// Stands for a URL's query wherever the URL is shown, because some servers take a token there.
pub const HIDDEN_QUERY: &str = "***";

pub fn shown_url(url: &str) -> String {
    url.split_once('?')
        .map_or_else(|| url.into(), |(base, _)| format!("{base}?{HIDDEN_QUERY}"))
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    /// With its query.
    pub url: String,
    pub headers: BTreeMap<String, String>,
    pub api_key: Option<String>,
}

/// A kind of thing that has `sealed_credentials`.
#[derive(Clone, Copy)]
pub enum Kind {
    Upstream(Plane),
    Webhook,
}

/// Whose credentials they are, by workspace and id. They open for nobody else.
#[derive(Clone, Copy)]
pub struct Owner<'a>(pub Kind, pub &'a str, pub &'a str);

impl fmt::Display for Owner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(kind, workspace_id, id) = self;
        let noun = if let Kind::Upstream(plane) = kind {
            plane.noun()
        } else {
            "webhook"
        };
        write!(f, "{noun} `{id}` of workspace `{workspace_id}`")
    }
}

impl Store {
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
    pub async fn reseal_credentials(&mut self) -> Result<()> {
        let upstreams = Plane::ALL.map(|plane| {
            (
                Kind::Upstream(plane),
                "upstreams",
                format!("plane = '{}'", plane.name()),
            )
        });
        for (kind, table, of_kind) in
            upstreams
                .into_iter()
                .chain([(Kind::Webhook, "webhooks", "true".into())])
        {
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
                let update = format!(
                    "UPDATE {table} SET sealed_credentials = $3 WHERE workspace_id = $1 AND id = $2 AND {of_kind}"
                );
                sqlx::query(sqlx::AssertSqlSafe(update))
                    .bind(workspace_id)
                    .bind(id)
                    .bind(self.store.seal_credentials(owner, &credentials))
                    .execute(&mut *self.sql)
                    .await?;
            }
        }
        Ok(())
    }
}
