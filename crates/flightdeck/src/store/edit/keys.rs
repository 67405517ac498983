//! Creates, updates and revokes a workspace's API keys.

use arrestor_rules::Time;
use arrestor_rules::audit::kind;
use arrestor_rules::digest::Digest;
use arrestor_rules::fleet::KeySpec;
use arrestor_rules::issuer;
use arrestor_rules::revocations::Entry;
use chrono::SubsecRound;
use serde_json::{Value, json};

use super::{Edit, invalid};
use crate::error::{Error, Result};
use crate::store::approvals::Void;

#[derive(sqlx::FromRow)]
struct StoredKey {
    workspace_id: String,
    name: String,
    expires_at: Option<Time>,
    agent: Option<String>,
    revoked_at: Option<Time>,
    budget: Value,
}

/// What is set for a caller beside its secret, in words for a summary.
pub(super) fn describe_settings(spec: &KeySpec) -> Vec<String> {
    let mut settings = Vec::new();
    if let Some(id) = &spec.agent {
        settings.push(format!("agent {id}"));
    }
    if !spec.budget.is_empty() {
        settings.push(format!("budget {}", json!(spec.budget)));
    }
    settings
}

impl Edit<'_> {
    pub async fn key_names(&mut self, workspace_id: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT name FROM api_keys WHERE workspace_id = $1 AND revoked_at IS NULL \
             ORDER BY name",
        );
        Ok(query
            .bind(workspace_id)
            .fetch_all(&mut *self.change.sql)
            .await?)
    }

    /// Creates or updates a key. A new secret under a known name revokes the old one. A revoked
    /// secret is a conflict.
    pub async fn put_key(&mut self, workspace_id: &str, spec: &KeySpec) -> Result<()> {
        let name = &spec.name;
        if self.is_token_caller(workspace_id, name).await? {
            return self.put_token_caller(workspace_id, spec).await;
        }
        let digest = spec.secret.as_ref().map(|secret| Digest::of(secret).0);
        let expires_at = spec.expires_at.map(|time| time.trunc_subsecs(6));
        let stored: Option<StoredKey> = sqlx::query_as(
            "SELECT workspace_id, name, expires_at, agent, revoked_at, coalesce(budget, '{}') AS budget
             FROM api_keys LEFT JOIN key_budgets USING (workspace_id, name)
             WHERE digest = $3 OR ($3 IS NULL AND workspace_id = $1 AND name = $2)
             ORDER BY created_at DESC LIMIT 1",
        )
        .bind(workspace_id)
        .bind(name)
        .bind(digest)
        .fetch_optional(&mut *self.change.sql)
        .await?;

        let budget = json!(spec.budget);
        let data =
            json!({ "name": name, "expiresAt": expires_at, "agent": spec.agent, "budget": budget });
        match (stored, digest) {
            (Some(key), _) if key.revoked_at.is_some() => {
                return Err(Error::Conflict(format!(
                    "key `{name}` was revoked, and stays so; give it a new secret"
                )));
            }
            (Some(other), _) if other.workspace_id != workspace_id || other.name != *name => {
                let owner = match self.actor.enter(&other.workspace_id) {
                    Ok(()) => format!("key `{}` of workspace `{}`", other.name, other.workspace_id),
                    Err(_) => "another key".into(),
                };
                return Err(invalid(
                    workspace_id,
                    format_args!("key `{name}` has the same secret as {owner}"),
                ));
            }
            (Some(same), _)
                if same.expires_at == expires_at
                    && same.agent == spec.agent
                    && same.budget == budget => {}
            (Some(_), _) => {
                sqlx::query(
                    "UPDATE api_keys SET expires_at = $3, agent = $4 \
                     WHERE workspace_id = $1 AND name = $2 AND revoked_at IS NULL",
                )
                .bind(workspace_id)
                .bind(name)
                .bind(expires_at)
                .bind(&spec.agent)
                .execute(&mut *self.change.sql)
                .await?;

                let expiry = match expires_at {
                    Some(time) => time.to_string(),
                    None => "never".into(),
                };
                self.write_key_budget(workspace_id, spec).await?;
                let mut settings = describe_settings(spec);
                settings.insert(0, format!("expires {expiry}"));
                let summary = format!("~ key {name}: {}", settings.join(", "));
                self.record_difference(kind::API_KEY_UPDATED, workspace_id, data, summary);
            }
            (None, Some(digest)) => {
                self.revoke_key(workspace_id, name).await?;
                sqlx::query(
                    "INSERT INTO api_keys (workspace_id, name, digest, expires_at, agent) \
                     VALUES ($1, $2, $3, $4, $5)",
                )
                .bind(workspace_id)
                .bind(name)
                .bind(digest)
                .bind(expires_at)
                .bind(&spec.agent)
                .execute(&mut *self.change.sql)
                .await?;
                self.write_key_budget(workspace_id, spec).await?;
                let mut summary = format!("+ key {name}");
                if !spec.budget.is_empty() {
                    summary += &format!(": budget {budget}");
                }
                self.record_difference(kind::API_KEY_CREATED, workspace_id, data, summary);
            }
            (None, None) if let Some(issuer_id) = issuer::id_in(name) => {
                return Err(invalid(
                    workspace_id,
                    format_args!(
                        "key `{name}` is new and there is no issuer `{issuer_id}`, so it needs a `secret`"
                    ),
                ));
            }
            (None, None) => {
                return Err(invalid(
                    workspace_id,
                    format_args!("key `{name}` is new, so it needs a `secret`"),
                ));
            }
        }
        Ok(())
    }

    async fn write_key_budget(&mut self, workspace_id: &str, spec: &KeySpec) -> Result<()> {
        sqlx::query(
            "INSERT INTO key_budgets (workspace_id, name, budget) VALUES ($1, $2, $3)
             ON CONFLICT (workspace_id, name) DO UPDATE SET budget = $3",
        )
        .bind(workspace_id)
        .bind(&spec.name)
        .bind(json!(spec.budget))
        .execute(&mut *self.change.sql)
        .await?;
        Ok(())
    }

    /// Revokes the live key of this name. It does nothing if there is none.
    pub async fn revoke_key(&mut self, workspace_id: &str, name: &str) -> Result<()> {
        let revoked: Option<[u8; 32]> = sqlx::query_scalar(
            "UPDATE api_keys SET revoked_at = now() WHERE workspace_id = $1 AND name = $2 \
                 AND revoked_at IS NULL
             RETURNING digest",
        )
        .bind(workspace_id)
        .bind(name)
        .fetch_optional(&mut *self.change.sql)
        .await?;
        let Some(digest) = revoked.map(Digest) else {
            return Ok(());
        };

        self.change.publish(Entry::Key {
            workspace_id: workspace_id.into(),
            digest,
        });
        self.record_difference(
            kind::API_KEY_REVOKED,
            workspace_id,
            json!({ "name": name }),
            format!("- key {name} (revoked)"),
        );
        self.change
            .void_approvals(workspace_id, Void::Key(digest), &self.actor.name)
            .await
    }
}
