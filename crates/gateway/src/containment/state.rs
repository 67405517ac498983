//! The revocation list together with what this gateway has added to it.

use std::collections::HashMap;
use std::sync::Arc;

use arrestor_rules::Time;
use arrestor_rules::call::{Plane, SessionId};
use arrestor_rules::revocations::{AutoKill, Entry, Position, RevocationList, SessionState};
use serde::{Deserialize, Serialize};

/// One step from state to state, and one line of the journal.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Change {
    Entries {
        position: Position,
        complete: bool,
        entries: Vec<Entry>,
    },
    AutoKill(AutoKill),
    Enforced(Enforcement, Option<Time>),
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

#[derive(Default)]
pub struct State {
    pub position: Option<Position>,
    /// Whether the last page of the list has ever been reached.
    pub complete: bool,
    pub list: RevocationList,
    /// Auto-kills that the list does not show yet.
    pub unreported: HashMap<(Arc<str>, SessionId), AutoKill>,
    /// Each is kept until its kill expires.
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
                entries.into_iter().for_each(|entry| self.list.apply(entry));
                self.unreported.retain(|(workspace_id, session), kill| {
                    !self.list.session(workspace_id, session).settles(kill)
                });
            }
            Change::AutoKill(kill) => {
                if !self
                    .list
                    .session(&kill.workspace_id, &kill.session_id)
                    .settles(&kill)
                {
                    self.unreported.insert(
                        (kill.workspace_id.as_str().into(), kill.session_id.clone()),
                        kill,
                    );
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
        let unreported = || {
            let any = Some(&self.unreported).filter(|kills| !kills.is_empty())?;
            any.get(&(workspace_id.clone(), session.clone()))
                .map(AutoKill::kill)
                .filter(|kill| kill.is_live(now))
        };
        SessionState {
            kill: listed
                .kill
                .filter(|kill| kill.is_live(now))
                .or_else(unreported),
            ..listed
        }
    }

    pub fn prune(&mut self, now: Time) {
        self.list.prune(now);
        self.unreported.retain(|_, kill| now < kill.expires_at);
        self.enforced.retain(|mark, until| {
            let revived = self
                .list
                .session(&mark.workspace_id, &mark.session_id)
                .generation
                > mark.generation;
            !revived && until.is_none_or(|until| now < until)
        });
    }

    /// The fewest changes that lead to this state.
    pub fn changes(&self) -> impl Iterator<Item = Change> {
        let entries = |position| Change::Entries {
            position,
            complete: self.complete,
            entries: self.list.entries().collect(),
        };
        let kills = self.unreported.values().cloned().map(Change::AutoKill);
        let marks = self
            .enforced
            .iter()
            .map(|(mark, until)| Change::Enforced(mark.clone(), *until));
        self.position
            .map(entries)
            .into_iter()
            .chain(kills)
            .chain(marks)
    }
}
