//! Users and admin tokens. Only digests of their secrets are stored.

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
use super::sign_ins::StoredActor;
use crate::actor::Actor;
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
    /// All its roles. The first is the one above, and only a user can have more.
    #[sqlx(json)]
    pub roles: Vec<Grant>,
    pub created_at: Time,
    pub expires_at: Option<Time>,
}

/// The SQL for all the roles of a row of `principals`, as a JSON array.
macro_rules! roles_of_principal {
    () => {
        "jsonb_build_array(jsonb_build_object('role', principals.role, \
             'workspaceId', principals.workspace_id))
         || (SELECT coalesce(jsonb_agg(jsonb_build_object('role', other.role, \
                 'workspaceId', other.workspace_id) ORDER BY other.workspace_id), '[]')
             FROM user_roles other WHERE other.principal_id = principals.id)"
    };
}
pub(super) use roles_of_principal;

/// Puts the columns of a `Principal` between two halves of a statement.
macro_rules! with_principal_columns {
    ($before:literal, $after:literal) => {
        concat!(
            $before,
            " id, is_user, name, role, workspace_id, created_at, expires_at, ",
            $crate::store::principals::roles_of_principal!(),
            " AS roles ",
            $after
        )
    };
}
pub(super) use with_principal_columns;

/// Builds the query for the actor that meets a condition. A token's name is marked as one, so that
/// it cannot pass for a person or for the owner.
macro_rules! actor_where {
    ($condition:literal) => {
        concat!(
            "SELECT CASE WHEN is_user THEN 'user:' ELSE 'token:' END || name AS name, \
                 id AS principal_id, \
                 (SELECT jsonb_agg(alias) FROM user_aliases WHERE principal_id = id) AS aliases, ",
            roles_of_principal!(),
            " AS roles FROM principals WHERE (expires_at IS NULL OR expires_at > now()) AND ",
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
            with_principal_columns!("(SELECT", "FROM principals)"),
            &[("created_at", "timestamptz"), ("id", "uuid")],
            Direction::Descending,
        )
        .filter("is_user = ?", Some(kind == Kind::User))
        .filter(
            "roles @> jsonb_build_array(jsonb_build_object('workspaceId', ?::text))",
            workspace_id,
        )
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
        let insert = sqlx::query_as(with_principal_columns!(
            "INSERT INTO principals (is_user, name, digest, role, workspace_id, expires_at) \
                 VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT DO NOTHING RETURNING",
            ""
        ));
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
            return Err(Error::Conflict(format!(
                "there is a user `{name}` already; give that one a role in another workspace instead"
            )));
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
        let query = sqlx::query_as(actor_where!("digest = $1")).bind(digest.0);
        StoredActor::read(query.fetch_optional(&self.database.urgent).await?)
    }

    /// Finds a user by email address. Only ASCII letters are matched without case, or the Kelvin
    /// sign would pass for a `k`.
    pub async fn user(&self, email: &str) -> Result<Option<Actor>> {
        let query = sqlx::query_as(actor_where!(
            r#"is_user AND lower(name COLLATE "C") = lower($1 COLLATE "C")"#
        ));
        let found = query.bind(email).fetch_optional(&self.database.urgent);
        StoredActor::read(found.await?)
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
            Selection::One(kind, id) => sqlx::query_as(with_principal_columns!(
                "DELETE FROM principals WHERE id::text = $1 AND is_user = $2 RETURNING",
                ""
            ))
            .bind(id)
            .bind(kind == Kind::User),
            Selection::AllOf { workspace_id } => sqlx::query_as(with_principal_columns!(
                "DELETE FROM principals WHERE workspace_id = $1 RETURNING",
                ""
            ))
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
