//! Takes the pieces of tool calls out of a stream's chunks, and sends each admitted call as one chunk.
//!
//! Providers cut and number those pieces in many ways, and clients put them together in as many. A
//! call that comes whole can be read in only one.

use std::collections::{BTreeMap, BTreeSet};

use arrestor_rules::sse::Event;
use serde_json::{Map, Value, json};

use super::tools::{ends_turn, read_call, read_legacy_call};
use super::{choices, is_finished};
use crate::protocols::models::dialects::common::{as_paragraph, members_of};
use crate::protocols::models::tools::{AnswerStream, AskedCall, Fate, Found, Verdict};

const CALL_MEMBERS: [&str; 2] = ["tool_calls", "function_call"];
/// The members of a call whose text comes in pieces.
const PIECED_MEMBERS: [&str; 2] = ["arguments", "input"];

#[derive(Default)]
pub struct ChatStream {
    /// Each call as its pieces have made it so far, by its number.
    calls: Vec<PiecedCall>,
    /// The choices that have shown text.
    has_text: BTreeSet<u64>,
    /// The first chunk with a call, without its choices.
    envelope: Value,
    /// The chunks that finish choices with calls, and what follows them.
    ending: Vec<Event>,
}

struct PiecedCall {
    choice: u64,
    /// The provider's index for it. `None` for a `function_call`.
    index: Option<u64>,
    json: Value,
}

impl AnswerStream for ChatStream {
    fn sift(&mut self, event: &Event, parsed: &Value, found: &mut Found) -> Fate {
        let mut is_touched = false;
        for choice in choices(parsed) {
            let number = number_of(choice);
            if choice["delta"]["content"]
                .as_str()
                .is_some_and(|text| !text.is_empty())
            {
                self.has_text.insert(number);
            }
            is_touched |= self.take_pieces(choice, found);
            is_touched |= CALL_MEMBERS
                .iter()
                .any(|name| !choice["message"][name].is_null());
            is_touched |= is_finished(choice) && self.has_calls(number);
        }
        if is_touched {
            return self.split(event, parsed, found);
        }

        let is_ending = event.data() == b"[DONE]"
            || (choices(parsed).is_empty()
                && parsed["usage"].is_object()
                && parsed["error"].is_null());
        if is_ending && !self.calls.is_empty() {
            self.complete_calls(None, found);
            self.ending.push(found.keep(event));
            return Fate::Withheld;
        }
        Fate::Passes
    }

    fn complete(&mut self, found: &mut Found) {
        self.complete_calls(None, found);
    }

    fn keep_alive(&mut self) -> Option<Event> {
        None
    }

    fn notice(&mut self, call: &AskedCall, text: &str) -> Vec<Event> {
        let follows_text = !self.has_text.insert(call.choice);
        let delta = json!({ "content": as_paragraph(text, follows_text) });
        vec![self.chunk(call.choice, delta)]
    }

    fn release(&mut self, calls: &[AskedCall], verdicts: &[Verdict]) -> Vec<Event> {
        let mut by_choice: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
        for (number, call) in calls.iter().enumerate() {
            by_choice.entry(call.choice).or_default().push(number);
        }

        let mut events = Vec::new();
        for (choice, numbers) in &by_choice {
            if let Some(text) = Verdict::joined(numbers.iter().map(|number| &verdicts[*number])) {
                events.extend(self.notice(&calls[numbers[0]], &text));
            }
            let admitted = numbers
                .iter()
                .filter(|number| verdicts[**number] == Verdict::Admitted);
            for (new_index, number) in admitted.enumerate() {
                let call = &mut self.calls[*number];
                let mut json = call.json.take();
                let delta = if call.index.is_some() {
                    json["index"] = new_index.into();
                    json!({ "tool_calls": [json] })
                } else {
                    json!({ "function_call": json })
                };
                events.push(self.chunk(*choice, delta));
            }
        }

        for mut event in self.ending.drain(..) {
            let mut chunk: Value = serde_json::from_slice(event.data()).unwrap_or_default();
            let mut is_changed = false;
            for choice in chunk
                .get_mut("choices")
                .and_then(Value::as_array_mut)
                .into_iter()
                .flatten()
            {
                let numbers = by_choice.get(&number_of(choice)).into_iter().flatten();
                let reason = choice["finish_reason"].as_str().unwrap_or_default();
                if ends_turn(reason, numbers.map(|number| &verdicts[*number])) {
                    choice["finish_reason"] = "stop".into();
                    is_changed = true;
                }
            }
            if is_changed {
                event.data = Some(chunk.to_string().into());
            }
            events.push(event);
        }
        events
    }
}

impl ChatStream {
    fn has_calls(&self, choice: u64) -> bool {
        self.calls.iter().any(|call| call.choice == choice)
    }

    /// Adds a choice's pieces to their calls. Returns whether it has any.
    fn take_pieces(&mut self, choice: &Value, found: &mut Found) -> bool {
        let number = number_of(choice);
        let delta = &choice["delta"];
        let pieces = delta["tool_calls"]
            .as_array()
            .map_or(&[][..], Vec::as_slice);
        for piece in pieces {
            let index = piece["index"].as_u64().unwrap_or(0);
            self.add_piece(number, Some(index), piece, found);
        }
        let has_legacy_piece = delta["function_call"].is_object();
        if has_legacy_piece {
            self.add_piece(number, None, &delta["function_call"], found);
        }
        !pieces.is_empty() || has_legacy_piece
    }

