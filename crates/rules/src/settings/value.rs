//! Readers for each kind of value.
//!
//! Each accepts text or the native type, and rewrites the value in its canonical form.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::usage::Usd;

/// A string's trimmed text, or the JSON of any other value.
pub(crate) fn text(value: &Value) -> String {
    match value.as_str() {
        Some(text) => text.trim().to_owned(),
        None => value.to_string(),
    }
}

/// Reads `true` or `false`, in any letter case.
pub fn switch(value: &mut Value) -> Result<bool, String> {
    let on = text(value)
        .to_lowercase()
        .parse()
        .map_err(|_| format!("must be true or false, not {value}"))?;
    *value = Value::Bool(on);
    Ok(on)
}

/// Reads a whole number in any spelling that has one meaning. Helm writes a million as `1e+06`, and
/// Terraform may write 300 as `300.0` or in quotes.
pub fn whole_number(text: &str) -> Option<u64> {
    /// Up to here, a float holds every whole number.
    const MAX_EXACT: f64 = (1u64 << 53) as f64;

    let text = text.trim();
    if let Ok(number) = text.parse() {
        return Some(number);
    }
    // In much of the world, `1.000` is a thousand.
    if text.ends_with(".000") {
        return None;
    }
    let number: f64 = text.parse().ok()?;
    let is_whole = number.fract() == 0.0 && (0.0..=MAX_EXACT).contains(&number);
    is_whole.then_some(number as u64)
}

/// Reads a size with its unit, or a number of bytes.
pub fn size_in_bytes(text: &str) -> Option<u64> {
    let with_unit = || text.parse().ok().map(|size: bytesize::ByteSize| size.0);
    whole_number(text).or_else(with_unit)
}

/// Makes the parser of a flag that takes a whole number.
pub fn number_flag(
    range: RangeInclusive<u32>,
) -> impl Fn(&str) -> Result<u32, String> + Clone + Send + Sync {
    move |text| number(&mut text.into(), range.clone())
}

/// Reads a member that is a whole number, however it is spelt. Use it as `deserialize_with`.
pub fn optional_number<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    let value = Option::<Value>::deserialize(input)?;
    let read = value.map(|mut value| number(&mut value, 0..=u32::MAX));
    read.transpose().map_err(serde::de::Error::custom)
}

pub fn number(value: &mut Value, range: RangeInclusive<u32>) -> Result<u32, String> {
    let number = whole_number(&text(value))
        .and_then(|number| u32::try_from(number).ok())
        .filter(|number| range.contains(number));
    let number = number.ok_or_else(|| {
        format!(
            "must be a whole number from {} to {}, not {value}",
            range.start(),
            range.end()
        )
    })?;
    *value = number.into();
    Ok(number)
}

pub fn duration(value: &mut Value, range: RangeInclusive<Duration>) -> Result<Duration, String> {
    let show = humantime::format_duration;
    let length = humantime::parse_duration(&text(value).to_lowercase())
        .ok()
        .filter(|length| range.contains(length));
    let length = length.ok_or_else(|| {
        format!(
            "must be a duration with its unit, from {} to {}, not {value}",
            show(*range.start()),
            show(*range.end())
        )
    })?;
    *value = show(length).to_string().into();
    Ok(length)
}

/// Reads one of the names in `choices`, in any letter case, and returns what it stands for.
pub fn choice<T: Copy>(value: &mut Value, choices: &[(&str, T)]) -> Result<T, String> {
    let written = text(value);
    let Some((name, chosen)) = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(&written))
    else {
        let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        return Err(format!("must be one of {}, not {value}", names.join(", ")));
    };
    *value = (*name).into();
    Ok(*chosen)
}

/// Reads a list of names. A name that looks like several is refused, since it would silently match
/// nothing.
pub fn names(value: &mut Value) -> Result<Vec<String>, String> {
    let names = entries(value)?;
    let is_stray =
        |c: char| c.is_whitespace() || c.is_control() || ";|[]{}\"'“”‘’，\u{200b}".contains(c);
    if let Some(name) = names.iter().find(|name| name.contains(is_stray)) {
        return Err(format!(
            "has the entry {name:?}: separate names with commas, without quotes or brackets"
        ));
    }

    *value = names.clone().into();
    Ok(names)
}

/// Reads a list of values that may have spaces, as a phone number does.
pub fn phrases(value: &mut Value) -> Result<Vec<String>, String> {
    let phrases = entries(value)?;
    let is_several = |phrase: &&String| {
        phrase.contains([';', '|', '[', '"']) || (phrase.contains('@') && phrase.contains(' '))
    };
    if let Some(phrase) = phrases.iter().find(is_several) {
        return Err(format!(
            "has the entry {phrase:?}: separate values with commas, without quotes or brackets"
        ));
    }
    *value = phrases.clone().into();
    Ok(phrases)
}

/// Splits a list, or a text with commas or line breaks, into its entries.
fn entries(value: &Value) -> Result<Vec<String>, String> {
    let parts = as_list(value);
    if !parts
        .iter()
        .all(|part| part.is_string() || part.is_number())
    {
        return Err(format!("must be a list of names, not {value}"));
    }

    let joined = parts.iter().map(text).collect::<Vec<_>>().join(",");
    let names: Vec<_> = joined
        .split([',', '\n'])
        .map(str::trim)
        .filter(|name| !name.is_empty())
        .map(str::to_owned)
        .collect();

    if let Some(name) = names.iter().find(|name| name.contains("${")) {
        return Err(format!(
            "has the entry {name:?}, but no variable is expanded here"
        ));
    }
    Ok(names)
}

/// Reads a field of a fleet file as `names` does. Null is an empty list.
pub fn list<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let Some(mut value) = Option::<Value>::deserialize(input)? else {
        return Ok(Vec::new());
    };
    names(&mut value).map_err(|why| serde::de::Error::custom(format!("this field {why}")))
}

/// Reads regular expressions, as an array or one to a line, since they may hold commas.
pub fn patterns(value: &mut Value) -> Result<Vec<String>, String> {
    let parts = as_list(value);
    let texts: Option<Vec<_>> = parts.iter().map(Value::as_str).collect();
    let texts = texts
        .ok_or_else(|| format!("must be a list of regular expressions in quotes, not {value}"))?;
    let patterns: Vec<_> = texts
        .into_iter()
        .flat_map(str::lines)
        .filter(|line| !line.trim().is_empty())
        .map(str::to_owned)
        .collect();
    crate::content::check_patterns(&patterns)?;
    *value = patterns.clone().into();
    Ok(patterns)
}

/// Reads an amount in dollars, and returns it in billionths of a dollar.
pub fn dollars(value: &mut Value) -> Result<u64, String> {
    let amount = Usd::read(value)?;
    *value = amount.dollars().into();
    Ok(amount.0)
}

/// The items of an array, or any other value as a list of one.
pub fn as_list(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items.as_slice(),
        single => std::slice::from_ref(single),
    }
}
