//! Caps on calls and on spend.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Number, Value, json};

use crate::Time;
use crate::digest::Digest;
use crate::settings::value::{dollars, number};
use crate::usage::Usd;

/// The highest rate that a caller can be capped at.
const MAX_CALLS_PER_MINUTE: u32 = 10_000_000;

/// A quantity that a budget can cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Meter {
    SessionCalls,
    SessionUsd,
    KeyDailyCalls,
    KeyDailyUsd,
    KeyMonthlyUsd,
    DailyUsd,
    MonthlyUsd,
    KeyCallsPerMinute,
}

/// Whose use a meter counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Session,
    Key,
    Workspace,
}

impl Meter {
    pub const ALL: [Self; 8] = [
        Self::SessionCalls,
        Self::SessionUsd,
        Self::KeyDailyCalls,
        Self::KeyDailyUsd,
        Self::KeyMonthlyUsd,
        Self::DailyUsd,
        Self::MonthlyUsd,
        Self::KeyCallsPerMinute,
    ];

    /// The key of the setting that caps this meter.
    pub fn setting(self) -> &'static str {
        match self {
            Self::SessionCalls => "budget.session-calls",
            Self::SessionUsd => "budget.session-usd",
            Self::KeyDailyCalls => "budget.key-daily-calls",
            Self::KeyDailyUsd => "budget.key-daily-usd",
            Self::KeyMonthlyUsd => "budget.key-monthly-usd",
            Self::DailyUsd => "budget.daily-usd",
            Self::MonthlyUsd => "budget.monthly-usd",
            Self::KeyCallsPerMinute => "budget.key-calls-per-minute",
        }
    }

    pub fn capped_by(setting: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|meter| meter.setting() == setting)
    }

    pub fn scope(self) -> Scope {
        match self {
            Self::SessionCalls | Self::SessionUsd => Scope::Session,
            Self::DailyUsd | Self::MonthlyUsd => Scope::Workspace,
            Self::KeyDailyCalls
            | Self::KeyDailyUsd
            | Self::KeyMonthlyUsd
            | Self::KeyCallsPerMinute => Scope::Key,
        }
    }

    /// Whether the meter's amounts are in the unit of `Usd`. Otherwise it counts calls.
    pub fn is_money(self) -> bool {
        !matches!(
            self,
            Self::SessionCalls | Self::KeyDailyCalls | Self::KeyCallsPerMinute
        )
    }

    /// Names the period that a call at this time belongs to, in UTC. A session is one period.
    ///
    /// For the rate it is the hour, so that people do not hear of a busy caller every minute.
    pub fn period(self, at: Time) -> Option<String> {
        let format = match self {
            Self::SessionCalls | Self::SessionUsd => return None,
            Self::KeyCallsPerMinute => "%Y-%m-%dT%H",
            Self::KeyDailyCalls | Self::KeyDailyUsd | Self::DailyUsd => "%Y-%m-%d",
            Self::KeyMonthlyUsd | Self::MonthlyUsd => "%Y-%m",
        };
        Some(at.format(format).to_string())
    }

    pub fn in_dollars_or_calls(self, amount: u64) -> Number {
        if self.is_money() {
            Number::from_f64(Usd(amount).dollars()).expect("an amount is finite")
        } else {
            amount.into()
        }
    }

    /// Reads a cap for this meter, and rewrites it in its canonical form.
    pub(crate) fn read_cap(self, value: &mut Value) -> Result<u64, String> {
        match self {
            _ if self.is_money() => dollars(value),
            Self::KeyCallsPerMinute => number(value, 1..=MAX_CALLS_PER_MINUTE).map(u64::from),
            _ => number(value, 0..=u32::MAX).map(u64::from),
        }
    }
}

/// The cap on each meter, if it has one, in the order of `Meter::ALL`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget([Option<u64>; Meter::ALL.len()]);

impl Budget {
    /// Reads a setting's value as the cap on this meter.
    pub(crate) fn read(&mut self, meter: Meter, value: &mut Value) -> Result<(), String> {
        self.0[meter as usize] = Some(meter.read_cap(value)?);
        Ok(())
    }

    pub fn cap(&self, meter: Meter) -> Option<u64> {
        self.0[meter as usize]
    }

    /// The caps on totals, which are all but the rate.
    pub fn caps(&self) -> impl Iterator<Item = (Meter, u64)> {
        Meter::ALL
            .into_iter()
            .filter(|meter| *meter != Meter::KeyCallsPerMinute)
            .filter_map(|meter| Some((meter, self.cap(meter)?)))
    }

