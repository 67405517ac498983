//! The revocation list together with what this gateway has added to it.

use std::collections::HashMap;
use std::sync::Arc;

use arrestor_rules::Time;
use arrestor_rules::call::{Plane, SessionId};
use arrestor_rules::revocations::{AutoKill, Entry, Kill, Position, RevocationList, SessionState};
use serde::{Deserialize, Serialize};

use crate::clock::Clock;

/// One change to the state. Each is one line of the journal.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Change {
    Entries {
        position: Position,
        complete: bool,
        entries: Vec<Entry>,
    },
    AutoKill(AutoKill),
    /// The first release cannot read this. After a rollback it therefore fetches the list anew, and
    /// does not report the pause as a kill.
    AutoPause(AutoKill),
    /// A kill has stopped its first call on a plane. The time is when that kill expires.
    Enforced(Enforcement, Option<Time>),
}

impl Change {
    /// The change for a kill or a pause that some gateway has decided on.
    pub fn decided(kill: AutoKill) -> Self {
        if kill.is_pause() {
            Self::AutoPause(kill)
        } else {
            Self::AutoKill(kill)
        }
    }
}

/// A kill whose first refusal on a plane is on record.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Enforcement {
    pub workspace_id: Arc<str>,
    pub session_id: SessionId,
    pub plane: Plane,
    pub generation: u32,
}

/// Everything that containment holds in memory.
#[derive(Default)]
pub struct State {
    pub position: Option<Position>,
    /// Whether the last page of the list has ever been reached.
    pub complete: bool,
    pub list: RevocationList,
    /// Auto-kills that the list does not show yet.
    pub unreported: HashMap<(Arc<str>, SessionId), AutoKill>,
    /// The kills that have stopped a call here, each with its expiry. Each is kept until then.
    pub enforced: HashMap<Enforcement, Option<Time>>,
}

impl State {
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Entries {
                position,
                complete,
                entries,
            } => {
                self.position = Some(position);
                self.complete |= complete;
                for entry in entries {
                    self.list.apply(entry);
                }
                self.unreported.retain(|(workspace_id, session), kill| {
                    !self.list.session(workspace_id, session).settles(kill)
                });
            }
            Change::AutoKill(kill) | Change::AutoPause(kill) => {
                let listed = self.list.session(&kill.workspace_id, &kill.session_id);
                if !listed.settles(&kill) {
                    let key = (kill.workspace_id.as_str().into(), kill.session_id.clone());
                    self.unreported.insert(key, kill);
                }
            }
            Change::Enforced(enforcement, until) => {
                self.enforced.insert(enforcement, until);
            }
        }
    }

    /// The session's generation, and its kill if one is in force.
    pub fn session(&self, workspace_id: &Arc<str>, session: &SessionId, now: Time) -> SessionState {
        let listed = self.list.session(workspace_id, session);
        let kill = match &listed.kill {
            Some(kill) if kill.is_live(now) => Some(kill.clone()),
            _ => self.unreported_kill(workspace_id, session, now),
        };
        SessionState { kill, ..listed }
    }

    /// The session's generation, or else the kill that is in force.
    pub fn generation_or_kill(
        &self,
        workspace_id: &Arc<str>,
        session: &SessionId,
        clock: &Clock,
    ) -> Result<u32, Kill> {
        // Nearly every call plainly has no kill, live or expired, and needs no look at the clock.
        let listed = self.list.session(workspace_id, session);
        if listed.kill.is_none() && self.unreported.is_empty() {
            return Ok(listed.generation);
        }
        match self.session(workspace_id, session, clock.earliest()).kill {
            Some(kill) => Err(kill),
            None => Ok(listed.generation),
        }
    }

    /// The session's auto-kill, if it is live and the list does not show it yet.
    fn unreported_kill(
        &self,
        workspace_id: &Arc<str>,
        session: &SessionId,
        now: Time,
    ) -> Option<Kill> {
        // There is usually none, and then no key has to be built.
        if self.unreported.is_empty() {
            return None;
        }
        let key = (workspace_id.clone(), session.clone());
        let kill = self.unreported.get(&key)?.kill();
        kill.is_live(now).then_some(kill)
    }

    /// Forgets whatever has expired, and the enforcements of sessions that were revived.
    pub fn prune(&mut self, now: Time) {
        self.list.prune(now);
        self.unreported.retain(|_, kill| now < kill.expires_at);
        self.enforced.retain(|enforcement, until| {
            let listed = self
                .list
                .session(&enforcement.workspace_id, &enforcement.session_id);
            let is_revived = listed.generation > enforcement.generation;
            !is_revived && until.is_none_or(|until| now < until)
        });
    }

    /// The fewest changes that lead to this state.
    pub fn changes(&self) -> impl Iterator<Item = Change> {
        let list = self.position.map(|position| Change::Entries {
            position,
            complete: self.complete,
            entries: self.list.entries().collect(),
        });
        let kills = self.unreported.values().cloned().map(Change::decided);
        let enforcements = self
            .enforced
            .iter()
            .map(|(enforcement, until)| Change::Enforced(enforcement.clone(), *until));
        list.into_iter().chain(kills).chain(enforcements)
    }
}
