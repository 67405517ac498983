//! Approvals as held calls see them: open, join, ask and claim.

use std::time::Duration;

use arrestor_rules::audit::kind;
use arrestor_wire::{ContinueRequest, Hold, HoldState, JoinRequest, OpenRequest};
use serde_json::json;
use sqlx::PgExecutor;
use tokio::time::timeout;
use uuid::Uuid;

use super::approvals::{Status, Subject, VoidedBy, returning_subject};
use super::votes::has_asked_for;
use super::{Store, indexable, parse_id};
use crate::error::{Error, Result};

/// The state of an approval, as it is for one call that waits or has waited on it.
#[derive(sqlx::FromRow)]
struct HoldRow {
    id: Uuid,
    call_id: Uuid,
    status: Status,
    voided_by: Option<VoidedBy>,
    /// Whether this call is the one that waits on the approval now.
    is_waiter: bool,
    is_cancelled: bool,
    /// Whether the approval was claimed, or can be claimed now.
    is_released: bool,
    expires_in_ms: i64,
    reason: Option<String>,
    /// What the call sends beside its arguments. Only a claim reads this.
    #[sqlx(default)]
    extras: Option<String>,
}

/// Puts the columns of a `HoldRow`, which need a `call_id`, between two halves of a statement.
macro_rules! with_hold_columns {
    ($before:literal, $after:literal) => {
        concat!(
            $before,
            " id, call_id, status, reason, is_cancelled, waiter = call_id AS is_waiter,
              coalesce((SELECT cause FROM approval_voidings WHERE approval_id = id), voided_by) \
                  AS voided_by,
              claimed_at IS NOT NULL OR coalesce(claimable_until > now(), false) AS is_released,
              greatest(0, extract(epoch FROM coalesce(claimable_until, expires_at) - now()) \
                  * 1000)::bigint AS expires_in_ms ",
            $after
        )
    };
}

impl From<VoidedBy> for HoldState {
    fn from(cause: VoidedBy) -> Self {
        match cause {
            VoidedBy::SessionKilled => Self::SessionKilled,
            VoidedBy::DatabaseRestored => Self::DatabaseRestored,
            VoidedBy::KeyPaused => Self::KeyPaused,
            VoidedBy::RuleChanged => Self::RuleChanged,
            VoidedBy::KeyRevoked => Self::KeyRevoked,
            VoidedBy::WorkspaceDisabled => Self::WorkspaceDisabled,
        }
    }
}

impl From<HoldRow> for Hold {
    fn from(row: HoldRow) -> Self {
        let state = match (row.voided_by, row.status) {
            (Some(cause), _) => cause.into(),
            (_, Status::Denied) => HoldState::Denied,
            _ if !row.is_waiter => HoldState::Superseded,
            _ if row.is_cancelled => HoldState::Cancelled,
            (_, Status::Pending) => HoldState::Pending,
            (_, Status::Approved) if row.is_released => HoldState::Granted,
            (_, Status::TimedOut) if row.is_released => HoldState::ReleasedOnTimeout,
            _ => HoldState::TimedOut,
        };
        Self {
            approval_id: row.id.to_string(),
            call_id: row.call_id.to_string(),
            state: state.into(),
            expires_in_ms: row.expires_in_ms as u64,
            reason: row.reason.unwrap_or_default(),
            extras: row.extras.unwrap_or_default(),
        }
    }
}

/// Makes this call the waiter of the live approval with the same binding, if there is one.
async fn join(
    sql: impl PgExecutor<'_>,
    call_id: Uuid,
    binding: &[u8],
    cancel_handle: Option<&[u8]>,
) -> Result<Option<Hold>> {
    let query = sqlx::query_as(with_hold_columns!(
        "UPDATE approvals SET waiter = call_id, cancel_handle = $3, is_cancelled = false
         FROM (SELECT $1::uuid AS call_id) call
         WHERE binding = $2 AND (status = 'pending' OR claimable_until > now() \
             OR unheard_until > now()) RETURNING",
        ""
    ));
    let row: Option<HoldRow> = query
        .bind(call_id)
        .bind(binding)
        .bind(cancel_handle)
        .fetch_optional(sql)
        .await?;
    Ok(row.map(Hold::from))
}

/// Reads the state of each approval, for the call at the same index.
async fn look_up(
    sql: impl PgExecutor<'_>,
    approval_ids: &[Uuid],
    call_ids: &[Uuid],
) -> Result<Vec<Hold>> {
    let query = sqlx::query_as(with_hold_columns!(
        "SELECT",
        "FROM unnest($1::uuid[], $2::uuid[]) AS asked (id, call_id) JOIN approvals USING (id)"
    ));
    let rows: Vec<HoldRow> = query
        .persistent(false)
        .bind(approval_ids)
        .bind(call_ids)
        .fetch_all(sql)
        .await?;
    Ok(rows.into_iter().map(Hold::from).collect())
}

