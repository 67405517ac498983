//! Finds out who is making a request, for both the API and the console.

use arrestor_net::secret::bearer;
use arrestor_rules::digest::Digest;
use axum::http::HeaderMap;
use axum::http::header::COOKIE;
use uuid::Uuid;

use crate::Shared;
use crate::actor::Actor;
use crate::error::Result;

pub const SESSION_COOKIE: &str = "arrestor_session";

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
            let mut owner = Actor::owner();
            owner.owner_token = Some(digest.0);
            return Ok(Some(owner));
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
        let Some(mut actor) = self.store.signed_in(Digest::of(secret)).await? else {
            return Ok(None);
        };

        // A sign-in with an owner token ends when that token is withdrawn.
        if let Some(digest) = actor.owner_token
            && !self.is_owner_token(digest)
        {
            return Ok(None);
        }

        actor.csrf_token = Some(Digest::of_parts(&[b"csrf", secret.as_bytes()]).to_string());
        Ok(Some(actor))
    }

    /// Lets someone with roles in several workspaces name an approval or a call by its id alone.
    pub async fn act_in_workspace_of(&self, actor: &mut Actor, id: &str) -> Result<()> {
        if !actor.spans_workspaces() {
            return Ok(());
        }
        if let Ok(id) = id.parse::<Uuid>()
            && let Some(workspace_id) = self.store.workspace_with_id(id).await?
            && actor.act_in(&workspace_id).is_ok()
        {
            return Ok(());
        }
        // In any of their workspaces, such an id is not found.
        actor.act_in_first_workspace();
        Ok(())
    }

    fn is_owner_token(&self, digest: [u8; 32]) -> bool {
        self.owner_tokens
            .all()
            .any(|token| Digest::of(token).0 == digest)
    }
}
