//! Records an unknown outcome for the calls whose results will not come.

use arrestor_rules::Time;
use arrestor_rules::audit::{CallData, Event, Outcome, kind};
use arrestor_rules::call::Plane;
use arrestor_rules::refusal::Cause;
use uuid::Uuid;

use super::Batch;
use super::local_calls::local_boot;
use super::projector::lock_projections;
use crate::error::Result;
use crate::store::Store;
use crate::store::change::event;

/// A call that has no result yet.
#[derive(sqlx::FromRow)]
struct RunningCall {
    id: Uuid,
    workspace_id: String,
    session_id: Option<String>,
    key_name: Option<String>,
    trace_id: Option<Uuid>,
    gateway: Option<String>,
    #[sqlx(try_from = "String")]
    plane: Plane,
    server_id: String,
    tool_name: String,
}

impl Store {
    /// Closes the calls of gateways that have been silent for 15 minutes. A gateway that died for
    /// good, with its disk, never says that its run is over.
    pub async fn close_calls_of_silent_gateways(&self) -> Result<()> {
        let silent: Vec<Uuid> = sqlx::query_scalar(
            "SELECT DISTINCT boot FROM calls LEFT JOIN shipments USING (boot)
             WHERE outcome IS NULL AND plane <> 'local'
                 AND (shipped_at IS NULL OR shipped_at < now() - interval '15 minutes')
                 AND boot NOT IN (SELECT boot FROM gateways \
                 WHERE live_until > now() - interval '15 minutes')",
        )
        .fetch_all(&self.database.urgent)
        .await?;
        for boot in silent {
            self.close_calls(boot, None).await?;
        }
        Ok(())
    }

    /// Closes the local calls whose clients have reported nothing for an hour.
    pub async fn close_unreported_local_calls(&self) -> Result<()> {
        let overdue: Vec<(Uuid, Time)> = sqlx::query_as(
            "SELECT DISTINCT boot, now() - interval '1 hour' FROM calls
             WHERE outcome IS NULL AND plane = 'local' AND started_at < now() - interval '1 hour'",
        )
        .fetch_all(&self.database.urgent)
        .await?;
        for (boot, before) in overdue {
            self.close_calls(boot, Some(before)).await?;
        }
        Ok(())
    }

    /// Closes the calls of the runs that have shipped their last, once all of that is projected.
    pub async fn close_calls_of_ended_runs(&self) -> Result<()> {
        let ended = sqlx::query_as(
            "SELECT boot, is_standalone FROM ended_runs
             WHERE boot NOT IN (SELECT boot FROM unprojected_blocks)",
        );
        let ended: Vec<(Uuid, bool)> = ended.fetch_all(&self.database.urgent).await?;
        for (boot, is_standalone) in ended {
            self.close_calls(boot, None).await?;
            // A standalone gateway forgets its local calls when it stops. In a cluster they go on.
            if is_standalone {
                self.close_calls(local_boot(boot), None).await?;
            }
            let delete = sqlx::query("DELETE FROM ended_runs WHERE boot = $1");
            delete.bind(boot).execute(&self.database.urgent).await?;
        }
        Ok(())
    }

    /// Closes the open calls of a run: all of them, or those that began `before` some time.
    async fn close_calls(&self, boot: Uuid, before: Option<Time>) -> Result<()> {
        let workspace_ids: Vec<String> = sqlx::query_scalar(
            "SELECT DISTINCT workspace_id FROM calls
             WHERE boot = $1 AND outcome IS NULL AND started_at < coalesce($2, 'infinity'::timestamptz)",
        )
        .bind(boot)
        .bind(before)
        .fetch_all(&self.database.urgent)
        .await?;

        if workspace_ids.is_empty() {
            return Ok(());
        }

        let mut change = self.begin_routine().await?;
        lock_projections(&mut change.sql, &workspace_ids).await?;
        change.lock_chains(&workspace_ids).await?;
        // While projections are behind, a call's result may be among the blocks that wait.
        let running: Vec<RunningCall> = sqlx::query_as(
            "SELECT id, workspace_id, session_id, key_name, trace_id, gateway, plane, server_id, \
                 tool_name FROM calls
             WHERE boot = $1 AND outcome IS NULL AND workspace_id = ANY ($2)
                 AND started_at < coalesce($3, 'infinity'::timestamptz)
                 AND workspace_id NOT IN (SELECT workspace_id FROM unprojected_blocks
                     WHERE boot = $1 OR queued_at < now() - interval '1 minute')
             ORDER BY started_at",
        )
        .bind(boot)
        .bind(&workspace_ids)
        .bind(before)
        .fetch_all(&mut *change.sql)
        .await?;

        let results: Vec<_> = running.iter().map(RunningCall::unknown_result).collect();
        let mut batch = Batch::default();
        for result in &results {
            change.record(result);
            batch.add(result, boot);
        }
        batch.write_and_announce(&mut change).await?;
        change.commit().await.map(drop)
    }
}

impl RunningCall {
    fn unknown_result(&self) -> Event<'_, CallData<'_>> {
        let reason = if self.plane == Plane::Local {
            "the client has reported no result"
        } else {
            "the gateway stopped before it recorded a result"
        };
        let data = CallData {
            call_id: Some(self.id),
            plane: Some(self.plane),
            server_id: (&self.server_id).into(),
            tool_name: (&self.tool_name).into(),
            outcome: Some(Outcome::Unknown),
            status: Some(Cause::OutcomeUnknown.status()),
            reason: Some(reason.into()),
            ..CallData::default()
        };
        Event {
            key_name: self.key_name.as_ref().map(Into::into),
            trace_id: self.trace_id.map(Uuid::simple),
            gateway: self.gateway.as_ref().map(Into::into),
            ..event(kind::RESULT.on(self.plane), &self.workspace_id, data)
                .in_session(self.session_id.as_deref())
        }
    }
}
