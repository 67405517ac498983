//! Pauses and resumptions of callers. On the revocation list they are kills and revivals.

use arrestor_rules::abilities::{PAUSES, Stop};
use arrestor_rules::audit::kind;
use arrestor_rules::call::SessionId;
use arrestor_rules::revocations::SessionState;
use serde_json::json;
use sqlx::PgConnection;

use super::approvals::Void;
use super::change::{Change, event};
use super::kills::{KillOrder, kill_event_data};
use super::{Store, Versions, indexable};
use crate::error::Result;

impl Store {
    /// Pauses a caller. A second pause can lengthen the first, but never shortens it.
    pub async fn pause(
        &self,
        workspace_id: &str,
        name: &str,
        order: KillOrder<'_>,
    ) -> Result<Versions> {
        let KillOrder { actor, reason, .. } = order;
        let id = SessionId::for_pause(name);
        let mut change = self.begin_in(&[workspace_id]).await?;
        let mut state = change.session_now(workspace_id, &id).await?;
        let pause = order.kill_after(&state);
        let data = kill_event_data(&pause, reason);
        state.kill = Some(pause);

        let paused = event(kind::API_KEY_PAUSED, workspace_id, data);
        change.record(&paused.about_key(name).by(actor));
        change
            .put_session(workspace_id, &id, state, actor, reason)
            .await?;
        change.commit().await
    }

    pub async fn resume(
        &self,
        workspace_id: &str,
        name: &str,
        actor: &str,
        reason: Option<&str>,
    ) -> Result<Versions> {
        let mut change = self.begin_in(&[workspace_id]).await?;
        change.resume(workspace_id, name, actor, reason).await?;
        change.commit().await
    }

    pub async fn is_paused(&self, workspace_id: &str, name: &str) -> Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM pauses \
             WHERE workspace_id = $1 AND name = $2 AND ends_at > now())",
        );
        let query = query.bind(workspace_id).bind(name);
        Ok(query.fetch_one(&self.database.lookups).await?)
    }
}

impl Change<'_> {
    /// Resumes a caller. It raises the generation even without a pause, which clears the counts
    /// that lead to one.
    async fn resume(
        &mut self,
        workspace_id: &str,
        name: &str,
        actor: &str,
        reason: Option<&str>,
    ) -> Result<()> {
        let id = SessionId::for_pause(name);
        let known = self.session_now(workspace_id, &id).await?;
        let state = known.lifted();
        let data = json!({
            "generation": state.generation,
            "wasPaused": known.kill.is_some(),
            "reason": reason,
        });
        let resumed = event(kind::API_KEY_RESUMED, workspace_id, data);
        self.record(&resumed.about_key(name).by(actor));
        self.put_session(workspace_id, &id, state, actor, None)
            .await
    }

    pub(super) async fn paused_names(&mut self, workspace_id: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT name FROM pauses WHERE workspace_id = $1 AND ends_at > now() ORDER BY name",
        );
        Ok(query.bind(workspace_id).fetch_all(&mut *self.sql).await?)
    }

    /// Lifts the pauses of a workspace that is being deleted, so that none stops its successor.
    pub(super) async fn resume_all(&mut self, workspace_id: &str, actor: &str) -> Result<()> {
        for name in self.paused_names(workspace_id).await? {
            let reason = Some("the workspace was deleted");
            self.resume(workspace_id, &name, actor, reason).await?;
        }
        Ok(())
    }

    /// Writes or deletes a caller's pause.
    pub(super) async fn write_pause(
        &mut self,
        workspace_id: &str,
        name: &str,
        state: &SessionState,
        actor: &str,
        reason: Option<String>,
    ) -> Result<()> {
        // A gateway that knows no pauses gets a rule that denies the caller.
        self.reconfigures = true;
        let Some(pause) = &state.kill else {
            sqlx::query("DELETE FROM pauses WHERE workspace_id = $1 AND name = $2")
                .bind(workspace_id)
                .bind(name)
                .execute(&mut *self.sql)
                .await?;
            return Ok(());
        };

        sqlx::query(
            "INSERT INTO pauses (workspace_id, name, ends_at, source, reason, message, paused_by, \
                 paused_at)
             VALUES ($1, $2, coalesce($3, 'infinity'::timestamptz), $4, $5, $6, $7, $8)
             ON CONFLICT (workspace_id, name) DO UPDATE
             SET ends_at = excluded.ends_at, source = $4, message = $6, paused_by = $7, \
                 paused_at = $8,
                 reason = coalesce($5, CASE WHEN pauses.ends_at > now() THEN pauses.reason END)",
        )
        .bind(workspace_id)
        .bind(name)
        .bind(pause.expires_at)
        .bind(pause.source.name())
        .bind(reason)
        .bind(pause.message.as_deref())
        .bind(indexable(actor))
        .bind(state.changed_at)
        .execute(&mut *self.sql)
        .await?;
        self.void_approvals(workspace_id, Void::PausedKey(name), actor)
            .await
    }
}

/// Reads the pauses in force, for the gateways that do not know what a pause is.
pub(super) async fn as_stops(sql: &mut PgConnection) -> Result<Vec<Stop>> {
    let query = sqlx::query_as(
        "SELECT workspace_id, name, nullif(ends_at, 'infinity') FROM pauses \
         WHERE ends_at > now() ORDER BY 1, 2",
    );
    let stop = |(workspace_id, name, ends_at)| Stop {
        kind: PAUSES.trim_start_matches("stop=").into(),
        workspace_id,
        key_name: Some(name),
        ends_at,
    };
    let rows = query.fetch_all(sql).await?;
    Ok(rows.into_iter().map(stop).collect())
}