    /// This budget, with the caps that one caller has of its own.
    pub fn overridden_by(mut self, own: &KeyBudget) -> Self {
        for (meter, cap) in own.caps() {
            self.0[meter as usize] = Some(cap);
        }
        self
    }
}

/// One caller's own caps. Each takes the place of the workspace's `budget.key-*` setting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct KeyBudget {
    #[serde(
        alias = "dailyUsd",
        deserialize_with = "dollar_cap",
        skip_serializing_if = "Option::is_none"
    )]
    pub daily_usd: Option<Usd>,
    #[serde(
        alias = "monthlyUsd",
        deserialize_with = "dollar_cap",
        skip_serializing_if = "Option::is_none"
    )]
    pub monthly_usd: Option<Usd>,
    #[serde(
        alias = "dailyCalls",
        deserialize_with = "call_cap",
        skip_serializing_if = "Option::is_none"
    )]
    pub daily_calls: Option<u64>,
    #[serde(
        alias = "callsPerMinute",
        deserialize_with = "rate_cap",
        skip_serializing_if = "Option::is_none"
    )]
    pub calls_per_minute: Option<u64>,
}

impl KeyBudget {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    fn caps(&self) -> impl Iterator<Item = (Meter, u64)> {
        let caps = [
            (Meter::KeyDailyUsd, self.daily_usd.map(|usd| usd.0)),
            (Meter::KeyMonthlyUsd, self.monthly_usd.map(|usd| usd.0)),
            (Meter::KeyDailyCalls, self.daily_calls),
            (Meter::KeyCallsPerMinute, self.calls_per_minute),
        ];
        caps.into_iter()
            .filter_map(|(meter, cap)| Some((meter, cap?)))
    }
}

/// Reads a caller's cap as the setting that it overrides is read.
fn own_cap<'de, D: Deserializer<'de>>(meter: Meter, input: D) -> Result<Option<u64>, D::Error> {
    let Some(mut value) = Option::<Value>::deserialize(input)? else {
        return Ok(None);
    };
    match meter.read_cap(&mut value) {
        Ok(cap) => Ok(Some(cap)),
        Err(why) => Err(serde::de::Error::custom(format!("this cap {why}"))),
    }
}

fn dollar_cap<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Usd>, D::Error> {
    Ok(own_cap(Meter::KeyDailyUsd, input)?.map(Usd))
}

fn call_cap<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    own_cap(Meter::KeyDailyCalls, input)
}

fn rate_cap<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    own_cap(Meter::KeyCallsPerMinute, input)
}

/// The cap that a call did not fit under, as the record of its refusal has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overrun {
    /// The key of the cap's setting.
    pub budget: String,
    /// In dollars or in calls.
    pub limit: Number,
    /// What was spent or reserved. `None` if the call was refused because it has no price.
    pub used: Option<Number>,
    pub period: Option<String>,
}

impl Overrun {
    pub fn new(meter: Meter, cap: u64, used: Option<u64>, at: Time) -> Self {
        Self {
            budget: meter.setting().to_owned(),
            limit: meter.in_dollars_or_calls(cap),
            used: used.map(|used| meter.in_dollars_or_calls(used)),
            period: meter.period(at),
        }
    }

    /// A cap of a later release is taken for the workspace's.
    pub fn scope(&self) -> Scope {
        Meter::capped_by(&self.budget).map_or(Scope::Workspace, Meter::scope)
    }

    /// Names the news that this refusal is, within its workspace. People hear each piece of news
    /// once. A cap that has been changed is another cap.
    pub fn topic(&self, key_name: &str, session: &str) -> Digest {
        let is_unpriced = self.used.is_none();
        let subject = match self.scope() {
            Scope::Session => session,
            // A missing price is the same news whoever meets it.
            Scope::Key if !is_unpriced => key_name,
            Scope::Key | Scope::Workspace => "",
        };
        let topic = json!([self.budget, self.limit, self.period, subject, is_unpriced]);
        Digest::of(topic.to_string())
    }
}

/// Whether growing from `before` to `after` passes 80% of the cap.
pub fn needs_warning(before: u64, after: u64, cap: u64) -> bool {
    let threshold = cap - cap / 5;
    (before + 1..=after).contains(&threshold)
}
