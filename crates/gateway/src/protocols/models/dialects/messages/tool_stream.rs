//! Keeps the `tool_use` blocks of a streamed message back, and numbers the other blocks without gaps.

use arrestor_rules::json::{self, Object};
use arrestor_rules::sse::Event;
use serde_json::{Value, json};

use super::tools::{
    END_TURN, ends_turn, goes_before_calls, is_call, note_provider_block, read_call,
};
use crate::protocols::models::dialects::common::{
    as_paragraph, edited_event, event_members, items, members, text_in, typed_event,
};
use crate::protocols::models::dialects::parts::{Parts, Place, WithheldPart};
use crate::protocols::models::tools::{AnswerStream, AskedCall, Fate, Found, Verdict};

#[derive(Default)]
pub struct MessageStream {
    parts: Parts,
    /// The JSON of each call's block.
    call_blocks: Vec<String>,
    /// The blocks whose input is still that of their start. Any delta replaces that.
    awaits_input: Vec<String>,
    /// The block of the provider's own tool that is being written.
    running_tool: Option<String>,
    has_text: bool,
    /// The events that end the message.
    ending: Vec<Event>,
}

impl AnswerStream for MessageStream {
    fn sift(&mut self, event: &Event, parsed: &Value, found: &mut Found) -> Fate {
        // Anthropic's SDK takes the event's name for a type that is missing.
        match parsed["type"].as_str().unwrap_or_else(|| event.name()) {
            "message_start" => self.start_message(event, parsed, found),
            "content_block_start" => self.start_block(event, parsed, found),
            "content_block_delta" | "content_block_stop" => {
                self.continue_block(event, parsed, found)
            }
            "message_delta" | "message_stop" if !found.calls.is_empty() => {
                self.ending.push(found.keep(event));
                Fate::Withheld
            }
            _ if event.data() == b"[DONE]" && !found.calls.is_empty() => {
                self.ending.push(found.keep(event));
                Fate::Withheld
            }
            _ => Fate::Passes,
        }
    }

    /// A call's arguments are up to date after each of its events.
    fn complete(&mut self, _found: &mut Found) {}

    fn keep_alive(&mut self) -> Option<Event> {
        None
    }

    fn notice(&mut self, _call: &AskedCall, text: &str) -> Vec<Event> {
        let text = as_paragraph(text, self.has_text);
        self.has_text = true;
        let delta = json!({ "type": "text_delta", "text": text });
        self.block(r#"{"type":"text","text":""}"#, &delta)
    }

    fn release(&mut self, calls: &[AskedCall], verdicts: &[Verdict]) -> Vec<Event> {
        let mut sentences = Verdict::joined(verdicts);
        let mut events = Vec::new();
        if let Some(text) = sentences.take_if(|_| goes_before_calls(verdicts)) {
            events = self.notice(&calls[0], &text);
        }
        for part in self.parts.take_withheld() {
            match part {
                WithheldPart::Call(number) if verdicts[number] == Verdict::Admitted => {
                    let block = std::mem::take(&mut self.call_blocks[number]);
                    let arguments = calls[number].arguments();
                    let delta = json!({ "type": "input_json_delta", "partial_json": arguments });
                    events.extend(self.block(&block, &delta));
                }
                WithheldPart::Call(_) => {}
                WithheldPart::Other(kept) => {
                    let index = self.parts.next_index();
                    events.extend(kept.iter().map(|event| with_index(event, index)));
                }
            }
        }
        if let Some(text) = sentences {
            events.extend(self.notice(&calls[0], &text));
        }
        for event in self.ending.drain(..) {
            let delta = members(event_members(&event).member("delta"));
            if ends_turn(&text_in(&delta, "stop_reason"), verdicts) {
                let delta = delta.edited(&[("stop_reason", Some(END_TURN))]);
                events.push(edited_event(&event, &[("delta", Some(&delta))]));
            } else {
                events.push(event);
            }
        }
        events
    }
}

impl MessageStream {
    /// A message may start with whole blocks, when a tool that the provider runs calls the client's.
    fn start_message(&mut self, event: &Event, parsed: &Value, found: &mut Found) -> Fate {
        if parsed["message"]["content"][0].is_null() {
            return Fate::Passes;
        }
        let message = members(event_members(event).member("message"));
        let mut kept = Vec::new();
        for (position, json) in items(message.member("content")).into_iter().enumerate() {
            let block = members(Some(json));
            if is_call(&block) {
                let number = self.add_call(position.to_string(), &block, found);
                found.calls[number].is_complete = true;
            } else {
                note_provider_block(&block, found);
                kept.push(json.get().to_owned());
                self.parts.next_index();
            }
        }
        let message = message.edited(&[("content", Some(&json::array(kept)))]);
        Fate::Becomes(edited_event(event, &[("message", Some(&message))]))
    }

    fn start_block(&mut self, event: &Event, parsed: &Value, found: &mut Found) -> Fate {
        let key = parsed["index"].to_string();
        let block = members(event_members(event).member("content_block"));
        if is_call(&block) {
            self.add_call(key, &block, found);
            return Fate::Withheld;
        }
        if note_provider_block(&block, found) {
            self.awaits_input.push(key.clone());
            self.running_tool = Some(key.clone());
        }
        let is_text = text_in(&block, "type") == "text";
        self.has_text |= is_text;
        self.parts
            .begin_other(key, parsed["index"].as_u64(), is_text, found);
        self.continue_block(event, parsed, found)
    }

    fn continue_block(&mut self, event: &Event, parsed: &Value, found: &mut Found) -> Fate {
        let key = parsed["index"].to_string();
        let piece = parsed["delta"]["partial_json"].as_str().unwrap_or_default();
        let is_first_piece = !piece.is_empty()
            && self
                .awaits_input
                .extract_if(.., |other| *other == key)
                .count()
                > 0;

        if self.running_tool.as_ref() == Some(&key)
            && let Some(run) = found.runs.last_mut()
        {
            if is_first_piece {
                run.arguments.clear();
            }
            run.arguments += piece;
            found.bytes += piece.len();
        }
        match self.parts.place_of(&key) {
            Some(Place::Call(number)) => {
                if is_first_piece {
                    found.calls[number].arguments.clear();
                }
                found.add_arguments(number, piece);
                found.calls[number].is_complete |= parsed["type"] == "content_block_stop";
                Fate::Withheld
            }
            Some(Place::Withheld(position)) => self.parts.withhold(position, found.keep(event)),
            Some(Place::Passed(index)) if parsed["index"] != index => {
                Fate::Becomes(with_index(event, index))
            }
            Some(Place::Passed(_)) | None => Fate::Passes,
        }
    }

    fn add_call(&mut self, key: String, block: &Object, found: &mut Found) -> usize {
        let number = found.add_call(read_call(block));
        let empty_block = block.edited(&[("input", Some("{}"))]);
        found.count(empty_block.len());
        self.call_blocks.push(empty_block);
        self.awaits_input.push(key.clone());
        self.parts.begin_call(key, number);
        number
    }

    /// The events of a whole block, at the next index.
    fn block(&mut self, empty_block: &str, delta: &Value) -> Vec<Event> {
        let index = self.parts.next_index().to_string();
        let index = ("index", index.as_str());
        vec![
            typed_event(
                "content_block_start",
                &[index, ("content_block", empty_block)],
            ),
            typed_event(
                "content_block_delta",
                &[index, ("delta", &delta.to_string())],
            ),
            typed_event("content_block_stop", &[index]),
        ]
    }
}

fn with_index(event: &Event, index: u64) -> Event {
    edited_event(event, &[("index", Some(&index.to_string()))])
}
