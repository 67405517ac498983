//! Bounds how much a refused agent can write: a few records a minute, then only a count.

use std::collections::HashMap;
use std::sync::Arc;

use crate::call::{Plane, SessionId};
use crate::refusal::Cause;

const RECORDS_PER_SESSION: u32 = 10;
/// Stops a caller that invents a new session id for every call.
const RECORDS_PER_KEY: u32 = 1000;

/// Refusals that got no record of their own.
#[derive(Debug, PartialEq, Eq)]
pub struct Counted {
    pub workspace_id: Arc<str>,
    pub key_name: Arc<str>,
    pub session: Option<SessionId>,
    pub plane: Plane,
    pub cause: Cause,
    pub count: u64,
}

#[derive(Default)]
struct Tally {
    recorded: u32,
    counted: u64,
}

#[derive(Default)]
struct KeyTally {
    recorded: u32,
    sessions: HashMap<Option<SessionId>, Tally>,
}

/// A workspace, a key's name, and a cause on its plane.
type Subject = (Arc<str>, Arc<str>, (Plane, Cause));

/// One minute's refusals.
#[derive(Default)]
pub struct RefusalThrottle(HashMap<Subject, KeyTally>);

impl RefusalThrottle {
    /// Whether this refusal gets a record. If not, or if there is no `room` for one, it is counted.
    pub fn admit(
        &mut self,
        (workspace_id, key_name): (&Arc<str>, &Arc<str>),
        session: Option<&SessionId>,
        cause: (Plane, Cause),
        room: bool,
    ) -> bool {
        let key = self
            .0
            .entry((workspace_id.clone(), key_name.clone(), cause))
            .or_default();
        let key_has_room = room && key.recorded < RECORDS_PER_KEY;
        let session = session.cloned();
        let bucket = if key_has_room || key.sessions.contains_key(&session) {
            session
        } else {
            None
        };
        let tally = key.sessions.entry(bucket).or_default();
        let record = key_has_room && tally.recorded < RECORDS_PER_SESSION;
        if record {
            key.recorded += 1;
            tally.recorded += 1;
        } else {
            tally.counted += 1;
        }
        record
    }

    pub fn into_counts(self) -> Vec<Counted> {
        let mut counts = Vec::new();
        for ((workspace_id, key_name, (plane, cause)), key) in self.0 {
            for (session, tally) in key
                .sessions
                .into_iter()
                .filter(|(_, tally)| tally.counted > 0)
            {
                let (workspace_id, key_name) = (workspace_id.clone(), key_name.clone());
                counts.push(Counted {
                    workspace_id,
                    key_name,
                    session,
                    plane,
                    cause,
                    count: tally.counted,
                });
            }
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recorded(
        throttle: &mut RefusalThrottle,
        cause: Cause,
        sessions: impl Iterator<Item = usize>,
    ) -> usize {
        let session = |number: usize| SessionId::parse(number.to_string()).unwrap();
        sessions
            .filter(|n| {
                throttle.admit(
                    (&"acme".into(), &"triage".into()),
                    Some(&session(*n)),
                    (Plane::Mcp, cause),
                    true,
                )
            })
            .count()
    }

    #[test]
    fn each_session_and_cause_gets_ten_records_and_then_a_count() {
        let mut throttle = RefusalThrottle::default();
        assert_eq!(
            recorded(&mut throttle, Cause::Loop, [1; 25].into_iter()),
            10
        );
        assert_eq!(recorded(&mut throttle, Cause::Loop, [2; 3].into_iter()), 3);
        assert_eq!(
            recorded(&mut throttle, Cause::SessionKilled, [1; 3].into_iter()),
            3
        );
        let counts = throttle.into_counts();
        assert_eq!(counts.len(), 1);
        assert_eq!(
            (
                counts[0].session.as_ref().unwrap().as_str(),
                counts[0].count
            ),
            ("1", 15)
        );
    }

    #[test]
    fn invented_session_ids_end_in_one_count_for_the_key() {
        let mut throttle = RefusalThrottle::default();
        assert_eq!(recorded(&mut throttle, Cause::Loop, 0..5000), 1000);
        let counts = throttle.into_counts();
        assert_eq!(
            (counts.len(), &counts[0].session, counts[0].count),
            (1, &None, 4000)
        );
    }
}
