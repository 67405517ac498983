//! The principals of one version of the configuration.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrestor_rules::Time;
use arrestor_rules::configuration::Key;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};

use super::tokens::{Tokens, WorkspaceIssuer};
use super::{Credential, Principal, PrincipalId};
use crate::issuers::IssuerKeys;
use crate::workspace::Workspace;

#[derive(Default)]
pub struct Directory {
    /// The principals that have keys.
    served: HashMap<PrincipalId, Arc<Principal>>,
    /// The principals of workspaces whose configuration is unusable.
    unserved: HashSet<PrincipalId>,
    tokens: Tokens,
}

impl Directory {
    pub fn add_key(&mut self, key: Key, workspace: &Arc<Workspace>) {
        let id = PrincipalId::of_key(key.digest);
        let principal = Principal {
            agent: key.agent.map(Into::into),
            expires_at: key.expires_at,
            ..Principal::new(id, &key.name, workspace, &key.budget)
        };
        self.served.insert(id, Arc::new(principal));
    }

    /// Adds a key whose workspace this gateway cannot serve.
    pub fn add_unserved_key(&mut self, key: &Key) {
        self.unserved.insert(PrincipalId::of_key(key.digest));
    }

    pub fn add_issuers(&mut self, workspace: &Arc<Workspace>) {
        for issuer in &workspace.issuers {
            self.tokens
                .issuers
                .push((workspace.clone(), issuer.clone()));
        }
    }

    pub fn issuers(&self) -> &[WorkspaceIssuer] {
        &self.tokens.issuers
    }

    /// Finds a key, or a token that has been verified before. Returns `None` for anything else.
    pub fn recognise(
        &self,
        credential: Credential,
        now: Time,
    ) -> Result<Option<Arc<Principal>>, Refusal> {
        let digest = Digest::of(credential.0);
        match self.find_key(PrincipalId::of_key(digest), now)? {
            Some(principal) => Ok(Some(principal)),
            None => Ok(self.tokens.recall(&digest, now)),
        }
    }

    /// Verifies a credential that was not recognised, as a token. That may wait for its issuer's keys.
    pub async fn verify(
        &self,
        credential: Credential<'_>,
        issuer_keys: &IssuerKeys,
        now: Time,
    ) -> Result<Arc<Principal>, Refusal> {
        self.tokens.verify(credential.0, issuer_keys, now).await
    }

    /// A principal that has authenticated before, as this version of the configuration has it.
    pub fn find(&self, principal: &Principal, now: Time) -> Result<Arc<Principal>, Refusal> {
        match &principal.token {
            Some(token) => self.tokens.find(principal, token),
            None => self
                .find_key(principal.id, now)?
                .ok_or_else(Refusal::invalid_key),
        }
    }

    fn find_key(&self, id: PrincipalId, now: Time) -> Result<Option<Arc<Principal>>, Refusal> {
        match self.served.get(&id) {
            Some(principal) if principal.expires_at.is_none_or(|end| now < end) => {
                Ok(Some(principal.clone()))
            }
            Some(_expired) => Err(Refusal::invalid_key()),
            None if self.unserved.contains(&id) => {
                let message = "This gateway cannot use the configuration of this key's workspace";
                Err(Cause::NotReady.saying(message))
            }
            None => Ok(None),
        }
    }
}
