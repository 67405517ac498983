//! The principals of one version of the configuration.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrestor_rules::Time;
use arrestor_rules::configuration::Key;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};

use super::{Credential, Principal, PrincipalId};
use crate::heavy;
use crate::workspace::Workspace;

#[derive(Default)]
pub struct Directory {
    served: HashMap<PrincipalId, Arc<Principal>>,
    /// The principals of workspaces whose configuration is unusable.
    unserved: HashSet<PrincipalId>,
}

impl Directory {
    pub fn add_key(&mut self, key: Key, workspace: &Arc<Workspace>) {
        let principal = Principal {
            id: PrincipalId::of_key(key.digest),
            name: key.name.into(),
            workspace: workspace.clone(),
            agent: key.agent.map(Into::into),
            expires_at: key.expires_at,
            heavy_turns: heavy::Turns::default(),
        };
        self.served.insert(principal.id, Arc::new(principal));
    }

    /// Adds a key whose workspace this gateway cannot serve.
    pub fn add_unserved_key(&mut self, key: &Key) {
        self.unserved.insert(PrincipalId::of_key(key.digest));
    }

    pub fn authenticate(
        &self,
        credential: Option<Credential>,
        now: Time,
    ) -> Result<Arc<Principal>, Refusal> {
        let Some(Credential(secret)) = credential else {
            return Err(Refusal::invalid_key());
        };
        self.find(PrincipalId::of_key(Digest::of(secret)), now)
    }

    /// A principal that has authenticated before, as this version of the configuration has it.
    pub fn find(&self, id: PrincipalId, now: Time) -> Result<Arc<Principal>, Refusal> {
        match self.served.get(&id) {
            Some(principal) if principal.expires_at.is_none_or(|end| now < end) => {
                Ok(principal.clone())
            }
            None if self.unserved.contains(&id) => {
                let message = "This gateway cannot use the configuration of this key's workspace";
                Err(Cause::NotReady.saying(message))
            }
            _ => Err(Refusal::invalid_key()),
        }
    }
}
