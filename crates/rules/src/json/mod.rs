//! Reads a caller's JSON so that what is judged is what the upstream will read.
//!
//! Values stay as raw text: a 20-digit integer is never rounded, and unknown fields survive.

mod canonical;
mod outline;
mod tokens;

use std::borrow::Cow;
use std::fmt;

pub use canonical::{canonical_digest, check, compact, digest_without, legible, value_digest};
pub use outline::{Field, Form, Outline};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
pub(crate) use tokens::count_values;
pub use tokens::literals;

use crate::text::excerpt;

const MAX_DEPTH: usize = 64;
/// Most objects that are written fit into this, and so need no second allocation.
const SMALL_OBJECT_BYTES: usize = 256;
/// A shorter string is never taken for a file.
pub const MIN_BLOB_BYTES: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    #[error("malformed JSON: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("the JSON key `{0}` appears twice")]
    DuplicateKey(String),
    #[error("the JSON key `{found}` differs from `{expected}` only in letter case")]
    Lookalike {
        found: String,
        expected: &'static str,
    },
    #[error("`{0}` must be a string")]
    NotText(&'static str),
    #[error("the JSON is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
}

/// A JSON string, which is borrowed from the input unless it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// One level of a JSON object with distinct keys, in key order.
#[derive(Clone, Default)]
pub struct Object<'a>(Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Object<'a> {
    pub fn parse(text: &'a str) -> Result<Self, JsonError> {
        let mut members = read_members(text)?;
        members.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        match members.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(pair) => Err(JsonError::DuplicateKey(excerpt(&pair[0].0))),
            None => Ok(Self(members)),
        }
    }

    /// Reads an upstream's object as clients do, for which the last of two equal keys counts.
    pub fn parse_as_client(text: &'a str) -> Result<Self, JsonError> {
        let mut members = read_members(text)?;
        members.reverse();
        members.sort_by(|a, b| a.0.cmp(&b.0));
        members.dedup_by(|a, b| a.0 == b.0);
        Ok(Self(members))
    }

    /// The member's value, unless it is absent or null.
    ///
    /// Some decoders (Go's) ignore letter case, so `Name` beside `name` could run another tool.
    pub fn get(&self, name: &'static str) -> Result<Option<&'a RawValue>, JsonError> {
        let mut found = None;
        for (key, value) in &self.0 {
            if key == name {
                found = Some(*value).filter(|value| value.get() != "null");
            } else if folds_to(key, name) {
                return Err(JsonError::Lookalike {
                    found: excerpt(key),
                    expected: name,
                });
            }
        }
        Ok(found)
    }

    /// The member's text, unless it is absent or null. A value of any other type is an error.
    pub fn text(&self, name: &'static str) -> Result<Option<Cow<'a, str>>, JsonError> {
        let Some(raw) = self.get(name)? else {
            return Ok(None);
        };
        match serde_json::from_str(raw.get()) {
            Ok(Text(text)) => Ok(Some(text)),
            Err(_) => Err(JsonError::NotText(name)),
        }
    }

    /// Like `get`, but without the check of letter case. It is for a member that decides nothing,
    /// or for a message that a server wrote.
    pub fn member(&self, name: &str) -> Option<&'a RawValue> {
        self.members()
            .find(|(key, value)| *key == name && value.get() != "null")
            .map(|(_, value)| value)
    }

    pub fn members(&self) -> impl Iterator<Item = (&str, &'a RawValue)> {
        self.0.iter().map(|(key, value)| (key.as_ref(), *value))
    }

    /// The object in this member, or an empty one.
    pub fn object(&self, name: &'static str) -> Result<Self, JsonError> {
        match self.get(name)? {
            Some(member) => Self::parse(member.get()),
            None => Ok(Self::default()),
        }
    }

    /// The object's JSON with these members set to other JSON, or removed. All other values keep
    /// their bytes.
    pub fn edited(&self, edits: &[(&str, Option<&str>)]) -> String {
        let kept = self
            .members()
            .filter(|(key, _)| edits.iter().all(|(name, _)| name != key));
        let set = edits
            .iter()
            .filter_map(|(name, json)| Some((*name, (*json)?)));
        object(kept.map(|(key, value)| (key, value.get())).chain(set))
    }
}

/// The JSON with another value at this path of keys and indexes. All other values keep their bytes.
pub fn replaced(json: &str, path: &[&str], value: &str) -> Option<String> {
    let Some((step, rest)) = path.split_first() else {
        return Some(value.into());
    };
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json) {
        let mut items = Vec::from_iter(items.iter().map(|item| item.get().to_owned()));
        let index: usize = step.parse().ok()?;
        let item = items.get_mut(index)?;
        *item = replaced(item, rest, value)?;
        return Some(array(items));
    }

    let object = Object::parse(json).ok()?;
    let old_member = object.member(step).map_or("{}", RawValue::get);
    let new_member = replaced(old_member, rest, value)?;
    Some(object.edited(&[(step, Some(&new_member))]))
}

/// The text of a string literal. Half a surrogate pair, which JavaScript can leave, reads as
/// U+FFFD.
pub fn unquoted(literal: &str) -> Cow<'_, str> {
    if memchr::memchr(b'\\', literal.as_bytes()).is_none() {
        return literal.trim_matches('"').into();
    }
    let bytes: serde_bytes::ByteBuf = serde_json::from_str(literal).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned().into()
}

