//! Reads query parameters into typed filters, for the API and the console alike.

use std::collections::BTreeMap;

use arrestor_rules::Time;
use arrestor_rules::audit::kind;
use arrestor_rules::call::Plane;
use arrestor_rules::text::excerpt;
use chrono::{NaiveDate, NaiveTime, TimeDelta};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

use crate::error::{Error, Result};

/// The parameters of a request, each with its distinct values.
#[derive(Clone, Default)]
pub struct Parameters(pub BTreeMap<String, Vec<String>>);

impl Parameters {
    pub fn parse(query: Option<&str>) -> Self {
        let mut parameters = Self::default();
        for (name, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            let name = if name == "tenant_id" {
                "workspace_id".into()
            } else {
                name.into_owned()
            };
            let values = parameters.0.entry(name).or_default();
            if !values.iter().any(|earlier| *earlier == value) {
                values.push(value.into_owned());
            }
        }
        parameters
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.first().map(String::as_str)
    }

    /// Reads the parameters that `T` has fields for. Several values count as a list with commas.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        let member = |(name, values): (&String, &Vec<String>)| (name.clone(), values.join(","));
        let members = serde_json::Value::from_iter(self.0.iter().map(member));
        serde_path_to_error::deserialize(members).map_err(|error| {
            let name = error.path().to_string();
            match name.as_str() {
                "." => Error::Invalid(format!("the URL has a {}", error.inner())),
                _ => Error::Invalid(format!("`{name}` {}", error.inner())),
            }
        })
    }
}

/// A type that a parameter's text can stand for.
pub trait Parameter: Sized {
    /// Describes the valid texts, for an error message.
    fn expected() -> String;
    fn parse(text: &str) -> Option<Self>;
}

/// A parameter that is one of a few names, in any letter case.
pub trait Choice: Copy {
    fn choices() -> Vec<(&'static str, Self)>;
}

fn names<T: Choice>() -> String {
    let names = Vec::from_iter(T::choices().into_iter().map(|(name, _)| name));
    names.join(", ")
}

impl<T: Choice> Parameter for T {
    fn expected() -> String {
        format!("one of {}", names::<T>())
    }

    fn parse(text: &str) -> Option<Self> {
        let mut choices = T::choices().into_iter();
        let (_, chosen) = choices.find(|(name, _)| name.eq_ignore_ascii_case(text.trim()))?;
        Some(chosen)
    }
}

impl<T: Choice> Parameter for Vec<T> {
    fn expected() -> String {
        format!("any of {}", names::<T>())
    }

    fn parse(text: &str) -> Option<Self> {
        text.split(',').map(T::parse).collect()
    }
}

impl Choice for bool {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![("true", true), ("false", false), ("1", true), ("0", false)]
    }
}

impl Choice for Plane {
    fn choices() -> Vec<(&'static str, Self)> {
        Self::ALL.map(|plane| (plane.name(), plane)).into()
    }
}

impl Choice for kind::Group {
    fn choices() -> Vec<(&'static str, Self)> {
        Self::ALL.into()
    }
}

impl Parameter for usize {
    fn expected() -> String {
        "a whole number".into()
    }

    fn parse(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

/// Reads a parameter. Use it as a field's `deserialize_with`.
pub fn required<'de, D: Deserializer<'de>, T: Parameter>(
    input: D,
) -> std::result::Result<T, D::Error> {
    read(input, &T::expected(), T::parse)
}

/// As `required`, for a field that is an `Option`.
pub fn optional<'de, D: Deserializer<'de>, T: Parameter>(
    input: D,
) -> std::result::Result<Option<T>, D::Error> {
    required(input).map(Some)
}

/// Reads a time. A date stands for its first moment, in UTC.
pub fn start_time<'de, D: Deserializer<'de>>(
    input: D,
) -> std::result::Result<Option<Time>, D::Error> {
    time(input, NaiveTime::MIN)
}

/// Reads a time. A date stands for its last moment, in UTC.
pub fn end_time<'de, D: Deserializer<'de>>(
    input: D,
) -> std::result::Result<Option<Time>, D::Error> {
    time(input, NaiveTime::MIN - TimeDelta::microseconds(1))
}

fn time<'de, D: Deserializer<'de>>(
    input: D,
    time_of_day: NaiveTime,
) -> std::result::Result<Option<Time>, D::Error> {
    let expected = "a date (2026-03-01) or a time with its zone (2026-03-01T09:00:00Z)";
    let parse = |text: &str| match text.parse::<NaiveDate>() {
        Ok(day) => Some(day.and_time(time_of_day).and_utc()),
        Err(_) => text.parse().ok(),
    };
    read(input, expected, parse).map(Some)
}

/// Reads a parameter with `parse`. `expected` describes a valid text, for the error message.
pub fn read<'de, D: Deserializer<'de>, T>(
    input: D,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> std::result::Result<T, D::Error> {
    let text = String::deserialize(input)?;
    let wrong = || D::Error::custom(format!("must be {expected}, not `{}`", excerpt(&text)));
    parse(text.trim()).ok_or_else(wrong)
}

/// Refuses a period that ends before it begins, since its empty list would mislead.
pub fn check_period(from: Option<Time>, to: Option<Time>) -> Result<()> {
    if let Some(from) = from
        && let Some(to) = to
        && from > to
    {
        return Err(Error::Invalid("`from` is later than `to`".into()));
    }
    Ok(())
}
