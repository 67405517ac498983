//! One session's recent calls, and the verdict on its next.

use std::collections::{HashSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::{Answer, Detection, HopMark, Rule, Step, Thresholds};

const RATE_WINDOW_MS: i64 = 60_000;
/// Reads that are this far apart are patience, not a loop.
const PATIENT_MS: i64 = 30_000;
const LONGEST_HOP_MS: i64 = 15 * 60_000;
/// Doubling would leave a quarter of a large fleet's history memory unused.
const GROWTH: usize = 8;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Entry {
    key: u64,
    at_ms: i64,
    mark: Mark,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Mark {
    /// The tool rule keeps this in place of an answer.
    Arguments(u32),
    /// Still running, or its answer decides nothing.
    Open,
    Refused,
    Answered(Answer),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// Oldest first.
    entries: VecDeque<Entry>,
    /// Whether the newest entry was refused. Repeating it records nothing more.
    ends_refused: bool,
    /// When each call of the last minute was admitted, in milliseconds.
    admitted_at: VecDeque<i64>,
    /// The hop that was last admitted, if the newest entry stands for it.
    last_hop: Option<Box<LastHop>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct LastHop {
    mark: HopMark,
    /// A gateway that dies never says that its hop has ended.
    runs_until_ms: i64,
}

impl History {
    /// Judges one call, and records it unless the rules say otherwise.
    pub fn admit(&mut self, step: Step, now_ms: i64, limits: &Thresholds) -> Result<(), Detection> {
        let Rule::Hop(mark) = step.rule else {
            return self.count(step, now_ms, limits);
        };
        if !self.fans_out(step.key, mark, now_ms) {
            self.last_hop = None;
            self.count(step, now_ms, limits)?;
        } else if let Some(rate) = self.rate(now_ms, limits) {
            return Err(rate);
        } else {
            self.admitted_at.push_back(now_ms);
        }
        self.last_hop = Some(Box::new(LastHop {
            mark,
            runs_until_ms: now_ms + LONGEST_HOP_MS,
        }));
        Ok(())
    }

    /// Whether the hop is parallel to the one before it, or other work of the same delegation.
    fn fans_out(&self, key: u64, mark: HopMark, now_ms: i64) -> bool {
        let is_alike = |last: &&LastHop| {
            last.mark.chain == mark.chain && self.entries.back().is_some_and(|it| it.key == key)
        };
        let last = self.last_hop.as_deref().filter(is_alike);
        last.is_some_and(|last| {
            now_ms < last.runs_until_ms
                || (mark.chain.is_some() && mark.message != last.mark.message)
        })
    }

    fn count(&mut self, step: Step, now_ms: i64, limits: &Thresholds) -> Result<(), Detection> {
        let same_refusal = self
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

        let may_poll = step.rule == Rule::Progress { read_only: true };
        let pattern = self
            .repetition(limits, may_poll)
            .or_else(|| self.repeated_error(step, now_ms, may_poll))
            .or_else(|| self.cycle(limits, may_poll));
        if pattern.is_none() {
            if let Some(rate) = self.rate(now_ms, limits) {
                self.entries.pop_back();
                self.entries.extend(same_refusal);
                return Err(rate);
            }
            self.admitted_at.push_back(now_ms);
        } else if let Some(refused) = self
            .entries
            .back_mut()
            .filter(|entry| entry.mark == Mark::Open)
        {
            refused.mark = Mark::Refused;
        }
        self.ends_refused = pattern.is_some();
        self.entries.drain(
            ..self
                .entries
                .len()
                .saturating_sub(limits.history_size as usize),
        );
        pattern.map_or(Ok(()), Err)
    }

    /// Notes the answer to an admitted call. Identical calls that overlap may swap answers, to no effect.
    pub fn finish(&mut self, Step { key, rule }: Step, answer: Answer) {
        if let Some(hop) = &mut self.last_hop {
            if rule == Rule::Hop(hop.mark) {
                hop.runs_until_ms = i64::MIN;
            }
        } else if let Some(call) = self
            .entries
            .iter_mut()
            .rfind(|entry| entry.key == key && entry.mark == Mark::Open)
        {
            call.mark = Mark::Answered(answer);
        }
    }

    /// Each of the newest `span` entries that has one, with the entry `period` before it. Newest first.
    fn pairs(&self, period: usize, span: usize) -> impl Iterator<Item = (&Entry, &Entry)> {
        let newest = self.entries.iter().rev();
        newest.clone().zip(newest.take(span).skip(period))
    }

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
            answers.any(|other| Some(other) != first)
                || sent
                    .clone()
                    .zip(sent.skip(1))
                    .any(|(later, earlier)| later.at_ms - earlier.at_ms >= PATIENT_MS)
        })
    }

    /// If the newest `span` entries are a loop with this period: whether its calls' arguments all differed.
    fn loop_of(&self, period: usize, span: usize, may_poll: bool) -> Option<bool> {
        (self.is_periodic(period, span) && !(may_poll && self.is_polling(period, span))).then(|| {
            let mut seen = HashSet::new();
            let is_new =
                |entry: &Entry| matches!(entry.mark, Mark::Arguments(it) if seen.insert((entry.key, it)));
            self.entries.iter().rev().take(span).all(is_new)
        })
    }

    fn repetition(&self, limits: &Thresholds, may_poll: bool) -> Option<Detection> {
        let count = limits.repetitions;
        let arguments_differed = self.loop_of(1, count as usize, may_poll)?;
        Some(Detection::Repetition {
            count,
            arguments_differed,
        })
    }

    /// The call's last answer was an error that it had got before, and it has not succeeded since.
    fn repeated_error(&self, step: Step, now_ms: i64, may_poll: bool) -> Option<Detection> {
        matches!(step.rule, Rule::Progress { .. }).then_some(())?;
        let earlier = self.entries.iter().rev().skip(1);
        let mut failures = earlier
            .filter(|entry| entry.key == step.key && entry.mark != Mark::Refused)
            .take_while(|entry| entry.answer().is_some_and(|answer| answer.is_error));
        let last = failures
            .next()
            .filter(|last| !(may_poll && now_ms - last.at_ms >= PATIENT_MS))?;
        failures
            .any(|failure| failure.mark == last.mark)
            .then_some(Detection::RepeatedError)
    }

    fn cycle(&self, limits: &Thresholds, may_poll: bool) -> Option<Detection> {
        let rounds = limits.cycle_repetitions;
        let mut lengths =
            (2..=limits.cycle_max_length).filter(|length| !self.is_periodic(1, *length as usize));
        lengths.find_map(|length| {
            let arguments_differed =
                self.loop_of(length as usize, (length * rounds) as usize, may_poll)?;
            Some(Detection::Cycle {
                length,
                rounds,
                arguments_differed,
            })
        })
    }

    fn rate(&mut self, now_ms: i64, limits: &Thresholds) -> Option<Detection> {
        while self
            .admitted_at
            .front()
            .is_some_and(|at| now_ms - at >= RATE_WINDOW_MS)
        {
            self.admitted_at.pop_front();
        }
        let limit = limits.calls_per_minute;
        let next_to_expire = self
            .admitted_at
            .get(self.admitted_at.len().checked_sub(limit as usize)?)?;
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
            Mark::Answered(answer) => Some(answer),
            _ => None,
        }
    }
}
