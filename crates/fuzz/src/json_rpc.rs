//! What is judged must be what a server reads, and what a reviewer is shown.

use std::collections::BTreeMap;

use arrestor_rules::digest::Digest;
use arrestor_rules::json;
use arrestor_rules::mcp::Message;
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// Reads a member as a server would that ignores letter case, and takes the last of several. It
/// panics if there are several.
fn lenient_member<'a>(object: &'a Value, name: &str) -> &'a Value {
    let members = object.as_object().into_iter().flatten();
    let mut alike = members.filter(|(key, _)| key.to_uppercase() == name.to_uppercase());
    let found = alike.next();
    assert!(alike.next().is_none(), "`{name}` can be read in two ways");
    found.map_or(&Value::Null, |(_, value)| value)
}

fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

/// The input is one JSON-RPC message.
pub fn check(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    let message = Message::parse(text).ok()?;
    let call = message.tool_call().ok()?;
    // Half a surrogate pair and a number beyond a float are passed on, though serde_json has no value for them.
    let Ok(mut read) = serde_json::from_str::<Value>(text) else {
        return Some(());
    };
    assert_eq!(
        lenient_member(&read, "method").as_str(),
        message.method.as_deref()
    );
    assert_eq!(
        lenient_member(&read, "method") == "tools/call",
        call.is_some()
    );
    let Some(call) = call else { return Some(()) };

    let params = lenient_member(&read, "params");
    assert_eq!(lenient_member(params, "name"), &*call.name);
    let arguments = match lenient_member(params, "arguments") {
        Value::Null => json!({}),
        given => given.clone(),
    };
    assert_eq!(parse(call.arguments), arguments);

    let canonical_arguments = canonical(serde_json::from_str(call.arguments).unwrap());
    assert_eq!(call.arguments_digest, Digest::of(canonical_arguments));
    let shown = json::legible(call.arguments);
    assert_eq!(parse(&shown), arguments);
    assert_eq!(
        json::canonical_digest(&shown).unwrap(),
        call.arguments_digest
    );
    assert_eq!(
        json::literals(call.arguments).count(),
        count_literals(&arguments),
        "a key is there twice"
    );

    read["params"]["arguments"] = json!({ "other": 1 });
    let replaced = json::replaced(text, &["params", "arguments"], r#"{"other":1}"#).unwrap();
    assert_eq!(parse(&replaced), read);
    Some(())
}

/// Writes canonical JSON by the recipe in docs/audit.md, with serde_json doing all the reading.
fn canonical(raw: &RawValue) -> String {
    if let Ok(members) = serde_json::from_str::<BTreeMap<String, &RawValue>>(raw.get()) {
        let members = members
            .into_iter()
            .map(|(key, value)| format!("{}:{}", json!(key), canonical(value)));
        format!("{{{}}}", Vec::from_iter(members).join(","))
    } else if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(raw.get()) {
        let items = items.into_iter().map(canonical);
        format!("[{}]", Vec::from_iter(items).join(","))
    } else if let Ok(text) = serde_json::from_str::<String>(raw.get()) {
        json!(text).to_string()
    } else {
        raw.get().to_owned()
    }
}

/// Counts the keys, strings and numbers in a value.
fn count_literals(value: &Value) -> usize {
    match value {
        Value::Object(members) => {
            members.len() + members.values().map(count_literals).sum::<usize>()
        }
        Value::Array(items) => items.iter().map(count_literals).sum(),
        scalar => usize::from(scalar.is_string() || scalar.is_number()),
    }
}
