//! Who must agree to a held call, and how many of them.

mod approvers;
#[cfg(test)]
mod tests;

use std::fmt;

pub use approvers::read_approvers;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::person::Aliases;

pub(crate) const MAX_QUORUM: u32 = 10;

/// What one rule asks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Requirement {
    /// Who may vote. If it is empty, any person may whose role decides approvals.
    pub approvers: Vec<String>,
    /// How many different people must agree.
    pub quorum: u32,
}

/// What all the rules that hold a call ask for. Each must be met, and none implies another.
///
/// It is empty for a call that any one reviewer can release.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requirements(Vec<Requirement>);

/// Someone who votes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Voter {
    /// The entries of `approvers` that would name them.
    pub counts_as: Vec<String>,
    /// An admin token and the owner token are no person.
    pub is_person: bool,
    pub aliases: Aliases,
}

/// How far one requirement is met.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    #[serde(flatten)]
    pub requirement: Requirement,
    /// How many more must agree.
    pub missing: u32,
    /// The approvers whose vote would still count.
    pub waiting_for: Vec<String>,
}

impl Requirement {
    /// Checks a rule's two fields. A rule with neither has no requirement.
    pub fn of(approvers: &[String], quorum: Option<u32>) -> Result<Option<Self>, String> {
        if approvers.is_empty() && quorum.is_none() {
            return Ok(None);
        }
        let quorum = quorum.unwrap_or(1);
        let named = approvers.len();
        if named > 0 && !can_give(approvers, quorum) {
            return Err(format!(
                "`quorum` is {quorum}, but `approvers` names only {named}"
            ));
        }
        let mut approvers = approvers.to_vec();
        approvers.sort();
        Ok(Some(Self { approvers, quorum }))
    }

    fn is_open_to_anyone(&self) -> bool {
        self.approvers.is_empty()
    }

    /// A token counts only where it is named.
    fn counts(&self, voter: &Voter) -> bool {
        if self.is_open_to_anyone() {
            return voter.is_person;
        }
        self.approvers.iter().any(|it| voter.counts_as.contains(it))
    }

    /// Whether any votes that meet this one meet `other` too.
    fn implies(&self, other: &Self) -> bool {
        let mut own = self.approvers.iter();
        let has_no_other_voters = if other.is_open_to_anyone() {
            !own.any(|approver| approver.starts_with("token:"))
        } else {
            !self.is_open_to_anyone() && own.all(|approver| other.approvers.contains(approver))
        };
        self.quorum >= other.quorum && has_no_other_voters
    }

    fn progress(&self, votes: &[Voter], caller: &Aliases) -> Progress {
        let agreed = votes.iter().filter(|voter| self.counts(voter)).count();
        let missing = self.quorum.saturating_sub(agreed as u32);

        let may_still_vote = |approver: &String| {
            let (_, name) = approver.split_once(':').unwrap_or_default();
            let person = Aliases::of(name);
            let has_voted = votes.iter().any(|it| it.aliases.is_same_person(&person));
            is_group(approver) || !(has_voted || caller.is_same_person(&person))
        };
        let mut waiting_for = self.approvers.clone();
        waiting_for.retain(|approver| missing > 0 && may_still_vote(approver));
        Progress {
            requirement: self.clone(),
            missing,
            waiting_for,
        }
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_open_to_anyone() {
            return write!(f, "{} of any people", self.quorum);
        }
        write!(f, "{} of {}", self.quorum, self.approvers.join(", "))
    }
}

fn is_group(approver: &str) -> bool {
    approver.starts_with("group:")
}

/// Whether these approvers can give so many votes. A group may have any number of people.
fn can_give(approvers: &[String], votes: u32) -> bool {
    approvers.len() >= votes as usize || approvers.iter().any(|it| is_group(it))
}

impl Requirements {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a requirement, and keeps only the strictest.
    pub fn add(&mut self, added: Requirement) {
        if self.0.iter().any(|known| known.implies(&added)) {
            return;
        }
        self.0.retain(|known| !added.implies(known));
        self.0.push(added);
        self.0.sort();
    }

    /// Whether a grant under these is as good as one under `others`.
    pub fn cover(&self, others: &Self) -> bool {
        let is_implied = |other| self.0.iter().any(|own| own.implies(other));
        others.0.iter().all(is_implied)
    }

    /// Adds these to what an approval binds, so that no call joins one that asks for less.
    pub fn bind(&self, binding: Digest) -> Digest {
        if self.is_empty() {
            return binding;
        }
        Digest::of_parts(&[&binding.0, self.to_json().as_bytes()])
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("they are text and numbers")
    }

    /// Whether this voter may approve or deny.
    pub fn admit(&self, voter: &Voter) -> bool {
        self.0.iter().any(|requirement| requirement.counts(voter))
    }

    /// Everyone who is named in any of them.
    pub fn approvers(&self) -> Vec<&str> {
        let named = self.0.iter().flat_map(|it| &it.approvers);
        let mut approvers = Vec::from_iter(named.map(String::as_str));
        approvers.sort();
        approvers.dedup();
        approvers
    }

    /// Counts the `votes`, which must be of different people whom these admit.
    pub fn progress(&self, votes: &[Voter], caller: &Aliases) -> Vec<Progress> {
        self.0.iter().map(|it| it.progress(votes, caller)).collect()
    }
}

impl FromIterator<Requirement> for Requirements {
    fn from_iter<I: IntoIterator<Item = Requirement>>(all: I) -> Self {
        let mut requirements = Self::default();
        for requirement in all {
            requirements.add(requirement);
        }
        requirements
    }
}

impl Progress {
    /// The fewest further votes that could meet all of these.
    pub fn missing_in(all: &[Self]) -> u32 {
        all.iter().map(|it| it.missing).max().unwrap_or(0)
    }

    /// Says what is missing, as in `1 more of user:a@example.com, group:finance`.
    pub fn in_words(&self) -> String {
        let missing = self.missing;
        if self.requirement.is_open_to_anyone() {
            return format!("{missing} more of any people who may decide");
        }
        if !can_give(&self.waiting_for, missing) {
            return format!("{missing} more, but too few approvers other than its caller are left");
        }
        format!("{missing} more of {}", self.waiting_for.join(", "))
    }
}
