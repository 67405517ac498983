//! Finds sessions, and kills and revives them.

use arrestor_rules::call::SessionId;
use arrestor_rules::revocations::{DEFAULT_KILL_TTL, KillSource};
use arrestor_rules::roles::Need;
use chrono::TimeDelta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::change::{Awaited, Changed};
use super::content::CallWithContent;
use super::{Service, no_workspace_yet, only_workspace, remarks};
use crate::error::{Error, Result};
use crate::store::Versions;
use crate::store::calls;
use crate::store::kills::KillOrder;
use crate::store::listing::{Direction, List, Paging};
use crate::store::sessions::{Filter, Session};

const MAX_TIMELINE_CALLS: usize = 100_000;

/// Names a session. Without a workspace, it stands for the only session with its id.
pub struct SessionName {
    pub workspace_id: Option<String>,
    pub session_id: String,
}

impl SessionName {
    pub(super) fn id(&self) -> Result<SessionId> {
        SessionId::parse(&self.session_id).map_err(|why| Error::Invalid(why.to_string()))
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SessionExport {
    #[serde(flatten)]
    session: Session,
    timeline: Vec<CallWithContent>,
    next_cursor: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct KillRequest {
    /// For the record. The caller is never shown it.
    reason: Option<String>,
    /// For the caller, in each refusal.
    message: Option<String>,
    /// 0 lasts until it is lifted. Left out, a kill lasts a day, and a pause until it is lifted.
    #[serde(
        default,
        deserialize_with = "arrestor_rules::settings::optional_number"
    )]
    ttl_seconds: Option<u32>,
    /// Also end the running calls. It can be given in the query too.
    pub interrupt: Option<bool>,
}

impl KillRequest {
    pub(super) fn order<'a>(
        &'a self,
        actor: &'a str,
        default_ttl: Option<TimeDelta>,
    ) -> Result<KillOrder<'a>> {
        let ttl = match self.ttl_seconds {
            None => default_ttl,
            Some(0) => None,
            Some(seconds) => Some(TimeDelta::seconds(seconds.into())),
        };
        Ok(KillOrder {
            actor,
            reason: remarks::reason(self.reason.as_deref())?,
            message: remarks::message(self.message.as_deref())?,
            ttl,
            interrupts: self.interrupt == Some(true),
        })
    }
}

impl Service {
    pub async fn sessions(&self, mut filter: Filter, paging: &Paging) -> Result<List<Session>> {
        filter.workspace_id = self.scope_of_history(filter.workspace_id).await?;
        self.store().sessions(filter, paging).await
    }

    pub async fn session(&self, name: &SessionName) -> Result<Session> {
        let id = name.id()?;
        let workspace_id = match self.scope_of_history(name.workspace_id.clone()).await? {
            Some(named) => Some(named),
            None => only_workspace(self.workspaces_with_session(id.as_str()).await?)?,
        };
        let workspace_id =
            workspace_id.ok_or_else(|| Error::NotFound(format!("there is no session `{id}`")))?;
        self.store().session(&workspace_id, id.as_str()).await
    }

    /// The workspaces that have a session with exactly this id, as far as the actor may see them.
    pub async fn workspaces_with_session(&self, id: &str) -> Result<Vec<String>> {
        let mut ids = self.store().workspaces_with_session(id).await?;
        ids.retain(|id| self.actor.enter(id).is_ok());
        Ok(ids)
    }

    /// Returns a session with its calls, oldest first.
    pub async fn export_session(
        &self,
        name: &SessionName,
        cursor: Option<String>,
        wants_content: bool,
    ) -> Result<SessionExport> {
        let session = self.session(name).await?;
        let paging = Paging {
            limit: MAX_TIMELINE_CALLS,
            cursor,
        };
        let filter = calls::Filter {
            workspace_id: Some(session.workspace_id.clone()),
            session_id: Some(session.session_id.clone()),
            ..calls::Filter::default()
        };
        let calls = self.store().calls(filter, Direction::Ascending, &paging);
        let List {
            items,
            mut next_cursor,
        } = calls.await?;

        let listed = items.len();
        let timeline = self.with_content(items, wants_content).await?;
        if timeline.len() < listed {
            next_cursor = timeline.last().map(|last| last.call.cursor());
        }
        Ok(SessionExport {
            session,
            timeline,
            next_cursor,
        })
    }

    /// `by_id` says that the id was typed, rather than picked from the sessions on record.
    pub async fn kill(
        &self,
        name: &SessionName,
        request: &KillRequest,
        by_id: bool,
        waits: bool,
    ) -> Result<Changed<Session>> {
        let id = name.id()?;
        let workspace_id = self.workspace_to_act_in(name, &id).await?;
        let order = request.order(&self.actor.name, Some(DEFAULT_KILL_TTL))?;

        let versions = self.store().kill(&workspace_id, &id, order, by_id).await?;
        let source = [("source", KillSource::Operator.name())];
        self.app.sessions_killed.get_or_create(&source).inc();
        self.changed_session(&workspace_id, &id, versions, waits)
            .await
    }

    pub async fn revive(
        &self,
        name: &SessionName,
        reason: Option<&str>,
        waits: bool,
    ) -> Result<Changed<Session>> {
        let id = name.id()?;
        let workspace_id = self.workspace_to_act_in(name, &id).await?;
        let reason = remarks::reason(reason)?;

        let revival = self
            .store()
            .revive(&workspace_id, &id, &self.actor.name, reason);
        self.changed_session(&workspace_id, &id, revival.await?, waits)
            .await
    }

    /// Returns the workspace in which to kill or revive. That is the one that is named, or else the
    /// only one with the session, or else the only one that exists.
    async fn workspace_to_act_in(&self, name: &SessionName, id: &SessionId) -> Result<String> {
        self.actor.require(Need::Kill)?;
        let own = self.actor.own_workspace()?;
        if let Some(named) = name.workspace_id.as_deref().or(own) {
            return Ok(self.workspace(named).await?.id);
        }
        let mut candidates = self.store().workspaces_to_act_in(id.as_str()).await?;
        // The session may be so new that only the ledger has it.
        if candidates.len() > 1 && self.catch_up(None).await.is_ok() {
            candidates = self.store().workspaces_to_act_in(id.as_str()).await?;
        }
        only_workspace(candidates)?.ok_or_else(no_workspace_yet)
    }

    async fn changed_session(
        &self,
        workspace_id: &str,
        id: &SessionId,
        versions: Versions,
        waits: bool,
    ) -> Result<Changed<Session>> {
        let session = self.store().changed_session(workspace_id, id.as_str());
        self.confirm(session.await?, versions, Awaited::List, waits)
            .await
    }
}
