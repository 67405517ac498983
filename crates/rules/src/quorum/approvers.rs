//! Reads a rule's `approvers`.

use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::person::is_email_address;
use crate::settings::value::as_list;
use crate::text::{check_pasted, excerpt};

const MAX_APPROVERS: usize = 100;
const FORM: &str = "user:EMAIL, token:NAME or group:NAME";

/// A directory's name for a group has commas and spaces, so those part two only before another approver.
static GAP_BEFORE_APPROVER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i)[,\s]+(user:|token:|group:|$)").expect("it is valid"));

/// Reads a list, or a text with commas or line breaks. Use it as `deserialize_with`.
pub fn read_approvers<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let value = Value::deserialize(input)?;
    approvers_in(&value).map_err(|why| serde::de::Error::custom(format!("`approvers` {why}")))
}

fn approvers_in(value: &Value) -> Result<Vec<String>, String> {
    let mut approvers = Vec::new();
    for item in as_list(value).iter().filter(|item| !item.is_null()) {
        let Some(text) = item.as_str() else {
            return Err(format!(
                "has {}: write {FORM}, with no space after the colon",
                excerpt(&item.to_string())
            ));
        };
        let lines = GAP_BEFORE_APPROVER.replace_all(text, "\n$1");
        for entry in lines.lines().map(str::trim).filter(|it| !it.is_empty()) {
            let approver = in_plain_form(entry)?;
            if !approvers.contains(&approver) {
                approvers.push(approver);
            }
            if approvers.len() > MAX_APPROVERS {
                return Err(format!("has more than {MAX_APPROVERS}; name a group"));
            }
        }
    }
    // An empty list would let anyone approve, which is hardly what a blank was meant to say.
    if approvers.is_empty() {
        return Err("is empty; name someone, or leave it out".into());
    }
    Ok(approvers)
}

/// Writes an approver as a voter's name is written. Only an address is compared without case.
fn in_plain_form(entry: &str) -> Result<String, String> {
    check_pasted(entry)?;
    let (kind, name) = entry.split_once(':').unwrap_or_default();
    let name = name.trim();
    let is_directory_name = name.contains('=');
    let is_one_name = (1..=256).contains(&name.len())
        && (is_directory_name || !name.contains([',', ';']))
        && !name.contains("${")
        && !name.contains(char::is_control);
    match kind.trim().to_lowercase().as_str() {
        "user"
            if is_one_name
                && is_email_address(name)
                && !name.contains('*')
                && !name.ends_with('.') =>
        {
            Ok(format!("user:{}", name.to_ascii_lowercase()))
        }
        kind @ ("token" | "group") if is_one_name => Ok(format!("{kind}:{name}")),
        _ => Err(format!("has {:?}, which is not {FORM}", excerpt(entry))),
    }
}
