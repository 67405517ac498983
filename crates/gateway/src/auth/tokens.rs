//! Turns a JWT into a principal, and remembers the result for the token's next call.

use std::fmt::Display;
use std::sync::Arc;

use arrestor_rules::Time;
use arrestor_rules::digest::Digest;
use arrestor_rules::issuer::{self, check_times};
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::text::excerpt;
use hashlink::LruCache;
use parking_lot::Mutex;
use serde_json::Value;

use super::{Principal, PrincipalId, VerifiedToken};
use crate::heavy;
use crate::issuers::{Issuer, IssuerKeys, KeySource, Mismatch, Token};
use crate::workspace::Workspace;

const MAX_TOKEN_BYTES: usize = 16 << 10;
/// A token that is forgotten only has to be verified again.
const MAX_REMEMBERED: usize = 10_000;

/// An issuer, with the workspace that its callers belong to.
pub type WorkspaceIssuer = (Arc<Workspace>, Arc<Issuer>);

pub(super) struct Tokens {
    pub issuers: Vec<WorkspaceIssuer>,
    /// The tokens that were accepted, by their digests.
    accepted: Mutex<LruCache<Digest, Accepted>>,
    /// Each caller's turns at heavy work, so that more tokens give it no more of them.
    heavy_turns: Mutex<LruCache<PrincipalId, Arc<heavy::Turns>>>,
}

struct Accepted {
    principal: Arc<Principal>,
    signer: Signer,
}

/// The keys that have verified a token.
#[derive(Clone)]
struct Signer {
    source: Arc<KeySource>,
    keys_version: u64,
}

/// What each source of keys has made of one token. Many workspaces may share a source.
#[derive(Default)]
struct SignatureChecks(Vec<(Arc<KeySource>, Result<Signer, Refusal>)>);

impl Default for Tokens {
    fn default() -> Self {
        Self {
            issuers: Vec::new(),
            accepted: Mutex::new(LruCache::new(MAX_REMEMBERED)),
            heavy_turns: Mutex::new(LruCache::new(MAX_REMEMBERED)),
        }
    }
}

/// The refusal of a token. `fault` completes "The token …".
fn bad_token(fault: impl Display) -> Refusal {
    Cause::InvalidKey.saying(format_args!("The token {fault}"))
}

impl Tokens {
    /// The principal of a token that was accepted, unless it has expired or the keys have changed.
    pub fn recall(&self, digest: &Digest, now: Time) -> Option<Arc<Principal>> {
        let mut accepted = self.accepted.lock();
        let known = accepted.get(digest)?;
        let is_live = known.principal.expires_at.is_some_and(|end| now < end);
        let has_same_keys = known.signer.source.version() == known.signer.keys_version;
        (is_live && has_same_keys).then(|| known.principal.clone())
    }

    pub async fn verify(
        &self,
        encoded: &[u8],
        keys: &IssuerKeys,
        now: Time,
    ) -> Result<Arc<Principal>, Refusal> {
        // 1. Refuse what is wrong whoever has signed it. That costs no fetch and no cryptography.
        if encoded.len() > MAX_TOKEN_BYTES {
            return Err(bad_token(format_args!(
                "is longer than {MAX_TOKEN_BYTES} bytes"
            )));
        }
        let Some(token) = Token::read(encoded).map_err(bad_token)? else {
            return Err(Refusal::invalid_key());
        };
        let candidates = self.issuers_named_by(&token)?;
        let expires_at = check_times(&token.claims, now).map_err(bad_token)?;

        // 2. Try each workspace that takes such tokens, and in each the first issuer that accepts it.
        let mut accepted: Option<Accepted> = None;
        let mut first_refusal = None;
        let mut signature_checks = SignatureChecks::default();
        for (workspace, issuer) in candidates {
            let is_settled = |found: &Accepted| found.principal.workspace.id == workspace.id;
            if accepted.as_ref().is_some_and(is_settled) {
                continue;
            }
            // The signature comes first, so that nobody can probe `require` with tokens of their own making.
            let signer = signature_checks.check(&token, issuer, keys).await;
            match signer
                .and_then(|signer| self.accept(&token, expires_at, workspace, issuer, signer))
            {
                Ok(_) if accepted.is_some() => {
                    return Err(bad_token(
                        "suits the issuers of several workspaces; each needs its own `audience` or `require`",
                    ));
                }
                Ok(found) => accepted = Some(found),
                Err(refusal) => first_refusal = first_refusal.or(Some(refusal)),
            }
        }
        let Some(accepted) = accepted else {
            return Err(first_refusal.expect("there was a candidate"));
        };

        let principal = accepted.principal.clone();
        self.accepted.lock().insert(Digest::of(encoded), accepted);
        Ok(principal)
    }

