//! Deletes the sessions that have been idle since before a time.

use arrestor_rules::Time;

use super::ROWS_PER_STEP;
use crate::error::Result;
use crate::store::Store;
use crate::store::usage::{add_to_known_usage, usage_sums};

/// Whether the session `idle` of the workspace `$1` is not killed, and has nothing under way.
macro_rules! is_at_rest {
    () => {
        "NOT EXISTS (SELECT FROM kills
             WHERE session_id = idle.session_id AND workspace_id = $1 AND ends_at > now())
         AND idle.session_id NOT IN (
             SELECT session_id FROM approvals
             WHERE workspace_id = $1 AND session_id IS NOT NULL
                 AND (status = 'pending' OR claimable_until > now())
             UNION ALL SELECT session_id FROM calls
             WHERE workspace_id = $1 AND session_id IS NOT NULL AND outcome IS NULL)"
    };
}

impl Store {
    /// Hands the sessions that were kept for a budget back to the index, from which they expire.
    pub(super) async fn relist_sessions(&self, workspace_id: &str) -> Result<bool> {
        let insert = sqlx::query(
            "WITH taken AS (
                 DELETE FROM unlisted_sessions WHERE workspace_id = $1 AND session_id = ANY (ARRAY(
                     SELECT session_id FROM unlisted_sessions WHERE workspace_id = $1 LIMIT $2))
                 RETURNING session_id
             ), listed AS (
                 INSERT INTO session_index (workspace_id, session_id)
                 SELECT workspace_id, session_id FROM sessions
                 WHERE workspace_id = $1 AND session_id = ANY (ARRAY(SELECT session_id FROM taken))
                 ON CONFLICT DO NOTHING
             )
             SELECT FROM taken",
        );
        self.take_step(insert.bind(workspace_id)).await
    }

    /// With `keeps_totals`, a session that a budget has counted only leaves the lists, since its id
    /// may come back.
    pub(super) async fn delete_sessions(
        &self,
        workspace_id: &str,
        before: Time,
        keeps_totals: bool,
    ) -> Result<bool> {
        let Some(mut change) = self.begin_between_projections(workspace_id).await? else {
            return Ok(false);
        };
        // A kill or an approval locks its session, so those that come from here on find it gone.
        // Under a very short retention, sessions expire while the index still has them as live.
        let lock = sqlx::query_scalar(concat!(
            "SELECT own.session_id FROM (
                 SELECT session_id FROM (
                     (SELECT session_id FROM session_index WHERE workspace_id = $1 AND last_seen < $2
                      ORDER BY last_seen)
                     UNION ALL
                     SELECT session_id FROM session_index live
                     WHERE workspace_id = $1 AND last_seen IS NULL AND $2 > now() - interval '2 minutes'
                         AND (SELECT last_seen < $2 FROM sessions
                             WHERE session_id = live.session_id AND workspace_id = $1)
                 ) idle WHERE ",
            is_at_rest!(),
            " LIMIT $3) oldest,
                 LATERAL (SELECT session_id FROM sessions
                     WHERE session_id = oldest.session_id AND workspace_id = $1 AND last_seen < $2
                     FOR UPDATE SKIP LOCKED) own"
        ));
        let lock = lock.persistent(false).bind(workspace_id).bind(before);
        let ids: Vec<String> = lock.bind(ROWS_PER_STEP).fetch_all(&mut *change.sql).await?;
        if ids.is_empty() {
            return Ok(false);
        }

        // Their usage joins that of the calls without a session, so that no day's sum changes. A call
        // is charged to the day on which it came, and may have been held for a week after that.
        let delete = sqlx::query(concat!(
            "WITH expired AS (
                 SELECT * FROM sessions idle WHERE workspace_id = $1 AND session_id = ANY ($2) AND ",
            is_at_rest!(),
            "), unlisted AS (
                 DELETE FROM session_index
                 WHERE workspace_id = $1 AND session_id = ANY (ARRAY(SELECT session_id FROM expired))
             ), deleted AS (
                 DELETE FROM sessions WHERE workspace_id = $1 AND session_id = ANY (ARRAY(
                     SELECT session_id FROM expired WHERE NOT $3 OR (sent_count = 0 AND cost = 0)))
                 RETURNING session_id
             ), kept AS (
                 INSERT INTO unlisted_sessions SELECT $1, session_id FROM expired
                 WHERE $3 AND (sent_count > 0 OR cost > 0) ON CONFLICT DO NOTHING
             ), local_calls AS (
                 DELETE FROM local_call_counts
                 WHERE workspace_id = $1 AND session_id = ANY (ARRAY(SELECT session_id FROM deleted))
             ), used AS (
                 DELETE FROM usage WHERE ctid = ANY (ARRAY(
                     SELECT own.ctid FROM expired JOIN spend USING (workspace_id), LATERAL (
                         SELECT ctid FROM usage
                         WHERE (workspace_id, day, session_id) = ($1, spend.day, expired.session_id)
                         OFFSET 0) own
                     WHERE model_call_count > 0
                         AND spend.day BETWEEN first_seen::date - 8 AND last_seen::date + 1))
                 RETURNING *
             )
             INSERT INTO usage AS known SELECT workspace_id, day, '', key_name, provider_id, model, ",
            usage_sums!(),
            " FROM used GROUP BY 1, 2, 4, 5, 6
             ON CONFLICT (workspace_id, day, session_id, key_name, provider_id, model) ",
            add_to_known_usage!()
        ));
        let delete = delete.persistent(false).bind(workspace_id).bind(&ids);
        delete.bind(keeps_totals).execute(&mut *change.sql).await?;
        change.commit().await?;
        Ok(ids.len() as i64 == ROWS_PER_STEP)
    }
}
