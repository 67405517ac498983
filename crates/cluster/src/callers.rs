//! The history of every active caller that has a rate or a pause rule, bounded for each workspace.

use std::sync::Arc;

use arrestor_rules::call::SessionId;
use arrestor_rules::loops::CallerHistory;
use arrestor_rules::revocations::AutoKill;
use hashlink::LinkedHashMap;
use serde::{Deserialize, Serialize};

/// The limit for each workspace, as for sessions.
const MAX_CALLERS: usize = 200_000;

/// Something that a caller has done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallerReport {
    pub workspace_id: Arc<str>,
    /// The id of the caller's pause.
    pub caller: SessionId,
    /// How often the caller has been resumed.
    pub generation: u32,
    pub now_ms: i64,
    pub event: CallerEvent,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum CallerEvent {
    /// It makes a call, which is counted if there is a rate to keep to.
    Calls {
        tool: u64,
        per_minute: Option<u32>,
    },
    /// The call that was counted at `now_ms` has been refused after all.
    WasRefused,
    WasAnswered {
        tool: u64,
        is_error: bool,
    },
    Looped {
        session: u64,
    },
}

/// What a report leads to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallerVerdict {
    /// The report is noted. For a call, `count` is how often its tool has failed lately. For a
    /// loop, it is how many sessions have looped.
    Noted {
        count: u32,
    },
    OverRate {
        retry_after_seconds: u32,
    },
    Paused(Box<AutoKill>),
}

#[derive(Default, Serialize, Deserialize)]
struct Caller {
    generation: u32,
    heard_at_ms: i64,
    history: CallerHistory,
}

/// One workspace's callers, least recently heard of first.
#[derive(Default, Serialize, Deserialize)]
pub struct Callers(LinkedHashMap<SessionId, Caller>);

impl Callers {
    pub fn note(&mut self, report: &CallerReport) -> CallerVerdict {
        // Taking the caller out and putting it back makes it the most recent.
        let mut caller = self.0.remove(&report.caller).unwrap_or_default();
        let verdict = caller.note(report);
        self.0.insert(report.caller.clone(), caller);
        if self.0.len() > MAX_CALLERS {
            self.0.pop_front();
        }
        verdict
    }

    pub fn expire(&mut self, now_ms: i64) {
        while let Some((_, oldest)) = self.0.front()
            && oldest.heard_at_ms + CallerHistory::IDLE_MS <= now_ms
        {
            self.0.pop_front();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Caller {
    fn note(&mut self, report: &CallerReport) -> CallerVerdict {
        let now_ms = report.now_ms;
        self.heard_at_ms = self.heard_at_ms.max(now_ms);
        if report.generation > self.generation {
            self.generation = report.generation;
            self.history.forgive();
        }
        // What a caller did before it was resumed must not pause it again.
        let is_outdated = report.generation < self.generation;

        let mut count = 0;
        match report.event {
            CallerEvent::Calls { tool, per_minute } => {
                if let Some(limit) = per_minute
                    && let Err(retry_after_seconds) = self.history.count_call(limit, now_ms)
                {
                    return CallerVerdict::OverRate {
                        retry_after_seconds,
                    };
                }
                if !is_outdated {
                    count = self.history.failures(tool, now_ms);
                }
            }
            CallerEvent::WasRefused => self.history.uncount_call(now_ms),
            CallerEvent::WasAnswered { .. } | CallerEvent::Looped { .. } if is_outdated => {}
            CallerEvent::WasAnswered { tool, is_error } => {
                self.history.note_answer(tool, is_error, now_ms);
            }
            CallerEvent::Looped { session } => count = self.history.note_loop(session, now_ms),
        }
        CallerVerdict::Noted { count }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn report(generation: u32, event: CallerEvent) -> CallerReport {
        CallerReport {
            workspace_id: "acme".into(),
            caller: SessionId::for_pause("billing"),
            generation,
            now_ms: 0,
            event,
        }
    }

    #[test]
    fn a_resumption_forgives_loops_and_ignores_late_ones_but_keeps_the_rate() {
        let mut callers = Callers::default();
        let mut note = |generation, event| callers.note(&report(generation, event));
        let noted = |count| CallerVerdict::Noted { count };
        let calls = CallerEvent::Calls {
            tool: 0,
            per_minute: Some(1),
        };
        assert_eq!(note(0, calls), noted(0));
        assert_eq!(note(0, CallerEvent::Looped { session: 1 }), noted(1));
        assert_eq!(note(1, CallerEvent::Looped { session: 2 }), noted(1));
        assert_eq!(note(0, CallerEvent::Looped { session: 3 }), noted(0));
        assert_eq!(note(1, CallerEvent::Looped { session: 4 }), noted(2));
        assert!(matches!(note(1, calls), CallerVerdict::OverRate { .. }));

        callers.expire(CallerHistory::IDLE_MS);
        assert!(callers.is_empty());
    }
}
