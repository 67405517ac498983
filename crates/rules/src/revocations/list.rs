//! The list, arranged for the check that every call makes.

use std::collections::{HashMap, HashSet};

use super::{Entry, SessionState};
use crate::Time;
use crate::call::SessionId;
use crate::digest::Digest;

/// The revocations of every workspace, by workspace id.
#[derive(Default)]
pub struct RevocationList(HashMap<String, WorkspaceRevocations>);

#[derive(Default)]
pub struct WorkspaceRevocations {
    /// Whether the workspace is disabled, and when that last changed.
    disabled_state: Option<(bool, Time)>,
    keys: HashSet<Digest>,
    sessions: HashMap<SessionId, SessionState>,
}

impl WorkspaceRevocations {
    pub fn is_disabled(&self) -> bool {
        self.disabled_state.is_some_and(|(disabled, _)| disabled)
    }

    pub fn is_revoked(&self, key: &Digest) -> bool {
        self.keys.contains(key)
    }

    pub fn session(&self, session: &SessionId) -> SessionState {
        self.sessions.get(session).cloned().unwrap_or_default()
    }
}

impl RevocationList {
    pub fn workspace(&self, workspace_id: &str) -> Option<&WorkspaceRevocations> {
        self.0.get(workspace_id)
    }

    pub fn session(&self, workspace_id: &str, session: &SessionId) -> SessionState {
        self.workspace(workspace_id)
            .map(|workspace| workspace.session(session))
            .unwrap_or_default()
    }

    /// Stores an entry in place of any earlier one for the same thing.
    pub fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Session {
                workspace_id,
                session_id,
                state,
            } => {
                let workspace = self.0.entry(workspace_id).or_default();
                workspace.sessions.insert(session_id, state);
            }
            Entry::Key {
                workspace_id,
                digest,
            } => {
                let workspace = self.0.entry(workspace_id).or_default();
                workspace.keys.insert(digest);
            }
            Entry::Workspace {
                workspace_id,
                disabled,
                changed_at,
            } => {
                let workspace = self.0.entry(workspace_id).or_default();
                workspace.disabled_state = Some((disabled, changed_at));
            }
        }
    }

    /// Forgets the sessions whose state has lapsed.
    pub fn prune(&mut self, now: Time) {
        for workspace in self.0.values_mut() {
            workspace.sessions.retain(|_, state| !state.has_lapsed(now));
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.0.iter().flat_map(|(id, workspace)| {
            let workspace_entry =
                workspace
                    .disabled_state
                    .map(|(disabled, changed_at)| Entry::Workspace {
                        workspace_id: id.clone(),
                        disabled,
                        changed_at,
                    });
            let keys = workspace.keys.iter().map(|&digest| Entry::Key {
                workspace_id: id.clone(),
                digest,
            });
            let sessions = workspace
                .sessions
                .iter()
                .map(|(session, state)| Entry::Session {
                    workspace_id: id.clone(),
                    session_id: session.clone(),
                    state: state.clone(),
                });
            workspace_entry.into_iter().chain(keys).chain(sessions)
        })
    }
}
