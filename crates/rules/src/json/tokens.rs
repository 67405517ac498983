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

/// Of a text that serde_json has accepted.
pub(super) fn tokens(mut json: &str) -> impl Iterator<Item = &str> {
    let is_mark = |byte: u8| matches!(byte, b'{' | b'}' | b'[' | b']' | b',' | b':');
    std::iter::from_fn(move || {
        json = json.trim_ascii_start();
        let length = match json.bytes().next()? {
            b'"' => string_end(json.as_bytes(), 0)?,
            first if is_mark(first) => 1,
            _ => json
                .bytes()
                .take_while(|byte| !is_mark(*byte) && !byte.is_ascii_whitespace())
                .count(),
        };
        let token;
        (token, json) = json.split_at(length);
        Some(token)
    })
}

/// Where each string, keys too, and each number stands, even in what a model only meant to be JSON.
pub fn literals(json: &str) -> impl Iterator<Item = Range<usize>> {
    let (bytes, mut end) = (json.as_bytes(), 0);
    std::iter::from_fn(move || {
        let start = end
            + bytes[end..]
                .iter()
                .position(|byte| matches!(byte, b'"' | b'-' | b'0'..=b'9'))?;
        end = match bytes[start] {
            b'"' => string_end(bytes, start)?,
            _ => {
                start
                    + bytes[start..]
                        .iter()
                        .take_while(|byte| b"0123456789+-.eE".contains(byte))
                        .count()
            }
        };
        Some(start..end)
    })
}
