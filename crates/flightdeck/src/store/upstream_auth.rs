//! The connections to upstreams that take tokens: their state, and how an admin makes and ends one.

use std::time::Duration;

use arrestor_rules::Time;
use arrestor_rules::address::Reach;
use arrestor_rules::audit::{Event, kind};
use arrestor_rules::call::Plane;
use arrestor_rules::configuration::AccessToken;
use arrestor_rules::digest::Digest;
use arrestor_rules::upstream_auth::{AuthSpec, AuthType};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::change::{Change, event, with_reason};
use super::credentials::{Credentials, Kind, Owner};
use super::{Store, Versions};
use crate::error::{Error, Result};
use crate::oauth::{ConnectAttempt, Tokens};

const ATTEMPT_LIFETIME: Duration = Duration::from_mins(10);
const ATTEMPT_CONTEXT: &[u8] = b"attempt to connect";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, sqlx::Type, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
#[schemars(rename = "ConnectionState")]
pub enum State {
    /// An admin has yet to connect it.
    NotConnected,
    /// Its first token is being fetched.
    Connecting,
    Connected,
    /// A renewal has failed, and is being tried again.
    Retrying,
    NeedsAttention,
}

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Connection {
    #[serde(skip)]
    #[sqlx(flatten)]
    pub upstream: UpstreamId,
    pub state: State,
    pub problem: Option<String>,
    /// When its access token expires.
    pub expires_at: Option<Time>,
    pub connected_by: Option<String>,
    pub connected_at: Option<Time>,
}

#[derive(Clone, Serialize, Deserialize, sqlx::FromRow)]
pub struct UpstreamId {
    pub workspace_id: String,
    #[sqlx(try_from = "String")]
    pub plane: Plane,
    pub id: String,
}

/// An MCP server as it is stored, for connecting it.
pub struct Connectable {
    pub url: String,
    pub auth: AuthSpec,
    pub reach: Reach,
    /// The authorization server that it was first connected to.
    pub issuer: Option<String>,
}

/// A URL's query may be a secret, and is no part of what a token is for.
pub fn without_query(url: &str) -> &str {
    url.split(['?', '#']).next().unwrap_or_default()
}

/// Binds an upstream's workspace, plane and id as `$1`, `$2` and `$3`.
macro_rules! bind_upstream {
    ($query:expr, $upstream:expr) => {
        $query
            .bind(&$upstream.workspace_id)
            .bind($upstream.plane.name())
            .bind(&$upstream.id)
    };
}
pub(super) use bind_upstream;

impl UpstreamId {
    pub(super) fn owner(&self, kind: fn(Plane) -> Kind) -> Owner<'_> {
        Owner(kind(self.plane), &self.workspace_id, &self.id)
    }

    pub(super) fn event<'a>(&'a self, kind: &'a str, reason: Option<&str>) -> Event<'a, Value> {
        let data = json!({ "plane": self.plane, "serverId": self.id });
        event(kind, &self.workspace_id, with_reason(data, reason))
    }

    fn takes_no_oauth(&self) -> Error {
        Error::Conflict(format!("`{}` has no `auth` of type oauth", self.id))
    }
}

impl Store {
    pub async fn connections(&self, workspace_id: &str) -> Result<Vec<Connection>> {
        let query = sqlx::query_as(
            "SELECT workspace_id, plane, id, state, problem, expires_at, connected_by, connected_at
             FROM upstream_connections WHERE workspace_id = $1",
        );
        let query = query.bind(workspace_id);
        Ok(query.fetch_all(&self.database.lookups).await?)
    }

    /// What gateways are told of an upstream's token. `url` is the upstream's.
    pub(super) fn access_token(
        &self,
        upstream: &UpstreamId,
        url: &str,
        state: Option<State>,
        sealed_tokens: Option<&[u8]>,
    ) -> AccessToken {
        let owner = upstream.owner(Kind::Connection);
        let tokens: Option<Tokens> =
            sealed_tokens.and_then(|sealed| self.open_credentials(owner, sealed).ok());
        let value = match tokens {
            Some(tokens) if tokens.upstream_url == without_query(url) => Some(tokens.access_token),
            _ => None,
        };
        let problem = match state {
            Some(State::Connecting | State::Connected) => None,
            Some(State::Retrying) => {
                Some("its access token could not be renewed, which is being retried")
            }
            Some(State::NeedsAttention) => Some(
                "its access token cannot be renewed, and an admin can see why under Connections in the console",
            ),
            Some(State::NotConnected) | None => {
                Some("an admin has yet to connect it in the console")
            }
        };
        AccessToken {
            value,
            problem: problem.map(Into::into),
        }
    }

    pub async fn connectable(&self, upstream: &UpstreamId) -> Result<Connectable> {
        let query = sqlx::query_as(
            "SELECT upstreams.sealed_credentials, upstreams.confined, issuer
             FROM upstreams LEFT JOIN upstream_connections USING (workspace_id, plane, id)
             WHERE workspace_id = $1 AND plane = $2 AND id = $3",
        );
        let found = bind_upstream!(query, upstream).fetch_optional(&self.database.lookups);
        let missing = || Error::not_in(&upstream.workspace_id, upstream.plane.noun(), &upstream.id);
        let (sealed, confined, issuer): (Vec<u8>, bool, _) = found.await?.ok_or_else(missing)?;

        let stored: Credentials = self.open_credentials(upstream.owner(Kind::Upstream), &sealed)?;
        let auth = stored.auth.filter(|auth| auth.kind == AuthType::OAuth);
        Ok(Connectable {
            auth: auth.ok_or_else(|| upstream.takes_no_oauth())?,
            url: stored.url,
            reach: self.install_settings().await?.reach(confined),
            issuer,
        })
    }

