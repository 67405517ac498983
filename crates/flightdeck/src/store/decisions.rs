//! Stores a reviewer's decision on an approval.

use arrestor_rules::approval::MIN_DECISION_LIFETIME;
use arrestor_rules::audit::kind;
use arrestor_rules::quorum::Voter;
use serde_json::json;

use super::Store;
use super::approval_lists::{IN_BRIEF, IN_FULL, listing};
use super::approvals::{Approval, Channel, Status, Subject, returning_subject};
use super::change::Change;
use super::votes::Ballot;
use crate::error::{Error, Result};

/// A reviewer's grant or denial.
pub struct Decision<'a> {
    pub approve: bool,
    pub actor: &'a str,
    /// `None` for whoever holds an anonymous link.
    pub voter: Option<Voter>,
    pub channel: Channel,
    pub reason: Option<&'a str>,
}

impl Store {
    /// Stores a decision, and returns the approval. That stays pending if it needs more votes.
    pub async fn decide(
        &self,
        workspace_id: Option<&str>,
        id: &str,
        decision: Decision<'_>,
    ) -> Result<Approval> {
        let read = || Self::read_approval(&self.database.urgent, IN_BRIEF, workspace_id, id);
        let approval = read().await?;
        // The refusal of a late decision would tell a later workspace what the call was.
        if approval.is_of_predecessor {
            return Err(Error::NotFound(format!("there is no approval `{id}`")));
        }
        let subject = approval.subject;

        let mut change = self.begin_in(&[&subject.workspace_id]).await?;
        let is_in_time = match Ballot::read(&mut *change.sql, subject.id).await? {
            Some(ballot) => change.decide_by_vote(ballot, &subject, &decision).await?,
            None => change.end_approval(&subject, &decision, &[]).await?,
        };
        if !is_in_time {
            drop(change);
            return Err(Error::Conflict(read().await?.describe_ending()));
        }

        let approval = listing(IN_FULL)
            .filter("id = ?", Some(subject.id))
            .first(&mut *change.sql)
            .await?;
        change.commit().await?;
        approval.ok_or_else(|| Error::Internal(format!("approval {id} has vanished")))
    }

    /// Returns the state of an approval's vote, if it needs one.
    pub async fn ballot(&self, approval: &Approval) -> Result<Option<Ballot>> {
        if approval.requirements.is_empty() {
            return Ok(None);
        }
        Ballot::read(&self.database.lookups, approval.subject.id).await
    }
}

/// Each of these returns `false` if the approval had ended already.
impl Change<'_> {
    async fn decide_by_vote(
        &mut self,
        mut ballot: Ballot,
        subject: &Subject,
        decision: &Decision<'_>,
    ) -> Result<bool> {
        let Some(voter) = &decision.voter else {
            return Err(Error::Forbidden(
                "this call needs the votes of people who are signed in".into(),
            ));
        };
        ballot.admit(voter)?;
        if !decision.approve {
            return self.end_approval(subject, decision, &[]).await;
        }

        let query = sqlx::query_scalar(
            "SELECT status = 'pending' AND expires_at > clock_timestamp() FROM approvals
             WHERE id = $1",
        );
        let is_pending: bool = query.bind(subject.id).fetch_one(&mut *self.sql).await?;
        if !is_pending {
            return Ok(false);
        }
        self.cast_vote(&mut ballot, subject, decision, voter)
            .await?;
        if !ballot.is_met() {
            return Ok(true);
        }
        self.end_approval(subject, decision, &ballot.voters()).await
    }

    /// One conditional UPDATE decides, so of two reviewers, or a reviewer and the clock, only one
    /// wins.
    async fn end_approval(
        &mut self,
        subject: &Subject,
        decision: &Decision<'_>,
        voters: &[&str],
    ) -> Result<bool> {
        let (status, kind) = if decision.approve {
            (Status::Approved, kind::APPROVAL_GRANTED)
        } else {
            (Status::Denied, kind::APPROVAL_DENIED)
        };
        let decided: Option<Subject> = sqlx::query_as(returning_subject!(
            "UPDATE approvals SET status = $2, decided_at = clock_timestamp(), decided_by = $3, \
                 reason = $4, channel = $5,
                 claimable_until = CASE WHEN $2 = 'approved'
                     THEN clock_timestamp() + greatest(expires_at - requested_at, $6) END,
                 unheard_until = CASE WHEN $2 = 'denied'
                     THEN clock_timestamp() + greatest(expires_at - requested_at, $6) END
             WHERE id = $1 AND status = 'pending' AND expires_at > clock_timestamp()"
        ))
        .bind(subject.id)
        .bind(status)
        .bind(decision.actor)
        .bind(decision.reason)
        .bind(decision.channel)
        .bind(MIN_DECISION_LIFETIME)
        .fetch_optional(&mut *self.sql)
        .await?;
        let Some(decided) = decided else {
            return Ok(false);
        };

        let mut data = json!({ "reason": decision.reason });
        if !voters.is_empty() {
            data["voters"] = json!(voters);
        }
        self.record(&decided.outcome_event(kind, decision.actor, decision.channel, data));
        Ok(true)
    }
}
