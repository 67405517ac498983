//! Finds out who is making a request, for both the API and the console.

use arrestor_net::secret::bearer;
use arrestor_rules::digest::Digest;
use arrestor_rules::roles::{Need, Role};
use axum::http::HeaderMap;
use axum::http::header::COOKIE;
use uuid::Uuid;

use crate::Shared;
use crate::error::{Error, Result};

pub const SESSION_COOKIE: &str = "arrestor_session";

/// An authenticated caller. Every change is recorded under its name.
#[derive(Clone, sqlx::FromRow)]
pub struct Actor {
    pub name: String,
    #[sqlx(try_from = "String")]
    pub role: Role,
    /// The workspace to which the role is limited, or `None` for a platform role.
    pub workspace_id: Option<String>,
    pub principal_id: Option<Uuid>,
    /// The digest of the owner token, if the caller authenticated with that token.
    #[sqlx(default)]
    pub owner_token: Option<[u8; 32]>,
    /// The token that a browser must repeat with every change. Other callers have none.
    #[sqlx(skip)]
    pub csrf_token: Option<String>,
}

impl Actor {
    pub fn owner() -> Self {
        Self {
            name: "owner".into(),
            role: Role::Owner,
            workspace_id: None,
            principal_id: None,
            owner_token: None,
            csrf_token: None,
        }
    }

    /// Refuses an actor whose role does not cover `need`.
    pub fn require(&self, need: Need) -> Result<()> {
        if self.role.may(need) {
            return Ok(());
        }

        let allowed_roles: Vec<_> = Role::ALL
            .into_iter()
            .filter(|role| role.may(need))
            .map(Role::name)
            .collect();
        Err(Error::Forbidden(format!(
            "this needs one of the roles {}, and yours is {}",
            allowed_roles.join(", "),
            self.role.name()
        )))
    }

    /// Refuses an actor whose role is limited to another workspace. The refusal is the same whether
    /// or not `workspace_id` exists.
    pub fn enter(&self, workspace_id: &str) -> Result<()> {
        if let Some(own) = &self.workspace_id
            && own != workspace_id
        {
            return Err(Error::Forbidden(format!(
                "your role holds only in workspace `{own}`"
            )));
        }
        Ok(())
    }
}

/// Returns whether a browser's change fails to repeat its CSRF token. Digests are compared, so that
/// the timing reveals nothing.
pub fn is_forged(csrf_token: Option<&str>, repeated: Option<impl AsRef<[u8]>>) -> bool {
    let Some(expected) = csrf_token else {
        return false;
    };
    repeated.map(Digest::of) != Some(Digest::of(expected))
}

/// Returns the value of the first cookie with this name.
pub fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let pairs = headers
        .get_all(COOKIE)
        .iter()
        .filter_map(|line| line.to_str().ok())
        .flat_map(|line| line.split(';'));
    pairs
        .filter_map(|pair| pair.trim().split_once('='))
        .find(|(key, _)| *key == name)
        .map(|(_, value)| value)
}

impl Shared {
    /// Returns the actor to whom an admin token belongs.
    pub async fn token_holder(&self, token: &[u8]) -> Result<Option<Actor>> {
        let digest = Digest::of(token);
        if self.is_owner_token(digest.0) {
            return Ok(Some(Actor {
                owner_token: Some(digest.0),
                ..Actor::owner()
            }));
        }
        self.store.token_holder(digest).await
    }

    /// Returns the actor to whom the token in an `Authorization` header belongs.
    pub async fn bearer_holder(&self, authorization: &[u8]) -> Result<Option<Actor>> {
        let Some(token) = bearer(authorization) else {
            return Ok(None);
        };
        self.token_holder(token).await
    }

    /// Returns the actor whose sign-in cookie the request carries.
    pub async fn signed_in(&self, headers: &HeaderMap) -> Result<Option<Actor>> {
        let Some(secret) = cookie(headers, SESSION_COOKIE) else {
            return Ok(None);
        };
        let Some(actor) = self.store.signed_in(Digest::of(secret)).await? else {
            return Ok(None);
        };

        // A sign-in with an owner token ends when that token is withdrawn.
        if let Some(digest) = actor.owner_token
            && !self.is_owner_token(digest)
        {
            return Ok(None);
        }

        let csrf_token = Some(Digest::of_parts(&[b"csrf", secret.as_bytes()]).to_string());
        Ok(Some(Actor {
            csrf_token,
            ..actor
        }))
    }

    fn is_owner_token(&self, digest: [u8; 32]) -> bool {
        self.owner_tokens
            .all()
            .any(|token| Digest::of(token).0 == digest)
    }
}
