//! Who is asking. The API and the console both find that out here.

use arrestor_net::secret::bearer;
use arrestor_rules::digest::Digest;
use arrestor_rules::roles::{Need, Role};
use axum::http::HeaderMap;
use axum::http::header::COOKIE;
use uuid::Uuid;

use crate::Shared;
use crate::error::{Error, Result};

pub const SESSION_COOKIE: &str = "arrestor_session";

/// Every change is recorded under its name.
#[derive(Clone, sqlx::FromRow)]
pub struct Actor {
    pub name: String,
    #[sqlx(try_from = "String")]
    pub role: Role,
    /// `None` for a platform role.
    pub workspace_id: Option<String>,
    pub principal_id: Option<Uuid>,
    /// The digest of the owner token, if that is what proved it.
    #[sqlx(default)]
    pub owner_token: Option<[u8; 32]>,
    /// Set for a browser, which must repeat it with every change.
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

    pub fn require(&self, need: Need) -> Result<()> {
        if self.role.may(need) {
            return Ok(());
        }
        let able = Vec::from_iter(
            Role::ALL
                .into_iter()
                .filter(|role| role.may(need))
                .map(Role::name),
        );
        Err(Error::Forbidden(format!(
            "this needs one of the roles {}, and yours is {}",
            able.join(", "),
            self.role.name()
        )))
    }

    /// The answer is the same whether or not the other workspace exists.
    pub fn enter(&self, workspace_id: &str) -> Result<()> {
        match self
            .workspace_id
            .as_ref()
            .filter(|own| *own != workspace_id)
        {
            Some(own) => Err(Error::Forbidden(format!(
                "your role holds only in workspace `{own}`"
            ))),
            None => Ok(()),
        }
    }
}

/// Whether a browser's change lacks its token. Digests are compared, so that timing tells nothing.
pub fn is_forged(csrf_token: Option<&str>, repeated: Option<impl AsRef<[u8]>>) -> bool {
    csrf_token.is_some_and(|own| repeated.map(Digest::of) != Some(Digest::of(own)))
}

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

    pub async fn bearer_holder(&self, authorization: &[u8]) -> Result<Option<Actor>> {
        let Some(token) = bearer(authorization) else {
            return Ok(None);
        };
        self.token_holder(token).await
    }

    pub async fn signed_in(&self, headers: &HeaderMap) -> Result<Option<Actor>> {
        let Some(secret) = cookie(headers, SESSION_COOKIE) else {
            return Ok(None);
        };
        let actor = self.store.signed_in(Digest::of(secret)).await?;
        let csrf_token = Some(Digest::of_parts(&[b"csrf", secret.as_bytes()]).to_string());
        let actor = actor.filter(|actor| {
            actor
                .owner_token
                .is_none_or(|digest| self.is_owner_token(digest))
        });
        Ok(actor.map(|actor| Actor {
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
