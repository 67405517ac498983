//! The canonical form of valid JSON: keys sorted, no spaces, shortest escapes, numbers as written.

use std::borrow::Cow;
use std::ops::Range;

use super::tokens::tokens;
use super::{JsonError, MAX_DEPTH, quoted};
use crate::digest::Digest;
use crate::text::{excerpt, visible};

pub fn canonical_digest(json: &str) -> Result<Digest, JsonError> {
    canonical(json).map(Digest::of)
}

/// Refuses duplicate keys and excessive nesting anywhere in a value.
pub fn check(json: &str) -> Result<(), JsonError> {
    if json.starts_with(['{', '[']) {
        canonical(json).map(drop)
    } else {
        Ok(())
    }
}

/// The canonical form laid out for a reviewer, so that every number still reads as it will be sent.
pub fn legible(json: &str) -> String {
    // Indenting can make a text a hundred times as long.
    let Some(Ok(canonical)) = (json.len() <= 64 << 10).then(|| canonical(json)) else {
        return visible(json);
    };
    let (mut shown, mut depth, mut is_fresh) = (String::new(), 0, false);
    let new_line = |depth| format!("\n{}", "  ".repeat(depth));
    for token in tokens(&canonical) {
        let (opens, closes) = (matches!(token, "{" | "["), matches!(token, "}" | "]"));
        depth = usize::saturating_sub(depth, closes.into());
        // A line starts after an opening bracket and before a closing one, unless they meet.
        if std::mem::replace(&mut is_fresh, opens) != closes {
            shown += &new_line(depth);
        }
        depth += usize::from(opens);
        shown += &match token {
            "," => format!(",{}", new_line(depth)),
            ":" => ": ".into(),
            text => visible(text),
        };
    }
    shown
}

fn canonical(json: &str) -> Result<String, JsonError> {
    let mut writer = Writer {
        tokens: tokens(json),
        written: String::with_capacity(json.len()),
        members: Vec::new(),
    };
    let first = writer.tokens.next().unwrap_or_default();
    writer.value(first, MAX_DEPTH).map(|()| writer.written)
}

struct Writer<'a, T> {
    tokens: T,
    written: String,
    /// Of all the objects that are open: each key, and where its member stands in `written`.
    members: Vec<(Cow<'a, str>, Range<usize>)>,
}

impl<'a, T: Iterator<Item = &'a str>> Writer<'a, T> {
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
            // Half a surrogate pair, as left by JavaScript cutting a string, has no other form.
            _ => self
                .scalar(first)
                .map_or_else(|_| self.written += first, drop),
        }
        Ok(())
    }

    /// Returns what it says, without quotes and escapes.
    fn scalar(&mut self, token: &'a str) -> Result<Cow<'a, str>, JsonError> {
        if memchr::memchr(b'\\', token.as_bytes()).is_none() {
            self.written += token;
            return Ok(token.trim_matches('"').into());
        }
        let text: String = serde_json::from_str(token)?;
        self.written += &quoted(&text);
        Ok(text.into())
    }

    fn object(&mut self, depth: usize) -> Result<(), JsonError> {
        self.written.push('{');
        let (start, outer_members) = (self.written.len(), self.members.len());
        while let Some(token) = self.tokens.next().filter(|token| *token != "}") {
            if token == "," {
                self.written.push(',');
                continue;
            }
            let (from, key) = (self.written.len(), self.scalar(token)?);
            self.written.push(':');
            let after_colon = self.tokens.nth(1).unwrap_or_default();
            self.value(after_colon, depth)?;
            self.members.push((key, from..self.written.len()));
        }
        self.sort(start, outer_members)?;
        self.members.truncate(outer_members);
        self.written.push('}');
        Ok(())
    }

    /// Writes the members from `start` on again, in key order.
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
        for (_, place) in members {
            self.written
                .extend([&unsorted[place.start - start..place.end - start], ","]);
        }
        self.written.pop();
        Ok(())
    }
}
