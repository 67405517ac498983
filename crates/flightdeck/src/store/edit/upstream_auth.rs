//! Brings an upstream's connection into line with a change of its `auth` or its URL.

use arrestor_rules::audit::kind;
use arrestor_rules::call::Plane;
use arrestor_rules::upstream_auth::AuthType;
use sqlx::types::Json;

use super::Edit;
use crate::error::Result;
use crate::store::credentials::Credentials;
use crate::store::upstream_auth::{State, UpstreamId, without_query};

impl Edit<'_> {
    /// Tokens are for one address and one client, so a change of either drops them.
    pub(super) async fn put_connection(
        &mut self,
        workspace_id: &str,
        plane: Plane,
        id: &str,
        stored: Option<&Credentials>,
        wanted: &Credentials,
    ) -> Result<()> {
        let stored_auth = stored.and_then(|stored| stored.auth.as_ref());
        let has_same_address =
            stored.is_some_and(|stored| without_query(&stored.url) == without_query(&wanted.url));
        if has_same_address && stored_auth == wanted.auth.as_ref() {
            return Ok(());
        }

        let gets_token_itself = wanted
            .auth
            .as_ref()
            .is_some_and(|it| it.kind == AuthType::ClientCredentials);
        if !gets_token_itself {
            self.record_disconnection(workspace_id, plane, id, "its `auth` or its URL was changed")
                .await?;
        }
        let delete = sqlx::query_as(
            "DELETE FROM upstream_connections WHERE workspace_id = $1 AND plane = $2 AND id = $3
             RETURNING confined, issuer",
        );
        let delete = delete.bind(workspace_id).bind(plane.name()).bind(id);
        let deleted: Option<(bool, Option<String>)> =
            delete.fetch_optional(&mut *self.change.sql).await?;
        let Some(auth) = &wanted.auth else {
            return Ok(());
        };

        let (mut confined, mut issuer) = deleted.unwrap_or((true, None));
        if let Some(url) = &auth.token_url
            && stored_auth.is_none_or(|stored| stored.token_url != auth.token_url)
        {
            confined = self.check_confinement(workspace_id, url).await?;
        }
        // A client's secret stays bound to the authorization server that it was first sent to.
        if stored_auth.is_none_or(|stored| stored.client_secret != auth.client_secret) {
            issuer = None;
        }

        let mut state = State::Connecting;
        if auth.kind == AuthType::OAuth {
            state = State::NotConnected;
            let note = format!("`{id}` serves no calls until an admin connects it in the console");
            self.add_note(workspace_id, &note);
        }
        sqlx::query(
            "INSERT INTO upstream_connections
                 (workspace_id, plane, id, auth, confined, issuer, state, renew_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, CASE WHEN $7 = 'connecting' THEN now() END)",
        )
        .bind(workspace_id)
        .bind(plane.name())
        .bind(id)
        .bind(Json(auth.without_secret()))
        .bind(confined)
        .bind(issuer)
        .bind(state)
        .execute(&mut *self.change.sql)
        .await?;
        Ok(())
    }

    /// Records that an upstream loses its connection, if it has one. That also closes its alarm.
    pub(super) async fn record_disconnection(
        &mut self,
        workspace_id: &str,
        plane: Plane,
        id: &str,
        reason: &str,
    ) -> Result<()> {
        let upstream = UpstreamId {
            workspace_id: workspace_id.into(),
            plane,
            id: id.into(),
        };
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM upstream_connections
                 WHERE workspace_id = $1 AND plane = $2 AND id = $3 AND state <> 'not_connected')",
        );
        let query = query.bind(workspace_id).bind(plane.name()).bind(id);
        let has_connection: bool = query.fetch_one(&mut *self.change.sql).await?;
        if has_connection {
            let event = upstream.event(kind::UPSTREAM_DISCONNECTED, Some(reason));
            self.change.record(&event.by(&self.actor.name));
        }
        Ok(())
    }
}
