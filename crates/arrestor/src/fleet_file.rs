//! Reads a fleet file, with the values of its variables.

use std::path::Path;

use anyhow::{Context, bail};
use arrestor_rules::fleet::{Fleet, blank_rule_fields};
use arrestor_rules::yaml;
use serde_json::Value;

use crate::process::print_stderr;

/// The secrets that stay as they are if a file leaves them out, by the list that holds them.
const OPTIONAL_SECRETS: [(&str, &[&str]); 5] = [
    ("keys", &["secret"]),
    ("mcp-servers", &["headers"]),
    ("agents", &["headers"]),
    ("providers", &["headers", "api-key"]),
    ("webhooks", &["url", "secret", "token"]),
];

/// Reads a fleet file, and expands its variables. That happens after parsing, so that a value can
/// never change the file's structure.
pub fn read(path: &Path) -> anyhow::Result<Value> {
    let mut fleet = parse(path)?;
    expand_all(&mut fleet).with_context(|| path.display().to_string())?;
    Ok(fleet)
}

/// As `read`, but leaves out each secret whose variable is not set. So a job that only compares
/// needs no secrets.
pub fn read_to_compare(path: &Path) -> anyhow::Result<Value> {
    let mut fleet = parse(path)?;
    let mut left_out = 0;
    for workspace in fleet["workspaces"].as_array_mut().into_iter().flatten() {
        for (list, secrets) in OPTIONAL_SECRETS {
            let entries = workspace.get_mut(list).and_then(Value::as_array_mut);
            for entry in entries.into_iter().flatten() {
                left_out += remove_unknown_secrets(entry, secrets);
                if let Some(auth) = entry.get_mut("auth") {
                    left_out += remove_unknown_secrets(auth, &["client-secret"]);
                }
            }
        }
    }
    if left_out > 0 {
        print_stderr(format_args!(
            "Note: secrets whose variables are not set are not compared ({left_out} of them).\n"
        ));
    }
    expand_all(&mut fleet).with_context(|| path.display().to_string())?;
    Ok(fleet)
}

/// Returns how many it has removed.
fn remove_unknown_secrets(entry: &mut Value, secrets: &[&str]) -> usize {
    let Some(members) = entry.as_object_mut() else {
        return 0;
    };
    let before = members.len();
    members.retain(|name, value| {
        !secrets.contains(&name.as_str()) || expand_all(&mut value.clone()).is_ok()
    });
    before - members.len()
}

fn parse(path: &Path) -> anyhow::Result<Value> {
    let content = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let parsed = yaml::parse::<Option<Fleet>>(&content).map_err(anyhow::Error::from);
    let fleet = parsed
        .and_then(|fleet| fleet.context("it is empty"))
        .with_context(|| path.display().to_string())?;
    // Flightdeck cannot give these notes, because it is not sent what is blank.
    for note in blank_rule_fields(&content) {
        print_stderr(format_args!("Note: {note}\n"));
    }
    Ok(serde_json::to_value(fleet)?)
}

/// Expands the variables in every string of the value.
fn expand_all(value: &mut Value) -> anyhow::Result<()> {
    match value {
        Value::String(text) => {
            *text = expand(text)?;
            Ok(())
        }
        Value::Array(items) => items.iter_mut().try_for_each(expand_all),
        Value::Object(members) => members.values_mut().try_for_each(expand_all),
        _ => Ok(()),
    }
}

/// Replaces each `${NAME}` by the value of that environment variable.
fn expand(text: &str) -> anyhow::Result<String> {
    let mut parts = text.split("${");
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let Some((name, rest)) = part.split_once('}').filter(|(name, _)| is_name(name)) else {
            bail!("a `${{` is not followed by a variable's name and `}}`");
        };
        let value = std::env::var(name)
            .ok()
            .filter(|value| !value.trim().is_empty())
            .with_context(|| format!("the variable {name} is not set, or is empty"))?;
        expanded += value.trim();
        expanded += rest;
    }
    Ok(expanded)
}
