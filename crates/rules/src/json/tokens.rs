//! Finds the parts of a JSON text, in one pass at any depth.

use std::ops::Range;

/// The end of the string that opens at `start`.
fn string_end(bytes: &[u8], start: usize) -> Option<usize> {
    let mut end = start + 1;
    loop {
        end += memchr::memchr2(b'"', b'\\', bytes.get(end..)?)? + 1;
        if bytes[end - 1] == b'"' {
            return Some(end);
        }
        end += 1;
    }
}

/// Splits a text into its tokens. serde_json must have accepted the text already.
pub(super) fn tokens(mut json: &str) -> impl Iterator<Item = &str> {
    let is_punctuation = |byte: u8| matches!(byte, b'{' | b'}' | b'[' | b']' | b',' | b':');
    std::iter::from_fn(move || {
        json = json.trim_ascii_start();
        let length = match json.bytes().next()? {
            b'"' => string_end(json.as_bytes(), 0)?,
            first if is_punctuation(first) => 1,
            _ => json
                .bytes()
                .take_while(|byte| !is_punctuation(*byte) && !byte.is_ascii_whitespace())
                .count(),
        };
        let (token, rest) = json.split_at(length);
        json = rest;
        Some(token)
    })
}

/// Finds each string, keys included, and each number. It also works on text that a model only meant
/// to be JSON.
pub fn literals(json: &str) -> impl Iterator<Item = Range<usize>> {
    let bytes = json.as_bytes();
    let mut end = 0;
    std::iter::from_fn(move || {
        let skipped = bytes[end..]
            .iter()
            .position(|byte| matches!(byte, b'"' | b'-' | b'0'..=b'9'))?;
        let start = end + skipped;
        if bytes[start] == b'"' {
            end = string_end(bytes, start)?;
        } else {
            let number_length = bytes[start..]
                .iter()
                .take_while(|byte| b"0123456789+-.eE".contains(byte))
                .count();
            end = start + number_length;
        }
        Some(start..end)
    })
}

/// About how many values a text has, at all depths.
pub(crate) fn count_values(json: &str) -> usize {
    let begins_value = |token: &&str| matches!(*token, "," | "[" | "{");
    1 + tokens(json).filter(begins_value).count()
}
