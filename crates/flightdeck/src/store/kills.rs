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

/// A person's request to kill a session.
pub struct KillOrder<'a> {
    pub actor: &'a str,
    pub reason: Option<&'a str>,
    /// How long the kill lasts. With `None`, it lasts until the session is revived.
    pub ttl: Option<TimeDelta>,
    /// Whether the id was typed, rather than picked from the sessions on record.
    pub by_id: bool,
    /// Whether the session's running calls are to end too.
    pub interrupts: bool,
}

impl Store {
    /// Kills a session. A second kill can lengthen the first, but never shortens it.
    pub async fn kill(
        &self,
        workspace_id: &str,
        id: &SessionId,
        order: KillOrder<'_>,
    ) -> Result<Versions> {
        let KillOrder {
            actor,
            reason,
            ttl,
            by_id,
            interrupts,
        } = order;
        let mut change = self.begin_in(&[workspace_id]).await?;
        let mut state = change.session_now(workspace_id, id).await?;
        let asked = Kill {
            source: KillSource::Operator,
            expires_at: ttl.map(|ttl| state.changed_at + ttl),
            interrupts,
        };
        let kill = match state.kill {
            Some(live) => asked.outlasting(live),
            None => asked,
        };
        state.kill = Some(kill);

        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM sessions WHERE workspace_id = $1 AND session_id = $2 \
             AND tool_call_count > 0)",
        );
        let has_calls: bool = query
            .bind(workspace_id)
            .bind(id.as_str())
            .fetch_one(&mut *change.sql)
            .await?;
        let kind = if has_calls && !by_id {
            kind::MCP_SESSION_KILLED
        } else {
            kind::AGENT_SESSION_KILLED
        };
        let killed = event(kind, workspace_id, kill_event_data(kill, reason));
        change.record(&killed.in_session(Some(id.as_str())).by(actor));
        change
            .put_session(workspace_id, id, state, actor, reason)
            .await?;
        change.commit().await
    }

    /// Stores what gateways decided, unless a revival or another kill has overtaken it.
    pub async fn store_auto_kills(&self, reports: &[AutoKill]) -> Result<()> {
        if reports.is_empty() {
            return Ok(());
        }
        let workspace_ids: Vec<_> = reports.iter().map(|report| &report.workspace_id).collect();
        let mut change = self.begin_routine_in(&workspace_ids).await?;
        for report in reports {
            let AutoKill {
                workspace_id,
                session_id: id,
                generation,
                ..
            } = report;
            let known = change.session_now(workspace_id, id).await?;
            if known.settles(report) || report.expires_at <= known.changed_at {
                continue;
            }

            let actor = &format!("gateway:{}", report.gateway);
            let reason = Some(report.reason.as_str());
            // Two gateways may report one loop, which is recorded only once.
            let is_already_recorded = known
                .kill
                .is_some_and(|live| live.source == KillSource::Auto);
            if !is_already_recorded {
                let killed = event(
                    kind::AGENT_SESSION_KILLED,
                    workspace_id,
                    kill_event_data(report.kill(), reason),
                );
                change.record(&killed.in_session(Some(id.as_str())).by(actor));
            }
            let interrupts = known.kill.is_some_and(|live| live.interrupts);
            let state = SessionState {
                generation: *generation,
                kill: Some(Kill {
                    interrupts,
                    ..report.kill()
                }),
                ..known
            };
            change
                .put_session(workspace_id, id, state, actor, reason)
                .await?;
        }
        change.commit().await.map(drop)
    }

    /// Revives a session. It raises the generation even without a kill, which clears the loop
    /// history.
    pub async fn revive(
        &self,
        workspace_id: &str,
        id: &SessionId,
        actor: &str,
        reason: Option<&str>,
    ) -> Result<Versions> {
        let mut change = self.begin_in(&[workspace_id]).await?;
        let known = change.session_now(workspace_id, id).await?;
        let state = SessionState {
            generation: known.generation + 1,
            kill: None,
            ..known
        };
        let data = json!({
            "generation": state.generation,
            "wasKilled": known.kill.is_some(),
            "reason": reason,
        });
        let revived = event(kind::AGENT_SESSION_REVIVED, workspace_id, data);
        change.record(&revived.in_session(Some(id.as_str())).by(actor));
        change
            .put_session(workspace_id, id, state, actor, None)
            .await?;
        change.commit().await
    }
}

fn kill_event_data(kill: Kill, reason: Option<&str>) -> serde_json::Value {
    json!({
        "scope": "all_planes",
        "source": kill.source,
        "expiresAt": kill.expires_at,
        "interrupt": kill.interrupts,
        "reason": reason,
    })
}

impl Change<'_> {
    /// Reads the session's state at this moment on the database's clock, without a kill that has
    /// expired.
    async fn session_now(&mut self, workspace_id: &str, id: &SessionId) -> Result<SessionState> {
        let now: Time = sqlx::query_scalar("SELECT clock_timestamp()")
            .fetch_one(&mut *self.sql)
            .await?;
        let same_subject = Entry::Session {
            workspace_id: workspace_id.into(),
            session_id: id.clone(),
            state: SessionState::default(),
        };
        let listed = match self.listed(&same_subject).await? {
            Some(Entry::Session { state, .. }) => state,
            _ => SessionState::default(),
        };
        Ok(SessionState {
            kill: listed.kill.filter(|kill| kill.is_live(now)),
            changed_at: now.trunc_subsecs(3),
            ..listed
        })
    }

    /// Publishes a kill or a revival, and lists the session if no gateway has reported it yet.
    pub async fn put_session(
        &mut self,
        workspace_id: &str,
        id: &SessionId,
        state: SessionState,
        actor: &str,
        reason: Option<&str>,
    ) -> Result<()> {
        sqlx::query(
            "WITH session AS (
                 INSERT INTO sessions (workspace_id, session_id, first_seen, last_seen) \
                 VALUES ($1, $2, now(), now())
                 ON CONFLICT DO NOTHING
             ), revival AS (DELETE FROM kills WHERE $3::text IS NULL AND workspace_id = $1 \
                 AND session_id = $2)
             INSERT INTO kills (workspace_id, session_id, source, ends_at, reason, killed_by, \
                 killed_at)
             SELECT $1, $2, $3, coalesce($4, 'infinity'::timestamptz), $5, $6, $7 \
                 WHERE $3 IS NOT NULL
             ON CONFLICT (session_id, workspace_id) DO UPDATE
             SET source = $3, ends_at = excluded.ends_at, killed_by = $6, killed_at = $7,
                 reason = coalesce($5, CASE WHEN kills.ends_at > now() THEN kills.reason END)",
        )
        .bind(workspace_id)
        .bind(id.as_str())
        .bind(state.kill.map(|kill| kill.source.name()))
        .bind(state.kill.and_then(|kill| kill.expires_at))
        .bind(reason.map(|reason| reason.replace('\0', "␀")))
        .bind(indexable(actor))
        .bind(state.changed_at)
        .execute(&mut *self.sql)
        .await?;

        if state.kill.is_some() {
            self.void_approvals(workspace_id, Void::Session(id), actor)
                .await?;
        }
        self.publish(Entry::Session {
            workspace_id: workspace_id.into(),
            session_id: id.clone(),
            state,
        });
        Ok(())
    }
}
