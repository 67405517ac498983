//! Approvals as reviewers see them, and how a timeout or a stop ends one.

use arrestor_rules::Time;
use arrestor_rules::approval::MIN_DECISION_LIFETIME;
use arrestor_rules::audit::kind::Step;
use arrestor_rules::audit::{Event, kind};
use arrestor_rules::call::Plane;
use arrestor_rules::call::SessionId;
use arrestor_rules::digest::Digest;
use arrestor_rules::quorum::{Progress, Requirement};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use super::calls::Outcome;
use super::change::{Change, event};
use super::votes::Vote;
use super::{Store, bind_columns};
use crate::error::Result;
use crate::parameters::Choice;

/// How many workspaces store their timeouts at once. The number is low, so that timeouts in many
/// workspaces do not queue ahead of new approvals.
const CONCURRENT_EXPIRIES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, sqlx::Type, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Status {
    Pending,
    Approved,
    Denied,
    TimedOut,
    Voided,
}

impl Choice for Status {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![
            ("pending", Self::Pending),
            ("approved", Self::Approved),
            ("denied", Self::Denied),
            ("timed_out", Self::TimedOut),
            ("voided", Self::Voided),
        ]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, sqlx::Type, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum VoidedBy {
    SessionKilled,
    KeyRevoked,
    WorkspaceDisabled,
    DatabaseRestored,
    KeyPaused,
    RuleChanged,
}

/// How an outcome came about.
#[derive(Clone, Copy, Serialize, Deserialize, sqlx::Type, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Channel {
    Api,
    Console,
    Link,
    Timeout,
    /// A kill, a pause, a revocation, a changed rule or a restore voided the approval.
    Containment,
}

