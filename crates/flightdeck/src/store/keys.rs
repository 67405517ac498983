//! Reads a workspace's callers: its keys, and those callers with tokens that have settings or a pause.

use arrestor_rules::Time;
use arrestor_rules::budget::KeyBudget;
use arrestor_rules::issuer;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Store;
use super::listing::{Direction, List, Listing, Paging};
use crate::error::{Error, Result};

const KEYS: &str = "(
    SELECT callers.*, CASE WHEN ends_at > now() THEN jsonb_build_object(
        'source', source, 'reason', reason, 'message', message, 'pausedBy', paused_by,
        'pausedAt', paused_at, 'expiresAt', nullif(ends_at, 'infinity')) END AS pause
    FROM (
        SELECT workspace_id, name, created_at, expires_at, revoked_at, agent, NULL AS issuer,
            coalesce(CASE WHEN revoked_at IS NULL THEN budget END, '{}') AS budget
        FROM api_keys LEFT JOIN key_budgets USING (workspace_id, name)
        WHERE revoked_at IS NULL OR NOT EXISTS (SELECT FROM workspace_starts start
            WHERE start.workspace_id = api_keys.workspace_id AND started_at > created_at)
        UNION ALL
        SELECT workspace_id, name, created_at, NULL, NULL, agent, split_part(name, ':', 1), budget
        FROM token_callers
        UNION ALL
        SELECT workspace_id, name, paused_at, NULL, NULL, NULL, split_part(name, ':', 1), '{}'
        FROM pauses own WHERE ends_at > now()
            AND NOT EXISTS (SELECT FROM api_keys WHERE workspace_id = own.workspace_id AND name = own.name)
            AND NOT EXISTS (SELECT FROM token_callers WHERE workspace_id = own.workspace_id AND name = own.name)
    ) callers LEFT JOIN pauses USING (workspace_id, name))";

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Key {
    pub name: String,
    pub workspace_id: String,
    /// Null for a caller with tokens of which nothing is stored.
    pub created_at: Option<Time>,
    pub expires_at: Option<Time>,
    pub revoked_at: Option<Time>,
    pub agent: Option<String>,
    /// The id of its issuer, if it is a caller with tokens.
    pub issuer: Option<String>,
    /// The caps that it has of its own.
    #[schemars(with = "KeyBudget")]
    pub budget: Value,
    #[sqlx(json(nullable))]
    pub pause: Option<Pause>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pause {
    pub source: String,
    pub reason: Option<String>,
    /// What the caller is told.
    pub message: Option<String>,
    pub paused_by: String,
    pub paused_at: Time,
    pub expires_at: Option<Time>,
}

fn keys(workspace_id: &str) -> Listing {
    Listing::new(
        KEYS,
        &[("created_at", "timestamptz"), ("name", "text")],
        Direction::Descending,
    )
    .filter("workspace_id = ?", Some(workspace_id))
}

pub(super) fn one_key(workspace_id: &str, name: &str) -> Listing {
    keys(workspace_id).filter("name = ?", Some(name))
}

impl Store {
    pub async fn keys(&self, workspace_id: &str, paging: &Paging) -> Result<List<Key>> {
        keys(workspace_id)
            .page(&self.database.lookups, paging)
            .await
    }

    /// Reads the newest key of that name, which is the live one if any is. Every name that one of
    /// the workspace's issuers could give is a caller too.
    pub async fn key(&self, workspace_id: &str, name: &str) -> Result<Key> {
        let missing = || Error::not_in(workspace_id, "key", name);
        if !issuer::can_name_caller(name) {
            return Err(missing());
        }
        let stored = one_key(workspace_id, name);
        if let Some(key) = stored.first(&self.database.urgent).await? {
            return Ok(key);
        }

        let issuer_id = issuer::id_in(name).ok_or_else(missing)?;
        if self.find_issuer(workspace_id, issuer_id).await?.is_none() {
            return Err(missing());
        }
        Ok(Key::of_token_caller(workspace_id, name))
    }

    pub async fn has_called(&self, workspace_id: &str, name: &str) -> Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM key_spend WHERE workspace_id = $1 AND name = $2)",
        );
        let query = query.bind(workspace_id).bind(name);
        Ok(query.fetch_one(&self.database.urgent).await?)
    }
}

impl Key {
    /// Its own caps. It has none that this release could show if a later one has added to them.
    pub fn caps(&self) -> KeyBudget {
        serde_json::from_value(self.budget.clone()).unwrap_or_default()
    }

    /// A caller with tokens of which nothing is stored.
    pub fn of_token_caller(workspace_id: &str, name: &str) -> Self {
        Self {
            name: name.into(),
            workspace_id: workspace_id.into(),
            created_at: None,
            expires_at: None,
            revoked_at: None,
            agent: None,
            issuer: issuer::id_in(name).map(Into::into),
            budget: json!({}),
            pause: None,
        }
    }
}
