//! Caps on calls and on spend.

use crate::usage::Usd;

/// A quantity that a budget can cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meter {
    SessionCalls,
    SessionUsd,
    DailyUsd,
    MonthlyUsd,
}

impl Meter {
    pub const ALL: [Self; 4] = [
        Self::SessionCalls,
        Self::SessionUsd,
        Self::DailyUsd,
        Self::MonthlyUsd,
    ];

    /// The key of the setting that caps this meter.
    pub fn setting(self) -> &'static str {
        match self {
            Self::SessionCalls => "budget.session-calls",
            Self::SessionUsd => "budget.session-usd",
            Self::DailyUsd => "budget.daily-usd",
            Self::MonthlyUsd => "budget.monthly-usd",
        }
    }

    pub fn is_per_session(self) -> bool {
        matches!(self, Self::SessionCalls | Self::SessionUsd)
    }

    /// Whether the meter's amounts are in the unit of `Usd`. Otherwise it counts calls.
    pub fn is_money(self) -> bool {
        self != Self::SessionCalls
    }

    pub fn in_dollars_or_calls(self, amount: u64) -> serde_json::Value {
        if self.is_money() {
            Usd(amount).dollars().into()
        } else {
            amount.into()
        }
    }
}

/// The cap on each meter, if it has one, in the order of `Meter::ALL`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget([Option<u64>; 4]);

impl Budget {
    pub fn set(&mut self, meter: Meter, cap: u64) {
        self.0[meter as usize] = Some(cap);
    }

    pub fn caps(&self) -> impl Iterator<Item = (Meter, u64)> {
        Meter::ALL
            .into_iter()
            .zip(self.0)
            .filter_map(|(meter, cap)| Some((meter, cap?)))
    }

    pub fn caps_money(&self) -> bool {
        self.caps().any(|(meter, _)| meter.is_money())
    }
}

/// Whether growing from `before` to `after` passes 80% of the cap.
pub fn needs_warning(before: u64, after: u64, cap: u64) -> bool {
    let threshold = cap - cap / 5;
    (before + 1..=after).contains(&threshold)
}