/// Which of a workspace's approvals to void.
pub enum Void<'a> {
    Session(&'a SessionId),
    Key(Digest),
    PausedKey(&'a str),
    /// Those of every caller whose tokens come from the issuer with this id.
    Issuer(&'a str),
    /// Those that ask for other votes than these, which are all that the rules now have.
    OtherThan(&'a [Requirement]),
    Workspace,
    Restore,
}

impl Void<'_> {
    /// The cause for programs, and the reason for people.
    fn cause(&self) -> (VoidedBy, &'static str) {
        match self {
            Self::Session(_) => (VoidedBy::SessionKilled, "the session was killed"),
            Self::Key(_) => (VoidedBy::KeyRevoked, "the key was revoked"),
            Self::PausedKey(_) => (VoidedBy::KeyPaused, "the key was paused"),
            Self::Issuer(_) => (VoidedBy::KeyRevoked, "the caller's issuer was removed"),
            Self::OtherThan(_) => (
                VoidedBy::RuleChanged,
                "its rule's approvers or quorum changed",
            ),
            Self::Workspace => (VoidedBy::WorkspaceDisabled, "the workspace was disabled"),
            Self::Restore => (VoidedBy::DatabaseRestored, "the database was restored"),
        }
    }
}

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Approval {
    #[serde(flatten)]
    #[sqlx(flatten)]
    pub subject: Subject,
    pub status: Status,
    #[sqlx(try_from = "String")]
    pub arguments: Arguments,
    pub arguments_bytes: i32,
    /// Whether the arguments and the extras have expired, or were erased.
    pub arguments_erased: bool,
    /// What the call sends beside its arguments, such as `params._meta`. Null if there is nothing.
    #[sqlx(try_from = "String")]
    pub extras: Arguments,
    pub requested_at: Time,
    /// Who must agree, and who still has to. It is empty if any one reviewer decides.
    #[sqlx(json)]
    pub requirements: Vec<Progress>,
    /// Who has agreed toward those requirements.
    #[sqlx(json)]
    pub votes: Vec<Vote>,
    pub decided_at: Option<Time>,
    pub decided_by: Option<String>,
    pub channel: Option<Channel>,
    pub reason: Option<String>,
    pub voided_by: Option<VoidedBy>,
    /// Who voided it. If it was granted before, the fields above still name that decision.
    #[sqlx(json(nullable))]
    pub voiding: Option<Voiding>,
    pub claimed_at: Option<Time>,
    /// Until when the call may still be sent, if it is released and its agent has not taken that up.
    pub claimable_until: Option<Time>,
    /// The call that was sent under this approval, once it is on record.
    pub call_id: Option<Uuid>,
    /// How that call has ended.
    pub outcome: Option<Outcome>,
    /// Whether it is of a deleted workspace whose id a later one has.
    #[serde(skip)]
    pub is_of_predecessor: bool,
}

impl Approval {
    /// Says how it has ended, to someone who came too late to decide it.
    pub(super) fn describe_ending(&self) -> String {
        let by = self.decided_by.as_deref().unwrap_or_default();
        let ending = match (&self.voiding, self.status) {
            (Some(voiding), _) => format!("is void, because {}", voiding.reason),
            (None, Status::Voided) => "is void: see its `voidedBy`".into(),
            (None, Status::Approved) => format!("was already approved by {by}"),
            (None, Status::Denied) => format!("was already denied by {by}"),
            (None, Status::Pending | Status::TimedOut) => format!(
                "has timed out, and the default action is to {} it",
                self.subject.default_action
            ),
        };
        let Subject {
            tool, server_id, ..
        } = &self.subject;
        format!("the call to `{tool}` on `{server_id}` {ending}")
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Voiding {
    pub by: String,
    pub reason: String,
    pub at: Time,
}

/// The agent's own bytes, so that a reviewer sees even a 20-digit number as it will be sent.
#[derive(Serialize, JsonSchema)]
pub struct Arguments(pub Box<RawValue>);

impl TryFrom<String> for Arguments {
    type Error = serde_json::Error;

    fn try_from(json: String) -> serde_json::Result<Self> {
        RawValue::from_string(json).map(Self)
    }
}

/// What an approval is for. Every event about it says this much.
#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    pub id: Uuid,
    pub workspace_id: String,
    pub session_id: Option<String>,
    pub key_name: String,
    #[sqlx(try_from = "String")]
    pub plane: Plane,
    pub server_id: String,
    pub tool: String,
    #[sqlx(try_from = "[u8; 32]")]
    pub arguments_digest: Digest,
    pub rule: String,
    #[sqlx(try_from = "Uuid")]
    #[schemars(with = "String")]
    pub trace_id: uuid::fmt::Simple,
    pub expires_at: Time,
    pub default_action: String,
    /// From the request to its outcome.
    pub waited_ms: Option<i64>,
}

/// Appends the clause that returns a `Subject`.
macro_rules! returning_subject {
    ($statement:literal) => {
        concat!(
            $statement,
            " RETURNING id, workspace_id, session_id, key_name, plane, server_id, tool, \
                 arguments_digest, rule,
                  trace_id, expires_at, default_action, waited_ms"
        )
    };
}
pub(super) use returning_subject;

impl Subject {
    /// Builds the audit event that says how the approval ended.
    pub(super) fn outcome_event<'a>(
        &'a self,
        kind: Step,
        actor: &'a str,
        channel: Channel,
        mut data: Value,
    ) -> Event<'a, Value> {
        data["channel"] = json!(channel);
        data["waitedMs"] = json!(self.waited_ms);
        self.event(kind, data).by(actor)
    }

    /// Builds an audit event about the approval, adding the subject's fields to `data`.
    pub fn event<'a>(&'a self, kind: Step, mut data: Value) -> Event<'a, Value> {
        data["approvalId"] = json!(self.id);
        data["plane"] = json!(self.plane);
        data["serverId"] = json!(self.server_id);
        data["toolName"] = json!(self.tool);
        data["argumentsDigest"] = json!(self.arguments_digest);
        data["rule"] = json!(self.rule);
        data["expiresAt"] = json!(self.expires_at);
        data["defaultAction"] = json!(self.default_action);
        Event {
            key_name: Some((&self.key_name).into()),
            trace_id: Some(self.trace_id),
            ..event(kind.on(self.plane), &self.workspace_id, data)
                .in_session(self.session_id.as_deref())
        }
    }
}

impl Store {
    pub async fn expire_approvals(&self) -> Result<()> {
        self.expire_due(None).await
    }

    /// Stores the timeouts that are due: all of them, or those in the workspaces where one of
    /// `only` is due.
    ///
    /// Each workspace has its own transaction, so that one whose lock is taken holds up no other.
    pub(super) async fn expire_due(&self, only: Option<&[Uuid]>) -> Result<()> {
        let workspace_ids: Vec<String> = sqlx::query_scalar(
            "SELECT DISTINCT workspace_id FROM approvals
             WHERE status = 'pending' AND expires_at <= now() \
                 AND ($1::uuid[] IS NULL OR id = ANY ($1))",
        )
        .bind(only)
        .fetch_all(&self.database.urgent)
        .await?;

        let expiries = stream::iter(workspace_ids).map(|workspace_id| self.expire_in(workspace_id));
        let outcomes: Vec<Result<()>> = expiries
            .buffer_unordered(CONCURRENT_EXPIRIES)
            .collect()
            .await;
        outcomes.into_iter().collect()
    }

