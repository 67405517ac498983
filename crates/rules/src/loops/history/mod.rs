//! One session's recent calls, and the verdict on its next.

mod gains;

use std::collections::{HashSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::stall::{self, Gain, Stall};
use super::{Answer, Detection, HopMark, Rule, Step, Thresholds};
use crate::local::Prompt;

const RATE_WINDOW_MS: i64 = 60_000;
/// Reads that are at least this far apart count as polling, not as a loop.
const POLLING_PAUSE_MS: i64 = 30_000;
/// How long a hop counts as running if its end is never reported.
const LONGEST_HOP_MS: i64 = 15 * 60_000;
/// How many entries a full history grows by. Doubling would leave a quarter of a large fleet's
/// history memory unused.
const GROWTH: usize = 8;

/// One call in the history. Calls that count as the same have the same key.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Entry {
    key: u64,
    at_ms: i64,
    mark: Mark,
}

/// What is known of a call besides its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Mark {
    /// A digest of the arguments, which the tool rule keeps in place of an answer.
    Arguments(u32),
    /// The call is still running, or has got no answer.
    Open,
    Refused,
    /// The parts of an `Answer` stand here by themselves, so that the gain takes no more memory.
    Answered {
        is_error: bool,
        digest: u32,
        gain: Gain,
    },
}

/// One session's recent calls.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// The calls, oldest first.
    entries: VecDeque<Entry>,
    /// Whether the newest entry was refused. Repeating it records nothing more.
    ends_refused: bool,
    /// When each call of the last minute was admitted, in milliseconds.
    admitted_at: VecDeque<i64>,
    /// The hop that was last admitted, if the newest entry stands for it.
    last_hop: Option<Box<LastHop>>,
    stall: Option<Box<Stall>>,
    /// The local tools that have turned out to be read-only tools of an MCP server.
    read_only_tools: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct LastHop {
    mark: HopMark,
    /// When the hop stops counting as running. It needs a limit, because a gateway that dies never
    /// says that its hop has ended.
    runs_until_ms: i64,
}

impl History {
    /// Judges one call, and records it unless the rules say otherwise.
    pub fn admit(&mut self, step: Step, now_ms: i64, limits: &Thresholds) -> Result<(), Detection> {
        let Rule::Hop(mark) = step.rule else {
            return self.judge_and_record(step, now_ms, limits);
        };

        if self.fans_out(step.key, mark, now_ms) {
            // The hop counts as one with the hop before it, so only the rate limit applies.
            if let Some(exceeded) = self.rate_exceeded(now_ms, limits) {
                return Err(exceeded);
            }
            self.admitted_at.push_back(now_ms);
        } else {
            self.last_hop = None;
            self.judge_and_record(step, now_ms, limits)?;
        }

        self.last_hop = Some(Box::new(LastHop {
            mark,
            runs_until_ms: now_ms + LONGEST_HOP_MS,
        }));
        Ok(())
    }

    /// Whether the hop is parallel to the one before it, or other work of the same delegation.
    fn fans_out(&self, key: u64, mark: HopMark, now_ms: i64) -> bool {
        let Some(last) = &self.last_hop else {
            return false;
        };
        let has_same_key = self.entries.back().is_some_and(|entry| entry.key == key);
        if last.mark.chain != mark.chain || !has_same_key {
            return false;
        }
        let is_parallel = now_ms < last.runs_until_ms;
        let is_other_work = mark.chain.is_some() && mark.message != last.mark.message;
        is_parallel || is_other_work
    }

