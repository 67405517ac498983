//! Reads a caller's JSON so that what is judged is what the upstream will read.
//!
//! Values stay as raw text: a 20-digit integer is never rounded, and unknown fields survive.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::digest::Digest;

pub const MAX_DEPTH: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    #[error("malformed JSON: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("the JSON key `{0}` appears twice")]
    DuplicateKey(String),
    #[error("the JSON key `{found}` differs from `{expected}` only in letter case")]
    Lookalike { found: String, expected: &'static str },
    #[error("`{0}` must be a string")]
    NotText(&'static str),
    #[error("the JSON is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// One level of a JSON object with distinct keys, in key order.
#[derive(Default)]
pub struct Object<'a>(Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Object<'a> {
    pub fn parse(text: &'a str) -> Result<Self, JsonError> {
        let mut deserializer = serde_json::Deserializer::from_str(text);
        let mut members = deserializer.deserialize_map(Members)?;
        deserializer.end()?;
        members.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        match members.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(pair) => Err(JsonError::DuplicateKey(excerpt(&pair[0].0))),
            None => Ok(Self(members)),
        }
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
                return Err(JsonError::Lookalike { found: excerpt(key), expected: name });
            }
        }
        Ok(found)
    }

    pub fn text(&self, name: &'static str) -> Result<Option<Cow<'a, str>>, JsonError> {
        let decode = |raw: &'a RawValue| serde_json::from_str(raw.get()).map(|Text(text)| text);
        self.get(name)?.map(decode).transpose().map_err(|_| JsonError::NotText(name))
    }

    /// As `get`, for a member that decides nothing, or of a message that a server wrote.
    pub fn member(&self, name: &str) -> Option<&'a RawValue> {
        self.members().find(|(key, value)| *key == name && value.get() != "null").map(|(_, value)| value)
    }

    pub fn members(&self) -> impl Iterator<Item = (&str, &'a RawValue)> {
        self.0.iter().map(|(key, value)| (key.as_ref(), *value))
    }

    /// The object in this member, or an empty one.
    pub fn object(&self, name: &'static str) -> Result<Self, JsonError> {
        self.get(name)?.map_or_else(|| Ok(Self::default()), |member| Self::parse(member.get()))
    }

    /// The object's JSON with these members set to other JSON, or removed. All other values keep their bytes.
    pub fn edited(&self, edits: &[(&str, Option<&str>)]) -> String {
        let kept = self.members().filter(|(key, _)| edits.iter().all(|(name, _)| name != key));
        let set = edits.iter().filter_map(|(name, json)| Some((*name, (*json)?)));
        object(kept.map(|(key, value)| (key, value.get())).chain(set))
    }
}

/// The JSON with another value at this path of keys and indexes. All other values keep their bytes.
pub fn replaced(json: &str, path: &[&str], value: &str) -> Option<String> {
    let Some((step, rest)) = path.split_first() else { return Some(value.into()) };
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json) {
        let mut items = Vec::from_iter(items.iter().map(|item| item.get().to_owned()));
        let item = items.get_mut(step.parse::<usize>().ok()?)?;
        *item = replaced(item, rest, value)?;
        return Some(array(items));
    }
    let object = Object::parse(json).ok()?;
    let member = replaced(object.member(step).map_or("{}", RawValue::get), rest, value)?;
    Some(object.edited(&[(step, Some(&member))]))
}

/// The text of a string literal. Half a surrogate pair, which JavaScript can leave, reads as U+FFFD.
pub fn unquoted(literal: &str) -> Cow<'_, str> {
    if memchr::memchr(b'\\', literal.as_bytes()).is_none() {
        return literal.trim_matches('"').into();
    }
    let bytes: serde_bytes::ByteBuf = serde_json::from_str(literal).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned().into()
}

/// Where each string, keys too, and each number stands in a JSON text. It takes one pass at any depth.
pub fn literals(json: &str) -> impl Iterator<Item = Range<usize>> {
    let (bytes, mut end) = (json.as_bytes(), 0);
    std::iter::from_fn(move || {
        let start = end + bytes[end..].iter().position(|byte| matches!(byte, b'"' | b'-' | b'0'..=b'9'))?;
        end = start + 1;
        if bytes[start] != b'"' {
            end += bytes[end..].iter().take_while(|byte| b"0123456789+-.eE".contains(byte)).count();
            return Some(start..end);
        }
        loop {
            end += memchr::memchr2(b'"', b'\\', bytes.get(end..)?)? + 1;
            if bytes[end - 1] == b'"' {
                return Some(start..end);
            }
            end += 1;
        }
    })
}

/// Whether a string is a file in base64, which holds no text to read or to count.
pub fn is_blob(text: &str) -> bool {
    let data =
        text.strip_prefix("data:").and_then(|url| url.split_once(";base64,")).map_or(text, |(_, data)| data);
    data.len() >= 1024
        && text.len() - data.len() < 128
        && data.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte))
}

/// An object of these keys, each with its JSON.
pub fn object<'a>(members: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let mut json = String::from("{");
    for (key, value) in members {
        json.reserve(key.len() + value.len() + 64);
        json.extend([if json.len() > 1 { "," } else { "" }, &quoted(key), ":", value]);
    }
    json + "}"
}

pub fn array(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(","))
}

pub fn quoted(text: &str) -> String {
    serde_json::to_string(text).expect("any text serialises")
}

struct Members;

