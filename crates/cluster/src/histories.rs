//! The loop history of every active session and caller, bounded for each workspace.

use std::collections::HashMap;
use std::sync::Arc;

use arrestor_rules::call::{Plane, SessionId};
use arrestor_rules::local::Prompt;
use arrestor_rules::loops::{Answer, Detection, History, Step, Thresholds};
use hashlink::LinkedHashMap;
use hashlink::linked_hash_map::Entry;
use serde::{Deserialize, Serialize};

use crate::callers::{CallerReport, CallerVerdict, Callers};

/// The limit for each workspace, so that a caller who invents session ids evicts only its own
/// workspace's sessions.
const MAX_SESSIONS: usize = 200_000;

/// One call to judge, with all that the verdict depends on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Admission {
    pub workspace_id: Arc<str>,
    pub session: SessionId,
    pub plane: Plane,
    pub generation: u32,
    pub step: Step,
    pub now_ms: i64,
    pub ttl_ms: i64,
    pub thresholds: Thresholds,
}

/// The answer to a call that was admitted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finish {
    pub workspace_id: Arc<str>,
    pub session: SessionId,
    pub plane: Plane,
    pub step: Step,
    pub answer: Answer,
}

/// News for a session's history of local calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Amendment {
    pub workspace_id: Arc<str>,
    pub session: SessionId,
    pub fact: Fact,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Fact {
    /// A person has written a new message.
    Prompt(Prompt),
    /// The tool of this step is a read-only tool of an MCP server.
    ReadOnly(Step),
}

#[derive(Default, Serialize, Deserialize)]
struct Session {
    generation: u32,
    expires_at_ms: i64,
    history: History,
}

#[derive(Default, Serialize, Deserialize)]
struct Workspace {
    /// The least recently used comes first.
    sessions: LinkedHashMap<(SessionId, Plane), Session>,
    callers: Callers,
}

/// The histories of every workspace, by its id.
#[derive(Default, Serialize, Deserialize)]
pub struct Histories(HashMap<Arc<str>, Workspace>);

impl Histories {
    /// Judges a call. Its session's history starts afresh after a revival, or once it has expired.
    pub fn admit(&mut self, call: &Admission) -> Result<(), Detection> {
        let Workspace { sessions, .. } = self.0.entry(call.workspace_id.clone()).or_default();
        let session = match sessions.entry((call.session.clone(), call.plane)) {
            Entry::Occupied(mut known) => {
                known.to_back();
                known.into_mut()
            }
            Entry::Vacant(new) => new.insert(Session::default()),
        };

        if call.generation > session.generation || call.now_ms >= session.expires_at_ms {
            *session = Session {
                generation: call.generation,
                ..Session::default()
            };
        }
        session.expires_at_ms = call.now_ms + call.ttl_ms;
        let verdict = session
            .history
            .admit(call.step, call.now_ms, &call.thresholds);

        if sessions.len() > MAX_SESSIONS {
            sessions.pop_front();
        }
        verdict
    }

    pub fn finish(&mut self, call: &Finish) {
        let Some(Workspace { sessions, .. }) = self.0.get_mut(&call.workspace_id) else {
            return;
        };
        if let Some(session) = sessions.get_mut(&(call.session.clone(), call.plane)) {
            session.history.finish(call.step, call.answer);
        }
    }

    pub fn amend(&mut self, amendment: &Amendment) {
        let Some(Workspace { sessions, .. }) = self.0.get_mut(&amendment.workspace_id) else {
            return;
        };
        let Some(session) = sessions.get_mut(&(amendment.session.clone(), Plane::Local)) else {
            return;
        };
        match amendment.fact {
            Fact::Prompt(prompt) => session.history.note_prompt(prompt),
            Fact::ReadOnly(step) => session.history.note_read_only(step),
        }
    }

    pub fn note_caller(&mut self, report: &CallerReport) -> CallerVerdict {
        let workspace = self.0.entry(report.workspace_id.clone()).or_default();
        workspace.callers.note(report)
    }

    pub fn expire(&mut self, now_ms: i64) {
        self.0.retain(|_, Workspace { sessions, callers }| {
            callers.expire(now_ms);
            while let Some((_, oldest)) = sessions.front()
                && oldest.expires_at_ms <= now_ms
            {
                sessions.pop_front();
            }
            !sessions.is_empty() || !callers.is_empty()
        });
    }
}

#[cfg(test)]
pub mod tests {
    use arrestor_rules::loops::Rule;

    use super::*;

    pub fn call(workspace_id: &str, session: &str) -> Admission {
        Admission {
            workspace_id: workspace_id.into(),
            session: SessionId::parse(session).unwrap(),
            plane: Plane::Mcp,
            generation: 0,
            step: Step {
                key: 1,
                rule: Rule::Tool { arguments: 0 },
            },
            now_ms: 0,
            ttl_ms: 1000,
            thresholds: Thresholds {
                repetitions: 2,
                ..Thresholds::default()
            },
        }
    }

    #[test]
    fn history_ends_with_a_revival_or_when_idle() {
        for later in [
            Admission {
                generation: 1,
                ..call("acme", "s")
            },
            Admission {
                now_ms: 1000,
                ..call("acme", "s")
            },
        ] {
            let mut histories = Histories::default();
            assert!(histories.admit(&call("acme", "s")).is_ok());
            assert!(histories.admit(&later).is_ok());
            assert!(histories.admit(&later).is_err());
            histories.expire(2000);
            assert!(histories.0.is_empty());
        }
    }

    #[test]
    fn invented_session_ids_evict_only_their_own_workspace() {
        let mut histories = Histories::default();
        assert!(histories.admit(&call("quiet", "s")).is_ok());
        for number in 0..=MAX_SESSIONS {
            assert!(histories.admit(&call("noisy", &number.to_string())).is_ok());
        }
        assert_eq!(histories.0["noisy"].sessions.len(), MAX_SESSIONS);
        assert!(histories.admit(&call("quiet", "s")).is_err());
    }
}
