//! Answers of the admin API, laid out for a terminal.

use arrestor_rules::json::Object;
use arrestor_rules::text::{excerpt, visible};
use comfy_table::Row;
use serde_json::Value;
use serde_json::value::RawValue;

/// Lays out rows under their headings, with no borders.
pub fn table(headings: impl Into<Row>, rows: impl IntoIterator<Item = impl Into<Row>>) -> String {
    let mut table = comfy_table::Table::new();
    table
        .load_preset(comfy_table::presets::NOTHING)
        .set_header(headings)
        .add_rows(rows);
    table.trim_fmt() + "\n"
}

/// Turns a JSON value into the text of one cell. An agent may have written any of it, so no
/// control character reaches the terminal.
pub fn cell(json: Option<&RawValue>) -> String {
    let json = json.map_or("", RawValue::get);
    if let Ok(text) = serde_json::from_str::<String>(json) {
        return visible(&text);
    }
    if let Ok(texts) = serde_json::from_str::<Vec<String>>(json) {
        return visible(&texts.join(", "));
    }
    visible(json)
}

/// As `cell`, for a parsed value. Null is a dash, and dollars have six decimals.
pub fn value_cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => visible(text),
        Value::Number(number) if number.is_f64() => {
            format!("{:.6}", number.as_f64().unwrap_or_default())
        }
        other => other.to_string(),
    }
}

/// Lays out one array of a response as a table. Each column is a heading and the name of the
/// member that fills it.
pub fn tabulate<const N: usize>(
    response: &Object,
    array: &str,
    columns: [(&str, &str); N],
    if_empty: &str,
) -> String {
    let items: Vec<&RawValue> = response
        .member(array)
        .and_then(|json| serde_json::from_str(json.get()).ok())
        .unwrap_or_default();
    if items.is_empty() {
        return format!("{if_empty}\n");
    }

    let mut rows = Vec::new();
    for item in items {
        let item = Object::parse(item.get()).unwrap_or_default();
        rows.push(columns.map(|(_, name)| {
            let text = cell(item.member(name));
            match name {
                "arguments" if cell(item.member("argumentsErased")) == "true" => {
                    "(expired, or erased)".to_owned()
                }
                // A list leaves out large arguments, and they must not pass for none.
                "arguments" if text.is_empty() => "(too large; see `approvals show`)".to_owned(),
                "arguments" => excerpt(&text),
                "reason" => excerpt(&text),
                "toolName" if let Some(count) = item.member("count") => {
                    format!("({} more refusals)", count.get())
                }
                "pause" => describe_pause(item.member(name)),
                _ => text,
            }
        }));
    }

    let mut text = table(columns.map(|(heading, _)| heading), rows);
    if response.member("nextCursor").is_some() {
        text += "There are more.\n";
    }
    text
}

/// Says in a few words who has paused a caller, and until when. Empty if nobody has.
fn describe_pause(json: Option<&RawValue>) -> String {
    let Some(pause) = json.and_then(|json| Object::parse(json.get()).ok()) else {
        return String::new();
    };
    let by = cell(pause.member("pausedBy"));
    match pause.member("expiresAt") {
        Some(end) => format!("by {by}, until {}", cell(Some(end))),
        None => format!("by {by}"),
    }
}

/// Lays out the named members of a response as `name: value` lines, and skips those it lacks.
pub fn member_lines(response: &Object, names: &[&str]) -> String {
    let mut lines = String::new();
    for name in names {
        let value = cell(response.member(name));
        if !value.is_empty() {
            lines += &format!("{name}: {value}\n");
        }
    }
    lines
}