/// Whether a call in this state may be sent.
fn is_release(state: HoldState) -> bool {
    matches!(state, HoldState::Granted | HoldState::ReleasedOnTimeout)
}

impl Store {
    pub async fn join_approval(&self, request: &JoinRequest) -> Result<Option<Hold>> {
        join(
            &self.database.urgent,
            parse_id(&request.call_id)?,
            &request.binding,
            request.cancel_handle.as_deref(),
        )
        .await
    }

    /// Opens an approval for a call, or joins one that is open. The approval takes its first call's
    /// id, so asking twice opens only one.
    pub async fn open_approval(&self, request: &OpenRequest) -> Result<Hold> {
        let call_id = parse_id(&request.call_id)?;
        let mut change = self.begin_routine_in(&[&request.workspace_id]).await?;
        let mut existing = look_up(&mut *change.sql, &[call_id], &[call_id]).await?;
        if let Some(hold) = existing.pop() {
            return Ok(hold);
        }

        let cancel_handle = request.cancel_handle.as_deref();
        let joined = join(&mut *change.sql, call_id, &request.binding, cancel_handle).await?;
        if let Some(hold) = joined {
            change.commit().await?;
            return Ok(hold);
        }

        // A kill or a pause holds the same lock, so it either shows here or will void this approval.
        let stopped: Option<VoidedBy> = sqlx::query_scalar(
            "SELECT CASE
                 WHEN NOT EXISTS (SELECT FROM api_keys WHERE digest = $2 AND revoked_at IS NULL)
                 AND NOT EXISTS (SELECT FROM issuers WHERE workspace_id = $1 AND id = $5) \
                 THEN 'key_revoked'
                 WHEN (SELECT disabled FROM workspaces WHERE id = $1) THEN 'workspace_disabled'
                 WHEN (SELECT ends_at > now() FROM pauses \
                 WHERE workspace_id = $1 AND name = $4) THEN 'key_paused'
                 WHEN (SELECT ends_at > now() FROM kills \
                 WHERE workspace_id = $1 AND session_id = $3) THEN 'session_killed'
             END",
        )
        .bind(&request.workspace_id)
        .bind(&request.key_digest)
        .bind(&request.session_id)
        .bind(&request.key_name)
        .bind(&request.issuer_id)
        .fetch_one(&mut *change.sql)
        .await?;
        let mut hold = Hold {
            approval_id: request.call_id.clone(),
            call_id: request.call_id.clone(),
            ..Hold::default()
        };
        if let Some(cause) = stopped {
            hold.set_state(cause.into());
            return Ok(hold);
        }

        let query = sqlx::query_scalar(
            "SELECT count(*) FROM approvals WHERE key_digest = $1 AND status = 'pending'",
        );
        let open_count: i64 = query
            .bind(&request.key_digest)
            .fetch_one(&mut *change.sql)
            .await?;
        if open_count >= request.max_open_per_key.into() {
            hold.set_state(HoldState::TooMany);
            return Ok(hold);
        }

        let default_action = if request.approve_on_timeout {
            "approve"
        } else {
            "deny"
        };
        // The session is listed from now on, so that it can be found and killed while its first
        // call waits.
        if let Some(session_id) = &request.session_id {
            sqlx::query("SELECT list_session($1, $2, ARRAY[$3], ARRAY[$4])")
                .bind(&request.workspace_id)
                .bind(session_id)
                .bind(&request.key_name)
                .bind(&request.plane)
                .execute(&mut *change.sql)
                .await?;
        }
        let subject: Subject = sqlx::query_as(returning_subject!(
            "INSERT INTO approvals (id, waiter, binding, workspace_id, key_name, key_digest, \
                 session_id, plane,
                 server_id, tool, arguments, arguments_digest, rule, trace_id, default_action, \
                 requested_at, expires_at,
                 cancel_handle)
             VALUES ($1, $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, \
                 statement_timestamp(),
                 statement_timestamp() + $15 * interval '1 second', $16)"
        ))
        .bind(call_id)
        .bind(&request.binding)
        .bind(&request.workspace_id)
        .bind(&request.key_name)
        .bind(&request.key_digest)
        .bind(&request.session_id)
        .bind(&request.plane)
        .bind(&request.target)
        .bind(indexable(&request.operation))
        .bind(&request.arguments)
        .bind(&request.arguments_digest)
        .bind(&request.rule)
        .bind(parse_id(&request.trace_id)?)
        .bind(default_action)
        .bind(i64::from(request.timeout_seconds))
        .bind(&request.cancel_handle)
        .fetch_one(&mut *change.sql)
        .await?;
        if !request.extras.is_empty() {
            let insert =
                sqlx::query("INSERT INTO approval_extras (approval_id, extras) VALUES ($1, $2)");
            insert
                .bind(call_id)
                .bind(&request.extras)
                .execute(&mut *change.sql)
                .await?;
        }
        let mut data = json!({});
        if !request.requirements.is_empty() {
            data["requirements"] = json!(change.open_ballot(call_id, request).await?);
        }
        change.record(&subject.event(kind::APPROVAL_REQUESTED, data));
        change.commit().await?;

