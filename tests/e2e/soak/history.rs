//! What each party saw, on one clock.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use arrestor_rules::Time;
use arrestor_rules::audit::SignedCheckpoint;

use super::crew::{Crew, Fate};
use super::evidence::Stored;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Rest,
    Native,
    Model,
    ModelStream,
    Hop,
}

/// One thing that an agent wants done. Its number is in the arguments, so only a retry is an identical call.
#[derive(Clone, Copy, Debug)]
pub struct Errand {
    pub number: usize,
    pub crew: Crew,
    pub route: Route,
    pub needs_approval: bool,
}

impl Errand {
    pub const MARK: &str = "confidential-errand-";

    pub fn named_in(text: &str) -> Option<usize> {
        text.split_once(Self::MARK)?
            .1
            .split(|c: char| !c.is_ascii_digit())
            .next()?
            .parse()
            .ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Storm,
    /// On a gateway that started while no Flightdeck ran.
    Blackout,
    /// After the last fault, once the gateways agree.
    Settled,
    Hammer,
    /// The database is a backup, and nobody has said so.
    Rewound,
    Restored,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Served,
    /// With the code as the model plane spells it.
    Refused(String),
    /// The agent hung up.
    Abandoned,
    /// The call may have run.
    Unknown,
}

/// One request. Its trace id, which the upstream and the audit chain both see, is its place in the history plus one.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub id: usize,
    pub errand: Errand,
    pub gateway: usize,
    pub phase: Phase,
    pub began: Time,
    pub ended: Time,
    pub answer: Answer,
}

impl Attempt {
    pub fn trace_id(id: usize) -> String {
        format!("{:032x}", id + 1)
    }

    pub fn id_of(trace_id: &str) -> Option<usize> {
        usize::from_str_radix(trace_id, 16).ok()?.checked_sub(1)
    }

    pub fn was_refused(&self, code: &str) -> bool {
        matches!(&self.answer, Answer::Refused(heard) if heard == code)
    }
}

/// A call as an upstream received it.
#[derive(Clone, Debug)]
pub struct Arrival {
    pub attempt: usize,
    pub errand: usize,
    pub at: Time,
    pub was_redirected: bool,
}

/// A kill, a pause, a revocation or a disabling that was acknowledged. Of any other, nothing is known.
#[derive(Clone, Debug)]
pub struct Stop {
    pub crew: Crew,
    pub began: Time,
    pub acknowledged: Time,
    pub confirmed_by: Vec<usize>,
    pub ending: Ending,
}

/// With the earliest moment at which it can have happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Never,
    Perhaps(Time),
    Surely(Time),
}

impl Stop {
    pub fn fate(&self) -> Fate {
        self.crew.fate().unwrap()
    }

    pub fn lasts_until(&self, moment: Time) -> bool {
        match self.ending {
            Ending::Never => true,
            Ending::Perhaps(end) | Ending::Surely(end) => moment < end,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Decision {
    pub approval_id: String,
    pub approves: bool,
    pub by_link: bool,
    pub began: Time,
    pub was_accepted: bool,
}

/// An agreement that a Flightdeck has accepted.
#[derive(Clone, Debug)]
pub struct Vote {
    pub approval_id: String,
    pub by: &'static str,
}

/// One reading of the published revocation list.
#[derive(Clone, Debug)]
pub struct Listing {
    pub began: Time,
    pub ended: Time,
    pub is_signed: bool,
    /// Epoch and version.
    pub position: (u64, u64),
    /// The numbers of the crews that it stops.
    pub stopped: HashSet<usize>,
}

#[derive(Clone, Default)]
pub struct History {
    pub attempts: Vec<Attempt>,
    pub arrivals: Vec<Arrival>,
    pub stops: Vec<Stop>,
    pub decisions: Vec<Decision>,
    pub votes: Vec<Vote>,
    pub listings: Vec<Listing>,
    pub held_checkpoints: Vec<SignedCheckpoint>,
    /// Before this, Flightdeck and Postgres could be reached all the time.
    pub outages_from: Option<Time>,
    /// When each gateway was started again.
    pub restarts: Vec<(usize, Time)>,
    /// The links that reviewers were sent, by approval.
    pub links: HashMap<String, [String; 2]>,
    /// What agents were told about approvals.
    pub told: HashSet<String>,
    /// The files of a gateway whose spool was full.
    pub spooled: Arc<str>,
    pub stored: Stored,
    pub restored: Stored,
}

pub fn group_by<T, K: Eq + Hash>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> Option<K>,
) -> HashMap<K, Vec<T>> {
    let mut groups = HashMap::<K, Vec<T>>::new();
    for item in items {
        if let Some(key) = key(&item) {
            groups.entry(key).or_default().push(item);
        }
    }
    groups
}

impl History {
    /// The calls that reached an upstream, up to the restore.
    pub fn forwarded(&self) -> impl Iterator<Item = (&Attempt, &Arrival)> {
        let all = self
            .arrivals
            .iter()
            .map(|arrival| (&self.attempts[arrival.attempt], arrival));
        all.filter(|(attempt, _)| !matches!(attempt.phase, Phase::Rewound | Phase::Restored))
    }

    /// Where this text has ended up.
    pub fn places_with(&self, text: &str) -> Vec<&'static str> {
        let (stored, told) = (
            &self.stored,
            String::from_iter(self.told.iter().map(String::as_str)),
        );
        let places = [
            ("an answer", told.as_str()),
            ("the export", &stored.export),
            ("Postgres", &stored.dump),
            ("a log or a file", &stored.left_on_disk),
            ("a spool", &self.spooled),
        ];
        // A dump shows `bytea` in hex.
        let hex = String::from_iter(text.bytes().map(|byte| format!("{byte:02x}")));
        let holding = places
            .into_iter()
            .filter(|(_, all)| all.contains(text) || all.contains(&hex));
        holding.map(|(place, _)| place).collect()
    }

    pub fn stop_of(&self, crew: Crew) -> Option<&Stop> {
        let place = self
            .stops
            .binary_search_by_key(&crew.number, |stop| stop.crew.number)
            .ok()?;
        Some(&self.stops[place]).filter(|stop| stop.crew == crew)
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let answers = group_by(&self.attempts, |attempt| {
            Some(format!("{:?}", attempt.answer))
        });
        let answers = BTreeMap::from_iter(answers.iter().map(|(answer, all)| (answer, all.len())));
        let counts = [
            (self.attempts.len(), "attempts"),
            (self.arrivals.len(), "forwarded"),
            (self.stops.len(), "stops"),
            (self.stored.approvals.len(), "approvals"),
            (self.votes.len(), "votes"),
            (self.stored.events.len(), "audit events"),
        ];
        counts
            .iter()
            .try_for_each(|(count, what)| write!(f, "{count} {what}, "))?;
        answers
            .iter()
            .try_for_each(|(answer, count)| write!(f, "\n  {count} {answer}"))
    }
}