    /// The issuers that have the token's `iss` and `aud`. There is at least one.
    fn issuers_named_by(&self, token: &Token) -> Result<Vec<&WorkspaceIssuer>, Refusal> {
        let shown =
            |name: &str| excerpt(&token.claims.get(name).unwrap_or(&Value::Null).to_string());
        let url = token
            .claims
            .get("iss")
            .and_then(Value::as_str)
            .unwrap_or_default();

        let mut named = Vec::from_iter(&self.issuers);
        named.retain(|(_, known)| issuer::is_same(&known.spec.issuer, url));
        if named.is_empty() {
            return Err(bad_token(format_args!(
                "has the issuer {}, which no workspace lists",
                shown("iss")
            )));
        }
        named.retain(|(_, known)| known.spec.is_audience_of(&token.claims));
        if named.is_empty() {
            return Err(bad_token(format_args!(
                "has the audience {}, which no workspace takes from its issuer",
                shown("aud")
            )));
        }
        Ok(named)
    }

    fn accept(
        &self,
        token: &Token<'_>,
        expires_at: Time,
        workspace: &Arc<Workspace>,
        issuer: &Arc<Issuer>,
        signer: Signer,
    ) -> Result<Accepted, Refusal> {
        let name = issuer.spec.caller_of(&token.claims).map_err(bad_token)?;
        let verified = VerifiedToken {
            issuer: issuer.clone(),
            claims: Arc::new(token.claims.clone()),
        };
        Ok(Accepted {
            principal: self.principal(&name, workspace, verified, Some(expires_at)),
            signer,
        })
    }

    /// The caller of a call that has waited, as this configuration has it.
    ///
    /// Its token need not be valid any more, since people may take longer than a token lasts. But
    /// its issuer must still be there, and must still accept its claims.
    pub fn find(
        &self,
        earlier: &Principal,
        token: &VerifiedToken,
    ) -> Result<Arc<Principal>, Refusal> {
        let old = &token.issuer.spec;
        let current = self.issuers.iter().find(|(workspace, issuer)| {
            workspace.id == earlier.workspace.id
                && issuer.spec.id == old.id
                && issuer::is_same(&issuer.spec.issuer, &old.issuer)
                && issuer.spec.is_audience_of(&token.claims)
        });
        let Some((workspace, issuer)) = current else {
            return Err(bad_token(
                "is of an issuer or an audience that has been removed",
            ));
        };
        issuer.spec.caller_of(&token.claims).map_err(bad_token)?;

        let verified = VerifiedToken {
            issuer: issuer.clone(),
            claims: token.claims.clone(),
        };
        Ok(self.principal(&earlier.name, workspace, verified, earlier.expires_at))
    }

    fn principal(
        &self,
        name: &str,
        workspace: &Arc<Workspace>,
        token: VerifiedToken,
        expires_at: Option<Time>,
    ) -> Arc<Principal> {
        let id = PrincipalId::of_token_caller(workspace, &token.issuer, name);
        let entry = workspace.token_callers.get(name);
        let own_caps = entry.map(|entry| entry.budget).unwrap_or_default();

        let mut all_turns = self.heavy_turns.lock();
        let heavy_turns = all_turns.remove(&id).unwrap_or_default();
        all_turns.insert(id, heavy_turns.clone());
        Arc::new(Principal {
            agent: entry
                .and_then(|entry| entry.agent.as_deref())
                .map(Into::into),
            expires_at,
            token: Some(token),
            heavy_turns,
            ..Principal::new(id, name, workspace, &own_caps)
        })
    }
}

impl SignatureChecks {
    async fn check(
        &mut self,
        token: &Token<'_>,
        issuer: &Arc<Issuer>,
        keys: &IssuerKeys,
    ) -> Result<Signer, Refusal> {
        let source = keys.source_of(issuer);
        if let Some((_, verdict)) = self.0.iter().find(|(asked, _)| Arc::ptr_eq(asked, &source)) {
            return verdict.clone();
        }
        let mut keys_version = source.version();
        let mut checked = check_signature(token, &source);
        if checked.is_err() {
            source.look_for_newer(issuer, keys_version).await;
            keys_version = source.version();
            checked = check_signature(token, &source);
        }
        let verdict = checked.map(|()| Signer {
            source: source.clone(),
            keys_version,
        });
        self.0.push((source, verdict.clone()));
        verdict
    }
}

fn check_signature(token: &Token, source: &KeySource) -> Result<(), Refusal> {
    let Some(keys) = source.keys() else {
        return Err(Cause::NotReady.saying(
            "This gateway cannot fetch the keys of the token's issuer; `arrestor fleet` says why",
        ));
    };
    keys.verify(token).map_err(|mismatch| match mismatch {
        Mismatch::UnknownKey(id) if source.failure().is_some() => bad_token(format_args!(
            "is signed with the unknown key {id:?}, and its issuer cannot be asked for new keys"
        )),
        Mismatch::UnknownKey(id) => bad_token(format_args!(
            "is signed with the key {id:?}, which its issuer does not publish"
        )),
        Mismatch::Algorithm => bad_token("has an algorithm that its issuer's key is not for"),
        Mismatch::Signature => bad_token("has a wrong signature"),
    })
}