        hold.set_state(HoldState::Pending);
        Ok(Hold {
            expires_in_ms: u64::from(request.timeout_seconds) * 1000,
            ..hold
        })
    }

    /// Returns those of the holds that no longer need to wait.
    pub async fn ended_holds(&self, asked: &[Hold]) -> Result<Vec<Hold>> {
        let mut approval_ids = Vec::new();
        let mut call_ids = Vec::new();
        for hold in asked {
            approval_ids.push(parse_id(&hold.approval_id)?);
            call_ids.push(parse_id(&hold.call_id)?);
        }

        // An expiry that cannot be stored now must not hold up the decisions that are.
        timeout(Duration::from_secs(1), self.expire_due(Some(&approval_ids)))
            .await
            .ok();
        let mut holds = look_up(&self.database.urgent, &approval_ids, &call_ids).await?;
        holds.retain(|hold| hold.state() != HoldState::Pending);
        Ok(holds)
    }

    pub async fn cancel_hold(&self, handle: &[u8]) -> Result<()> {
        let update = sqlx::query(
            "UPDATE approvals SET is_cancelled = true
             WHERE cancel_handle = $1 AND (status = 'pending' OR claimable_until IS NOT NULL)",
        );
        update.bind(handle).execute(&self.database.urgent).await?;
        Ok(())
    }

    /// Passes a claim on to the call's next round. Only the round that has the claim can pass it
    /// on, so each round is continued once.
    pub async fn continue_claim(&self, request: &ContinueRequest) -> Result<bool> {
        let approval_id = parse_id(&request.approval_id)?;
        if !has_asked_for(&self.database.urgent, approval_id, &request.requirements).await? {
            return Ok(false);
        }
        let update = sqlx::query(
            "UPDATE approvals SET waiter = $3 WHERE id = $1 AND claimed_at IS NOT NULL \
             AND waiter IN ($2, $3)",
        )
        .bind(approval_id)
        .bind(parse_id(&request.previous_call_id)?)
        .bind(parse_id(&request.call_id)?);
        Ok(update.execute(&self.database.urgent).await?.rows_affected() == 1)
    }

    /// Uses up an approval's decision. The result is a release only if this call has the claim. A
    /// denial is used up in the same way.
    pub async fn claim(&self, hold: &Hold) -> Result<Hold> {
        let approval_id = parse_id(&hold.approval_id)?;
        let call_id = parse_id(&hold.call_id)?;
        let claimed: Option<HoldRow> = sqlx::query_as(with_hold_columns!(
            "UPDATE approvals SET claimed_at = coalesce(claimed_at, now()), claimable_until = NULL
             FROM (SELECT $2::uuid AS call_id) call
             WHERE id = $1 AND waiter = call_id AND NOT is_cancelled
                 AND (claimable_until > clock_timestamp() OR claimed_at IS NOT NULL)
             RETURNING",
            ", (SELECT extras FROM approval_extras WHERE approval_id = $1) AS extras"
        ))
        .bind(approval_id)
        .bind(call_id)
        .fetch_optional(&self.database.urgent)
        .await?;
        if let Some(claimed) = claimed {
            return Ok(claimed.into());
        }

        let mark_heard = sqlx::query(
            "UPDATE approvals SET unheard_until = NULL WHERE id = $1 AND status = 'denied'",
        );
        mark_heard
            .bind(approval_id)
            .execute(&self.database.urgent)
            .await?;

        let mut holds = look_up(&self.database.urgent, &[approval_id], &[call_id]).await?;
        match holds.pop() {
            Some(hold) if !is_release(hold.state()) => Ok(hold),
            _ => Err(Error::Conflict(format!(
                "approval {approval_id} cannot be claimed"
            ))),
        }
    }
}
