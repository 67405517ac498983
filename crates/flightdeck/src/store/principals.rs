//! Users, admin tokens and signed-in browsers. Only digests of their secrets are stored.

use arrestor_net::secret::new_token;
use arrestor_rules::Time;
use arrestor_rules::audit::{PLATFORM, kind};
use arrestor_rules::digest::Digest;
use arrestor_rules::roles::{Grant, Role};
use arrestor_rules::text::excerpt;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;
use uuid::Uuid;

use super::Store;
use super::change::{Change, event, with_reason};
use super::listing::{Direction, List, Listing, Paging};
use crate::access::Actor;
use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Token,
    User,
}

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Principal {
    pub id: Uuid,
    #[serde(skip)]
    pub is_user: bool,
    pub name: String,
    #[sqlx(try_from = "String")]
    pub role: Role,
    pub workspace_id: Option<String>,
    pub created_at: Time,
    pub expires_at: Option<Time>,
}

/// Builds the query for the actor that meets a condition. A token's name is marked as one, so that
/// it cannot pass for a person or for the owner.
macro_rules! actor_where {
    ($condition:literal) => {
        concat!(
            "SELECT CASE WHEN is_user THEN 'user:' ELSE 'token:' END || name AS name, role, \
                 workspace_id, id AS principal_id
             FROM principals WHERE (expires_at IS NULL OR expires_at > now()) AND ",
            $condition
        )
    };
}

impl Store {
    pub async fn principals(
        &self,
        kind: Kind,
        workspace_id: Option<String>,
        paging: &Paging,
    ) -> Result<List<Principal>> {
        Listing::new(
            "principals",
            &[("created_at", "timestamptz"), ("id", "uuid")],
            Direction::Descending,
        )
        .filter("is_user = ?", Some(kind == Kind::User))
        .filter("workspace_id = ?", workspace_id)
        .page(&self.database.lookups, paging)
        .await
    }

    /// Creates a user or a token, and returns it with its secret.
    pub async fn create_principal(
        &self,
        by: &str,
        kind: Kind,
        name: &str,
        grant: Grant,
        expires_at: Option<Time>,
        reason: Option<&str>,
    ) -> Result<(Principal, String)> {
        let secret = new_token("art");
        let mut change = self.begin_in(&[PLATFORM]).await?;
        let insert = sqlx::query_as(
            "INSERT INTO principals (is_user, name, digest, role, workspace_id, expires_at) \
                 VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT DO NOTHING RETURNING id, is_user, name, role, workspace_id, created_at, \
                 expires_at",
        );
        let created: Option<Principal> = insert
            .bind(kind == Kind::User)
            .bind(name)
            .bind(Digest::of(&secret).0)
            .bind(grant.role.name())
            .bind(grant.workspace_id)
            .bind(expires_at)
            .fetch_optional(&mut *change.sql)
            .await?;
        let Some(created) = created else {
            return Err(Error::Conflict(format!("there is a user `{name}` already")));
        };

        let event_kind = match kind {
            Kind::User => kind::USER_CREATED,
            Kind::Token => kind::TOKEN_CREATED,
        };
        let data = with_reason(json!(created), reason);
        change.record(&event(event_kind, PLATFORM, data).by(by));
        change.commit().await?;
        Ok((created, secret))
    }

    pub async fn delete_principal(
        &self,
        by: &str,
        kind: Kind,
        id: &str,
        reason: Option<&str>,
    ) -> Result<Principal> {
        let mut change = self.begin_in(&[PLATFORM]).await?;
        let deleted = change
            .delete_principals(by, Selection::One(kind, id), reason)
            .await?
            .pop();
        let deleted = deleted
            .ok_or_else(|| Error::NotFound(format!("nothing here has the id `{}`", excerpt(id))))?;
        change.commit().await?;
        Ok(deleted)
    }

    pub async fn token_holder(&self, digest: Digest) -> Result<Option<Actor>> {
        Ok(sqlx::query_as(actor_where!("digest = $1"))
            .bind(digest.0)
            .fetch_optional(&self.database.urgent)
            .await?)
    }

