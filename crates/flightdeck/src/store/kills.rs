//! Kills and revivals of sessions, and what they share with pauses.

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

/// A person's request to kill a session, or to pause a caller.
pub struct KillOrder<'a> {
    pub actor: &'a str,
    pub reason: Option<&'a str>,
    /// What the caller is told.
    pub message: Option<&'a str>,
    /// How long it lasts. With `None`, it lasts until it is lifted.
    pub ttl: Option<TimeDelta>,
    /// Whether running calls are to end too.
    pub interrupts: bool,
}

impl KillOrder<'_> {
    /// The kill that is in force once this order is added to `state`.
    pub(super) fn kill_after(&self, state: &SessionState) -> Kill {
        let asked = Kill {
            source: KillSource::Operator,
            expires_at: self.ttl.map(|ttl| state.changed_at + ttl),
            interrupts: self.interrupts,
            message: self.message.map(Into::into),
        };
        match state.kill.clone() {
            Some(live) => asked.outlasting(live),
            None => asked,
        }
    }
}

impl Store {
    /// Kills a session. A second kill can lengthen the first, but never shortens it.
    ///
    /// `by_id` says that the id was typed, rather than picked from the sessions on record.
    pub async fn kill(
        &self,
        workspace_id: &str,
        id: &SessionId,
        order: KillOrder<'_>,
        by_id: bool,
    ) -> Result<Versions> {
        let KillOrder { actor, reason, .. } = order;
        // The queue is read before the session, since calls pass from the one to the other.
        let has_queued_calls = self
            .has_queued_tool_calls(workspace_id, id.as_str())
            .await?;
        let mut change = self.begin_in(&[workspace_id]).await?;
        let mut state = change.session_now(workspace_id, id).await?;
        let kill = order.kill_after(&state);
        let data = kill_event_data(&kill, reason);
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
        let kind = if (has_calls || has_queued_calls) && !by_id {
            kind::MCP_SESSION_KILLED
        } else {
            kind::AGENT_SESSION_KILLED
        };
        let killed = event(kind, workspace_id, data);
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
            let live = known.kill.as_ref();
            let is_already_recorded = live.is_some_and(|live| live.source == KillSource::Auto);
            let kill = match live {
                Some(live) => report.kill().outlasting(live.clone()),
                None => report.kill(),
            };
            if !is_already_recorded {
                let data = kill_event_data(&kill, reason);
                let recorded = match id.paused_key() {
                    Some(name) => event(kind::API_KEY_PAUSED, workspace_id, data).about_key(name),
                    None => event(kind::AGENT_SESSION_KILLED, workspace_id, data)
                        .in_session(Some(id.as_str())),
                };
                change.record(&recorded.by(actor));
            }

            let state = SessionState {
                generation: *generation,
                kill: Some(kill),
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
        let state = known.lifted();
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

pub(super) fn kill_event_data(kill: &Kill, reason: Option<&str>) -> serde_json::Value {
    json!({
        "scope": "all_planes",
        "source": kill.source,
        "expiresAt": kill.expires_at,
        "interrupt": kill.interrupts,
        "reason": reason,
        "message": kill.message,
    })
}

impl Change<'_> {
    /// Reads the session's state at this moment on the database's clock, without a kill that has
    /// expired.
    pub(super) async fn session_now(
        &mut self,
        workspace_id: &str,
        id: &SessionId,
    ) -> Result<SessionState> {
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

    /// Publishes a kill, a pause or the lifting of either, and brings the tables into line with it.
    pub async fn put_session(
        &mut self,
        workspace_id: &str,
        id: &SessionId,
        state: SessionState,
        actor: &str,
        reason: Option<&str>,
    ) -> Result<()> {
        let reason = reason.map(|reason| reason.replace('\0', "␀"));
        match id.paused_key() {
            Some(name) => {
                self.write_pause(workspace_id, name, &state, actor, reason)
                    .await?
            }
            None => {
                self.write_kill(workspace_id, id, &state, actor, reason)
                    .await?
            }
        }
        self.publish(Entry::Session {
            workspace_id: workspace_id.into(),
            session_id: id.clone(),
            state,
        });
        Ok(())
    }

    /// Writes or deletes a session's kill, and lists the session if no gateway has reported it yet.
    async fn write_kill(
        &mut self,
        workspace_id: &str,
        id: &SessionId,
        state: &SessionState,
        actor: &str,
        reason: Option<String>,
    ) -> Result<()> {
        let list = sqlx::query("SELECT list_session($1, $2, '{}', '{}')");
        let list = list.bind(workspace_id).bind(id.as_str());
        list.execute(&mut *self.sql).await?;

        sqlx::query(
            "WITH revival AS (DELETE FROM kills WHERE $3::text IS NULL AND workspace_id = $1 \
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
        .bind(state.kill.as_ref().map(|kill| kill.source.name()))
        .bind(state.kill.as_ref().and_then(|kill| kill.expires_at))
        .bind(reason)
        .bind(indexable(actor))
        .bind(state.changed_at)
        .execute(&mut *self.sql)
        .await?;

        if state.kill.is_some() {
            self.void_approvals(workspace_id, Void::Session(id), actor)
                .await?;
        }
        Ok(())
    }
}