impl<'de> Visitor<'de> for Members {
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

pub(crate) fn folds_to(key: &str, name: &str) -> bool {
    if key.is_ascii() {
        return key.eq_ignore_ascii_case(name);
    }
    let folded = key.chars().flat_map(char::to_lowercase).flat_map(char::to_uppercase);
    folded.eq(name.chars().map(|letter| letter.to_ascii_uppercase()))
}

/// A caller's text, cut to a length that suits a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Text in which no character can hide or reorder another: those that could are written as JSON escapes.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let is_unseen = matches!(u32::from(c),
            0xad | 0x34f | 0x61c | 0x115f | 0x1160 | 0x17b4 | 0x17b5 | 0x180b..=0x180f | 0x200b..=0x200f
            | 0x2028..=0x202e | 0x2060..=0x206f | 0x3164 | 0xfe00..=0xfe0f | 0xfeff | 0xffa0 | 0xfff0..=0xfff8
            | 0x1bca0..=0x1bca3 | 0x1d173..=0x1d17a | 0xe0000..=0xe0fff);
        if c.is_control() || is_unseen {
            shown.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            shown.push(c);
        }
    }
    shown
}

/// The canonical form laid out for a reviewer, so that every number still reads as it will be sent.
pub fn legible(json: &str) -> String {
    // Indenting can make a text a hundred times as long.
    if json.len() > 64 << 10 {
        return visible(json);
    }
    let (mut shown, mut depth, mut is_fresh) = (String::new(), 0, false);
    let new_line = |depth| format!("\n{}", "  ".repeat(depth));
    let walked = walk(json, MAX_DEPTH, &mut |piece| {
        let closes = matches!(piece, Piece::Close(_));
        depth -= usize::from(closes);
        // A line starts after an opening bracket and before a closing one, unless they meet.
        if std::mem::take(&mut is_fresh) != closes {
            shown += &new_line(depth);
        }
        shown += &match piece {
            Piece::Open(bracket) => {
                (depth, is_fresh) = (depth + 1, true);
                bracket.into()
            }
            Piece::Comma => format!(",{}", new_line(depth)),
            Piece::Colon => ": ".into(),
            Piece::Close(text) | Piece::Text(text) => visible(text),
        };
    });
    walked.map_or_else(|_| visible(json), |()| shown)
}

/// The digest of the canonical form: keys sorted, no spaces, shortest escapes, numbers as written.
pub fn canonical_digest(json: &str) -> Result<Digest, JsonError> {
    let mut canonical = String::with_capacity(json.len());
    walk(json, MAX_DEPTH, &mut |piece| match piece {
        Piece::Comma => canonical.push(','),
        Piece::Colon => canonical.push(':'),
        Piece::Open(text) | Piece::Close(text) | Piece::Text(text) => canonical.push_str(text),
    })?;
    Ok(Digest::of(canonical))
}

/// Refuses duplicate keys and excessive nesting anywhere in a value.
pub fn check(json: &str) -> Result<(), JsonError> {
    walk(json, MAX_DEPTH, &mut |_| ())
}

enum Piece<'a> {
    Open(&'a str),
    Close(&'a str),
    Comma,
    Colon,
    Text(&'a str),
}

/// Emits the canonical form.
fn walk(json: &str, depth: usize, emit: &mut impl FnMut(Piece)) -> Result<(), JsonError> {
    use Piece::*;
    match json.as_bytes().first() {
        Some(b'{' | b'[') if depth == 0 => return Err(JsonError::TooDeep),
        Some(b'{') => {
            emit(Open("{"));
            for (index, (key, value)) in Object::parse(json)?.0.into_iter().enumerate() {
                emit(if index == 0 { Text("") } else { Comma });
                match key {
                    // A key is borrowed when it has no escapes.
                    Cow::Borrowed(plain) => ["\"", plain, "\""].map(Text).into_iter().for_each(&mut *emit),
                    Cow::Owned(key) => emit(Text(&quoted(&key))),
                }
                emit(Colon);
                walk(value.get(), depth - 1, emit)?;
            }
            emit(Close("}"));
        }
        Some(b'[') => {
            emit(Open("["));
            for (index, value) in serde_json::from_str::<Vec<&RawValue>>(json)?.iter().enumerate() {
                emit(if index == 0 { Text("") } else { Comma });
                walk(value.get(), depth - 1, emit)?;
            }
            emit(Close("]"));
        }
        Some(b'"') if memchr::memchr(b'\\', json.as_bytes()).is_some() => {
            match serde_json::from_str::<String>(json) {
                Ok(text) => emit(Text(&quoted(&text))),
                // Half a surrogate pair, as left by JavaScript cutting a string, has no other form.
                Err(_) => emit(Text(json)),
            }
        }
        _ => emit(Text(json)),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_order_spacing_and_escapes_do_not_change_the_digest() {
        let written = r#"{ "b": [1, {"y": null, "x": "\u00e9\n"}], "\u0061": true }"#;
        let canonical = r#"{"a":true,"b":[1,{"x":"é\n","y":null}]}"#;
        assert_eq!(canonical_digest(written).unwrap(), Digest::of(canonical));
    }

    #[test]
    fn long_integers_that_round_alike_keep_distinct_digests() {
        let digest =
            |last| canonical_digest(&format!(r#"{{"account":9999999999999999999999{last}}}"#)).unwrap();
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
            assert!(matches!(Object::parse(json).unwrap().get("params"), Err(JsonError::Lookalike { .. })));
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
        assert!(matches!(check(&nested(MAX_DEPTH + 1)), Err(JsonError::TooDeep)));
        assert!(matches!(check(&nested(20_000)), Err(JsonError::TooDeep)));
    }
}