    /// Finds a user by email address. Only ASCII letters are matched without case, or the Kelvin
    /// sign would pass for a `k`.
    pub async fn user(&self, email: &str) -> Result<Option<Actor>> {
        Ok(sqlx::query_as(actor_where!(
            r#"is_user AND lower(name COLLATE "C") = lower($1 COLLATE "C")"#
        ))
        .bind(email)
        .fetch_optional(&self.database.urgent)
        .await?)
    }

    /// Returns the secret of a cookie or a link, which lasts 12 hours at most.
    pub async fn sign_in(&self, actor: &Actor, is_link: bool) -> Result<String> {
        let secret = new_token("ars");
        let mut change = self.begin_in(&[PLATFORM]).await?;
        let insert = sqlx::query(
            "WITH lapsed AS (DELETE FROM sign_ins WHERE expires_at < now())
             INSERT INTO sign_ins VALUES ($1, $2, $3, $4, $5, $6, $7,
                 least(now() + interval '12 hours', (SELECT expires_at FROM principals \
                 WHERE id = $6)))",
        );
        insert
            .bind(Digest::of(&secret).0)
            .bind(is_link)
            .bind(&actor.name)
            .bind(actor.role.name())
            .bind(&actor.workspace_id)
            .bind(actor.principal_id)
            .bind(actor.owner_token)
            .execute(&mut *change.sql)
            .await?;
        if !is_link {
            let data = json!({ "role": actor.role, "workspaceId": actor.workspace_id });
            change.record(&event(kind::SIGNED_IN, PLATFORM, data).by(&actor.name));
        }
        change.commit().await?;
        Ok(secret)
    }

    pub async fn signed_in(&self, digest: Digest) -> Result<Option<Actor>> {
        let query = sqlx::query_as(
            "SELECT name, role, workspace_id, principal_id, owner_token FROM sign_ins
             WHERE digest = $1 AND NOT is_link AND expires_at > now()",
        );
        Ok(query
            .bind(digest.0)
            .fetch_optional(&self.database.urgent)
            .await?)
    }

    /// Signs out, or uses up a link.
    pub async fn take_sign_in(&self, secret: &str, is_link: bool) -> Result<Option<Actor>> {
        let delete = sqlx::query_as(
            "DELETE FROM sign_ins WHERE digest = $1 AND is_link = $2 AND expires_at > now()
             RETURNING name, role, workspace_id, principal_id, owner_token",
        );
        Ok(delete
            .bind(Digest::of(secret).0)
            .bind(is_link)
            .fetch_optional(&self.database.urgent)
            .await?)
    }
}

/// Which users and tokens to delete.
pub enum Selection<'a> {
    One(Kind, &'a str),
    AllOf { workspace_id: &'a str },
}

impl Change<'_> {
    pub async fn delete_principals(
        &mut self,
        by: &str,
        selection: Selection<'_>,
        reason: Option<&str>,
    ) -> Result<Vec<Principal>> {
        let delete = match selection {
            Selection::One(kind, id) => sqlx::query_as(
                "DELETE FROM principals WHERE id::text = $1 AND is_user = $2
                    RETURNING id, is_user, name, role, workspace_id, created_at, expires_at",
            )
            .bind(id)
            .bind(kind == Kind::User),
            Selection::AllOf { workspace_id } => sqlx::query_as(
                "DELETE FROM principals WHERE workspace_id = $1
                    RETURNING id, is_user, name, role, workspace_id, created_at, expires_at",
            )
            .bind(workspace_id),
        };
        let deleted: Vec<Principal> = delete.fetch_all(&mut *self.sql).await?;
        for principal in &deleted {
            let kind = if principal.is_user {
                kind::USER_DELETED
            } else {
                kind::TOKEN_DELETED
            };
            let data = with_reason(json!(principal), reason);
            self.record(&event(kind, PLATFORM, data).by(by));
        }
        Ok(deleted)
    }
}
