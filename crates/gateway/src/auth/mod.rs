//! Who is calling. A credential becomes a [`Principal`] here, and nothing else reads it.

mod directory;
mod tokens;

use std::pin::Pin;
use std::sync::Arc;

use arrestor_net::secret::bearer;
use arrestor_rules::Time;
use arrestor_rules::budget::{Budget, KeyBudget};
use arrestor_rules::call::SessionId;
use arrestor_rules::digest::Digest;
use arrestor_rules::issuer::Claims;
use arrestor_rules::person::Aliases;
pub use directory::Directory;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::heavy;
use crate::issuers::Issuer;
use crate::upstream::Sender;
use crate::workspace::Workspace;

/// Where the clients of Anthropic, Azure and Google put a key.
static KEY_HEADERS: [HeaderName; 3] = [
    HeaderName::from_static("x-api-key"),
    HeaderName::from_static("api-key"),
    HeaderName::from_static("x-goog-api-key"),
];
/// On a request above this size, a policy that loops over it may take a millisecond.
const CHEAP_TO_LOOP_OVER_BYTES: usize = 512;

/// A caller whose credential was accepted.
pub struct Principal {
    pub id: PrincipalId,
    /// The name by which policies, records and people know it.
    pub name: Arc<str>,
    pub workspace: Arc<Workspace>,
    /// The A2A agent that it acts as.
    pub agent: Option<Arc<str>>,
    /// When its key or its token expires.
    pub expires_at: Option<Time>,
    /// The workspace's caps, with those that it has of its own.
    pub budget: Budget,
    /// The id under which the revocation list would have its pause.
    pub pause_id: SessionId,
    /// `None` if it came with a key.
    pub token: Option<VerifiedToken>,
    heavy_turns: Arc<heavy::Turns>,
}

/// A token whose signature was good.
#[derive(Clone)]
pub struct VerifiedToken {
    pub issuer: Arc<Issuer>,
    pub claims: Arc<Claims>,
}

impl Principal {
    fn new(id: PrincipalId, name: &str, workspace: &Arc<Workspace>, own_caps: &KeyBudget) -> Self {
        Self {
            id,
            name: name.into(),
            workspace: workspace.clone(),
            agent: None,
            expires_at: None,
            budget: workspace.settings.budget.overridden_by(own_caps),
            pause_id: SessionId::for_pause(name),
            token: None,
            heavy_turns: Arc::default(),
        }
    }

    /// The names under which this caller might also be a reviewer.
    pub fn aliases(&self) -> Aliases {
        let mut aliases = Aliases::of(&self.name);
        if let Some((_, without_prefix)) = self.name.split_once(':') {
            aliases.add(without_prefix);
        }
        if let Some(token) = &self.token {
            aliases.add_claims(&token.claims);
        }
        aliases
    }

    /// This caller in this session, as an upstream may be told of it.
    pub fn sender<'a>(&'a self, session: Option<&'a SessionId>) -> Sender<'a> {
        Sender {
            caller: &self.name,
            session,
        }
    }

    /// Runs `work`, which reads and judges a request of this size, so that it holds up no other call.
    pub async fn work_on<T>(&self, bytes: usize, mut work: Pin<Box<impl Future<Output = T>>>) -> T {
        let may_loop_long = bytes > CHEAP_TO_LOOP_OVER_BYTES && self.workspace.policy.has_loops();
        if heavy::is_large(bytes) || may_loop_long {
            Box::pin(self.heavy_turns.drive(work.as_mut())).await
        } else {
            work.await
        }
    }
}

/// What stays the same about a principal, whichever credential it presents.
///
/// Approvals, sealed sessions, caps and revocations all belong to this id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PrincipalId(Digest);

impl PrincipalId {
    /// The id of a workspace key is the digest under which Flightdeck stores it. So a new key with
    /// an old key's name inherits nothing, and what the first release stored or sealed stays valid.
    fn of_key(stored_digest: Digest) -> Self {
        Self(stored_digest)
    }

    /// The id of a caller with tokens is the same for all of them, so a renewed one loses nothing.
    fn of_token_caller(workspace: &Workspace, issuer: &Issuer, name: &str) -> Self {
        let issuer_url = issuer.spec.issuer.trim_end_matches('/');
        let parts = ["token", &workspace.id, issuer_url, name];
        Self(Digest::of_parts(&parts.map(str::as_bytes)))
    }

    pub fn digest(&self) -> &Digest {
        &self.0
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0.0
    }
}

/// The secret that a request presents.
#[derive(Clone, Copy)]
pub struct Credential<'a>(&'a [u8]);

impl<'a> Credential<'a> {
    pub fn new(secret: &'a str) -> Self {
        Self(secret.as_bytes())
    }

    /// All that a request has, in the order in which they are tried.
    pub fn in_headers(headers: &'a HeaderMap) -> impl Iterator<Item = Self> {
        let authorization = headers.get(AUTHORIZATION);
        let token = authorization.and_then(|value| bearer(value.as_bytes()));
        let keys = KEY_HEADERS.iter().filter_map(|name| headers.get(name));
        let keys = keys.map(HeaderValue::as_bytes);
        token.into_iter().chain(keys).map(Self)
    }
}
