//! Keeps a workspace apart from a deleted one that had the same id.
//!
//! The two share their audit chains, which cannot be renamed or split. So the place where the later
//! one starts is stored, and nothing before it is projected, or shown to its roles.

use std::collections::HashMap;
use std::time::Duration;

use arrestor_rules::Time;
use arrestor_rules::call::SessionId;
use arrestor_rules::settings::Overrides;
use chrono::TimeDelta;
use sqlx::types::Json;
use sqlx::{AssertSqlSafe, PgExecutor};
use uuid::Uuid;

use super::Store;
use super::change::Change;
use super::projections::projector::try_lock_projections;
use super::settings::retention_in;
use crate::error::{Error, Result};

/// The tables that are derived from a workspace's calls, apart from the calls themselves.
const DERIVED_TABLES: [&str; 13] = [
    "activity",
    "call_groups",
    "exceeded_budgets",
    "key_spend",
    "kills",
    "listed_tools",
    "local_call_counts",
    "session_index",
    "sessions",
    "spend",
    "unlisted_sessions",
    "usage",
    "usage_days",
];
const LOCK_ATTEMPTS: u32 = 50;
const LOCK_PAUSE: Duration = Duration::from_millis(100);

/// Where a workspace starts. The default is that of one without a predecessor.
#[derive(Clone, Default, sqlx::FromRow)]
pub struct Start {
    workspace_id: String,
    pub started_at: Option<Time>,
    #[sqlx(json)]
    positions: HashMap<String, i64>,
}

impl Start {
    /// Reads the starts of those of these workspaces that have a predecessor.
    pub(super) async fn read_all(
        sql: impl PgExecutor<'_>,
        workspace_ids: &[String],
    ) -> Result<HashMap<String, Self>> {
        let query = sqlx::query_as(
            "SELECT workspace_id, started_at, positions FROM workspace_starts
             WHERE workspace_id = ANY ($1)",
        );
        let starts: Vec<Self> = query.bind(workspace_ids).fetch_all(sql).await?;
        let by_id = |start: Self| (start.workspace_id.clone(), start);
        Ok(starts.into_iter().map(by_id).collect())
    }

    pub(super) async fn read(sql: impl PgExecutor<'_>, workspace_id: &str) -> Result<Self> {
        let mut starts = Self::read_all(sql, &[workspace_id.into()]).await?;
        Ok(starts.remove(workspace_id).unwrap_or_default())
    }

    /// The position of the workspace's first record in a chain.
    pub fn first_position(&self, chain: &str) -> i64 {
        self.positions.get(chain).unwrap_or(&0) + 1
    }

    /// Whether an event is the workspace's own. A gateway may ship a predecessor's late, so this
    /// also goes by `began_at`, which gateways take from the database's clock too.
    pub fn owns(&self, chain: &str, position: i64, began_at: Time) -> bool {
        position >= self.first_position(chain) && self.precedes(began_at)
    }

    pub fn precedes(&self, time: Time) -> bool {
        self.started_at.is_none_or(|start| start <= time)
    }
}

/// When what an event is about began. A call's result comes later than the call, whose id tells
/// its time to the millisecond.
pub fn began_at(timestamp: Time, call_id: Option<Uuid>) -> Time {
    let Some((seconds, nanoseconds)) = call_id.and_then(|id| Some(id.get_timestamp()?.to_unix()))
    else {
        return timestamp;
    };
    match Time::from_timestamp(seconds as i64, nanoseconds) {
        Some(millisecond) => timestamp.min(millisecond + TimeDelta::milliseconds(1)),
        None => timestamp,
    }
}

impl Store {
    pub async fn workspace_start(&self, workspace_id: &str) -> Result<Start> {
        Start::read(&self.database.lookups, workspace_id).await
    }
}

