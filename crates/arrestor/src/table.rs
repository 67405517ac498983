//! Answers of the admin API, laid out for a terminal.

use arrestor_rules::json::Object;
use arrestor_rules::text::{excerpt, visible};
use serde_json::value::RawValue;

pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = comfy_table::Table::new();
    table
        .load_preset(comfy_table::presets::NOTHING)
        .set_header(headings)
        .add_rows(rows);
    table.trim_fmt() + "\n"
}

/// An agent may have written any of it, so no control character reaches the terminal.
pub fn cell(json: Option<&RawValue>) -> String {
    let json = json.map_or("", RawValue::get);
    let text = serde_json::from_str(json)
        .or_else(|_| serde_json::from_str::<Vec<String>>(json).map(|all| all.join(", ")));
    visible(&text.unwrap_or(json.to_owned()))
}

/// The members of an answer's array as a table. Each column is a heading and a member.
pub fn tabulate<const N: usize>(
    answer: &Object,
    array: &str,
    columns: [(&str, &str); N],
    if_empty: &str,
) -> String {
    let items: Vec<&RawValue> = answer
        .member(array)
        .and_then(|it| serde_json::from_str(it.get()).ok())
        .unwrap_or_default();
    let rows = items
        .iter()
        .map(|item| Object::parse(item.get()).unwrap_or_default())
        .map(|item| {
            columns.map(|(_, name)| match cell(item.member(name)) {
                long if name == "arguments" => excerpt(&long),
                whole => whole,
            })
        });
    let more = if answer.member("nextCursor").is_some() {
        "There are more.\n"
    } else {
        ""
    };
    if items.is_empty() {
        format!("{if_empty}\n")
    } else {
        table(columns.map(|(heading, _)| heading), rows) + more
    }
}

pub fn facts(answer: &Object, names: &[&str]) -> String {
    names
        .iter()
        .filter_map(|name| Some(format!("{name}: {}\n", cell(Some(answer.member(name)?)))))
        .collect()
}
