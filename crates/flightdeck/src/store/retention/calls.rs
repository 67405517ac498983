//! Deletes the calls and the approvals that have ended before a time.

use arrestor_rules::Time;
use sqlx::AssertSqlSafe;

use crate::error::Result;
use crate::store::Store;
use crate::store::call_search::IS_IN_GROUP;
use crate::store::content::HAS_ENDED;

impl Store {
    pub(super) async fn delete_calls(&self, workspace_id: &str, before: Time) -> Result<bool> {
        let delete = sqlx::query(AssertSqlSafe(format!(
            "WITH finished AS (
                 DELETE FROM finished_calls WHERE ctid = ANY (ARRAY(
                     SELECT expired.ctid
                     FROM (SELECT DISTINCT number FROM call_groups WHERE workspace_id = $1) part (value),
                         LATERAL (SELECT ctid FROM finished_calls
                             WHERE {IS_IN_GROUP} AND greatest(started_at) < $2 AND workspace_id = $1
                             ORDER BY greatest(started_at) LIMIT $3) expired
                     LIMIT $3))
                 RETURNING id
             ), released AS (
                 DELETE FROM ONLY calls WHERE ctid = ANY (ARRAY(
                     SELECT ctid FROM ONLY calls
                     WHERE workspace_id = $1 AND started_at < $2 AND outcome IS NOT NULL LIMIT $3))
                 RETURNING id
             ), deleted AS (
                 SELECT id FROM finished UNION ALL SELECT id FROM released
             ), notes AS (
                 DELETE FROM call_notes WHERE call_id = ANY (ARRAY(SELECT id FROM deleted))
             ), carried_out AS (
                 DELETE FROM carried_out_calls WHERE id = ANY (ARRAY(SELECT id FROM deleted))
             )
             SELECT FROM deleted"
        )));
        if self
            .take_step(delete.bind(workspace_id).bind(before))
            .await?
        {
            return Ok(true);
        }

        // A group that has grown lately stays, since its new calls may not be committed yet.
        let delete = sqlx::query(AssertSqlSafe(format!(
            "DELETE FROM call_groups WHERE grown_at < $2 AND digest = ANY (ARRAY(
                 SELECT digest FROM (SELECT digest, number FROM call_groups
                     WHERE workspace_id = $1 AND grown_at < $2) part (digest, value)
                 WHERE (SELECT 1 FROM finished_calls WHERE {IS_IN_GROUP}
                     ORDER BY greatest(started_at) DESC LIMIT 1) IS NULL
                 LIMIT $3))"
        )));
        let settled = before - chrono::TimeDelta::minutes(1);
        self.take_step(delete.bind(workspace_id).bind(settled))
            .await
    }

    /// An approval stays while it can be decided or claimed, and for as long as its call does.
    pub(super) async fn delete_approvals(
        &self,
        workspace_id: &str,
        from: Option<Time>,
        before: Time,
    ) -> Result<bool> {
        let delete = sqlx::query(AssertSqlSafe(format!(
            "WITH deleted AS (
                 DELETE FROM approvals WHERE id = ANY (ARRAY(
                     SELECT id FROM approvals
                     WHERE workspace_id = $1 AND requested_at < $2 AND {HAS_ENDED}
                         AND requested_at >= coalesce($3, '-infinity'::timestamptz)
                         AND greatest(decided_at, claimed_at) < $2
                         AND NOT EXISTS (SELECT FROM calls WHERE calls.id = waiter OFFSET 0)
                     ORDER BY requested_at LIMIT $4))
                 RETURNING id
             ), extras AS (
                 DELETE FROM approval_extras WHERE approval_id = ANY (ARRAY(SELECT id FROM deleted))
             ), voidings AS (
                 DELETE FROM approval_voidings WHERE approval_id = ANY (ARRAY(SELECT id FROM deleted))
             ), quorums AS (
                 DELETE FROM approval_quorums WHERE approval_id = ANY (ARRAY(SELECT id FROM deleted))
             ), votes AS (
                 DELETE FROM approval_votes WHERE approval_id = ANY (ARRAY(SELECT id FROM deleted))
             )
             SELECT FROM deleted"
        )));
        self.take_step(delete.bind(workspace_id).bind(before).bind(from))
            .await
    }
}