    fn add_piece(&mut self, choice: u64, index: Option<u64>, piece: &Value, found: &mut Found) {
        let Some(piece) = piece.as_object() else {
            return;
        };
        if found.has_too_many() {
            return;
        }
        let is_same = |call: &PiecedCall| {
            call.choice == choice && call.index == index && !begins_another_call(piece, &call.json)
        };
        let number = self.calls.iter().rposition(is_same).unwrap_or_else(|| {
            self.calls.push(PiecedCall {
                choice,
                index,
                json: json!({}),
            });
            found.add_call(AskedCall {
                choice,
                ..AskedCall::default()
            })
        });
        // The text is kept twice in the end: here, and as what is judged.
        found.bytes += 2 * merge(&mut self.calls[number].json, piece);
        found.calls[number].is_complete = false;
    }

    /// Reads the calls of one choice, or of all, as they now stand.
    fn complete_calls(&mut self, choice: Option<u64>, found: &mut Found) {
        for (pieced, call) in self.calls.iter().zip(&mut found.calls) {
            if call.is_complete || choice.is_some_and(|choice| choice != pieced.choice) {
                continue;
            }
            let json = pieced.json.to_string();
            let members = members_of(&json);
            let read = match pieced.index {
                Some(_) => read_call(&members),
                None => read_legacy_call(&members),
            };
            *call = AskedCall {
                choice: pieced.choice,
                is_complete: true,
                ..read
            };
        }
    }

    /// Passes what a chunk has beside calls, and keeps the ends of their choices for later.
    fn split(&mut self, event: &Event, parsed: &Value, found: &mut Found) -> Fate {
        // Nothing follows an error, so that passes now.
        let is_error = !parsed["error"].is_null();
        let mut envelope = parsed.clone();
        let all_choices = envelope["choices"].take();
        let mut passed = Vec::new();
        let mut finished = Vec::new();
        for mut choice in all_choices.as_array().cloned().unwrap_or_default() {
            let number = number_of(&choice);
            // A few providers repeat the whole message beside the delta, and some clients read that.
            for part in ["delta", "message"] {
                if let Some(members) = choice.get_mut(part).and_then(Value::as_object_mut) {
                    members.retain(|name, _| !CALL_MEMBERS.contains(&name.as_str()));
                }
            }
            if is_finished(&choice) && self.has_calls(number) && !is_error {
                self.complete_calls(Some(number), found);
                let mut end = choice.clone();
                end["delta"] = json!({});
                finished.push(end);
                choice =
                    json!({ "index": number, "delta": choice["delta"], "finish_reason": null });
            }
            let mut values = choice["delta"]
                .as_object()
                .into_iter()
                .flat_map(Map::values);
            if is_finished(&choice) || values.any(|value| !value.is_null() && value != "") {
                passed.push(choice);
            }
        }

        let with_choices = |envelope: &Value, choices: Vec<Value>| {
            let mut chunk = envelope.clone();
            chunk["choices"] = choices.into();
            let mut event = event.clone();
            event.data = Some(chunk.to_string().into());
            event
        };
        if !finished.is_empty() {
            self.ending
                .push(found.keep(&with_choices(&envelope, finished)));
        }
        // The usage goes with the end, so that no client counts it twice.
        if let Some(usage) = envelope.get_mut("usage") {
            usage.take();
        }
        let fate = if passed.is_empty() && !is_error {
            Fate::Withheld
        } else {
            Fate::Becomes(with_choices(&envelope, passed))
        };
        if self.envelope.is_null() {
            self.envelope = envelope;
        }
        fate
    }

    fn chunk(&self, choice: u64, delta: Value) -> Event {
        let mut chunk = self.envelope.clone();
        chunk["choices"] = json!([{ "index": choice, "delta": delta, "finish_reason": null }]);
        Event::message(chunk.to_string())
    }
}

/// Some providers give every call the same index, or none. A piece with a name then begins a call.
fn begins_another_call(piece: &Map<String, Value>, known: &Value) -> bool {
    let text =
        |value: Option<&'_ Value>| value.and_then(Value::as_str).unwrap_or_default().to_owned();
    let name = text(
        piece
            .get("function")
            .and_then(|function| function.get("name")),
    );
    let id = text(piece.get("id"));
    let known_id = text(known.get("id"));
    if name.is_empty() {
        return false;
    }
    if id.is_empty() || known_id.is_empty() {
        return piece.get("index").is_none_or(Value::is_null);
    }
    id != known_id
}

fn number_of(choice: &Value) -> u64 {
    choice["index"].as_u64().unwrap_or(0)
}

/// Adds a piece to a call, or to an object in it. Returns about how many bytes that adds.
fn merge(known: &mut Value, piece: &Map<String, Value>) -> usize {
    let mut added_bytes = 0;
    for (name, value) in piece {
        match (&mut known[name], value) {
            (_, Value::Null) => {}
            (known @ Value::Object(_), Value::Object(piece)) => added_bytes += merge(known, piece),
            (Value::String(text), Value::String(piece)) => {
                // Some providers repeat the name in every piece, and a few cut it.
                let goes_on = PIECED_MEMBERS.contains(&name.as_str())
                    || (name == "name" && text != piece)
                    || text.is_empty();
                if goes_on {
                    *text += piece;
                    added_bytes += piece.len();
                }
            }
            (known, _) if known.is_null() => {
                *known = value.clone();
                added_bytes += name.len() + value.to_string().len();
            }
            _ => {}
        }
    }
    added_bytes
}
