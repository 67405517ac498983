//! The votes on approvals that need named people, or several.
//!
//! Each vote is cast under its workspace's lock, so no two are counted at once.

use arrestor_rules::Time;
use arrestor_rules::audit::kind;
use arrestor_rules::person::Aliases;
use arrestor_rules::quorum::{Progress, Requirements, Voter};
use arrestor_rules::text::excerpt;
use arrestor_wire::OpenRequest;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::PgExecutor;
use sqlx::types::Json;
use uuid::Uuid;

use super::approvals::{Channel, Subject};
use super::change::Change;
use super::decisions::Decision;
use crate::error::{Error, Result};

/// One person's agreement.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Vote {
    pub by: String,
    pub at: Time,
    pub channel: Channel,
    pub reason: Option<String>,
}

/// Where the vote on one approval stands.
#[derive(sqlx::FromRow)]
pub struct Ballot {
    #[sqlx(json)]
    progress: Vec<Progress>,
    #[sqlx(json)]
    caller_aliases: Aliases,
    /// The name and the particulars of each who has agreed.
    #[sqlx(json)]
    votes: Vec<(String, Voter)>,
}

/// The refusal of a second vote by someone who has voted under this name.
pub fn has_agreed(name: &str) -> Error {
    Error::Conflict(format!(
        "you have agreed already, as {name}, and each person counts once"
    ))
}

fn read_sent<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|why| Error::Invalid(why.to_string()))
}

/// Whether an approval has asked for at least these requirements, as a gateway has sent them.
pub(super) async fn has_asked_for(
    sql: impl PgExecutor<'_>,
    approval_id: Uuid,
    requirements: &str,
) -> Result<bool> {
    if requirements.is_empty() {
        return Ok(true);
    }
    let wanted: Requirements = read_sent(requirements)?;
    let ballot = Ballot::read(sql, approval_id).await?;
    Ok(ballot.is_some_and(|ballot| ballot.requirements().cover(&wanted)))
}

impl Ballot {
    /// Returns `None` for an approval that any one reviewer decides.
    pub(super) async fn read(sql: impl PgExecutor<'_>, approval_id: Uuid) -> Result<Option<Self>> {
        let query = sqlx::query_as(
            "SELECT progress, caller_aliases,
                 (SELECT coalesce(jsonb_agg(jsonb_build_array(name, voter) ORDER BY voted_at), '[]')
                  FROM approval_votes WHERE approval_id = $1) AS votes
             FROM approval_quorums WHERE approval_id = $1",
        );
        Ok(query.bind(approval_id).fetch_optional(sql).await?)
    }

    fn requirements(&self) -> Requirements {
        let all = self.progress.iter().map(|it| it.requirement.clone());
        all.collect()
    }

    pub fn is_met(&self) -> bool {
        Progress::missing_in(&self.progress) == 0
    }

    pub fn voters(&self) -> Vec<&str> {
        self.votes.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// Refuses someone who may neither approve nor deny.
    pub fn admit(&self, voter: &Voter) -> Result<()> {
        let requirements = self.requirements();
        if requirements.admit(voter) {
            return Ok(());
        }
        let approvers = requirements.approvers().join(", ");
        Err(Error::Forbidden(if approvers.is_empty() {
            "this call needs people's votes, so sign in as a user; \
             a token counts only where the rule's `approvers` names it"
                .into()
        } else {
            format!(
                "only its approvers may decide on this call: {}",
                excerpt(&approvers)
            )
        }))
    }

    /// Refuses the agreement of the caller, and of someone who has agreed already.
    pub fn check_agreement(&self, voter: &Voter) -> Result<()> {
        if voter.aliases.is_same_person(&self.caller_aliases) {
            return Err(Error::Forbidden(
                "this call is your own, so someone else must approve it".into(),
            ));
        }
        for (name, earlier) in &self.votes {
            if earlier.aliases.is_same_person(&voter.aliases) {
                return Err(has_agreed(name));
            }
        }
        Ok(())
    }
}

impl Change<'_> {
    /// Stores who must agree to a new approval, and returns that.
    pub(super) async fn open_ballot(
        &mut self,
        approval_id: Uuid,
        request: &OpenRequest,
    ) -> Result<Vec<Progress>> {
        let requirements: Requirements = read_sent(&request.requirements)?;
        let caller_aliases: Aliases = read_sent(&request.caller_aliases)?;
        let progress = requirements.progress(&[], &caller_aliases);
        sqlx::query("INSERT INTO approval_quorums VALUES ($1, $2, $3)")
            .bind(approval_id)
            .bind(Json(&progress))
            .bind(Json(caller_aliases))
            .execute(&mut *self.sql)
            .await?;
        Ok(progress)
    }

    /// Adds an agreement to the ballot of a pending approval, and puts it on record.
    pub(super) async fn cast_vote(
        &mut self,
        ballot: &mut Ballot,
        subject: &Subject,
        decision: &Decision<'_>,
        voter: &Voter,
    ) -> Result<()> {
        ballot.check_agreement(voter)?;
        let requirements = ballot.requirements();
        let mut voter = voter.clone();
        // A person may be in hundreds of groups that have nothing to do with this call.
        let approvers = requirements.approvers();
        voter.counts_as.retain(|it| approvers.contains(&&**it));

        ballot.votes.push((decision.actor.into(), voter.clone()));
        let voters = Vec::from_iter(ballot.votes.iter().map(|(_, voter)| voter.clone()));
        ballot.progress = requirements.progress(&voters, &ballot.caller_aliases);
        sqlx::query(
            "WITH vote AS (INSERT INTO approval_votes VALUES ($1, $2, $3, $4, $5))
             UPDATE approval_quorums SET progress = $6, is_met = $7 WHERE approval_id = $1",
        )
        .bind(subject.id)
        .bind(decision.actor)
        .bind(Json(&voter))
        .bind(decision.channel)
        .bind(decision.reason)
        .bind(Json(&ballot.progress))
        .bind(ballot.is_met())
        .execute(&mut *self.sql)
        .await?;

        let data = json!({
            "channel": decision.channel,
            "reason": decision.reason,
            "countsAs": voter.counts_as,
            "missing": Progress::missing_in(&ballot.progress),
        });
        self.record(&subject.event(kind::APPROVAL_VOTED, data).by(decision.actor));
        Ok(())
    }
}