/// Whether a string is a file in either alphabet of base64, which holds no text to read or to count.
pub fn is_blob(text: &str) -> bool {
    let data = text
        .strip_prefix("data:")
        .and_then(|url| url.split_once(";base64,"))
        .map_or(text, |(_, data)| data);
    let prefix_length = text.len() - data.len();
    let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || b"+/-_=".contains(&byte);
    data.len() >= MIN_BLOB_BYTES && prefix_length < 128 && data.bytes().all(is_base64)
}

/// An object of these keys, each with its JSON.
pub fn object<'a>(members: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let mut json = String::with_capacity(SMALL_OBJECT_BYTES);
    json.push('{');
    for (key, value) in members {
        json.reserve(key.len() + value.len() + 64);
        if json.len() > 1 {
            json.push(',');
        }
        push_quoted(&mut json, key);
        json.push(':');
        json += value;
    }
    json + "}"
}

/// Most texts need no escape, and so no string of their own.
fn push_quoted(json: &mut String, text: &str) {
    let needs_escape = |byte: u8| byte < b' ' || byte == b'"' || byte == b'\\';
    if text.bytes().any(needs_escape) {
        *json += &quoted(text);
    } else {
        json.extend(["\"", text, "\""]);
    }
}

pub fn array(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(","))
}

pub fn quoted(text: &str) -> String {
    serde_json::to_string(text).expect("any text serialises")
}

/// The text as it stands between the quotes of a string.
pub fn escaped(text: &str) -> String {
    let quoted = quoted(text);
    quoted[1..quoted.len() - 1].to_owned()
}

/// An object's members as they were written, duplicates included.
pub(crate) fn read_members(text: &str) -> serde_json::Result<Vec<(Cow<'_, str>, &RawValue)>> {
    let mut deserializer = serde_json::Deserializer::from_str(text);
    let members = deserializer.deserialize_map(MembersVisitor)?;
    deserializer.end()?;
    Ok(members)
}

/// Collects an object's members as they were written, duplicates included.
struct MembersVisitor;

impl<'de> Visitor<'de> for MembersVisitor {
    type Value = Vec<(Cow<'de, str>, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((Text(key), value)) = map.next_entry()? {
            members.push((key, value));
        }
        Ok(members)
    }
}

/// Whether a decoder that ignores letter case would read `key` as `name`.
pub(crate) fn folds_to(key: &str, name: &str) -> bool {
    if key.is_ascii() {
        return key.eq_ignore_ascii_case(name);
    }
    let folded = key
        .chars()
        .flat_map(char::to_lowercase)
        .flat_map(char::to_uppercase);
    folded.eq(name.chars().map(|letter| letter.to_ascii_uppercase()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::digest::Digest;

    #[test]
    fn key_order_spacing_and_escapes_do_not_change_the_digest() {
        let written = r#"{ "b": [1, {"y": null, "x": "\u00e9\n"}], "\u0061": true }"#;
        let canonical = r#"{"a":true,"b":[1,{"x":"é\n","y":null}]}"#;
        assert_eq!(canonical_digest(written).unwrap(), Digest::of(canonical));
    }

    #[test]
    fn long_integers_that_round_alike_keep_distinct_digests() {
        let digest = |last| {
            canonical_digest(&format!(r#"{{"account":9999999999999999999999{last}}}"#)).unwrap()
        };
        assert_ne!(digest(1), digest(2));
    }

    #[test]
    fn half_a_surrogate_pair_is_kept_as_written() {
        let json = r#"{"text":"cut \ud83d"}"#;
        assert_eq!(canonical_digest(json).unwrap(), Digest::of(json));
    }

    #[test]
    fn duplicate_keys_are_refused_at_any_depth_and_in_any_spelling() {
        let error = check(r#"{"a":[{"amount":1,"\u0061mount":1000}]}"#).unwrap_err();
        assert_eq!(error.to_string(), "the JSON key `amount` appears twice");
    }

    #[test]
    fn keys_that_a_lenient_decoder_would_confuse_are_refused() {
        for json in [r#"{"params":1,"Params":2}"#, r#"{"paramſ":2}"#] {
            assert!(matches!(
                Object::parse(json).unwrap().get("params"),
                Err(JsonError::Lookalike { .. })
            ));
        }
    }

    #[test]
    fn a_reviewer_sees_exact_numbers_and_hidden_characters() {
        let shown = legible(r#"{"to":"caf\u00e9\u202e","n":[12345678901234567890123,{}],"{":[]}"#);
        let lines = [
            "{",
            r#"  "n": ["#,
            "    12345678901234567890123,",
            "    {}",
            "  ],",
            r#"  "to": "café\u202e","#,
        ];
        assert_eq!(shown, lines.join("\n") + "\n  \"{\": []\n}");
    }

    #[test]
    fn nesting_is_limited() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(check(&nested(MAX_DEPTH)).is_ok());
        assert!(matches!(
            check(&nested(MAX_DEPTH + 1)),
            Err(JsonError::TooDeep)
        ));
        assert!(matches!(check(&nested(20_000)), Err(JsonError::TooDeep)));
    }
}
