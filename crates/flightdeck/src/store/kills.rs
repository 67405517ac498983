//! Kills and revivals of sessions.

use arrestor_rules::Time;
use arrestor_rules::audit::kind;
use arrestor_rules::call::SessionId;
use arrestor_rules::revocations::{AutoKill, Entry, Kill, KillSource, SessionState};
use chrono::{SubsecRound, TimeDelta};
use serde_json::json;

use super::approvals::Void;
use super::change::{Change, event};
use super::{Store, Versions, indexable};
use crate::error::Result;

pub struct KillOrder<'a> {
    pub actor: &'a str,
    pub reason: Option<&'a str>,
    /// Without one, the kill lasts until the session is revived.
    pub ttl: Option<TimeDelta>,
}

/// A session as it stands under its workspace's lock.
struct Session<'a> {
    workspace_id: &'a str,
    id: &'a SessionId,
    /// Holds a kill only while that is live.
    state: SessionState,
    has_calls: bool,
    now: Time,
}

impl Store {
    /// A second kill can lengthen the first, but never shortens it.
    pub async fn kill(&self, workspace_id: &str, id: &SessionId, order: KillOrder<'_>) -> Result<Versions> {
        let mut change = self.begin_versioned(&[workspace_id]).await?;
        let session = change.session(workspace_id, id).await?;
        let asked = order.ttl.map(|ttl| session.now + ttl);
        let expires_at = match session.state.kill {
            Some(live) => live.expires_at.zip(asked).map(|(live, asked)| live.max(asked)),
            None => asked,
        };
        let kill = Kill { source: KillSource::Operator, expires_at };
        let kind = if session.has_calls { kind::MCP_SESSION_KILLED } else { kind::AGENT_SESSION_KILLED };
        change.record_kill(kind, &session, kill, order.actor, order.reason);
        change.put_kill(&session, kill, order.actor, order.reason).await?;
        change.commit().await
    }

    /// Stores what gateways decided, unless a revival or another kill has overtaken it.
    pub async fn store_auto_kills(&self, reports: &[AutoKill]) -> Result<()> {
        if reports.is_empty() {
            return Ok(());
        }
        let workspace_ids: Vec<_> = reports.iter().map(|report| &report.workspace_id).collect();
        let mut change = self.begin_versioned(&workspace_ids).await?;
        for report in reports {
            let mut session = change.session(&report.workspace_id, &report.session_id).await?;
            if session.state.settles(report) || report.expires_at <= session.now {
                continue;
            }
            session.state.generation = report.generation;
            let (actor, reason) = (&format!("gateway:{}", report.gateway), Some(report.reason.as_str()));
            if session.state.kill.is_none() {
                change.record_kill(kind::AGENT_SESSION_KILLED, &session, report.kill(), actor, reason);
            }
            change.put_kill(&session, report.kill(), actor, reason).await?;
        }
        change.commit().await.map(drop)
    }

    /// Raises the generation even without a kill, which clears the loop history.
    pub async fn revive(&self, workspace_id: &str, id: &SessionId, actor: &str) -> Result<Versions> {
        let mut change = self.begin_versioned(&[workspace_id]).await?;
        let before = change.session(workspace_id, id).await?.state;
        let state = SessionState { generation: before.generation + 1, kill: None };
        sqlx::query(
            "INSERT INTO kills (workspace_id, session_id, generation, ends_at) VALUES ($1, $2, $3, '-infinity')
             ON CONFLICT (session_id, workspace_id) DO UPDATE SET generation = $3, ends_at = '-infinity'",
        )
        .bind(workspace_id)
        .bind(id.as_str())
        .bind(state.generation as i32)
        .execute(&mut *change.sql)
        .await?;
        change
            .publish(Entry::Session { workspace_id: workspace_id.into(), session_id: id.clone(), state })
            .await?;
        let data = json!({ "generation": state.generation, "wasKilled": before.kill.is_some() });
        change.record(
            &event(kind::AGENT_SESSION_REVIVED, workspace_id, data).in_session(Some(id.as_str())).by(actor),
        );
        change.commit().await
    }
}

impl Change<'_> {
    /// Lists the session if no gateway has reported it yet.
    async fn session<'s>(&mut self, workspace_id: &'s str, id: &'s SessionId) -> Result<Session<'s>> {
        let (generation, live_source, expires_at, has_calls, now): (i32, Option<String>, _, _, Time) = sqlx::query_as(
            "WITH session AS (
                 INSERT INTO sessions (workspace_id, session_id, first_seen, last_seen) VALUES ($1, $2, now(), now())
                 ON CONFLICT (session_id, workspace_id) DO UPDATE SET last_seen = sessions.last_seen
                 RETURNING tool_call_count > 0 AS has_calls
             )
             SELECT coalesce(generation, 0), CASE WHEN ends_at > clock_timestamp() THEN source END,
                 CASE WHEN isfinite(ends_at) THEN ends_at END, has_calls, clock_timestamp()
             FROM session LEFT JOIN kills ON workspace_id = $1 AND session_id = $2",
        )
        .bind(workspace_id)
        .bind(id.as_str())
        .fetch_one(&mut *self.sql)
        .await?;
        let source = |name: String| {
            if name == KillSource::Auto.name() { KillSource::Auto } else { KillSource::Operator }
        };
        let kill = live_source.map(|name| Kill { source: source(name), expires_at });
        let state = SessionState { generation: generation as u32, kill };
        Ok(Session { workspace_id, id, state, has_calls, now: now.trunc_subsecs(3) })
    }

    fn record_kill(&mut self, kind: &str, session: &Session, kill: Kill, actor: &str, reason: Option<&str>) {
        let data = json!({ "scope": "all_planes", "source": kill.source, "expiresAt": kill.expires_at, "reason": reason });
        self.record(&event(kind, session.workspace_id, data).in_session(Some(session.id.as_str())).by(actor));
    }

    async fn put_kill(
        &mut self,
        session: &Session<'_>,
        kill: Kill,
        actor: &str,
        reason: Option<&str>,
    ) -> Result<()> {
        let Session { workspace_id, id, .. } = *session;
        sqlx::query(
            "INSERT INTO kills (workspace_id, session_id, generation, ends_at, source, reason, killed_by, killed_at)
             VALUES ($1, $2, $3, coalesce($4, 'infinity'::timestamptz), $5, $6, $7, $8)
             ON CONFLICT (session_id, workspace_id) DO UPDATE
             SET generation = $3, ends_at = excluded.ends_at, source = $5, reason = $6, killed_by = $7, killed_at = $8",
        )
        .bind(workspace_id)
        .bind(id.as_str())
        .bind(session.state.generation as i32)
        .bind(kill.expires_at)
        .bind(kill.source.name())
        .bind(reason.map(|reason| reason.replace('\0', "␀")))
        .bind(indexable(actor))
        .bind(session.now)
        .execute(&mut *self.sql)
        .await?;
        let state = SessionState { kill: Some(kill), ..session.state };
        self.publish(Entry::Session { workspace_id: workspace_id.into(), session_id: id.clone(), state })
            .await?;
        self.void_approvals(workspace_id, Void::Session(id), actor).await
    }
}