    async fn expire_in(&self, workspace_id: String) -> Result<()> {
        let mut change = self.begin_routine_in(&[&workspace_id]).await?;
        let actor = "default-action";
        let reason = "nobody decided in time";
        let expired: Vec<Subject> = sqlx::query_as(returning_subject!(
            "UPDATE approvals SET status = 'timed_out', decided_at = expires_at, \
                 channel = 'timeout',
                 decided_by = $2, reason = $3,
                 claimable_until = CASE WHEN default_action = 'approve'
                     THEN expires_at + greatest(expires_at - requested_at, $4) END
             WHERE status = 'pending' AND expires_at <= now() AND workspace_id = $1"
        ))
        .bind(&workspace_id)
        .bind(actor)
        .bind(reason)
        .bind(MIN_DECISION_LIFETIME)
        .fetch_all(&mut *change.sql)
        .await?;

        for subject in expired {
            change.record(&subject.outcome_event(
                kind::APPROVAL_TIMEOUT,
                actor,
                Channel::Timeout,
                json!({ "reason": reason }),
            ));
        }
        change.commit().await.map(drop)
    }
}

impl Change<'_> {
    /// Ends open approvals and unused grants. A claim needs the same rows, so no claim commits
    /// after this.
    ///
    /// A grant keeps the name and the reason of whoever gave it.
    pub async fn void_approvals(
        &mut self,
        workspace_id: &str,
        void: Void<'_>,
        actor: &str,
    ) -> Result<()> {
        let (cause, reason) = void.cause();
        // A replica of the first release could read no list that held a cause which it does not know.
        let known_cause = match cause {
            VoidedBy::KeyPaused | VoidedBy::RuleChanged => VoidedBy::KeyRevoked,
            known => known,
        };
        let mut session_id = None;
        let mut key = None;
        let mut key_name = None;
        let mut issuer_id = None;
        let mut requirements = None;
        match void {
            Void::Session(id) => session_id = Some(id.as_str()),
            Void::Key(digest) => key = Some(digest.0),
            Void::PausedKey(name) => key_name = Some(name),
            Void::Issuer(id) => issuer_id = Some(id),
            Void::OtherThan(current) => requirements = Some(json!(current)),
            Void::Workspace | Void::Restore => {}
        }

        let voided: Vec<Subject> = sqlx::query_as(returning_subject!(
            "UPDATE approvals SET status = 'voided', voided_by = $2, claimable_until = NULL,
                 decided_at = coalesce(decided_at, clock_timestamp()), \
                 decided_by = coalesce(decided_by, $5),
                 channel = coalesce(channel, 'containment'), reason = CASE \
                 WHEN status = 'pending' THEN $6 ELSE reason END
             WHERE (status = 'pending' OR claimable_until > now()) AND workspace_id = $1
                 AND ($3::text IS NULL OR session_id = $3) \
                 AND ($4::bytea IS NULL OR key_digest = $4)
                 AND ($7::text IS NULL OR key_name = $7) \
                 AND ($8::text IS NULL OR starts_with(key_name, $8 || ':'))
                 AND ($9::jsonb IS NULL OR EXISTS (
                     SELECT FROM approval_quorums, jsonb_array_elements(progress) asked
                     WHERE approval_id = id AND asked - 'missing' - 'waitingFor'
                         NOT IN (SELECT jsonb_array_elements($9))))"
        ))
        .bind(workspace_id)
        .bind(known_cause)
        .bind(session_id)
        .bind(key)
        .bind(actor)
        .bind(reason)
        .bind(key_name)
        .bind(issuer_id)
        .bind(requirements)
        .fetch_all(&mut *self.sql)
        .await?;
        if voided.is_empty() {
            return Ok(());
        }

        let insert = sqlx::query(
            "INSERT INTO approval_voidings (approval_id, actor, reason, voided_at, cause)
             SELECT unnest($1::uuid[]), $2, $3, clock_timestamp(), $4 ON CONFLICT DO NOTHING",
        );
        bind_columns!(insert, voided, id)
            .bind(actor)
            .bind(reason)
            .bind(cause)
            .execute(&mut *self.sql)
            .await?;

        for subject in voided {
            let data = json!({ "voidedBy": cause, "reason": reason });
            self.record(&subject.outcome_event(
                kind::APPROVAL_DENIED,
                actor,
                Channel::Containment,
                data,
            ));
        }
        Ok(())
    }
}
