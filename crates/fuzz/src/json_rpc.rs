//! What is judged must be what a server reads, and what a reviewer is shown.

use std::collections::BTreeMap;

use arrestor_rules::digest::Digest;
use arrestor_rules::json;
use arrestor_rules::mcp::Message;
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// As a server reads it that ignores letter case, and takes the last of several.
fn leniently<'a>(object: &'a Value, name: &str) -> &'a Value {
    let members = object.as_object().into_iter().flatten();
    let mut alike = members.filter(|(key, _)| key.to_uppercase() == name.to_uppercase());
    let found = alike.next();
    assert!(alike.next().is_none(), "`{name}` can be read in two ways");
    found.map_or(&Value::Null, |(_, value)| value)
}

fn value(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

pub fn check(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    let message = Message::parse(text).ok()?;
    let call = message.tool_call().ok()?;
    // Half a surrogate pair and a number beyond a float are passed on, though serde_json has no value for them.
    let Ok(mut read) = serde_json::from_str::<Value>(text) else {
        return Some(());
    };
    assert_eq!(
        leniently(&read, "method").as_str(),
        message.method.as_deref()
    );
    assert_eq!(leniently(&read, "method") == "tools/call", call.is_some());
    let Some(call) = call else { return Some(()) };

    let params = leniently(&read, "params");
    assert_eq!(leniently(params, "name"), &*call.name);
    let arguments = Some(leniently(params, "arguments").clone())
        .filter(|it| !it.is_null())
        .unwrap_or(json!({}));
    assert_eq!(value(call.arguments), arguments);

    assert_eq!(
        call.arguments_digest,
        Digest::of(canonical(serde_json::from_str(call.arguments).unwrap()))
    );
    let shown = json::legible(call.arguments);
    assert_eq!(value(&shown), arguments);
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
    assert_eq!(
        value(&json::replaced(text, &["params", "arguments"], r#"{"other":1}"#).unwrap()),
        read
    );
    Some(())
}

/// The recipe in docs/audit.md, with serde_json doing all the reading.
fn canonical(raw: &RawValue) -> String {
    if let Ok(members) = serde_json::from_str::<BTreeMap<String, &RawValue>>(raw.get()) {
        let members = members
            .into_iter()
            .map(|(key, value)| format!("{}:{}", json!(key), canonical(value)));
        format!("{{{}}}", Vec::from_iter(members).join(","))
    } else if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(raw.get()) {
        format!(
            "[{}]",
            Vec::from_iter(items.into_iter().map(canonical)).join(",")
        )
    } else {
        serde_json::from_str::<String>(raw.get())
            .map_or(raw.get().into(), |text| json!(text).to_string())
    }
}

fn count_literals(value: &Value) -> usize {
    match value {
        Value::Object(members) => {
            members.len() + members.values().map(count_literals).sum::<usize>()
        }
        Value::Array(items) => items.iter().map(count_literals).sum(),
        scalar => usize::from(scalar.is_string() || scalar.is_number()),
    }
}
