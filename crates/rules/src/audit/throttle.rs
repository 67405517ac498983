//! Bounds how much a refused agent can write: a few records a minute, then only a count.

use std::collections::HashMap;
use std::sync::Arc;

use crate::call::{Plane, SessionId};
use crate::refusal::Cause;

const RECORDS_PER_SESSION: u32 = 10;
/// Stops a caller that invents a new session id for every call.
const RECORDS_PER_KEY: u32 = 1000;

/// How many counts of one key and cause may be written before their minute ends.
const EARLY_COUNTS_PER_KEY: u32 = 300;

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

/// How many of one session's refusals got a record, and how many were only counted.
#[derive(Default)]
struct SessionCounts {
    recorded: u32,
    counted: u64,
}

/// How many of one key's refusals got a record, and the counts of each of its sessions.
#[derive(Default)]
struct KeyCounts {
    recorded: u32,
    early_counts: u32,
    sessions: HashMap<Option<SessionId>, SessionCounts>,
}

/// What refusals are grouped by: a workspace, a key's name, and a cause on its plane.
type Group = (Arc<str>, Arc<str>, (Plane, Cause));

/// One minute's refusals.
#[derive(Default)]
pub struct RefusalThrottle(HashMap<Group, KeyCounts>);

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
        // Once the key has no room, sessions that are not yet known share one count.
        let bucket = if key_has_room || key.sessions.contains_key(&session) {
            session
        } else {
            None
        };
        let session_counts = key.sessions.entry(bucket).or_default();

        let gets_record = key_has_room && session_counts.recorded < RECORDS_PER_SESSION;
        if gets_record {
            key.recorded += 1;
            session_counts.recorded += 1;
        } else {
            session_counts.counted += 1;
        }
        gets_record
    }

    /// Takes the counts so far, so that people see them while the minute runs. A key with very
    /// many keeps the rest until the minute ends.
    pub fn take_early_counts(&mut self) -> Vec<Counted> {
        self.take_counts(EARLY_COUNTS_PER_KEY)
    }

    pub fn into_counts(mut self) -> Vec<Counted> {
        self.take_counts(u32::MAX)
    }

    fn take_counts(&mut self, max_per_key: u32) -> Vec<Counted> {
        let mut counts = Vec::new();
        for ((workspace_id, key_name, (plane, cause)), key) in &mut self.0 {
            for (session, session_counts) in &mut key.sessions {
                if key.early_counts >= max_per_key {
                    break;
                }
                if session_counts.counted == 0 {
                    continue;
                }
                key.early_counts += 1;
                counts.push(Counted {
                    workspace_id: workspace_id.clone(),
                    key_name: key_name.clone(),
                    session: session.clone(),
                    plane: *plane,
                    cause: *cause,
                    count: std::mem::take(&mut session_counts.counted),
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
            .filter(|number| {
                throttle.admit(
                    (&"acme".into(), &"triage".into()),
                    Some(&session(*number)),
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
    fn early_counts_are_bounded_and_give_no_new_records() {
        let mut throttle = RefusalThrottle::default();
        recorded(&mut throttle, Cause::Loop, [1; 10].into_iter());
        let mut early = Vec::new();
        for _ in 0..1000 {
            assert_eq!(recorded(&mut throttle, Cause::Loop, [1].into_iter()), 0);
            early.extend(throttle.take_early_counts());
        }
        assert_eq!(early.len(), EARLY_COUNTS_PER_KEY as usize);

        early.extend(throttle.into_counts());
        assert_eq!(early.iter().map(|it| it.count).sum::<u64>(), 1000);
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
