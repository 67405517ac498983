use arrestor_rules::audit::kind;
use arrestor_rules::policy::PolicySpec;
use serde_json::json;
use sqlx::types::Json;

use super::Edit;
use crate::error::Result;

impl Edit<'_> {
    pub async fn policies(&mut self, workspace_id: &str) -> Result<Vec<PolicySpec>> {
        let query = sqlx::query_scalar("SELECT policies FROM workspaces WHERE id = $1");
        let Json(policies) = query
            .bind(workspace_id)
            .fetch_one(&mut *self.change.sql)
            .await?;
        Ok(policies)
    }

    pub(super) async fn replace_policies(
        &mut self,
        workspace_id: &str,
        policies: &[PolicySpec],
    ) -> Result<()> {
        let before = self.policies(workspace_id).await?;
        if before == policies {
            return Ok(());
        }
        let update = sqlx::query("UPDATE workspaces SET policies = $2 WHERE id = $1");
        update
            .bind(workspace_id)
            .bind(Json(policies))
            .execute(&mut *self.change.sql)
            .await?;
        // A heading whose lines are all commented out leaves such a rule.
        for PolicySpec { id, .. } in policies
            .iter()
            .filter(|it| it.tools.is_empty() && it.when.is_none())
        {
            self.note(
                workspace_id,
                &format!("policy `{id}` has no `tools` and no `when`, so it matches every call"),
            );
        }
        let marked = |policy: &PolicySpec| match before.iter().find(|old| old.id == policy.id) {
            None => format!("+{}", policy.id),
            Some(old) if old != policy => format!("~{}", policy.id),
            Some(_) => policy.id.clone(),
        };
        let gone = before
            .iter()
            .filter(|old| policies.iter().all(|policy| policy.id != old.id));
        let names = Vec::from_iter(
            policies
                .iter()
                .map(marked)
                .chain(gone.map(|old| format!("-{}", old.id))),
        );
        let data = json!({ "from": before, "to": policies });
        self.differ(
            kind::POLICIES_CHANGED,
            workspace_id,
            data,
            format!("~ policies: {}", names.join(", ")),
        );
        Ok(())
    }
}
