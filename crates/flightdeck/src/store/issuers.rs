//! Reads a workspace's issuers of tokens.

use arrestor_rules::issuer::IssuerSpec;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::Store;
use super::listing::{Direction, List, Listing, Paging};
use crate::error::{Error, Result};

/// An issuer as it is stored, so that one of a later release spoils no list.
#[derive(Serialize, sqlx::FromRow, JsonSchema)]
pub struct Issuer {
    #[serde(flatten)]
    #[schemars(with = "IssuerSpec")]
    spec: Value,
}

fn issuers(workspace_id: &str) -> Listing {
    Listing::new("issuers", &[("id", "text")], Direction::Ascending)
        .filter("workspace_id = ?", Some(workspace_id))
}

pub(super) fn one_issuer(workspace_id: &str, id: &str) -> Listing {
    issuers(workspace_id).filter("id = ?", Some(id))
}

impl Issuer {
    pub fn read(&self) -> Result<IssuerSpec> {
        serde_json::from_value(self.spec.clone())
            .map_err(|why| Error::Internal(format!("this release cannot read an issuer: {why}")))
    }
}

impl Store {
    pub async fn issuers(&self, workspace_id: &str, paging: &Paging) -> Result<List<Issuer>> {
        issuers(workspace_id)
            .page(&self.database.lookups, paging)
            .await
    }

    pub async fn issuer(&self, workspace_id: &str, id: &str) -> Result<Issuer> {
        let found = self.find_issuer(workspace_id, id).await?;
        found.ok_or_else(|| Error::not_in(workspace_id, "issuer", id))
    }

    pub(super) async fn find_issuer(&self, workspace_id: &str, id: &str) -> Result<Option<Issuer>> {
        let issuer = one_issuer(workspace_id, id);
        issuer.first(&self.database.urgent).await
    }
}
