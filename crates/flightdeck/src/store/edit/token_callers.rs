//! Sets a budget or an agent for one of the callers that come with tokens.

use arrestor_rules::audit::kind;
use arrestor_rules::fleet::KeySpec;
use arrestor_rules::issuer;
use serde_json::json;

use super::keys::describe_settings;
use super::{Edit, invalid};
use crate::error::Result;

impl Edit<'_> {
    /// Whether this name is that of a caller of one of the workspace's issuers.
    pub async fn is_token_caller(&mut self, workspace_id: &str, name: &str) -> Result<bool> {
        let Some(issuer_id) = issuer::id_in(name) else {
            return Ok(false);
        };
        let issuer_ids = self.issuer_ids(workspace_id).await?;
        Ok(issuer_ids.iter().any(|id| id == issuer_id))
    }

    pub(super) async fn token_caller_names(&mut self, workspace_id: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT name FROM token_callers WHERE workspace_id = $1 ORDER BY name",
        );
        Ok(query
            .bind(workspace_id)
            .fetch_all(&mut *self.change.sql)
            .await?)
    }

    /// A spec that sets nothing removes the caller's entry. The caller itself may go on calling.
    pub(super) async fn put_token_caller(
        &mut self,
        workspace_id: &str,
        spec: &KeySpec,
    ) -> Result<()> {
        let name = &spec.name;
        if spec.secret.is_some() || spec.expires_at.is_some() {
            return Err(invalid(
                workspace_id,
                format_args!(
                    "`{name}` names a caller of one of its issuers, so it takes no `secret` and \
                     no `expires-at`"
                ),
            ));
        }

        let write = if spec.budget.is_empty() && spec.agent.is_none() {
            sqlx::query("DELETE FROM token_callers WHERE workspace_id = $1 AND name = $2")
                .bind(workspace_id)
                .bind(name)
        } else {
            sqlx::query(
                "INSERT INTO token_callers AS known (workspace_id, name, budget, agent) \
                     VALUES ($1, $2, $3, $4)
                 ON CONFLICT (workspace_id, name) DO UPDATE SET budget = $3, agent = $4
                 WHERE (known.budget, known.agent) IS DISTINCT FROM ($3, $4)",
            )
            .bind(workspace_id)
            .bind(name)
            .bind(json!(spec.budget))
            .bind(&spec.agent)
        };
        if write.execute(&mut *self.change.sql).await?.rows_affected() == 0 {
            return Ok(());
        }

        let settings = describe_settings(spec);
        let summary = if settings.is_empty() {
            format!("~ caller {name}: nothing of its own")
        } else {
            format!("~ caller {name}: {}", settings.join(", "))
        };
        let data = json!({ "name": name, "agent": spec.agent, "budget": spec.budget });
        self.record_difference(kind::API_KEY_UPDATED, workspace_id, data, summary);
        Ok(())
    }
}
