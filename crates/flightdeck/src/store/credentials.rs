//! What an upstream server takes as proof, which rests only in sealed form.

use std::collections::BTreeMap;

use arrestor_net::seal::Unsealable;
use serde::{Deserialize, Serialize};

use super::Store;
use super::chains::wrong_master_key;
use super::change::Change;
use crate::error::{Error, Result};

/// Stands for a URL's query wherever the URL is shown, because some servers take a token there.
pub const HIDDEN_QUERY: &str = "***";

pub fn shown_url(url: &str) -> String {
    url.split_once('?').map_or_else(|| url.into(), |(base, _)| format!("{base}?{HIDDEN_QUERY}"))
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    /// With its query.
    pub url: String,
    pub headers: BTreeMap<String, String>,
}

fn owner(workspace_id: &str, id: &str) -> String {
    format!("MCP server `{id}` of workspace `{workspace_id}`")
}

impl Store {
    pub(super) fn seal_credentials(
        &self,
        workspace_id: &str,
        id: &str,
        credentials: &Credentials,
    ) -> Vec<u8> {
        let plain = serde_json::to_vec(credentials).expect("credentials are text");
        self.vault.seal(owner(workspace_id, id).as_bytes(), &plain)
    }

    pub(super) fn open_credentials(
        &self,
        workspace_id: &str,
        id: &str,
        sealed: &[u8],
    ) -> Result<Credentials> {
        let owner = owner(workspace_id, id);
        let damaged =
            || Error::Internal(format!("the stored credentials of {owner} are damaged; delete that server"));
        match self.vault.open(owner.as_bytes(), sealed) {
            Ok(plain) => serde_json::from_slice(&plain).map_err(|_| damaged()),
            Err(Unsealable::UnknownKey) => Err(wrong_master_key(&owner)),
            Err(Unsealable::Damaged) => Err(damaged()),
        }
    }
}

impl Change<'_> {
    pub async fn reseal_credentials(&mut self) -> Result<()> {
        let servers: Vec<(String, String, Vec<u8>)> =
            sqlx::query_as("SELECT workspace_id, id, sealed_credentials FROM mcp_servers")
                .fetch_all(&mut *self.sql)
                .await?;
        for (workspace_id, id, sealed) in servers {
            // One damaged row must not keep Flightdeck, and with it every kill, from starting.
            let Ok(credentials) = self.store.open_credentials(&workspace_id, &id, &sealed) else { continue };
            sqlx::query("UPDATE mcp_servers SET sealed_credentials = $3 WHERE workspace_id = $1 AND id = $2")
                .bind(&workspace_id)
                .bind(&id)
                .bind(self.store.seal_credentials(&workspace_id, &id, &credentials))
                .execute(&mut *self.sql)
                .await?;
        }
        Ok(())
    }
}
