//! Loop detection: how a call looks to the rules, and what they can find.

mod caller;
mod history;
mod stall;
#[cfg(test)]
mod stall_tests;
#[cfg(test)]
mod tests;

use std::num::NonZeroU32;

pub use caller::{CallerHistory, PauseRules};
pub use history::History;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::call::{Call, Plane, SessionSource};
use crate::digest::Digest;
use crate::{json, local};

/// The limits at which a session's calls count as a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thresholds {
    pub repetitions: u32,
    pub cycle_max_length: u32,
    pub cycle_repetitions: u32,
    pub calls_per_minute: u32,
    pub history_size: u32,
    /// How many fruitless calls make a stall. 0 turns that rule off.
    pub stall: u32,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            repetitions: 5,
            cycle_max_length: 4,
            cycle_repetitions: 3,
            calls_per_minute: 60,
            history_size: 100,
            stall: 10,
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
    Stall {
        count: u32,
    },
    NeedlessRepeats {
        count: u32,
    },
}

impl Detection {
    pub const LOOP_TYPES: [&str; 4] = ["repetition", "cycle", "rate", "stall"];

    pub fn loop_type(self) -> &'static str {
        match self {
            Self::Repetition { .. } | Self::RepeatedError => "repetition",
            Self::Cycle { .. } => "cycle",
            Self::Rate { .. } => "rate",
            Self::Stall { .. } | Self::NeedlessRepeats { .. } => "stall",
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
    /// The names of the arguments that `progress` does not compare.
    pub ignored_arguments: Vec<String>,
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
    Progress { tool: u32, read_only: bool },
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

    pub fn is_polling_tool(&self, name: &str) -> bool {
        self.polling_tools.iter().any(|glob| glob.matches(name))
    }

    /// The digest that `progress` compares a tool call by, if it leaves out any of its `arguments`.
    pub fn compared_digest(&self, call: &Call, arguments: &str) -> Option<Digest> {
        let remarks = local::remarks_of(call);
        let is_unreadable = call.flaw().is_some();
        if is_unreadable || (self.ignored_arguments.is_empty() && remarks.is_empty()) {
            return None;
        }
        let is_left_out = |name: &str| {
            remarks.contains(&name) || self.ignored_arguments.iter().any(|ignored| ignored == name)
        };
        let digest = json::digest_without(arguments, &is_left_out).ok()?;
        (digest != call.arguments_digest).then_some(digest)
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

        if call.plane != Plane::Local && !self.is_by_progress(call.session_source) {
            let rule = Rule::Tool {
                arguments: call.arguments_digest.short() as u32,
            };
            return Step {
                key: Digest::of_parts(&[target, tool]).short(),
                rule,
            };
        }

        let arguments = call.compared_digest.unwrap_or(call.arguments_digest);
        Step {
            key: Digest::of_parts(&[target, tool, &arguments.0]).short(),
            rule: Rule::Progress {
                tool: Digest::of_parts(&[target, tool]).short() as u32,
                read_only: call.read_only
                    || call.tool_names().any(|name| self.is_polling_tool(name)),
            },
        }
    }
}

impl Step {
    /// The answer to record in the history, or `None` if no later verdict can depend on it.
    pub fn answer(&self, is_error: bool, result: &Digest) -> Option<Answer> {
        let matters = !matches!(self.rule, Rule::Tool { .. });
        matters.then(|| Answer {
            is_error,
            digest: result.short() as u32,
        })
    }
}
