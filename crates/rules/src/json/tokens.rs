//! Finds the tokens of a text that serde_json has accepted, in one pass at any depth.

use std::ops::Range;

fn places(json: &str) -> impl Iterator<Item = Range<usize>> {
    let (bytes, mut end) = (json.as_bytes(), 0);
    let is_mark = |byte: &u8| matches!(byte, b'{' | b'}' | b'[' | b']' | b',' | b':' | b'"');
    std::iter::from_fn(move || {
        let start = end + bytes.get(end..)?.iter().position(|byte| !byte.is_ascii_whitespace())?;
        end = start + 1;
        if bytes[start] == b'"' {
            loop {
                end += memchr::memchr2(b'"', b'\\', bytes.get(end..)?)? + 1;
                if bytes[end - 1] == b'"' {
                    break;
                }
                end += 1;
            }
        } else if !is_mark(&bytes[start]) {
            end +=
                bytes[end..].iter().take_while(|byte| !is_mark(byte) && !byte.is_ascii_whitespace()).count();
        }
        Some(start..end)
    })
}

pub(super) fn tokens(json: &str) -> impl Iterator<Item = &str> {
    places(json).map(|place| &json[place])
}

/// Where each string, keys too, and each number stands.
pub fn literals(json: &str) -> impl Iterator<Item = Range<usize>> {
    places(json).filter(|place| matches!(json.as_bytes()[place.start], b'"' | b'-' | b'0'..=b'9'))
}
