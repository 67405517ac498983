//! Reads and replaces a workspace's policies.

use arrestor_rules::audit::kind;
use arrestor_rules::policy::PolicySpec;
use serde_json::json;
use sqlx::types::Json;

use super::Edit;
use crate::error::Result;
use crate::store::approvals::Void;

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

        if let Some(rule) = policies
            .iter()
            .find(|it| it.needs_votes() && !before.contains(it))
        {
            let what = format!("policy `{}`, with its `approvers` or `quorum`,", rule.id);
            self.change.refuse_beside_first_release(&what).await?;
        }

        let update = sqlx::query("UPDATE workspaces SET policies = $2 WHERE id = $1");
        update
            .bind(workspace_id)
            .bind(Json(policies))
            .execute(&mut *self.change.sql)
            .await?;

        // A heading whose lines are all commented out leaves a rule that matches everything.
        for policy in policies {
            if policy.tools.is_empty() && policy.when.is_none() {
                let id = &policy.id;
                let note =
                    format!("policy `{id}` has no `tools` and no `when`, so it matches every call");
                self.add_note(workspace_id, &note);
            }
        }

        self.note_changed_quorums(workspace_id, &before, policies);
        self.note_unable_approvers(workspace_id, policies).await?;
        if before.iter().any(PolicySpec::needs_votes) {
            let current = Vec::from_iter(policies.iter().filter_map(PolicySpec::requirement));
            let outdated = Void::OtherThan(&current);
            self.change
                .void_approvals(workspace_id, outdated, &self.actor.name)
                .await?;
        }

        let data = json!({ "from": before, "to": policies });
        let summary = format!("~ policies: {}", marked_ids(&before, policies).join(", "));
        self.record_difference(kind::POLICIES_CHANGED, workspace_id, data, summary);
        Ok(())
    }
}

/// Lists the policies' ids, with `+` before a new one, `~` before a changed one and `-` before one
/// that is gone.
pub fn marked_ids(before: &[PolicySpec], after: &[PolicySpec]) -> Vec<String> {
    let mut ids = Vec::new();
    for policy in after {
        let marked = match before.iter().find(|old| old.id == policy.id) {
            None => format!("+{}", policy.id),
            Some(old) if old != policy => format!("~{}", policy.id),
            Some(_) => policy.id.clone(),
        };
        ids.push(marked);
    }
    for old in before {
        if after.iter().all(|policy| policy.id != old.id) {
            ids.push(format!("-{}", old.id));
        }
    }
    ids
}