    /// Keeps an attempt to connect until its browser comes back. It replaces any earlier one.
    pub async fn keep_attempt(&self, state: &str, attempt: &ConnectAttempt) -> Result<()> {
        let plain = serde_json::to_vec(attempt).expect("it is text");
        let update = sqlx::query(
            "UPDATE upstream_connections
             SET attempt_digest = $4, sealed_attempt = $5, attempt_ends_at = now() + $6
             WHERE workspace_id = $1 AND plane = $2 AND id = $3",
        );
        let mut change = self.begin_unchained().await?;
        bind_upstream!(update, attempt.upstream)
            .bind(Digest::of(state).0)
            .bind(self.vault.seal(ATTEMPT_CONTEXT, &plain))
            .bind(ATTEMPT_LIFETIME)
            .execute(&mut *change.sql)
            .await?;
        change.commit().await.map(drop)
    }

    /// Finds the attempt that a callback belongs to, if it is still open.
    pub async fn attempt(&self, state: &str) -> Result<Option<ConnectAttempt>> {
        let query = sqlx::query_scalar(
            "SELECT sealed_attempt FROM upstream_connections
             WHERE attempt_digest = $1 AND attempt_ends_at > now()",
        );
        let query = query.bind(Digest::of(state).0);
        let sealed: Option<Vec<u8>> = query.fetch_optional(&self.database.lookups).await?;
        let plain = sealed.and_then(|sealed| self.vault.open(ATTEMPT_CONTEXT, &sealed).ok());
        Ok(plain.and_then(|plain| serde_json::from_slice(&plain).ok()))
    }

    /// Ends an attempt, and returns whether this was the one call that did.
    pub async fn use_up_attempt(&self, state: &str) -> Result<bool> {
        let update = sqlx::query(
            "UPDATE upstream_connections SET sealed_attempt = NULL, attempt_ends_at = NULL
             WHERE attempt_digest = $1 AND attempt_ends_at > now()",
        );
        let update = update.bind(Digest::of(state).0);
        Ok(update.execute(&self.database.urgent).await?.rows_affected() == 1)
    }

    /// Stores the tokens that an attempt has led to, unless its upstream has changed meanwhile.
    pub async fn connect(
        &self,
        state: &str,
        attempt: &ConnectAttempt,
        tokens: &Tokens,
    ) -> Result<Versions> {
        let upstream = &attempt.upstream;
        let mut change = self.begin_in(&[&upstream.workspace_id]).await?;
        let update = sqlx::query(
            "UPDATE upstream_connections SET issuer = $2, connected_by = $3, connected_at = now(),
                 attempt_digest = NULL, refusals = 0
             WHERE attempt_digest = $1",
        );
        let updated = update
            .bind(Digest::of(state).0)
            .bind(&attempt.issuer)
            .bind(&attempt.actor)
            .execute(&mut *change.sql)
            .await?;
        if updated.rows_affected() == 0 {
            return Err(Error::Conflict(format!(
                "`{}` was changed meanwhile, so connect it again",
                upstream.id
            )));
        }
        change.write_tokens(upstream, tokens).await?;
        change.record(
            &upstream
                .event(kind::UPSTREAM_CONNECTED, None)
                .by(&attempt.actor),
        );
        change.commit().await
    }

    /// Forgets an MCP server's tokens.
    pub async fn disconnect(
        &self,
        upstream: &UpstreamId,
        actor: &str,
        reason: Option<&str>,
    ) -> Result<Versions> {
        let mut change = self.begin_in(&[&upstream.workspace_id]).await?;
        let update = sqlx::query(
            "UPDATE upstream_connections SET state = 'not_connected', problem = NULL,
                 connected_by = NULL, connected_at = NULL, sealed_credentials = NULL,
                 token_digest = NULL, expires_at = NULL, renew_at = NULL, lease = NULL,
                 leased_until = NULL, attempt_digest = NULL, sealed_attempt = NULL
             WHERE workspace_id = $1 AND plane = $2 AND id = $3 AND auth ->> 'type' = 'oauth'",
        );
        let updated = bind_upstream!(update, upstream).execute(&mut *change.sql);
        if updated.await?.rows_affected() == 0 {
            return Err(upstream.takes_no_oauth());
        }
        change.record(
            &upstream
                .event(kind::UPSTREAM_DISCONNECTED, reason)
                .by(actor),
        );
        change.reconfigures = true;
        change.commit().await
    }
}

impl Change<'_> {
    /// Stores new tokens, ends any renewal's lease, and has gateways sent the access token.
    pub(super) async fn write_tokens(
        &mut self,
        upstream: &UpstreamId,
        tokens: &Tokens,
    ) -> Result<()> {
        let owner = upstream.owner(Kind::Connection);
        let update = sqlx::query(
            "UPDATE upstream_connections SET state = 'connected', problem = NULL, failures = 0,
                 sealed_credentials = $4, token_digest = $5, renewed_at = now(),
                 expires_at = now() + $6, renew_at = now() + $7, lease = NULL, leased_until = NULL,
                 connected_at = coalesce(connected_at, now())
             WHERE workspace_id = $1 AND plane = $2 AND id = $3",
        );
        bind_upstream!(update, upstream)
            .bind(self.store.seal_credentials(owner, tokens))
            .bind(Digest::of(&tokens.access_token).0)
            .bind(tokens.lifetime)
            .bind(tokens.renew_after())
            .execute(&mut *self.sql)
            .await?;
        self.reconfigures = true;
        Ok(())
    }
}
