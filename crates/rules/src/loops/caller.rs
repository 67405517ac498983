//! What one caller has done lately in all its sessions, and when that pauses it.
//!
//! An agent chooses its session ids and its arguments, so nothing here depends on it keeping either.

use std::cmp::Reverse;
use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::call::{Call, Plane};
use crate::digest::Digest;
use crate::local;

/// How long a loop or a failure counts against its caller.
const MEMORY_MS: i64 = 3_600_000;
const RATE_WINDOW_MS: i64 = 60_000;
/// The calls of one such span are kept as one count, so that a high rate takes no more memory.
const RATE_SPAN_MS: i64 = 1000;
const DEFAULT_FAILURES: u32 = 8;
/// How many failing tools are remembered for one caller.
const MAX_FAILING_TOOLS: usize = 64;

/// When a caller is paused by itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct PauseRules {
    /// How many of its sessions may loop within an hour.
    pub looped_sessions: Option<u32>,
    /// The count of failures at which a tool may no longer be called. 0 turns that rule off.
    pub failures: Option<u32>,
}

impl PauseRules {
    pub const MAX_COUNT: u32 = 1000;

    pub fn are_set(&self) -> bool {
        self.looped_sessions.is_some() || self.failures.is_some()
    }

    /// The count of failures that this call's tool may reach, if the rule applies to it.
    ///
    /// It leaves out tools that only read, and the shells and editors of coding agents, for which
    /// many errors in a row are ordinary work.
    pub fn failure_limit(&self, call: &Call) -> Option<u32> {
        // A session gets the same error twice before it loops, so the default never stops such an
        // agent sooner than `looped_sessions` does.
        let default = |sessions: u32| DEFAULT_FAILURES.max(2 * sessions);
        let limit = self.failures.or(self.looped_sessions.map(default))?;
        let is_exempt = match call.plane {
            Plane::Llm => true,
            Plane::Local => call.read_only || local::is_known_tool(&call.operation),
            Plane::Mcp | Plane::A2a => call.read_only,
        };
        (limit > 0 && !is_exempt).then_some(limit)
    }

    /// A short id of the call's tool, whatever its arguments.
    pub fn tool_of(call: &Call) -> u64 {
        // A skill is whatever the caller writes, so an agent counts as one tool.
        let name = match call.plane {
            Plane::A2a => "",
            Plane::Mcp | Plane::Local | Plane::Llm => &call.operation,
        };
        let parts = [call.plane.name(), &call.target, name];
        Digest::of_parts(&parts.map(str::as_bytes)).short()
    }
}

/// A tool that has failed lately.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Failures {
    tool: u64,
    count: u32,
    last_at_ms: i64,
}

/// The calls of one span of `RATE_SPAN_MS`. They count until the last of them is a minute old.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct CallCount {
    last_at_ms: i64,
    count: u32,
}

/// One caller's recent loops, failures and calls.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CallerHistory {
    /// A short id of each session that has looped, and when it last did.
    looped: VecDeque<(u64, i64)>,
    failing: Vec<Failures>,
    /// The oldest comes first.
    calls: VecDeque<CallCount>,
}

impl CallerHistory {
    /// After this long without news, a history holds nothing that counts.
    pub const IDLE_MS: i64 = MEMORY_MS;

    /// Notes a loop, and returns how many different sessions have looped within the hour.
    pub fn note_loop(&mut self, session: u64, now_ms: i64) -> u32 {
        self.looped
            .retain(|(other, at_ms)| *other != session && now_ms - at_ms < MEMORY_MS);
        self.looped.push_back((session, now_ms));
        if self.looped.len() > PauseRules::MAX_COUNT as usize {
            self.looped.pop_front();
        }
        self.looped.len() as u32
    }

    /// A success only halves the count, so that a rare one does not hide a tool that mostly fails.
    pub fn note_answer(&mut self, tool: u64, is_error: bool, now_ms: i64) {
        let earlier = self.failures(tool, now_ms);
        self.failing
            .retain(|failures| failures.tool != tool && now_ms - failures.last_at_ms < MEMORY_MS);
        let count = if is_error {
            earlier.saturating_add(1)
        } else {
            earlier / 2
        };
        if count == 0 {
            return;
        }
        if self.failing.len() == MAX_FAILING_TOOLS {
            // The tool with the fewest failures goes, so that made-up tools hide no real one.
            self.failing.sort_by_key(|failures| Reverse(failures.count));
            self.failing.pop();
        }
        self.failing.push(Failures {
            tool,
            count,
            last_at_ms: now_ms,
        });
    }

    /// The count of the tool's failures, which an hour without an answer clears.
    pub fn failures(&self, tool: u64, now_ms: i64) -> u32 {
        match self.failing.iter().find(|failures| failures.tool == tool) {
            Some(failures) if now_ms - failures.last_at_ms < MEMORY_MS => failures.count,
            _ => 0,
        }
    }

    /// Forgets the loops and failures, as a person's resumption does. The rate goes on.
    pub fn forgive(&mut self) {
        self.looped.clear();
        self.failing.clear();
    }

