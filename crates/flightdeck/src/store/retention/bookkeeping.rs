//! Bounds the tables that Flightdeck keeps for itself. No setting applies to these.

use sqlx::AssertSqlSafe;
use uuid::Uuid;

use super::{ROWS_PER_STEP, any_has_more};
use crate::error::Result;
use crate::store::Store;

/// Each table, with the condition under which a row is no longer needed.
const LAPSED_ROWS: [(&str, &str); 16] = [
    ("action_receipts", "written_at < now() - interval '1 day'"),
    ("activity", "minute < now() - interval '1 day'"),
    ("erasures", "erased_at < now() - interval '1 year'"),
    (
        "exceeded_budgets",
        "announced_at < now() - interval '62 days'",
    ),
    ("gateways", "seen_at < now() - interval '30 days'"),
    // A gateway that is still running writes its report again with its next poll.
    ("gateway_reports", "name NOT IN (SELECT name FROM gateways)"),
    ("key_spend", "day < current_date - 400"),
    ("kills", "ends_at < now() - interval '7 days'"),
    ("listed_tools", "seen_on < current_date - 30"),
    // The first release would take a gateway whose stamp is gone for one that is ahead of it.
    (
        "list_stamps",
        "version < (SELECT list_version - 100000 FROM deployment, storage_state
             WHERE first_release_seen_at IS NULL)",
    ),
    ("pauses", "ends_at < now() - interval '7 days'"),
    ("revocations", "lapses_at < now() - interval '7 days'"),
    ("running_exports", "lapses_at < now()"),
    // Without its row, a spool that comes back would be stored a second time.
    (
        "shipments",
        "shipped_at < now() - interval '1 year' AND boot NOT IN (SELECT boot FROM gateways)",
    ),
    ("sign_ins", "expires_at < now()"),
    (
        "webhook_deliveries",
        "status <> 'pending' AND last_attempt_at < now() - interval '7 days'",
    ),
];

/// One replica's round of the tables.
#[derive(Default)]
pub struct Bookkeeper {
    /// How far the search for notes without a call has come. It starts again when it ends.
    notes_checked_to: Uuid,
}

impl Bookkeeper {
    /// Takes a step in each table, and returns whether any has more to delete.
    pub async fn run_once(&mut self, store: &Store) -> Result<bool> {
        let mut steps = Vec::new();
        for (table, has_lapsed) in LAPSED_ROWS {
            // The condition is repeated, since a row may be renewed while this waits for it.
            let delete = sqlx::query(AssertSqlSafe(format!(
                "DELETE FROM {table} WHERE {has_lapsed}
                     AND ctid = ANY (ARRAY(SELECT ctid FROM {table} WHERE {has_lapsed} LIMIT $1))"
            )));
            steps.push(store.take_step(delete).await);
        }
        steps.push(self.delete_stray_notes(store).await.map(|()| false));

        // A kill does not wait for retention, which may just then have been deleting its session.
        let relist = sqlx::query(
            "SELECT list_session(workspace_id, session_id, '{}', '{}') FROM kills
             WHERE ends_at > now() AND killed_at > now() - interval '1 hour' AND NOT EXISTS (
                 SELECT FROM sessions
                 WHERE (session_id, workspace_id) = (kills.session_id, kills.workspace_id) OFFSET 0)
             LIMIT $1",
        );
        steps.push(store.take_step(relist).await.map(|_| false));
        any_has_more(steps)
    }

    /// Deletes notes about requests that never became calls, such as findings in a resource.
    ///
    /// An id begins with its time in milliseconds, and a call may be held for a week before it has a row.
    async fn delete_stray_notes(&mut self, store: &Store) -> Result<()> {
        let delete = sqlx::query_scalar(
            "WITH next AS (
                 SELECT DISTINCT call_id FROM call_notes WHERE call_id > $1 AND call_id < rpad(lpad(
                     to_hex((extract(epoch FROM now() - interval '8 days') * 1000)::bigint), 12, '0'), 32, '0')::uuid
                 ORDER BY 1 LIMIT $2
             ), deleted AS (
                 DELETE FROM call_notes WHERE call_id = ANY (ARRAY(
                     SELECT call_id FROM next
                     WHERE NOT EXISTS (SELECT FROM calls WHERE id = next.call_id OFFSET 0)))
             )
             SELECT call_id FROM next ORDER BY 1 DESC LIMIT 1",
        );
        let delete = delete.persistent(false).bind(self.notes_checked_to);
        let last: Option<Uuid> = delete
            .bind(ROWS_PER_STEP)
            .fetch_optional(&store.database.urgent)
            .await?;
        self.notes_checked_to = last.unwrap_or_default();
        Ok(())
    }
}
