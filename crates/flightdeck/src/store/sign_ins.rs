//! Signed-in browsers, and one-time links. Only digests of their secrets are stored.

use arrestor_net::secret::new_token;
use arrestor_rules::Time;
use arrestor_rules::audit::{PLATFORM, kind};
use arrestor_rules::digest::Digest;
use arrestor_rules::person::Aliases;
use arrestor_rules::roles::Grant;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;
use sqlx::types::Json;
use uuid::Uuid;

use super::Store;
use super::change::{event, with_reason};
use super::listing::{Direction, List, Listing, Paging};
use super::principals::roles_of_principal;
use crate::actor::Actor;
use crate::error::{Error, Result};

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SignIn {
    pub id: String,
    /// Who is signed in, as the audit names them.
    pub name: String,
    #[sqlx(json)]
    pub roles: Vec<Grant>,
    /// Null if the first release has signed them in.
    pub signed_in_at: Option<Time>,
    pub expires_at: Time,
}

/// An actor as a query gives it.
#[derive(sqlx::FromRow)]
pub(super) struct StoredActor {
    name: String,
    #[sqlx(json)]
    roles: Vec<Grant>,
    principal_id: Option<Uuid>,
    #[sqlx(default)]
    owner_token: Option<[u8; 32]>,
    #[sqlx(default)]
    groups: Option<Vec<String>>,
    #[sqlx(default)]
    aliases: Option<Json<Aliases>>,
}

impl StoredActor {
    pub(super) fn read(found: Option<Self>) -> Result<Option<Actor>> {
        let Some(mut stored) = found else {
            return Ok(None);
        };
        let no_role = || Error::Internal(format!("`{}` has no role", stored.name));
        let grant = stored.roles.pop().ok_or_else(no_role)?;
        let mut actor = Actor::new(stored.name, grant, stored.roles);
        actor.principal_id = stored.principal_id;
        actor.owner_token = stored.owner_token;
        actor.groups = stored.groups.unwrap_or_default();
        actor.aliases = stored.aliases.unwrap_or_default().0;
        Ok(Some(actor))
    }
}

/// Puts the sign-ins that have not expired, as a subquery, between two halves of a statement. A
/// user's roles are read as they are now.
macro_rules! with_sign_ins {
    ($before:literal, $after:literal) => {
        concat!(
            $before,
            " (SELECT left(encode(sha256(digest), 'hex'), 32) AS id, digest, is_link, name,
                   principal_id, owner_token, expires_at, signed_in_at, groups,
                   coalesce((SELECT jsonb_agg(alias) FROM user_aliases own
                       WHERE own.principal_id = sign_ins.principal_id), aliases) AS aliases,
                   coalesce(
                       (SELECT ",
            roles_of_principal!(),
            " FROM principals WHERE principals.id = sign_ins.principal_id),
                       jsonb_build_array(jsonb_build_object('role', role, 'workspaceId', workspace_id))
                       || (SELECT coalesce(jsonb_agg(jsonb_build_object('role', other.role,
                               'workspaceId', other.workspace_id) ORDER BY other.workspace_id), '[]')
                           FROM sign_in_roles other WHERE other.digest = sign_ins.digest)
                   ) AS roles
               FROM sign_ins LEFT JOIN sign_in_details USING (digest) WHERE expires_at > now()) ",
            $after
        )
    };
}