    /// Adds the call to the history, and refuses it if it completes a loop or exceeds the rate.
    fn judge_and_record(
        &mut self,
        step: Step,
        now_ms: i64,
        limits: &Thresholds,
    ) -> Result<(), Detection> {
        // A repeat of a refused call takes that call's place.
        let earlier_refusal = self
            .entries
            .pop_back_if(|last| self.ends_refused && last.key == step.key);
        let mark = match step.rule {
            Rule::Tool { arguments } => Mark::Arguments(arguments),
            Rule::Progress { .. } | Rule::Hop(_) => Mark::Open,
        };
        if self.entries.len() == self.entries.capacity() {
            self.entries.reserve_exact(GROWTH);
        }
        self.entries.push_back(Entry {
            key: step.key,
            at_ms: now_ms,
            mark,
        });

        let may_poll = self.may_poll(step);
        let pattern = self
            .repetition(limits, may_poll)
            .or_else(|| self.repeated_error(step, now_ms, may_poll))
            .or_else(|| self.cycle(limits, may_poll))
            .or_else(|| self.stalled(step, now_ms, limits));
        if pattern.is_none() {
            if let Some(exceeded) = self.rate_exceeded(now_ms, limits) {
                // A call over the rate limit leaves the entries as they were.
                self.entries.pop_back();
                if let Some(entry) = earlier_refusal {
                    self.entries.push_back(entry);
                }
                return Err(exceeded);
            }
            self.admitted_at.push_back(now_ms);
        } else if let Some(newest) = self.entries.back_mut()
            && newest.mark == Mark::Open
        {
            newest.mark = Mark::Refused;
        }
        self.ends_refused = pattern.is_some();

        let excess = self
            .entries
            .len()
            .saturating_sub(limits.history_size as usize);
        self.entries.drain(..excess);

        match pattern {
            Some(detection) => Err(detection),
            None => Ok(()),
        }
    }

    /// Notes the answer to an admitted call. Identical calls that overlap may swap answers, to no
    /// effect.
    pub fn finish(&mut self, step: Step, answer: Answer) {
        let Rule::Progress { tool, .. } = step.rule else {
            if let Some(hop) = &mut self.last_hop
                && step.rule == Rule::Hop(hop.mark)
            {
                hop.runs_until_ms = i64::MIN;
            }
            return;
        };
        let is_open = |entry: &Entry| entry.key == step.key && entry.mark == Mark::Open;
        let Some(index) = self.entries.iter().rposition(is_open) else {
            return;
        };

        let at_ms = self.entries[index].at_ms;
        let gain = self.gain_of(step, at_ms, answer);
        self.entries[index].mark = Mark::Answered {
            is_error: answer.is_error,
            digest: answer.digest,
            gain,
        };
        if gain.is_progress() {
            self.stall = None;
        } else {
            self.stall.get_or_insert_default().add(tool, at_ms);
        }
    }

    /// Lets the tool of this step poll from now on.
    pub fn note_read_only(&mut self, step: Step) {
        if let Rule::Progress { tool, .. } = step.rule {
            stall::remember(&mut self.read_only_tools, tool);
        }
    }

    /// Starts afresh after a person's new message. One that opens a conversation may be a running
    /// agent's task for another, so it counts only if the session's last call was refused.
    pub fn note_prompt(&mut self, prompt: Prompt) {
        if prompt == Prompt::FollowUp || self.ends_refused {
            *self = Self::default();
        }
    }

    fn may_poll(&self, step: Step) -> bool {
        match step.rule {
            Rule::Progress { tool, read_only } => read_only || self.read_only_tools.contains(&tool),
            Rule::Tool { .. } | Rule::Hop(_) => false,
        }
    }

    /// Pairs each of the newest `span` entries with the entry `period` before it, if that is among
    /// them too. The newest pair comes first.
    fn pairs(&self, period: usize, span: usize) -> impl Iterator<Item = (&Entry, &Entry)> {
        let newest = self.entries.iter().rev();
        newest.clone().zip(newest.take(span).skip(period))
    }

    /// Whether the keys of the newest `span` entries repeat with this period.
    fn is_periodic(&self, period: usize, span: usize) -> bool {
        span <= self.entries.len()
            && self
                .pairs(period, span)
                .all(|(later, earlier)| later.key == earlier.key)
    }

    /// Whether some call of a periodic stretch got a new answer, or came after a long pause.
    fn is_polling(&self, period: usize, span: usize) -> bool {
        let newest = || self.entries.iter().rev().take(span);
        (0..period).any(|offset| {
            let sent = newest()
                .skip(offset)
                .step_by(period)
                .filter(|entry| entry.mark != Mark::Refused);
            let mut answers = sent.clone().filter_map(Entry::answer);
            let first = answers.next();
            if answers.any(|other| Some(other) != first) {
                return true;
            }
            let mut neighbours = sent.clone().zip(sent.skip(1));
            neighbours.any(|(later, earlier)| later.at_ms - earlier.at_ms >= POLLING_PAUSE_MS)
        })
    }

