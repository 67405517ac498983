//! Tells what each answered call has gained, by the calls before it, and applies the stall rule.

use super::{Entry, History, POLLING_PAUSE_MS};
use crate::loops::stall::{Gain, STALL_LIFETIME_MS};
use crate::loops::{Answer, Detection, Rule, Step, Thresholds};

/// Needless calls are counted among this many of the newest.
const NEEDLESS_WINDOW: usize = 30;

impl History {
    /// The answered calls that count as the same as this one, newest first.
    fn twins(&self, step: Step) -> impl Iterator<Item = &Entry> + Clone {
        let newest = self.entries.iter().rev();
        newest.filter(move |entry| entry.key == step.key && entry.answer().is_some())
    }

    /// Whether a call that is made at this time polls, after a pause.
    fn is_patient(&self, step: Step, at_ms: i64) -> bool {
        let twin = self.twins(step).next();
        self.may_poll(step) && twin.is_some_and(|twin| at_ms - twin.at_ms >= POLLING_PAUSE_MS)
    }

    /// Whether the same call has been answered before, and nothing suggests another answer now.
    fn has_no_reason(&self, step: Step, at_ms: i64) -> bool {
        let mut answers = self.twins(step).map(Entry::answer);
        let Some(last_answer) = answers.next() else {
            return false;
        };
        let has_changed = self.may_poll(step) && answers.any(|answer| answer != last_answer);
        let newest = self.entries.iter().rev();
        let mut since_twin =
            newest.take_while(|entry| entry.key != step.key || entry.answer().is_none());
        let has_new_call = since_twin.any(|entry| entry.gain() == Some(Gain::NewCall));
        !has_changed && !has_new_call && !self.is_patient(step, at_ms)
    }

    pub(super) fn gain_of(&self, step: Step, at_ms: i64, answer: Answer) -> Gain {
        let is_known_answer = self.twins(step).any(|twin| twin.answer() == Some(answer));
        if self.is_patient(step, at_ms) {
            Gain::NewAnswer
        } else if is_known_answer && self.has_no_reason(step, at_ms) {
            Gain::Needless
        } else if is_known_answer || answer.is_error {
            Gain::Fruitless
        } else if self.twins(step).next().is_some() {
            Gain::NewAnswer
        } else {
            Gain::NewCall
        }
    }

    /// Detects a call that goes on with a stall, or that adds to too many needless ones.
    pub(super) fn stalled(
        &mut self,
        step: Step,
        now_ms: i64,
        limits: &Thresholds,
    ) -> Option<Detection> {
        let Rule::Progress { tool, .. } = step.rule else {
            return None;
        };
        if limits.stall == 0 || self.is_patient(step, now_ms) {
            return None;
        }
        self.stall.take_if(|stall| stall.has_lapsed(now_ms, limits));
        if let Some(stall) = &self.stall
            && let Some(detection) = stall.detect(tool, limits)
        {
            return Some(detection);
        }

        let recent = self.entries.iter().rev().skip(1).take(NEEDLESS_WINDOW);
        let mut needless = recent.filter(|entry| entry.gain() == Some(Gain::Needless));
        let newest = needless.next()?;
        let count = 1 + needless.count() as u32;
        let is_refused = count >= limits.needless_calls()
            && now_ms - newest.at_ms < STALL_LIFETIME_MS
            && self.has_no_reason(step, now_ms);
        is_refused.then_some(Detection::NeedlessRepeats { count })
    }
}