impl Change<'_> {
    /// Whether a workspace with this id has left records behind.
    pub async fn has_predecessor(&mut self, workspace_id: &str) -> Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM audit_chains
                 WHERE workspace_id = $1 AND sealed_head IS NOT NULL)",
        );
        Ok(query.bind(workspace_id).fetch_one(&mut *self.sql).await?)
    }

    /// Stores the retention under which a deleted workspace's records expire. If it had a
    /// predecessor, theirs are mingled, so the longer of each period applies.
    pub async fn keep_retention(
        &mut self,
        workspace_id: &str,
        mut settings: Overrides,
    ) -> Result<()> {
        settings.retain(|key, _| key.starts_with("retention."));
        let query = sqlx::query_scalar("SELECT settings FROM deleted_workspaces WHERE id = $1");
        let earlier: Option<Json<Overrides>> = query
            .bind(workspace_id)
            .fetch_optional(&mut *self.sql)
            .await?;
        if let Some(Json(earlier)) = earlier {
            let own = retention_in(&settings);
            let inherited = retention_in(&earlier);
            for (key, own, inherited) in [
                ("retention.content", own.content, inherited.content),
                ("retention.calls", own.calls, inherited.calls),
                ("retention.audit", own.audit, inherited.audit),
            ] {
                if inherited.unwrap_or(Duration::MAX) > own.unwrap_or(Duration::MAX) {
                    settings.remove(key);
                    settings.extend(earlier.get(key).map(|period| (key.into(), period.clone())));
                }
            }
        }
        sqlx::query(
            "INSERT INTO deleted_workspaces VALUES ($1, $2)
             ON CONFLICT (id) DO UPDATE SET settings = excluded.settings",
        )
        .bind(workspace_id)
        .bind(Json(settings))
        .execute(&mut *self.sql)
        .await?;
        Ok(())
    }

    /// Whether a deleted workspace with this id had no `retention.audit`.
    pub async fn predecessor_keeps_audit(&mut self, workspace_id: &str) -> Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM deleted_workspaces
                 WHERE id = $1 AND NOT settings ? 'retention.audit')",
        );
        Ok(query.bind(workspace_id).fetch_one(&mut *self.sql).await?)
    }

    /// Lets a workspace that this change creates start without its predecessor's past.
    pub async fn start_afresh(&mut self, workspace_id: &str, actor: &str) -> Result<()> {
        self.wait_for_projections(workspace_id).await?;
        // This change's own records are written only at its commit.
        let heads = self.store.heads(&mut *self.sql, Some(workspace_id)).await?;
        let positions: HashMap<_, _> = heads
            .into_iter()
            .map(|(id, head)| (id.chain, head.position))
            .collect();
        sqlx::query(
            "INSERT INTO workspace_starts VALUES ($1, now(), $2) ON CONFLICT (workspace_id)
             DO UPDATE SET started_at = excluded.started_at, positions = excluded.positions",
        )
        .bind(workspace_id)
        .bind(Json(positions))
        .execute(&mut *self.sql)
        .await?;

        self.lift_kills(workspace_id, actor).await?;
        self.delete_projections(workspace_id).await
    }

    /// The projections' lock belongs before a chain's, which is held already. So this never queues
    /// for it, which could deadlock.
    async fn wait_for_projections(&mut self, workspace_id: &str) -> Result<()> {
        for _ in 0..LOCK_ATTEMPTS {
            let locked = try_lock_projections(&mut self.sql, &[workspace_id.into()]).await?;
            if !locked.is_empty() {
                return Ok(());
            }
            tokio::time::sleep(LOCK_PAUSE).await;
        }
        Err(Error::Unavailable(format!(
            "it is busy with the calls of the deleted workspace `{workspace_id}`"
        )))
    }

    async fn lift_kills(&mut self, workspace_id: &str, actor: &str) -> Result<()> {
        let query = sqlx::query_scalar(
            "SELECT session_id FROM kills WHERE workspace_id = $1 AND ends_at > now()",
        );
        let killed: Vec<String> = query.bind(workspace_id).fetch_all(&mut *self.sql).await?;
        for id in killed.iter().filter_map(|id| SessionId::parse(id).ok()) {
            let lifted = self.session_now(workspace_id, &id).await?.lifted();
            self.put_session(workspace_id, &id, lifted, actor, None)
                .await?;
        }
        Ok(())
    }

    async fn delete_projections(&mut self, workspace_id: &str) -> Result<()> {
        let delete_calls = sqlx::query(
            "WITH deleted AS (DELETE FROM calls WHERE workspace_id = $1 RETURNING id),
                 notes AS (DELETE FROM call_notes WHERE call_id IN (SELECT id FROM deleted))
             DELETE FROM carried_out_calls WHERE id IN (SELECT id FROM deleted)",
        );
        let delete_calls = delete_calls.persistent(false).bind(workspace_id);
        delete_calls.execute(&mut *self.sql).await?;
        for table in DERIVED_TABLES {
            let delete = format!("DELETE FROM {table} WHERE workspace_id = $1");
            let delete = sqlx::query(AssertSqlSafe(delete)).persistent(false);
            delete.bind(workspace_id).execute(&mut *self.sql).await?;
        }
        Ok(())
    }
}
