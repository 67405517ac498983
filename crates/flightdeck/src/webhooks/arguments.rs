//! Picks the arguments of a held call that a webhook's message may show.

use std::sync::Arc;

use arrestor_rules::content::{ContentRules, Inspection, Layout, Scanner};
use arrestor_rules::json::{self, Object};
use arrestor_rules::text::{excerpt, visible};
use serde_json::value::RawValue;

/// Returns the name and the text of each chosen argument that the call has.
pub fn shown(
    arguments: &RawValue,
    names: &[String],
    rules: &ContentRules,
) -> Result<Vec<(String, String)>, String> {
    // A local call's masked values are back in its arguments, and must not reach a chat either.
    let mut redacted = None;
    if let Some(scanner) = Scanner::new(rules)?
        && scanner.replaces_values()
    {
        redacted = Inspection::new(Arc::new(scanner)).json(arguments.get(), &Layout::PLAIN);
    }
    let arguments = redacted.as_deref().unwrap_or(arguments.get());

    let mut shown = Vec::new();
    for name in names {
        if let Some(value) = find(arguments, name) {
            shown.push((name.clone(), as_text(value)));
        }
    }
    Ok(shown)
}

/// Finds a value by its path. A name with dots counts only if no such path exists, so that an agent
/// cannot put a harmless `invoice.amount` in front of the real one.
fn find<'a>(json: &'a str, path: &str) -> Option<&'a str> {
    let nested = path
        .split_once('.')
        .and_then(|(step, rest)| find(member(json, step)?, rest));
    nested.or_else(|| member(json, path))
}

/// Returns an object's member by its name, or an array's item by its index.
fn member<'a>(json: &'a str, step: &str) -> Option<&'a str> {
    if let Ok(object) = Object::parse(json) {
        return object.member(step).map(RawValue::get);
    }
    let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    Some(items.get(step.parse::<usize>().ok()?)?.get())
}

/// A number keeps its digits as the agent wrote them.
fn as_text(value: &str) -> String {
    if value.starts_with('"') {
        excerpt(&visible(&excerpt(json::unquoted(value).trim())))
    } else {
        excerpt(&visible(&excerpt(&json::compact(value))))
    }
}
