//! Lays a call's arguments out as a list of named values, for a person who must judge them.

use serde_json::value::RawValue;

use super::{quoted, read_members, unquoted};

/// Deeper values stay JSON. Each level reads its text again, so this also bounds the time.
const MAX_LEVELS: usize = 6;

const BRIEF_FIELDS: usize = 60;
/// The fields of a brief outline share this many characters, within the two bounds below.
const BRIEF_CHARS: usize = 12_000;
const MIN_CHARS_PER_FIELD: usize = 200;
const MAX_CHARS_PER_FIELD: usize = 3000;

const WHOLE_FIELDS: usize = 2000;

pub struct Outline {
    pub fields: Vec<Field>,
}

pub struct Field {
    /// Where the value is, as in `items[0].sku`.
    pub path: String,
    pub form: Form,
    pub text: String,
    /// How much of the value `text` leaves out.
    pub omitted_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A string, without its quotes and escapes.
    Text,
    /// Anything else, exactly as the caller wrote it. So a long number is not rounded.
    Json,
}

/// A value that gets a field of its own.
struct Leaf<'a> {
    path: String,
    json: &'a str,
    form: Form,
}

impl Outline {
    /// Lays out what fits on a card. Each argument has its share of the room, so a long one cannot
    /// push another out of sight.
    pub fn brief(json: &str) -> Self {
        let leaves = leaves(json, BRIEF_FIELDS);
        let share = BRIEF_CHARS / leaves.len().max(1);
        Self::of(
            leaves,
            share.clamp(MIN_CHARS_PER_FIELD, MAX_CHARS_PER_FIELD),
        )
    }

    /// Lays out everything.
    pub fn whole(json: &str) -> Self {
        Self::of(leaves(json, WHOLE_FIELDS), usize::MAX)
    }

    fn of(leaves: Vec<Leaf>, max_chars: usize) -> Self {
        let fields = leaves.into_iter().map(|leaf| leaf.into_field(max_chars));
        Self {
            fields: fields.collect(),
        }
    }
}

impl Leaf<'_> {
    fn into_field(self, max_chars: usize) -> Field {
        let mut form = self.form;
        let mut text = self.json.into();
        if form == Form::Text {
            let words = unquoted(self.json);
            if is_ambiguous(&words) {
                form = Form::Json;
            } else {
                text = words;
            }
        }

        let (path, omitted_of_path) = cut(&self.path, max_chars);
        let (text, omitted_of_text) = cut(&text, max_chars);
        Field {
            path,
            form,
            text,
            omitted_bytes: omitted_of_path + omitted_of_text,
        }
    }
}

/// Whether a string needs its quotes, because it would pass for a number, or show as nothing.
fn is_ambiguous(text: &str) -> bool {
    let trimmed = text.trim();
    let is_padded_line = trimmed != text && !text.contains('\n');
    trimmed.is_empty() || is_padded_line || serde_json::from_str::<&RawValue>(text).is_ok()
}

/// Returns the start of a text, and how many bytes follow it.
fn cut(text: &str, max_chars: usize) -> (String, usize) {
    let end = match text.char_indices().nth(max_chars) {
        Some((end, _)) => end,
        None => text.len(),
    };
    (text[..end].to_owned(), text.len() - end)
}

fn leaves(json: &str, room: usize) -> Vec<Leaf<'_>> {
    let json = json.trim();
    let mut leaves = Vec::new();
    if !matches!(json, "{}" | "null") {
        add_leaves(&mut leaves, String::new(), json, room, MAX_LEVELS);
    }
    leaves
}

/// Adds a value as one leaf, or as one for each of its members if `room` allows that many.
fn add_leaves<'a>(
    leaves: &mut Vec<Leaf<'a>>,
    path: String,
    json: &'a str,
    room: usize,
    levels: usize,
) {
    let mut members = Vec::new();
    if levels > 0 && room > 1 {
        members = members_of(&path, json, room);
    }
    if members.is_empty() {
        let form = if json.starts_with('"') {
            Form::Text
        } else {
            Form::Json
        };
        leaves.push(Leaf { path, json, form });
        return;
    }

    // A plain value takes one field, and the lists and objects share what is left.
    let is_container = |json: &str| json.starts_with(['{', '[']);
    let containers = members
        .iter()
        .filter(|(_, json)| is_container(json))
        .count();
    let share = (room - (members.len() - containers)) / containers.max(1);
    for (path, json) in members {
        add_leaves(leaves, path, json, share, levels - 1);
    }
}

/// The members of an object or a list, each with its path. There are none if they are more than
/// `max`.
fn members_of<'a>(path: &str, json: &'a str, max: usize) -> Vec<(String, &'a str)> {
    if json.starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(json).unwrap_or_default();
        if items.len() > max {
            return Vec::new();
        }
        let member =
            |(index, item): (usize, &'a RawValue)| (format!("{path}[{index}]"), item.get());
        return items.into_iter().enumerate().map(member).collect();
    }

    let members = read_members(json).unwrap_or_default();
    if members.len() > max {
        return Vec::new();
    }
    let member = |key: &str, value: &'a RawValue| (member_path(path, key), value.get());
    members
        .iter()
        .map(|(key, value)| member(key, value))
        .collect()
}

/// A key that could pass for a path of its own is written in quotes.
fn member_path(parent: &str, key: &str) -> String {
    let is_plain_character = |c: char| c.is_alphanumeric() || "_-".contains(c);
    let is_plain = !key.is_empty() && key.chars().all(is_plain_character);
    let key = if is_plain { key.into() } else { quoted(key) };
    if parent.is_empty() {
        return key;
    }
    // Every member repeats its parent's path, so a long one must not be repeated whole.
    format!("{}.{key}", crate::text::excerpt(parent))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_cut(outline: &Outline) -> bool {
        outline.fields.iter().any(|field| field.omitted_bytes > 0)
    }

    fn lines(outline: &Outline) -> Vec<String> {
        let line = |field: &Field| format!("{} = {}", field.path, field.text);
        outline.fields.iter().map(line).collect()
    }

    #[test]
    fn values_read_as_they_will_be_sent() {
        let json = r#"{"to": "a@b.c", "body": "Hi,\n\u05e9", "n": 12345678901234567890123,
            "as_text": "500", "blank": "", "items": [{"sku": "x"}], "a.b": 1, "a": {"b": 2}}"#;
        let expected = [
            "to = a@b.c",
            "body = Hi,\nש",
            "n = 12345678901234567890123",
            r#"as_text = "500""#,
            r#"blank = """#,
            "items[0].sku = x",
            r#""a.b" = 1"#,
            "a.b = 2",
        ];
        assert_eq!(lines(&Outline::brief(json)), expected);
        assert!(!is_cut(&Outline::brief(json)));
    }

    #[test]
    fn a_long_argument_is_cut_and_hides_no_other() {
        let padding = "x".repeat(100_000);
        let numbers = vec!["1"; 50_000].join(",");
        let json = format!(r#"{{"note": "{padding}", "ids": [{numbers}], "amount": 9000}}"#);

        let brief = Outline::brief(&json);
        assert_eq!(brief.fields[0].omitted_bytes, 100_000 - MAX_CHARS_PER_FIELD);
        assert!(brief.fields[1].omitted_bytes > 0);
        assert_eq!(lines(&brief)[2], "amount = 9000");

        let whole = Outline::whole(&json);
        assert!(!is_cut(&whole));
        assert_eq!(whole.fields[0].text, padding);
    }
}
