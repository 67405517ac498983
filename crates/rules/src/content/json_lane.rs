//! JSON that a stream brings in pieces, such as a tool call's arguments. Masked, it must still be JSON.

use super::Inspection;
use crate::json;

/// Longer than any number that could be a find.
const MAX_NUMBER_BYTES: usize = 64;

#[derive(Default)]
pub struct JsonLane {
    is_in_string: bool,
    /// The start of an escape or a number.
    unread: String,
}

/// How much of a string's inside can be decoded, and whether its closing quote follows that.
fn decodable(inside: &str) -> (usize, bool) {
    let (bytes, mut end) = (inside.as_bytes(), 0);
    loop {
        end += match &bytes[end..] {
            [] | [b'"', ..] => return (end, end < bytes.len()),
            // The first half of a surrogate pair waits for the second.
            rest @ [
                b'\\',
                b'u',
                b'd' | b'D',
                b'8' | b'9' | b'a' | b'b' | b'A' | b'B',
                ..,
            ] if rest.len() < 12 && !rest.contains(&b'"') => {
                return (end, false);
            }
            [
                b'\\',
                b'u',
                b'd' | b'D',
                _,
                _,
                _,
                b'\\',
                b'u',
                _,
                _,
                _,
                _,
                ..,
            ] => 8,
            rest @ [b'\\', b'u', ..] if rest.len() < 6 => return (end, false),
            [b'\\'] => return (end, false),
            [b'\\', ..] => 2,
            _ => 1,
        };
    }
}

impl Inspection {
    pub(super) fn json_piece(&mut self, lane_name: &str, piece: &str, is_last: bool) -> String {
        let JsonLane {
            mut is_in_string,
            unread,
        } = self.json_lanes.remove(lane_name).unwrap_or_default();
        let (all, mut safe) = (unread + piece, String::new());
        let mut rest = all.as_str();
        loop {
            let (end, meets_quote) = match (is_in_string, rest.find('"')) {
                (true, _) => decodable(rest),
                (false, Some(quote)) => (quote, true),
                (false, None) => {
                    let number = rest
                        .bytes()
                        .rev()
                        .take_while(|byte| !is_last && b"0123456789+-.eE".contains(byte));
                    (rest.len() - number.take(MAX_NUMBER_BYTES).count(), false)
                }
            };
            let (part, after) = rest.split_at(end);
            if is_in_string {
                let decoded = serde_json::from_str::<serde_bytes::ByteBuf>(&format!("\"{part}\""));
                let text = String::from_utf8_lossy(
                    decoded.as_ref().map_or(part.as_bytes(), |bytes| bytes),
                );
                let encoded =
                    json::quoted(&self.text_piece(lane_name, &text, meets_quote || is_last));
                safe += &encoded[1..encoded.len() - 1];
            } else {
                safe += self.json(part, &[]).as_deref().unwrap_or(part);
            }
            if !meets_quote {
                match is_last {
                    true => safe += after,
                    false => {
                        _ = self.json_lanes.insert(
                            lane_name.into(),
                            JsonLane {
                                is_in_string,
                                unread: after.into(),
                            },
                        )
                    }
                }
                return safe;
            }
            safe.push('"');
            (rest, is_in_string) = (&after[1..], !is_in_string);
        }
    }
}
