//! Writes texts, times and amounts as the pages show them.

use arrestor_rules::Time;
use arrestor_rules::text::{capitalised, visible};
use chrono::{SecondsFormat, Utc};

pub trait TextForPeople {
    /// Returns the text, with its deceptive characters written as escapes.
    fn shown(&self) -> String;
}

impl TextForPeople for str {
    fn shown(&self) -> String {
        visible(self)
    }
}

impl TextForPeople for Option<String> {
    fn shown(&self) -> String {
        visible(self.as_deref().unwrap_or_default())
    }
}

impl TextForPeople for [String] {
    fn shown(&self) -> String {
        visible(&self.join(", "))
    }
}

pub trait TimeForPeople {
    /// As in `2026-03-01 09:00:00 UTC`.
    fn exact(&self) -> String;
    /// As the `datetime` attribute takes it.
    fn for_machines(&self) -> String;
    fn has_passed(&self) -> bool;
}

impl TimeForPeople for Time {
    fn exact(&self) -> String {
        self.format("%F %T UTC").to_string()
    }

    fn for_machines(&self) -> String {
        self.to_rfc3339_opts(SecondsFormat::Millis, true)
    }

    fn has_passed(&self) -> bool {
        *self <= Utc::now()
    }
}

/// Writes an amount with enough digits that a small one does not look like nothing.
pub fn dollars(amount: f64) -> String {
    match amount.abs() {
        0.0 => "$0.00".into(),
        tiny if tiny < 0.001 => format!("${tiny:.6}"),
        small if small < 1.0 => format!("${small:.4}"),
        large => format!("${large:.2}"),
    }
}

pub trait CostForPeople {
    fn as_cost(&self) -> String;
}

impl CostForPeople for Option<f64> {
    fn as_cost(&self) -> String {
        self.map_or("unpriced".into(), dollars)
    }
}

pub trait CountForPeople {
    fn count(&self) -> u64;

    /// As in `1 call` and `2 calls`.
    fn with_noun(&self, noun: &str) -> String {
        match self.count() {
            1 => format!("1 {noun}"),
            count => format!("{count} {noun}s"),
        }
    }

    /// As in `15.0 MB`.
    fn as_size(&self) -> String {
        match self.count() {
            ..1000 => self.with_noun("byte"),
            bytes @ 1000..1_000_000 => format!("{:.1} kB", bytes as f64 / 1e3),
            bytes => format!("{:.1} MB", bytes as f64 / 1e6),
        }
    }
}

impl CountForPeople for u64 {
    fn count(&self) -> u64 {
        *self
    }
}

impl CountForPeople for i64 {
    fn count(&self) -> u64 {
        self.unsigned_abs()
    }
}

impl CountForPeople for usize {
    fn count(&self) -> u64 {
        *self as u64
    }
}

/// Makes a sentence of an error's message, which begins in lower case and has no full stop.
pub fn as_sentence(message: &str) -> String {
    capitalised(message.trim_end_matches('.')) + "."
}
