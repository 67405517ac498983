//! Hands out the renewals of upstreams' tokens, and stores what came of them.
//!
//! A renewal is leased to one replica, because a server that rotates refresh tokens ends the whole
//! grant when it is shown one twice.

use std::time::Duration;

use arrestor_rules::address::Reach;
use arrestor_rules::audit::kind;
use arrestor_rules::settings::Overrides;
use arrestor_rules::upstream_auth::{AuthSpec, AuthType};
use arrestor_wire::RefusedToken;
use sqlx::types::Json;
use uuid::Uuid;

use super::change::Change;
use super::credentials::{Credentials, Kind};
use super::settings::install_settings_from;
use super::upstream_auth::{State, UpstreamId, bind_upstream};
use super::{Store, indexable};
use crate::error::Result;
use crate::oauth::{Failure, Tokens};

/// A renewal makes two requests at most, of 10 s each.
const LEASE: Duration = Duration::from_secs(30);
/// After this many failures to get a first token, someone is told.
const FAILURES_BEFORE_ALARM: i32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_mins(1);

/// A renewal that this replica has leased.
#[derive(sqlx::FromRow)]
pub struct Renewal {
    #[sqlx(flatten)]
    pub upstream: UpstreamId,
    pub lease: Uuid,
    sealed_upstream: Vec<u8>,
    sealed_tokens: Option<Vec<u8>>,
    confined: bool,
    #[sqlx(json)]
    install_settings: Overrides,
}

/// All that a renewal needs, unsealed.
pub struct Renewable {
    pub url: String,
    /// `None` if a replica of an older release has saved the upstream, and so dropped its `auth`.
    pub auth: Option<AuthSpec>,
    pub tokens: Option<Tokens>,
    pub reach: Reach,
}

/// A connection as a renewal finds it when it ends.
#[derive(sqlx::FromRow)]
struct Leased {
    auth: Json<AuthSpec>,
    state: State,
    failures: i32,
    has_had_token: bool,
    /// `None` if it has no token, or one without a stated end.
    has_expired: Option<bool>,
}

impl Store {
    /// Leases up to `limit` renewals that are due. `running` are this replica's own leases. With
    /// `takes_over`, it also takes those whose lease has lapsed.
    pub async fn lease_renewals(
        &self,
        running: &[Uuid],
        limit: usize,
        takes_over: bool,
    ) -> Result<Vec<Renewal>> {
        let _permit = self.database.routine_permits.acquire().await;
        let update = sqlx::query_as(
            "UPDATE upstream_connections own SET lease = gen_random_uuid(), leased_until = now() + $3
             FROM upstreams
             WHERE (own.workspace_id, own.plane, own.id) =
                     (upstreams.workspace_id, upstreams.plane, upstreams.id)
                 AND (own.workspace_id, own.plane, own.id) IN (
                     SELECT workspace_id, plane, id FROM upstream_connections
                     WHERE renew_at <= now()
                         AND (lease IS NULL OR ($4 AND leased_until < now() AND lease <> ALL ($1)))
                         AND workspace_id NOT IN (SELECT id FROM workspaces WHERE disabled)
                     ORDER BY renew_at LIMIT $2 FOR UPDATE SKIP LOCKED)
             RETURNING own.workspace_id, own.plane, own.id, lease,
                 upstreams.sealed_credentials AS sealed_upstream, own.sealed_credentials AS sealed_tokens,
                 CASE WHEN auth ->> 'type' = 'oauth' THEN upstreams.confined ELSE own.confined END
                     AS confined,
                 (SELECT settings FROM deployment) AS install_settings",
        );
        let update = update
            .bind(running)
            .bind(limit as i64)
            .bind(LEASE)
            .bind(takes_over);
        Ok(update.fetch_all(&self.database.urgent).await?)
    }

    pub fn open_renewal(&self, renewal: &Renewal) -> Result<Renewable> {
        let upstream = &renewal.upstream;
        let stored: Credentials =
            self.open_credentials(upstream.owner(Kind::Upstream), &renewal.sealed_upstream)?;
        let mut tokens = None;
        if let Some(sealed) = &renewal.sealed_tokens {
            tokens = Some(self.open_credentials(upstream.owner(Kind::Connection), sealed)?);
        }
        Ok(Renewable {
            url: stored.url,
            auth: stored.auth,
            tokens,
            reach: install_settings_from(&renewal.install_settings)?.reach(renewal.confined),
        })
    }

