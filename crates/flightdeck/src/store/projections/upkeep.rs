//! Work that keeps lists quick, and that no answer depends on. Each function takes one small step,
//! and returns whether more is waiting.

use chrono::NaiveDate;

use super::call_rows::call_columns;
use crate::error::Result;
use crate::store::Store;
use crate::store::retention::any_has_more;
use crate::store::usage::usage_sums;

impl Store {
    pub async fn keep_lists_quick(&self) -> Result<bool> {
        let mut steps = vec![
            self.index_released_sessions().await,
            self.index_idle_sessions().await,
        ];
        // The first release finds calls quickly only in its own table.
        if !self.keeps_first_format().await? {
            steps.push(self.move_released_calls().await);
            steps.push(self.sum_released_usage().await);
        }
        any_has_more(steps)
    }

    /// Fills in the copies of the sessions that have been idle for a minute.
    async fn index_idle_sessions(&self) -> Result<bool> {
        // The lock makes a session's next call wait, and then mark it as live again.
        let update = sqlx::query(
            "UPDATE session_index SET last_seen = idle.last_seen, error_count = idle.error_count,
                 call_count = tool_call_count + model_call_count + hop_count, cost = idle.cost,
                 terms = session_terms(idle.session_id, key_names, planes)
             FROM (
                 SELECT own.* FROM session_index live, LATERAL (
                     SELECT * FROM sessions
                     WHERE (session_id, workspace_id) = (live.session_id, live.workspace_id)
                         AND last_seen < now() - interval '1 minute'
                     FOR NO KEY UPDATE SKIP LOCKED) own
                 WHERE live.last_seen IS NULL LIMIT $1) idle
             WHERE (session_index.session_id, session_index.workspace_id) = (idle.session_id, idle.workspace_id)",
        );
        self.take_step(update).await
    }

    /// Adds to the index the sessions that are older than it.
    async fn index_released_sessions(&self) -> Result<bool> {
        let insert = sqlx::query(
            "WITH next AS (
                 SELECT DISTINCT session_id FROM sessions
                 WHERE session_id > (SELECT sessions_unindexed_after FROM storage_state)
                 ORDER BY 1 LIMIT $1
             ), added AS (
                 INSERT INTO session_index (workspace_id, session_id)
                 SELECT workspace_id, session_id FROM sessions
                 WHERE session_id = ANY (ARRAY(SELECT session_id FROM next))
                 ON CONFLICT DO NOTHING
             ), advanced AS (
                 UPDATE storage_state
                 SET sessions_unindexed_after = (SELECT max(session_id) FROM next HAVING count(*) = $1)
                 WHERE sessions_unindexed_after IS NOT NULL
             )
             SELECT FROM next",
        );
        self.take_step(insert).await
    }

    /// Moves to `finished_calls` the calls whose results a replica of the first release has written.
    async fn move_released_calls(&self) -> Result<bool> {
        let insert = sqlx::query(concat!(
            "WITH released AS (
                 DELETE FROM ONLY calls WHERE ctid = ANY (ARRAY(
                     SELECT ctid FROM ONLY calls WHERE outcome IS NOT NULL ORDER BY started_at LIMIT $1
                     FOR UPDATE SKIP LOCKED))
                 RETURNING *
             ), no_longer_running AS (
                 DELETE FROM running_calls WHERE outcome IS NOT NULL RETURNING *
             )
             INSERT INTO finished_calls (",
            call_columns!(),
            ") SELECT ",
            call_columns!(),
            " FROM released UNION ALL SELECT ",
            call_columns!(),
            " FROM no_longer_running"
        ));
        self.take_step(insert).await
    }

    /// Sums up one more day of the usage that a replica of the first release may have written.
    async fn sum_released_usage(&self) -> Result<bool> {
        let query = sqlx::query_as(
            "SELECT usage_unsummed_from::text, (SELECT min(day) FROM spend WHERE day >= usage_unsummed_from)
             FROM storage_state WHERE usage_unsummed_from IS NOT NULL",
        );
        let state: Option<(String, Option<NaiveDate>)> =
            query.fetch_optional(&self.database.urgent).await?;
        let Some((unsummed_from, day)) = state else {
            return Ok(false);
        };

        let query = sqlx::query_scalar("SELECT workspace_id FROM spend WHERE day = $1");
        let workspace_ids: Vec<String> = query.bind(day).fetch_all(&self.database.urgent).await?;
        for id in &workspace_ids {
            let Some(mut change) = self.begin_between_projections(id).await? else {
                return Ok(false);
            };
            let delete = "DELETE FROM usage_days WHERE workspace_id = $1 AND day = $2";
            let insert = concat!(
                "INSERT INTO usage_days SELECT workspace_id, day, key_name, provider_id, model, ",
                usage_sums!(),
                " FROM usage WHERE workspace_id = $1 AND day = $2 GROUP BY 1, 2, 3, 4, 5"
            );
            for statement in [delete, insert] {
                let query = sqlx::query(statement).bind(id).bind(day);
                query.execute(&mut *change.sql).await?;
            }
            change.commit().await?;
        }

        // A replica of the first release may have come back meanwhile.
        let update = sqlx::query(
            "UPDATE storage_state SET usage_unsummed_from = $2 + 1
             WHERE usage_unsummed_from = $1::date AND first_release_seen_at IS NULL",
        );
        let update = update.bind(unsummed_from).bind(day);
        update.execute(&self.database.urgent).await?;
        Ok(day.is_some())
    }

    /// Frees the space of the rows that have passed through the queues. Those are read in full, and
    /// Postgres itself would come by only once a minute.
    pub async fn vacuum_queues(&self) -> Result<()> {
        self.vacuum("VACUUM (SKIP_LOCKED, TRUNCATE false) unprojected_blocks, running_calls")
            .await
    }

    /// The embedded database runs no vacuum by itself, so nothing that is deleted would free space.
    pub async fn vacuum_embedded_database(&self) -> Result<()> {
        if !self.database.has_one_connection() {
            return Ok(());
        }
        self.vacuum("VACUUM (SKIP_LOCKED, ANALYZE)").await
    }

    async fn vacuum(&self, statement: &'static str) -> Result<()> {
        let _permits = self.routine_permits().await?;
        let mut connection = self.database.urgent.connection().await?;
        sqlx::raw_sql(statement).execute(&mut *connection).await?;
        Ok(())
    }
}
