//! The canonical form of valid JSON: keys sorted, no spaces, shortest escapes, numbers as written.

use std::borrow::Cow;
use std::ops::Range;

use super::tokens::tokens;
use super::{JsonError, MAX_DEPTH, quoted};
use crate::digest::Digest;
use crate::text::{excerpt, visible};

/// The longest JSON that is indented, since indenting can make a text a hundred times as long.
const MAX_INDENTED_BYTES: usize = 64 << 10;

/// Digests the canonical form, so that key order, spacing and escapes make no difference.
pub fn canonical_digest(json: &str) -> Result<Digest, JsonError> {
    canonical(json).map(Digest::of)
}

/// As `canonical_digest`, without the members that `is_left_out` picks by name, at any depth.
pub fn digest_without(json: &str, is_left_out: &dyn Fn(&str) -> bool) -> Result<Digest, JsonError> {
    canonical_without(json, is_left_out).map(Digest::of)
}

/// A digest that survives a client's reading and writing of the JSON. `10.50` may come back as `10.5`,
/// and Claude Code turns `"5"` into `5` where a schema asks for a number.
pub fn value_digest(json: &str) -> Result<Digest, JsonError> {
    let canonical = canonical(json)?;
    Ok(Digest::of_joined(tokens(&canonical).map(shortest_spelling)))
}

fn shortest_spelling(token: &str) -> &str {
    let unquoted = token.trim_matches('"');
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    match unquoted.trim_start_matches('-').split_once('.') {
        // In a string, a zero at the end may matter, as in the version "1.10".
        Some((whole, fraction)) if is_digits(whole) && is_digits(fraction) => {
            if unquoted != token && fraction.ends_with('0') {
                return token;
            }
            let without_zeros = unquoted.trim_end_matches('0');
            without_zeros.trim_end_matches('.')
        }
        None if is_digits(unquoted.trim_start_matches('-')) => unquoted,
        _ if matches!(unquoted, "true" | "false") => unquoted,
        _ => token,
    }
}

/// Refuses duplicate keys and excessive nesting anywhere in a value.
pub fn check(json: &str) -> Result<(), JsonError> {
    if json.starts_with(['{', '[']) {
        canonical(json).map(drop)
    } else {
        Ok(())
    }
}

/// Writes a value on one line, without the spaces with which a part could be pushed out of sight.
pub fn compact(json: &str) -> String {
    tokens(json).collect()
}

/// Lays the canonical form out for a reviewer. Every number still reads as it will be sent.
pub fn legible(json: &str) -> String {
    if json.len() > MAX_INDENTED_BYTES {
        return visible(json);
    }
    let Ok(canonical) = canonical(json) else {
        return visible(json);
    };

    let new_line = |depth| format!("\n{}", "  ".repeat(depth));
    let mut shown = String::new();
    let mut depth: usize = 0;
    let mut previous_opens = false;
    for token in tokens(&canonical) {
        let opens = matches!(token, "{" | "[");
        let closes = matches!(token, "}" | "]");
        if closes {
            depth = depth.saturating_sub(1);
        }
        // A line starts after an opening bracket and before a closing one, unless they meet.
        if previous_opens != closes {
            shown += &new_line(depth);
        }
        previous_opens = opens;
        if opens {
            depth += 1;
        }
        shown += &match token {
            "," => format!(",{}", new_line(depth)),
            ":" => ": ".into(),
            text => visible(text),
        };
    }
    shown
}

fn canonical(json: &str) -> Result<String, JsonError> {
    canonical_without(json, |_| false)
}

fn canonical_without(json: &str, is_left_out: impl Fn(&str) -> bool) -> Result<String, JsonError> {
    let mut writer = Writer {
        is_left_out,
        tokens: tokens(json),
        written: String::with_capacity(json.len()),
        members: Vec::new(),
    };
    let first = writer.tokens.next().unwrap_or_default();
    writer.value(first, MAX_DEPTH)?;
    Ok(writer.written)
}

fn has_escape(token: &str) -> bool {
    token.starts_with('"') && token.as_bytes().contains(&b'\\')
}

/// Reads tokens and writes their canonical form.
struct Writer<'a, T, F> {
    is_left_out: F,
    tokens: T,
    written: String,
    /// The members of all open objects: each key, and where its member stands in `written`.
    members: Vec<(Cow<'a, str>, Range<usize>)>,
}

impl<'a, T: Iterator<Item = &'a str>, F: Fn(&str) -> bool> Writer<'a, T, F> {
    /// Writes the value whose first token is `first`. It may nest `depth` more levels.
    fn value(&mut self, first: &'a str, depth: usize) -> Result<(), JsonError> {
        match first {
            "{" | "[" if depth == 0 => return Err(JsonError::TooDeep),
            "{" => self.object(depth - 1)?,
            "[" => {
                self.written.push('[');
                while let Some(token) = self.tokens.next().filter(|token| *token != "]") {
                    self.value(token, depth - 1)?;
                }
                self.written.push(']');
            }
            _ if !has_escape(first) => self.written += first,
            _ => {
                // Half a surrogate pair, as left by JavaScript cutting a string, has no other form.
                if self.string(first).is_err() {
                    self.written += first;
                }
            }
        }
        Ok(())
    }

    /// Writes a string, and returns its text without quotes and escapes.
    fn string(&mut self, token: &'a str) -> Result<Cow<'a, str>, JsonError> {
        if !has_escape(token) {
            self.written += token;
            let between_quotes = token.get(1..token.len() - 1);
            return Ok(between_quotes.unwrap_or_default().into());
        }
        let text: String = serde_json::from_str(token)?;
        self.written += &quoted(&text);
        Ok(text.into())
    }

    fn object(&mut self, depth: usize) -> Result<(), JsonError> {
        self.written.push('{');
        let start = self.written.len();
        let outer_members = self.members.len();

        while let Some(token) = self.tokens.next().filter(|token| *token != "}") {
            if token == "," {
                continue;
            }
            let end_of_last_member = self.written.len();
            if end_of_last_member > start {
                self.written.push(',');
            }
            let member_start = self.written.len();
            let key = self.string(token)?;
            self.written.push(':');
            let after_colon = self.tokens.nth(1).unwrap_or_default();
            self.value(after_colon, depth)?;
            if (self.is_left_out)(&key) {
                self.written.truncate(end_of_last_member);
            } else {
                self.members.push((key, member_start..self.written.len()));
            }
        }

        self.sort(start, outer_members)?;
        self.members.truncate(outer_members);
        self.written.push('}');
        Ok(())
    }

    /// Rewrites the members that were written from `start` on, in key order.
    fn sort(&mut self, start: usize, outer_members: usize) -> Result<(), JsonError> {
        let members = &mut self.members[outer_members..];
        if members.is_sorted_by(|a, b| a.0 < b.0) {
            return Ok(());
        }
        members.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        if let Some(pair) = members.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(JsonError::DuplicateKey(excerpt(&pair[0].0)));
        }

        let unsorted = self.written.split_off(start);
        for (_, range) in members {
            self.written += &unsorted[range.start - start..range.end - start];
            self.written.push(',');
        }
        self.written.pop();
        Ok(())
    }
}
