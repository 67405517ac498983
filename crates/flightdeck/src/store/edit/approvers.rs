//! Points out what a change of the rules does to their approvers.

use arrestor_rules::policy::PolicySpec;
use arrestor_rules::roles::{Need, Role};

use super::Edit;
use crate::error::Result;

impl Edit<'_> {
    /// A list of changed ids would not show that two people are no longer needed.
    pub(super) fn note_changed_quorums(
        &mut self,
        workspace_id: &str,
        before: &[PolicySpec],
        after: &[PolicySpec],
    ) {
        for old in before {
            let Some(earlier) = old.requirement() else {
                continue;
            };
            let same_id = after.iter().find(|new| new.id == old.id);
            let now = match same_id.and_then(PolicySpec::requirement) {
                Some(same) if same == earlier => continue,
                Some(other) => other.to_string(),
                None => "no votes".into(),
            };
            let note = format!("policy `{}` needed {earlier}, and now needs {now}", old.id);
            self.add_note(workspace_id, &note);
        }
    }

    pub(super) async fn note_unable_approvers(
        &mut self,
        workspace_id: &str,
        policies: &[PolicySpec],
    ) -> Result<()> {
        for policy in policies {
            for approver in self.approvers_without_role(workspace_id, policy).await? {
                let note = format!(
                    "policy `{}` names `{approver}`, who has no role that may decide here",
                    policy.id
                );
                self.add_note(workspace_id, &note);
            }
        }
        Ok(())
    }

    /// Finds the approvers who are certain to be refused. An address that is no user's may still
    /// get a role from its groups, if any group has one.
    async fn approvers_without_role(
        &mut self,
        workspace_id: &str,
        policy: &PolicySpec,
    ) -> Result<Vec<String>> {
        if policy.approvers.is_empty() {
            return Ok(Vec::new());
        }
        let deciders = Role::ALL.into_iter().filter(|role| role.may(Need::Decide));
        let query = sqlx::query_scalar(
            "SELECT approver FROM unnest($1::text[]) approver, LATERAL (
                 SELECT count(*) > 0 AS is_known,
                     bool_or(role = ANY ($3) AND coalesce(workspace_id, $2) = $2
                         OR EXISTS (SELECT FROM user_roles other WHERE principal_id = id
                             AND other.workspace_id = $2 AND other.role = ANY ($3))) AS may_decide
                 FROM principals
                 WHERE approver = CASE WHEN is_user THEN 'user:' || lower(name) ELSE 'token:' || name END
             ) found
             WHERE may_decide IS NOT TRUE AND NOT starts_with(approver, 'group:')
                 AND (is_known OR starts_with(approver, 'token:')
                     OR NOT (SELECT settings ? 'oidc.roles' FROM deployment))",
        );
        let query = query.bind(&policy.approvers).bind(workspace_id);
        let query = query.bind(Vec::from_iter(deciders.map(Role::name)));
        Ok(query.fetch_all(&mut *self.change.sql).await?)
    }
}