/// Which sign-ins to end.
pub enum Ending<'a> {
    One { id: &'a str },
    AllOf { name: &'a str },
}

impl Store {
    /// Returns the secret of a cookie or a link, which lasts 12 hours at most.
    pub async fn sign_in(&self, actor: &Actor, is_link: bool) -> Result<String> {
        let secret = new_token("ars");
        let digest = Digest::of(&secret).0;
        let strongest = &actor.grants()[0];
        let mut change = self.begin_in(&[PLATFORM]).await?;
        let insert = sqlx::query(
            "WITH lapsed AS (DELETE FROM sign_ins WHERE expires_at < now()),
                 details AS (INSERT INTO sign_in_details (digest, groups, aliases) VALUES ($1, $8, $9))
             INSERT INTO sign_ins VALUES ($1, $2, $3, $4, $5, $6, $7,
                 least(now() + interval '12 hours', (SELECT expires_at FROM principals \
                 WHERE id = $6)))",
        );
        insert
            .bind(digest)
            .bind(is_link)
            .bind(&actor.name)
            .bind(strongest.role.name())
            .bind(&strongest.workspace_id)
            .bind(actor.principal_id)
            .bind(actor.owner_token)
            .bind(&actor.groups)
            .bind(Json(&actor.aliases))
            .execute(&mut *change.sql)
            .await?;
        if let Some(id) = actor.principal_id {
            sqlx::query(
                "INSERT INTO user_aliases SELECT $1, jsonb_array_elements($2) ON CONFLICT DO NOTHING",
            )
            .bind(id)
            .bind(Json(&actor.aliases))
            .execute(&mut *change.sql)
            .await?;
        } else {
            for grant in &actor.grants()[1..] {
                sqlx::query("INSERT INTO sign_in_roles VALUES ($1, $2, $3)")
                    .bind(digest)
                    .bind(&grant.workspace_id)
                    .bind(grant.role.name())
                    .execute(&mut *change.sql)
                    .await?;
            }
        }

        if !is_link {
            let mut data = json!(strongest);
            data["roles"] = json!(actor.grants());
            change.record(&event(kind::SIGNED_IN, PLATFORM, data).by(&actor.name));
        }
        change.commit().await?;
        Ok(secret)
    }

    pub async fn signed_in(&self, digest: Digest) -> Result<Option<Actor>> {
        let query = sqlx::query_as(with_sign_ins!(
            "SELECT * FROM",
            "live WHERE digest = $1 AND NOT is_link"
        ));
        let found = query.bind(digest.0).fetch_optional(&self.database.urgent);
        StoredActor::read(found.await?)
    }

    /// Signs out, or uses up a link.
    pub async fn take_sign_in(&self, secret: &str, is_link: bool) -> Result<Option<Actor>> {
        let delete = sqlx::query_as(with_sign_ins!(
            "DELETE FROM sign_ins taken USING",
            "live WHERE taken.digest = $1 AND live.digest = $1 AND live.is_link = $2 RETURNING live.*"
        ));
        let delete = delete.bind(Digest::of(secret).0).bind(is_link);
        StoredActor::read(delete.fetch_optional(&self.database.urgent).await?)
    }

    /// Lists who is signed in, the latest first.
    pub async fn sign_ins(&self, paging: &Paging) -> Result<List<SignIn>> {
        Listing::new(
            with_sign_ins!("", ""),
            &[("expires_at", "timestamptz"), ("id", "text")],
            Direction::Descending,
        )
        .filter("is_link = ?", Some(false))
        .page(&self.database.lookups, paging)
        .await
    }

    /// Ends sign-ins, and returns them.
    pub async fn end_sign_ins(
        &self,
        by: &str,
        ending: Ending<'_>,
        reason: Option<&str>,
    ) -> Result<Vec<SignIn>> {
        let (id, name) = match ending {
            Ending::One { id } => (Some(id), None),
            Ending::AllOf { name } => (None, Some(name.trim())),
        };
        let mut change = self.begin_in(&[PLATFORM]).await?;
        let delete = sqlx::query_as(with_sign_ins!(
            "DELETE FROM sign_ins ended USING",
            "live WHERE ended.digest = live.digest AND NOT live.is_link
                 AND (live.id = $1 OR lower(live.name) IN (lower($2), 'user:' || lower($2))
                     OR starts_with(lower(live.name), 'person:' || lower($2) || ' ('))
             RETURNING live.*"
        ));
        let delete = delete.bind(id).bind(name);
        let ended: Vec<SignIn> = delete.fetch_all(&mut *change.sql).await?;
        if ended.is_empty() {
            return Err(Error::NotFound("no such sign-in is in force".into()));
        }
        for sign_in in &ended {
            let data = with_reason(json!(sign_in), reason);
            change.record(&event(kind::SIGN_IN_ENDED, PLATFORM, data).by(by));
        }
        change.commit().await?;
        Ok(ended)
    }
}
