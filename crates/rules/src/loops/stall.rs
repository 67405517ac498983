//! The stall rule: it refuses a session whose calls have stopped getting anywhere.

use serde::{Deserialize, Serialize};

use super::{Detection, Thresholds};

/// A stall refuses nothing once this long has passed since its last fruitless call.
pub(super) const STALL_LIFETIME_MS: i64 = 5 * 60_000;
/// An agent can invent tools without end, so a stall remembers only the newest.
const MAX_TOOLS: usize = 64;

/// What an answered call has done for its session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Gain {
    /// A call that the session had not made before has succeeded.
    NewCall,
    /// A known call has succeeded with a new answer, or has polled after a pause.
    NewAnswer,
    /// It failed, or got an answer that it had got before.
    Fruitless,
    /// It got an answer that it had got before, and no new call had succeeded in between.
    Needless,
}

impl Gain {
    pub fn is_progress(self) -> bool {
        matches!(self, Self::NewCall | Self::NewAnswer)
    }
}

/// The fruitless calls since a session's last progress.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Stall {
    count: u32,
    tools: Vec<u32>,
    last_call_at_ms: i64,
}

impl Stall {
    pub fn add(&mut self, tool: u32, at_ms: i64) {
        self.count = self.count.saturating_add(1);
        self.last_call_at_ms = self.last_call_at_ms.max(at_ms);
        remember(&mut self.tools, tool);
    }

    pub fn has_lapsed(&self, now_ms: i64, limits: &Thresholds) -> bool {
        self.count >= limits.stall && now_ms - self.last_call_at_ms >= STALL_LIFETIME_MS
    }

    /// Detects a call to one of the tools that made up a stall.
    pub fn detect(&self, tool: u32, limits: &Thresholds) -> Option<Detection> {
        let is_stalled = self.count >= limits.stall && self.tools.contains(&tool);
        is_stalled.then_some(Detection::Stall { count: self.count })
    }
}

/// Adds a tool to a bounded set.
pub(super) fn remember(tools: &mut Vec<u32>, tool: u32) {
    if tools.contains(&tool) {
        return;
    }
    if tools.len() == MAX_TOOLS {
        tools.remove(0);
    }
    tools.push(tool);
}

impl Thresholds {
    /// How many needless calls a session may make lately. It is 4 by default, and grows with each
    /// threshold, so that it refuses no plain repetition or cycle that those allow.
    pub(super) fn needless_calls(&self) -> u32 {
        let in_a_repetition = self.repetitions - 1;
        let in_a_cycle = self.cycle_max_length * (self.cycle_repetitions - 2);
        let in_a_stall = self.stall * 2 / 5;
        in_a_repetition.max(in_a_cycle).max(in_a_stall)
    }
}