    /// Counts a call, unless the last minute has `limit` already. Then the error says in how many
    /// seconds there is room again.
    pub fn count_call(&mut self, limit: u32, now_ms: i64) -> Result<(), u32> {
        self.calls
            .retain(|calls| now_ms - calls.last_at_ms < RATE_WINDOW_MS);

        // Going back in time, find the calls that make the minute full.
        let mut newer_calls = 0;
        for calls in self.calls.iter().rev() {
            newer_calls += calls.count;
            if newer_calls >= limit {
                let wait_ms = (calls.last_at_ms + RATE_WINDOW_MS - now_ms).min(RATE_WINDOW_MS);
                return Err((wait_ms as u32).div_ceil(1000));
            }
        }

        if let Some(calls) = self.calls_in_span_of(now_ms) {
            calls.count += 1;
            calls.last_at_ms = calls.last_at_ms.max(now_ms);
            return Ok(());
        }
        // The calls of several gateways arrive slightly out of order.
        let index = self
            .calls
            .partition_point(|calls| calls.last_at_ms < now_ms);
        let first_call = CallCount {
            last_at_ms: now_ms,
            count: 1,
        };
        self.calls.insert(index, first_call);
        Ok(())
    }

    /// Takes back the count of a call that was refused after all.
    pub fn uncount_call(&mut self, counted_at_ms: i64) {
        if let Some(calls) = self.calls_in_span_of(counted_at_ms) {
            calls.count = calls.count.saturating_sub(1);
        }
    }

    fn calls_in_span_of(&mut self, at_ms: i64) -> Option<&mut CallCount> {
        let mut newest_first = self.calls.iter_mut().rev();
        newest_first.find(|calls| calls.last_at_ms / RATE_SPAN_MS == at_ms / RATE_SPAN_MS)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn a_session_counts_once_and_for_an_hour() {
        let mut history = CallerHistory::default();
        assert_eq!(history.note_loop(1, 0), 1);
        assert_eq!(history.note_loop(1, 0), 1);
        assert_eq!(history.note_loop(2, MEMORY_MS - 1), 2);
        assert_eq!(history.note_loop(3, MEMORY_MS), 2);
    }

    #[test]
    fn a_success_of_the_same_tool_halves_its_failures_and_an_hour_ends_them() {
        let mut history = CallerHistory::default();
        history.note_answer(1, true, 0);
        history.note_answer(2, false, 0);
        history.note_answer(1, true, 10);
        for made_up in 100..200 {
            history.note_answer(made_up, true, 10);
        }
        assert_eq!(history.failures(1, 10), 2);
        assert_eq!(history.failures(1, 10 + MEMORY_MS), 0);
        history.note_answer(1, false, 10);
        assert_eq!(history.failures(1, 10), 1);
        history.note_answer(1, false, 10);
        assert_eq!(history.failures(1, 10), 0);
    }

    #[test]
    fn an_agent_is_one_tool_whatever_skill_its_caller_names() {
        let tool_of = |plane, name: &str| {
            let call = Call::new(plane, "billing".into(), name.into(), Digest::default());
            PauseRules::tool_of(&call)
        };
        assert_eq!(tool_of(Plane::A2a, "refund"), tool_of(Plane::A2a, "other"));
        assert_ne!(tool_of(Plane::Mcp, "refund"), tool_of(Plane::Mcp, "other"));
    }

    #[test]
    fn the_failure_rule_follows_the_session_rule_and_spares_reads_and_shells() {
        let limit = |looped_sessions, failures, plane, tool: &str, read_only| {
            let call = Call {
                read_only,
                ..Call::new(plane, "crm".into(), tool.into(), Digest::default())
            };
            let rules = PauseRules {
                looped_sessions,
                failures,
            };
            rules.failure_limit(&call)
        };
        assert_eq!(limit(None, None, Plane::Mcp, "refund", false), None);
        assert_eq!(limit(Some(3), None, Plane::Mcp, "refund", false), Some(8));
        assert_eq!(limit(Some(9), None, Plane::A2a, "", false), Some(18));
        assert_eq!(limit(None, Some(4), Plane::Local, "refund", false), Some(4));
        assert_eq!(limit(Some(3), Some(0), Plane::Mcp, "refund", false), None);
        assert_eq!(limit(Some(3), None, Plane::Mcp, "lookup", true), None);
        assert_eq!(limit(Some(3), None, Plane::Local, "Bash", false), None);
        assert_eq!(limit(Some(3), None, Plane::Llm, "gpt", false), None);
    }

    #[test]
    fn a_call_that_is_taken_back_leaves_room() {
        let mut history = CallerHistory::default();
        assert_eq!(history.count_call(1, 500), Ok(()));
        assert_eq!(history.count_call(1, 30_500), Err(30));
        history.uncount_call(500);
        assert_eq!(history.count_call(1, 30_500), Ok(()));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_minute_has_too_many_calls_and_the_stated_wait_is_enough(
            limit in 1..20_u32,
            gaps in prop::collection::vec(0..5000_i64, 200),
        ) {
            let mut history = CallerHistory::default();
            let mut admitted: Vec<i64> = Vec::new();
            let mut now_ms = 0;
            for gap in gaps {
                now_ms += gap;
                let within = |ms| admitted.iter().filter(|at| now_ms - **at < ms).count() as u32;
                match history.count_call(limit, now_ms) {
                    Ok(()) => {
                        prop_assert!(within(RATE_WINDOW_MS) < limit);
                        admitted.push(now_ms);
                    }
                    Err(seconds) => {
                        prop_assert!(within(RATE_WINDOW_MS + RATE_SPAN_MS) >= limit);
                        let later_ms = now_ms + i64::from(seconds) * 1000;
                        prop_assert_eq!(history.clone().count_call(limit, later_ms), Ok(()));
                    }
                }
            }
        }
    }
}
