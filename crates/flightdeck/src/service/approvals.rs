//! Lets reviewers find, read and decide approvals.

use std::collections::HashMap;
use std::sync::Arc;

use arrestor_rules::json::Outline;
use arrestor_rules::quorum::Voter;
use arrestor_rules::roles::Need;
use futures_util::stream::BoxStream;
use hashlink::LruCache;
use parking_lot::Mutex;
use uuid::Uuid;

use super::{Service, remarks};
use crate::error::{Error, Result};
use crate::store::approval_lists::Filter;
use crate::store::approvals::{Approval, Channel, Status};
use crate::store::decisions::Decision;
use crate::store::listing::{List, Paging};
use crate::store::votes::Ballot;

const MAX_KEPT_OUTLINES: usize = 200;

/// All that a held call would send, laid out for a person.
pub struct Outlines {
    pub arguments: Outline,
    pub extras: Outline,
    /// Whether both have expired, or were erased.
    pub are_erased: bool,
}

impl Outlines {
    /// Lays out an approval that was read in full. It takes long for megabytes, so that happens off
    /// the threads that answer gateways.
    pub async fn of(approval: &Approval, lay_out: fn(&str) -> Outline) -> Self {
        let arguments = approval.arguments.0.clone();
        let extras = approval.extras.0.clone();
        let are_erased = approval.arguments_erased;
        let work = move || Self {
            are_erased,
            arguments: lay_out(arguments.get()),
            extras: lay_out(extras.get()),
        };
        let outlines = tokio::task::spawn_blocking(work).await;
        outlines.expect("laying out does not panic")
    }
}

/// What one reviewer may do about one approval.
#[derive(Default)]
pub struct Choices {
    pub may_approve: bool,
    pub may_deny: bool,
    /// Why they may not do both, although their role decides approvals.
    pub refusal: Option<String>,
}

impl Choices {
    pub fn of(ballot: Option<&Ballot>, voter: &Voter) -> Self {
        let not_admitted = ballot.and_then(|ballot| ballot.admit(voter).err());
        let may_deny = not_admitted.is_none();
        let refusal = not_admitted.or_else(|| ballot?.check_agreement(voter).err());
        Self {
            may_approve: refusal.is_none(),
            may_deny,
            refusal: refusal.map(|error| error.to_string()),
        }
    }
}

/// The brief outlines that were shown last. A queue is read again every few seconds, and what its
/// calls would send never changes.
pub struct KeptOutlines(Mutex<LruCache<Uuid, Arc<Outlines>>>);

impl Default for KeptOutlines {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_KEPT_OUTLINES)))
    }
}

impl Service {
    /// Limits a filter to what the actor may see, which may be in several workspaces.
    async fn limit_to_own(&self, filter: &mut Filter) -> Result<()> {
        if filter.workspace_id.is_some() || !self.actor.spans_workspaces() {
            filter.workspace_id = self.scope(filter.workspace_id.take()).await?;
        }
        filter.within = self.actor.workspace_ids();
        Ok(())
    }

    /// A workspace role does not see the approvals of a deleted workspace that had the same id.
    fn unless_of_predecessor(&self, approval: Approval) -> Result<Approval> {
        if approval.is_of_predecessor && !self.actor.may(Need::Platform) {
            let id = approval.subject.id;
            return Err(Error::NotFound(format!("there is no approval `{id}`")));
        }
        Ok(approval)
    }

    pub async fn approvals(&self, mut filter: Filter, paging: &Paging) -> Result<List<Approval>> {
        self.limit_to_own(&mut filter).await?;
        if filter.status != Some(Status::Pending) {
            self.catch_up(filter.workspace_id.as_deref()).await?;
        }
        self.store().approvals(filter, paging).await
    }

    pub async fn approval(&self, workspace_id: Option<String>, id: &str) -> Result<Approval> {
        let workspace_id = self.scope(workspace_id).await?;
        let read = || self.store().approval(workspace_id.as_deref(), id);
        let approval = self.unless_of_predecessor(read().await?)?;
        // Only the outcome of a call that was sent comes from the projections.
        if approval.claimed_at.is_none() {
            return Ok(approval);
        }
        self.catch_up(Some(&approval.subject.workspace_id)).await?;
        read().await
    }

    /// Reads an approval as a list has it, without long arguments.
    pub async fn approval_in_brief(&self, id: &str) -> Result<Approval> {
        let own = self.actor.own_workspace()?;
        self.unless_of_predecessor(self.store().approval_in_brief(own, id).await?)
    }

    /// Counts the pending approvals in each of the actor's workspaces that has any.
    pub async fn count_pending_approvals(&self) -> Result<HashMap<String, i64>> {
        let within = self.actor.workspace_ids();
        self.store().count_pending_approvals(within).await
    }

    /// Says which decisions on an approval are open to the actor.
    pub async fn choices(&self, approval: &Approval) -> Result<Choices> {
        if !self.actor.may(Need::Decide) {
            return Ok(Choices::default());
        }
        let ballot = self.store().ballot(approval).await?;
        Ok(Choices::of(ballot.as_ref(), &self.actor.as_voter()))
    }

    /// Lays out as much of a call as fits on its card.
    pub async fn brief_outlines(&self, approval: &Approval) -> Result<Arc<Outlines>> {
        let id = approval.subject.id;
        let kept = self.app.kept_outlines.0.lock().get(&id).cloned();
        if let Some(outlines) = kept
            && !approval.arguments_erased
        {
            return Ok(outlines);
        }
        let in_full = self.approval(None, &id.to_string()).await?;
        let outlines = Arc::new(Outlines::of(&in_full, Outline::brief).await);
        self.app.kept_outlines.0.lock().insert(id, outlines.clone());
        Ok(outlines)
    }

    /// Streams every approval that matches, with its arguments in full.
    pub async fn export_approvals(
        self,
        mut filter: Filter,
    ) -> Result<BoxStream<'static, Result<Approval>>> {
        self.limit_to_own(&mut filter).await?;
        Ok(Box::pin(async_stream::try_stream! {
            let mut paging = Paging::default();
            loop {
                let page = self.store().approvals(filter.clone(), &paging).await?;
                for brief in page.items {
                    yield self.store().approval(None, &brief.subject.id.to_string()).await?;
                }
                paging.cursor = page.next_cursor;
                if paging.cursor.is_none() {
                    break;
                }
            }
        }))
    }

    pub async fn decide(
        &self,
        workspace_id: Option<String>,
        id: &str,
        approve: bool,
        reason: Option<&str>,
    ) -> Result<Approval> {
        self.actor.require(Need::Decide)?;
        let workspace_id = self.scope(workspace_id).await?;
        let channel = if self.is_in_console() {
            Channel::Console
        } else {
            Channel::Api
        };
        let decision = Decision {
            approve,
            actor: &self.actor.name,
            voter: Some(self.actor.as_voter()),
            channel,
            reason: remarks::reason(reason)?,
        };
        self.store()
            .decide(workspace_id.as_deref(), id, decision)
            .await
    }
}
