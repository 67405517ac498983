//! Loop detection: how a call looks to the rules, and what they can find.

mod history;
#[cfg(test)]
mod tests;

use std::num::NonZeroU32;

pub use history::History;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::call::{Call, SessionSource};
use crate::digest::Digest;

/// The limits at which a session's calls count as a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thresholds {
    pub repetitions: u32,
    pub cycle_max_length: u32,
    pub cycle_repetitions: u32,
    pub calls_per_minute: u32,
    pub history_size: u32,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            repetitions: 5,
            cycle_max_length: 4,
            cycle_repetitions: 3,
            calls_per_minute: 60,
            history_size: 100,
        }
    }
}

/// The kind of loop that a call was refused for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detection {
    Repetition {
        count: u32,
        arguments_differed: bool,
    },
    RepeatedError,
    Cycle {
        length: u32,
        rounds: u32,
        arguments_differed: bool,
    },
    Rate {
        limit: u32,
        retry_after_seconds: u32,
    },
}

impl Detection {
    pub fn loop_type(self) -> &'static str {
        match self {
            Self::Repetition { .. } | Self::RepeatedError => "repetition",
            Self::Cycle { .. } => "cycle",
            Self::Rate { .. } => "rate",
        }
    }

    /// Whether `match: progress` would have seen no two of the loop's calls as the same.
    pub fn arguments_differed(self) -> bool {
        matches!(
            self,
            Self::Repetition {
                arguments_differed: true,
                ..
            } | Self::Cycle {
                arguments_differed: true,
                ..
            }
        )
    }
}

/// Which calls count as the same.
#[derive(Clone, Debug, Default)]
pub struct Matching {
    /// Whether arguments and answers count as well as the tool. If it is unset, that depends on
    /// where the session id came from.
    pub by_progress: Option<bool>,
    pub polling_tools: Vec<WildMatch>,
}

/// One call, as the rules see it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Step {
    pub key: u64,
    pub rule: Rule,
}

/// The rule that a call is judged by, with what that rule needs to know of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rule {
    Tool { arguments: u32 },
    Progress { read_only: bool },
    Hop(HopMark),
}

/// The short ids that tell whether an A2A hop belongs with the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HopMark {
    id: u32,
    chain: Option<NonZeroU32>,
    message: u32,
}

/// What an upstream answered, in brief.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    pub is_error: bool,
    pub digest: u32,
}

impl Matching {
    pub fn is_by_progress(&self, source: Option<SessionSource>) -> bool {
        self.by_progress
            .unwrap_or(source != Some(SessionSource::Named))
    }

    /// Reduces a call to what the loop rules compare.
    pub fn step(&self, call: &Call) -> Step {
        let target = call.target.as_bytes();
        let tool = call.operation.as_bytes();

        if let Some(hop) = &call.hop {
            // The end of a call's id is random, so it serves as a short id.
            let short = |id: uuid::Uuid| id.as_u128() as u32;
            let chain = hop
                .chain
                .hop_id
                .map(|id| NonZeroU32::new(short(id)).unwrap_or(NonZeroU32::MIN));
            let mark = HopMark {
                id: short(call.id),
                chain,
                message: call.arguments_digest.short() as u32,
            };
            return Step {
                key: Digest::of_parts(&[target, tool]).short(),
                rule: Rule::Hop(mark),
            };
        }

        if !self.is_by_progress(call.session_source) {
            let rule = Rule::Tool {
                arguments: call.arguments_digest.short() as u32,
            };
            return Step {
                key: Digest::of_parts(&[target, tool]).short(),
                rule,
            };
        }

        let read_only = call.read_only
            || self
                .polling_tools
                .iter()
                .any(|glob| glob.matches(&call.operation));
        let key = Digest::of_parts(&[target, tool, &call.arguments_digest.0]).short();
        Step {
            key,
            rule: Rule::Progress { read_only },
        }
    }
}

impl Step {
    /// The answer to record in the history, or `None` if no later verdict can depend on it.
    pub fn answer(&self, is_error: bool, result: &Digest) -> Option<Answer> {
        let matters = match self.rule {
            Rule::Tool { .. } => false,
            Rule::Progress { read_only } => read_only || is_error,
            Rule::Hop(_) => true,
        };
        matters.then(|| Answer {
            is_error,
            digest: result.short() as u32,
        })
    }
}
