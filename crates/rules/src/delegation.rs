//! Who asked whom, on the way to one A2A hop.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::call::{Call, SessionId};
use crate::refusal::{Cause, Refusal};

/// The delegations that led to a hop. A peer is given it, sealed, with each hop, and sends it back
/// with the hops that it makes on that one's behalf.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Chain {
    /// The hop that it came with. A chain that starts here has none.
    pub hop_id: Option<Uuid>,
    pub session: Option<SessionId>,
    /// The agents so far, oldest first, so the last is the caller. The first caller is named only
    /// if its key is bound to an agent.
    pub agents: Vec<Arc<str>>,
    pub depth: u32,
}

/// The part of a call that only an A2A hop has.
#[derive(Clone, Debug)]
pub struct Hop {
    pub chain: Chain,
    /// The skills on the target's card, if the hop names none and a rule depends on it.
    pub card_skills: Vec<String>,
}

impl Chain {
    /// Refuses a hop to `target` that would loop back, or make the chain too deep.
    pub fn guard(&self, target: &Arc<str>, max_depth: u32) -> Result<(), Refusal> {
        let path = || {
            [&self.agents[..], std::slice::from_ref(target)]
                .concat()
                .join(" -> ")
        };
        if self.agents.contains(target) {
            return Err(Cause::DelegationCycle
                .saying(format_args!("The delegation loops back: {}", path())));
        }
        if self.depth >= max_depth {
            let why = format_args!(
                "The delegation is deeper than `a2a.max-delegation-depth`, {max_depth}"
            );
            return Err(Cause::DelegationTooDeep.saying(format!("{why}: {}", path())));
        }
        Ok(())
    }

    /// The chain that the call's target is given.
    pub fn extended_by(&self, call: &Call) -> Self {
        let agents = self.agents.iter().chain([&call.target]).cloned().collect();
        Self {
            hop_id: Some(call.id),
            session: call.session.clone(),
            agents,
            depth: self.depth + 1,
        }
    }
}