    /// Stores what came of a renewal, unless its connection has been changed or ended meanwhile.
    pub async fn end_renewal(
        &self,
        renewal: &Renewal,
        outcome: &std::result::Result<Tokens, Failure>,
    ) -> Result<()> {
        let upstream = &renewal.upstream;
        // New tokens wait for no chain's lock. If their lease lapsed meanwhile, they would be lost.
        let mut change = match outcome {
            Ok(_) => self.begin_unchained().await?,
            Err(_) => self.begin_routine_in(&[&upstream.workspace_id]).await?,
        };
        // A token that has served for a while shows that the upstream does not refuse them all.
        let update = sqlx::query_as(
            "UPDATE upstream_connections
             SET refusals = CASE WHEN renewed_at < now() - interval '10 minutes' THEN 0 ELSE refusals END
             WHERE lease = $1 RETURNING auth, state, failures, connected_at IS NOT NULL AS has_had_token,
                 expires_at <= now() AS has_expired",
        );
        let found = update.bind(renewal.lease).fetch_optional(&mut *change.sql);
        let Some(leased): Option<Leased> = found.await? else {
            return Ok(());
        };
        match outcome {
            Ok(tokens) => change.write_tokens(upstream, tokens).await?,
            Err(failure) => change.write_failure(upstream, &leased, failure).await?,
        }
        change.commit().await?;

        // A corrected secret starts a new connection, whose first token must close the old alarm.
        let is_news = leased.state == State::NeedsAttention || !leased.has_had_token;
        if outcome.is_ok() && is_news {
            let mut change = self.begin_in(&[&upstream.workspace_id]).await?;
            change.record(&upstream.event(kind::UPSTREAM_CONNECTED, None));
            change.commit().await?;
        }
        Ok(())
    }

    /// Brings a renewal forward. Each token in a row that is refused doubles the least time between
    /// two, so that an upstream which refuses them all does not use up a quota.
    pub async fn note_refused_token(&self, report: &RefusedToken) -> Result<()> {
        let update = sqlx::query(
            "UPDATE upstream_connections SET refusals = least(refusals + 1, 8), token_digest = NULL,
                 renew_at = least(renew_at, renewed_at + 2 ^ refusals * interval '1 second')
             WHERE workspace_id = $1 AND plane = $2 AND id = $3 AND token_digest = $4
                 AND state = 'connected' AND lease IS NULL",
        );
        update
            .bind(&report.workspace_id)
            .bind(&report.plane)
            .bind(&report.upstream_id)
            .bind(&report.token_digest)
            .execute(&self.database.urgent)
            .await?;
        self.token_refused.notify_one();
        Ok(())
    }
}

impl Change<'_> {
    async fn write_failure(
        &mut self,
        upstream: &UpstreamId,
        leased: &Leased,
        failure: &Failure,
    ) -> Result<()> {
        let is_refusal = matches!(failure, Failure::Refused(_));
        let has_no_good_token = leased
            .has_expired
            .unwrap_or(leased.failures >= FAILURES_BEFORE_ALARM);
        let state = if is_refusal || has_no_good_token || leased.state == State::NeedsAttention {
            State::NeedsAttention
        } else {
            State::Retrying
        };
        // A client may be enabled again at its server, but a refresh token that has ended stays so.
        let mut pause = Some(LONGEST_PAUSE.min(Duration::from_secs(1 << leased.failures.min(10))));
        if is_refusal && leased.auth.kind == AuthType::OAuth {
            pause = None;
        }

        let problem = failure.to_string();
        let update = sqlx::query(
            "UPDATE upstream_connections SET state = $4, problem = $5, renew_at = now() + $6,
                 failures = failures + 1, lease = NULL, leased_until = NULL
             WHERE workspace_id = $1 AND plane = $2 AND id = $3",
        );
        bind_upstream!(update, upstream)
            .bind(state)
            .bind(indexable(&problem))
            .bind(pause)
            .execute(&mut *self.sql)
            .await?;
        if state == leased.state {
            return Ok(());
        }

        tracing::warn!(
            workspace = upstream.workspace_id,
            upstream = upstream.id,
            "cannot renew an access token: {problem}"
        );
        self.reconfigures = true;
        if state == State::NeedsAttention {
            self.record(&upstream.event(kind::UPSTREAM_NEEDS_ATTENTION, Some(&problem)));
        }
        Ok(())
    }
}
