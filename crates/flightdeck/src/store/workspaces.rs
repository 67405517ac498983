//! Reads workspaces, their upstreams and webhooks. It never returns a secret.

use arrestor_rules::Time;
use arrestor_rules::call::Plane;
use arrestor_rules::policy::PolicySpec;
use arrestor_rules::settings::Overrides;
use arrestor_rules::upstream::Offer;
use arrestor_rules::upstream_auth::AuthSpec;
use arrestor_rules::webhook::Format;
use schemars::JsonSchema;
use serde::Serialize;

use super::Store;
use super::credentials::CredentialsVersion;
use super::listing::{Direction, List, Listing, Paging};
use crate::error::{Error, Result};

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Workspace {
    pub id: String,
    pub disabled: bool,
    #[sqlx(json)]
    pub settings: Overrides,
    /// As they are stored, so that a rule of a later release spoils no list of workspaces.
    #[schemars(with = "Vec<PolicySpec>", description = "")]
    pub policies: serde_json::Value,
    pub created_at: Time,
}

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Upstream {
    pub id: String,
    pub workspace_id: String,
    pub url: String,
    pub header_names: Vec<String>,
    /// How its access token is got, without the secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[sqlx(json(nullable))]
    pub auth: Option<AuthSpec>,
    #[sqlx(rename = "sealed_credentials", try_from = "Vec<u8>")]
    credentials_version: CredentialsVersion,
    #[serde(flatten)]
    #[sqlx(json(nullable))]
    pub offer: Option<Offer>,
}

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    pub id: String,
    pub workspace_id: String,
    #[sqlx(try_from = "String")]
    pub format: Format,
    pub events: Vec<String>,
    /// The arguments that its requests for approval show.
    #[sqlx(default)]
    pub show_arguments: Vec<String>,
    pub host: String,
    #[sqlx(rename = "sealed_credentials", try_from = "Vec<u8>")]
    credentials_version: CredentialsVersion,
}

const UPSTREAMS: &str = "(SELECT upstreams.*, auth
    FROM upstreams LEFT JOIN upstream_connections USING (workspace_id, plane, id))";
const WEBHOOKS: &str = "(SELECT webhooks.*, coalesce(names, '{}') AS show_arguments
    FROM webhooks LEFT JOIN webhook_arguments USING (workspace_id, id))";

fn webhooks(workspace_id: Option<&str>) -> Listing {
    Listing::new(
        WEBHOOKS,
        &[("workspace_id", "text"), ("id", "text")],
        Direction::Ascending,
    )
    .filter("workspace_id = ?", workspace_id)
}

fn by_id(table: &'static str) -> Listing {
    Listing::new(table, &[("id", "text")], Direction::Ascending)
}

fn upstreams(workspace_id: &str, plane: Plane) -> Listing {
    let listing = match plane {
        Plane::Llm => Listing::new(UPSTREAMS, &[("position", "bigint")], Direction::Ascending),
        _ => by_id(UPSTREAMS),
    };
    listing
        .filter("workspace_id = ?", Some(workspace_id))
        .filter("plane = ?", Some(plane.name()))
}

pub(super) fn one_workspace(id: &str) -> Listing {
    by_id("workspaces").filter("id = ?", Some(id))
}

pub(super) fn one_upstream(workspace_id: &str, plane: Plane, id: &str) -> Listing {
    upstreams(workspace_id, plane).filter("id = ?", Some(id))
}

pub(super) fn one_webhook(workspace_id: &str, id: &str) -> Listing {
    webhooks(Some(workspace_id)).filter("id = ?", Some(id))
}

impl Workspace {
    /// Its policies, in order.
    pub fn rules(&self) -> Result<Vec<PolicySpec>> {
        serde_json::from_value(self.policies.clone()).map_err(|why| {
            Error::Internal(format!(
                "this release cannot read the policies of `{}`: {why}",
                self.id
            ))
        })
    }
}

impl Store {
    pub async fn workspaces(
        &self,
        within: Option<Vec<String>>,
        paging: &Paging,
    ) -> Result<List<Workspace>> {
        by_id("workspaces")
            .filter("id = ANY (?)", within)
            .page(&self.database.lookups, paging)
            .await
    }

    /// Lists the ids of the workspaces, or only `only` if that exists.
    pub async fn workspace_ids(&self, only: Option<&str>) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT id FROM workspaces WHERE $1::text IS NULL OR id = $1 ORDER BY id",
        );
        Ok(query.bind(only).fetch_all(&self.database.lookups).await?)
    }

    pub async fn workspace(&self, id: &str) -> Result<Workspace> {
        let workspace = one_workspace(id).first(&self.database.urgent).await?;
        workspace.ok_or_else(|| Error::no_workspace(id))
    }

    /// Fails unless the workspace exists or has left records behind, so that a misspelt filter
    /// gives an error instead of an empty list.
    pub async fn check_known(&self, workspace_id: &str) -> Result<()> {
        let query =
            sqlx::query_scalar("SELECT EXISTS (SELECT FROM audit_chains WHERE workspace_id = $1)");
        let known: bool = query
            .bind(workspace_id)
            .fetch_one(&self.database.urgent)
            .await?;
        if known {
            Ok(())
        } else {
            Err(Error::no_workspace(workspace_id))
        }
    }

    pub async fn webhooks(
        &self,
        workspace_id: Option<&str>,
        paging: &Paging,
    ) -> Result<List<Webhook>> {
        webhooks(workspace_id)
            .page(&self.database.lookups, paging)
            .await
    }

    pub async fn webhook(&self, workspace_id: &str, id: &str) -> Result<Webhook> {
        let webhook = one_webhook(workspace_id, id)
            .first(&self.database.urgent)
            .await?;
        webhook.ok_or_else(|| Error::not_in(workspace_id, "webhook", id))
    }

    pub async fn upstreams(
        &self,
        workspace_id: &str,
        plane: Plane,
        paging: &Paging,
    ) -> Result<List<Upstream>> {
        upstreams(workspace_id, plane)
            .page(&self.database.lookups, paging)
            .await
    }

    pub async fn upstream(&self, workspace_id: &str, plane: Plane, id: &str) -> Result<Upstream> {
        let upstream = one_upstream(workspace_id, plane, id)
            .first(&self.database.urgent)
            .await?;
        upstream.ok_or_else(|| Error::not_in(workspace_id, plane.noun(), id))
    }
}