    /// Whether the newest `span` entries are a loop with this period.
    fn is_loop(&self, period: usize, span: usize, may_poll: bool) -> bool {
        self.is_periodic(period, span) && !(may_poll && self.is_polling(period, span))
    }

    /// Whether no two of the newest `span` entries called the same tool with the same arguments.
    fn arguments_all_differ(&self, span: usize) -> bool {
        let mut seen = HashSet::new();
        let mut newest = self.entries.iter().rev().take(span);
        newest.all(|entry| match entry.mark {
            Mark::Arguments(arguments) => seen.insert((entry.key, arguments)),
            _ => false,
        })
    }

    /// Detects the same call made too many times in a row.
    fn repetition(&self, limits: &Thresholds, may_poll: bool) -> Option<Detection> {
        let count = limits.repetitions;
        let span = count as usize;
        if !self.is_loop(1, span, may_poll) {
            return None;
        }
        Some(Detection::Repetition {
            count,
            arguments_differed: self.arguments_all_differ(span),
        })
    }

    /// Detects a call whose last answer was an error that it had got before, with no progress since.
    fn repeated_error(&self, step: Step, now_ms: i64, may_poll: bool) -> Option<Detection> {
        if !matches!(step.rule, Rule::Progress { .. }) {
            return None;
        }

        let earlier = self.entries.iter().rev().skip(1);
        let mut failures = earlier
            .take_while(|entry| !entry.gain().is_some_and(Gain::is_progress))
            .filter(|entry| entry.key == step.key && entry.mark != Mark::Refused)
            .take_while(|entry| entry.answer().is_some_and(|answer| answer.is_error));
        let last = failures.next()?;
        if may_poll && now_ms - last.at_ms >= POLLING_PAUSE_MS {
            return None;
        }
        failures
            .any(|failure| failure.answer() == last.answer())
            .then_some(Detection::RepeatedError)
    }

    /// Detects a sequence of different calls that is repeated too many times.
    fn cycle(&self, limits: &Thresholds, may_poll: bool) -> Option<Detection> {
        let rounds = limits.cycle_repetitions;
        for length in 2..=limits.cycle_max_length {
            let is_one_call_repeated = self.is_periodic(1, length as usize);
            if is_one_call_repeated {
                continue;
            }
            let span = (length * rounds) as usize;
            if self.is_loop(length as usize, span, may_poll) {
                return Some(Detection::Cycle {
                    length,
                    rounds,
                    arguments_differed: self.arguments_all_differ(span),
                });
            }
        }
        None
    }

    /// Forgets admissions that are a minute old, and detects that the rest leave no room for a
    /// call.
    fn rate_exceeded(&mut self, now_ms: i64, limits: &Thresholds) -> Option<Detection> {
        while self
            .admitted_at
            .front()
            .is_some_and(|at| now_ms - at >= RATE_WINDOW_MS)
        {
            self.admitted_at.pop_front();
        }

        let limit = limits.calls_per_minute;
        let over_limit = self.admitted_at.len().checked_sub(limit as usize)?;
        let next_to_expire = self.admitted_at.get(over_limit)?;
        let wait_ms = (next_to_expire + RATE_WINDOW_MS - now_ms).clamp(1, RATE_WINDOW_MS) as u32;
        Some(Detection::Rate {
            limit,
            retry_after_seconds: wait_ms.div_ceil(1000),
        })
    }
}

impl Entry {
    fn answer(&self) -> Option<Answer> {
        match self.mark {
            Mark::Answered {
                is_error, digest, ..
            } => Some(Answer { is_error, digest }),
            _ => None,
        }
    }

    fn gain(&self) -> Option<Gain> {
        match self.mark {
            Mark::Answered { gain, .. } => Some(gain),
            _ => None,
        }
    }
}
