//! Loop detection over one session's history.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

const RATE_WINDOW_MS: i64 = 60_000;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detection {
    Repetition { count: u32 },
    Cycle { length: u32, rounds: u32 },
    Rate { limit: u32, retry_after_seconds: u32 },
}

impl Detection {
    pub fn loop_type(self) -> &'static str {
        match self {
            Self::Repetition { .. } => "repetition",
            Self::Cycle { .. } => "cycle",
            Self::Rate { .. } => "rate",
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// Keys of recorded calls, oldest first.
    keys: VecDeque<u64>,
    /// Whether the newest key was refused. Repeating it records nothing more.
    ends_refused: bool,
    /// When each call of the last minute was admitted, in milliseconds.
    admitted_at: VecDeque<i64>,
}

impl History {
    /// Judges one call, and records it unless the rules say otherwise.
    pub fn admit(&mut self, key: u64, now_ms: i64, limits: &Thresholds) -> Result<(), Detection> {
        let already_recorded = self.ends_refused && self.keys.back() == Some(&key);
        if !already_recorded {
            self.keys.push_back(key);
        }
        let pattern = self.repetition(limits).or_else(|| self.cycle(limits));
        if pattern.is_none() {
            if let Some(rate) = self.rate(now_ms, limits) {
                if !already_recorded {
                    self.keys.pop_back();
                }
                return Err(rate);
            }
            self.admitted_at.push_back(now_ms);
        }
        self.ends_refused = pattern.is_some();
        self.keys.drain(..self.keys.len().saturating_sub(limits.history_size as usize));
        pattern.map_or(Ok(()), Err)
    }

    /// Whether the newest `span` keys repeat every `period` keys.
    fn is_periodic(&self, period: usize, span: usize) -> bool {
        let end = self.keys.len();
        span <= end && (end - span + period..end).rev().all(|at| self.keys[at] == self.keys[at - period])
    }

    fn repetition(&self, limits: &Thresholds) -> Option<Detection> {
        let count = limits.repetitions;
        self.is_periodic(1, count as usize).then_some(Detection::Repetition { count })
    }

    fn cycle(&self, limits: &Thresholds) -> Option<Detection> {
        let rounds = limits.cycle_repetitions;
        let is_cycle = |length: usize| {
            self.is_periodic(length, length * rounds as usize) && !self.is_periodic(1, length)
        };
        let length = (2..=limits.cycle_max_length).find(|length| is_cycle(*length as usize))?;
        Some(Detection::Cycle { length, rounds })
    }

    fn rate(&mut self, now_ms: i64, limits: &Thresholds) -> Option<Detection> {
        while self.admitted_at.front().is_some_and(|at| now_ms - at >= RATE_WINDOW_MS) {
            self.admitted_at.pop_front();
        }
        let limit = limits.calls_per_minute;
        let next_to_expire = self.admitted_at.get(self.admitted_at.len().checked_sub(limit as usize)?)?;
        let wait_ms = (next_to_expire + RATE_WINDOW_MS - now_ms).clamp(1, RATE_WINDOW_MS) as u32;
        Some(Detection::Rate { limit, retry_after_seconds: wait_ms.div_ceil(1000) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// One letter per verdict: `.` admitted, or the loop type's initial in upper case.
    fn verdicts(calls: &str) -> String {
        let mut history = History::default();
        let judge = |key| match history.admit(u64::from(key), 0, &Thresholds::default()) {
            Ok(()) => '.',
            Err(Detection::Repetition { .. }) => 'R',
            Err(Detection::Cycle { .. }) => 'C',
            Err(Detection::Rate { .. }) => 'T',
        };
        calls.bytes().map(judge).collect()
    }

    #[test]
    fn the_fifth_call_in_a_row_stays_refused_until_another_tool_is_used() {
        assert_eq!(verdicts("aaaaaaabaaaaa"), "....RRR.....R");
    }

    #[test]
    fn the_call_that_completes_a_third_round_is_refused_and_stays_refused() {
        assert_eq!(verdicts("abababbbc"), ".....CCC.");
        assert_eq!(verdicts("aabaabaab"), "........C");
        assert_eq!(verdicts("abcdabcdabcd"), "...........C");
        assert_eq!(verdicts("abcdeabcdeabcde"), "...............");
    }

    #[test]
    fn backing_off_recovers_from_the_rate_limit_whatever_the_history_size() {
        let limits = Thresholds { history_size: 12, ..Thresholds::default() };
        let mut history = History::default();
        for call in 0..60 {
            assert_eq!(history.admit(call, call as i64 * 100, &limits), Ok(()));
        }
        for _ in 0..10 {
            let refused = history.admit(60, 10_500, &limits);
            assert_eq!(refused, Err(Detection::Rate { limit: 60, retry_after_seconds: 50 }));
        }
        assert_eq!(history.admit(60, 60_000, &limits), Ok(()));
    }

    /// The rules as the manual words them, over a log that forgets nothing.
    fn naive(log: &mut Vec<(u64, Option<i64>)>, key: u64, now: i64, limits: &Thresholds) -> &'static str {
        let mut next = log.clone();
        if next.last() == Some(&(key, None)) {
            next.pop();
        }
        let keys: Vec<u64> = next.iter().map(|call| call.0).chain([key]).collect();
        let cycle = (2..=(limits.cycle_max_length as usize).min(keys.len())).any(|length| {
            let round = &keys[keys.len() - length..];
            round.iter().any(|other| *other != key)
                && keys.ends_with(&round.repeat(limits.cycle_repetitions as usize))
        });
        let recent = next.iter().filter(|call| call.1.is_some_and(|at| now - at < 60_000)).count();
        let verdict = match () {
            () if keys.ends_with(&vec![key; limits.repetitions as usize]) => "repetition",
            () if cycle => "cycle",
            () if recent >= limits.calls_per_minute as usize => return "rate",
            () => "admitted",
        };
        next.push((key, (verdict == "admitted").then_some(now)));
        *log = next;
        verdict
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn the_detector_agrees_with_a_naive_model(
            calls in prop::collection::vec((0u64..3, 0i64..9000), 0..120),
            (repetitions, cycle_max_length, cycle_repetitions) in (2u32..8, 2u32..5, 2u32..4),
            calls_per_minute in 1u32..20,
        ) {
            let limits = Thresholds { repetitions, cycle_max_length, cycle_repetitions, calls_per_minute, history_size: 12 };
            let (mut history, mut log, mut now) = (History::default(), Vec::new(), 0);
            for (key, pause) in calls {
                now += pause;
                let verdict = history.admit(key, now, &limits).map_or_else(Detection::loop_type, |()| "admitted");
                prop_assert_eq!(verdict, naive(&mut log, key, now, &limits));
            }
        }
    }
}
