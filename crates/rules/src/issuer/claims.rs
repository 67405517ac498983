//! Judges the claims of a token whose signature is good. Each error completes "The token …".

use chrono::{SecondsFormat, TimeDelta};
use serde_json::{Map, Value};

use super::{IssuerSpec, MAX_CALLER_BYTES, can_name_caller};
use crate::Time;
use crate::settings::value::{as_list, text};
use crate::text::excerpt;

pub type Claims = Map<String, Value>;

/// How far an issuer's clock may be ahead.
const CLOCK_TOLERANCE: TimeDelta = TimeDelta::seconds(60);

/// Checks that a token is valid now, and returns when it expires.
pub fn check_times(claims: &Claims, now: Time) -> Result<Time, String> {
    let show = |time: Time| time.to_rfc3339_opts(SecondsFormat::Secs, true);
    let Some(expires_at) = time_in(claims, "exp")? else {
        return Err("has no expiry (`exp`)".into());
    };
    if expires_at <= now {
        return Err(format!("expired at {}", show(expires_at)));
    }
    if let Some(starts_at) = time_in(claims, "nbf")?
        && now + CLOCK_TOLERANCE < starts_at
    {
        return Err(format!("is not valid yet, not before {}", show(starts_at)));
    }
    Ok(expires_at)
}

fn time_in(claims: &Claims, name: &str) -> Result<Option<Time>, String> {
    let Some(claim) = claims.get(name) else {
        return Ok(None);
    };
    let seconds = claim.as_f64();
    match seconds.and_then(|seconds| Time::from_timestamp_millis((seconds * 1000.0) as i64)) {
        Some(time) => Ok(Some(time)),
        None => Err(format!("has an `{name}` that is no time in seconds")),
    }
}

impl IssuerSpec {
    pub fn is_audience_of(&self, claims: &Claims) -> bool {
        let audiences = claims.get("aud").map_or(&[][..], as_list);
        let mut audiences = audiences.iter().filter_map(Value::as_str);
        audiences.any(|audience| self.has_audience(audience))
    }

    /// Checks the required claims, and returns the caller's name.
    ///
    /// An error names the claim and not the values that it needs, since anyone with a token of the
    /// issuer can read it.
    pub fn caller_of(&self, claims: &Claims) -> Result<String, String> {
        if let Some(claim) = first_unmet(&self.require, claims) {
            return Err(format!("lacks a required value in its claim `{claim}`"));
        }

        let name_claim = self.name_claim.as_deref().unwrap_or("sub");
        let name = match claims.get(name_claim) {
            Some(Value::String(name)) if !name.is_empty() => name.clone(),
            Some(Value::Number(number)) => number.to_string(),
            _ => return Err(format!("has no claim `{name_claim}` to name its caller")),
        };
        // Some providers let people type in any address.
        let is_unverified = claims
            .get("email_verified")
            .is_some_and(|is| text(is) == "false");
        if name_claim == "email" && is_unverified {
            return Err("has an `email` that is not verified".into());
        }

        let caller = format!("{}:{name}", self.id);
        if !can_name_caller(&caller) || name.trim() != name {
            return Err(format!(
                "names the caller {:?}, but a name is up to {MAX_CALLER_BYTES} bytes, with no \
                 control character and no space around it",
                excerpt(&caller)
            ));
        }
        Ok(caller)
    }
}

/// The first required claim that does not hold what it must.
fn first_unmet<'a>(require: &'a Claims, claims: &Claims) -> Option<&'a str> {
    for (name, wanted) in require {
        let is_met = match (wanted, claims.get(name)) {
            (_, None) => false,
            (Value::Object(inner), Some(Value::Object(members))) => {
                first_unmet(inner, members).is_none()
            }
            (Value::Object(_), Some(_)) => false,
            (_, Some(claim)) => as_list(wanted)
                .iter()
                .any(|value| holds(name, claim, &text(value))),
        };
        if !is_met {
            return Some(name);
        }
    }
    None
}

/// Whether a claim is this value, or is a list that has it. YAML does not keep `7` from `"7"`, so
/// values are compared as text.
fn holds(name: &str, claim: &Value, wanted: &str) -> bool {
    let is_list_of_words = matches!(name, "scope" | "scp");
    as_list(claim).iter().any(|value| match value {
        Value::String(words) if is_list_of_words => words.split(' ').any(|word| word == wanted),
        Value::String(whole) => whole == wanted,
        Value::Number(_) | Value::Bool(_) => text(value) == wanted,
        Value::Null | Value::Array(_) | Value::Object(_) => false,
    })
}
