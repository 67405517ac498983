//! Keeps the calls of a streamed response back, and numbers its other items and events without gaps.

use std::collections::HashSet;

use arrestor_rules::json;
use arrestor_rules::sse::Event;
use serde_json::Value;

use super::item_events::{PIECED_CALLS, call_events, message_events, pieced};
use super::items::{
    NOTICE_ID_PREFIX, OWN_ID_PREFIX, is_client_call, note_provider_run, own_message, read_call,
};
use super::tools::{note_response_id, with_output};
use crate::protocols::models::dialects::common::{
    edited_event, event_members, items, members, members_of, text_in, typed_event,
};
use crate::protocols::models::dialects::parts::{Parts, Place, WithheldPart};
use crate::protocols::models::tools::{AnswerStream, AskedCall, Fate, Found, Verdict};

#[derive(Default)]
pub struct ResponseStream {
    parts: Parts,
    /// Each call's item, by its number.
    calls: Vec<CallItem>,
    /// The ids of the messages that have overtaken the calls.
    overtaking_ids: HashSet<String>,
    follows_reasoning: bool,
    /// The response as it began, which a keep-alive repeats.
    begun_response: Option<String>,
    /// The number of the client's next event, if the provider numbers them.
    next_sequence_number: Option<u64>,
    /// The items of the gateway's notices.
    notices: Vec<String>,
    /// The numbers of the calls, in the order that the last event has them.
    final_order: Vec<usize>,
    /// The events that end the response.
    ending: Vec<Event>,
}

struct CallItem {
    json: String,
    /// The text so far, in case the finished item never comes.
    pieces: String,
}

impl AnswerStream for ResponseStream {
    fn sift(&mut self, event: &Event, parsed: &Value, found: &mut Found) -> Fate {
        let fate = match parsed["type"].as_str().unwrap_or_default() {
            "response.completed" | "response.incomplete" => self.end(event, found),
            _ if parsed["response"].is_object() => self.pass_response(event, found),
            _ if event.data() == b"[DONE]" && !found.calls.is_empty() => {
                self.ending.push(found.keep(event));
                Fate::Withheld
            }
            _ => self.sift_item_event(event, parsed, found),
        };
        let Some(own_number) = parsed["sequence_number"].as_u64() else {
            return fate;
        };
        let number = *self.next_sequence_number.get_or_insert(own_number);
        match fate {
            Fate::Withheld => Fate::Withheld,
            Fate::Passes if number == own_number => {
                self.next_sequence_number = Some(number.saturating_add(1));
                Fate::Passes
            }
            Fate::Passes => Fate::Becomes(self.numbered(event.clone())),
            Fate::Becomes(changed) => Fate::Becomes(self.numbered(changed)),
        }
    }

    /// A call whose finished item never came is judged, and sent, as its pieces have made it.
    fn complete(&mut self, found: &mut Found) {
        for (item, call) in self.calls.iter_mut().zip(&mut found.calls) {
            if call.is_complete {
                continue;
            }
            let begun = members_of(&item.json);
            if let Some((member, _)) = pieced(&call.kind) {
                let text = json::quoted(&(text_in(&begun, member) + item.pieces.as_str()));
                item.json = begun.edited(&[(member, Some(&text))]);
            }
            *call = finished_call(&item.json);
        }
    }

    /// Codex counts no comment as activity.
    fn keep_alive(&mut self) -> Option<Event> {
        let response = self.begun_response.as_deref()?;
        let event = typed_event("response.in_progress", &[("response", response)]);
        Some(self.numbered(event))
    }

    fn notice(&mut self, _call: &AskedCall, text: &str) -> Vec<Event> {
        let message = own_message(NOTICE_ID_PREFIX, text);
        self.notices.push(message.to_string());
        let events = message_events(&message, self.parts.next_index());
        events
            .into_iter()
            .map(|event| self.numbered(event))
            .collect()
    }

    fn release(&mut self, _calls: &[AskedCall], verdicts: &[Verdict]) -> Vec<Event> {
        let mut events = Vec::new();
        for part in self.parts.take_withheld() {
            let index = self.parts.next_index();
            match part {
                WithheldPart::Call(number) => {
                    let item = &mut self.calls[number].json;
                    let Some(sentence) = verdicts[number].sentence() else {
                        events.extend(call_events(item, index));
                        continue;
                    };
                    let message = own_message(OWN_ID_PREFIX, sentence);
                    *item = message.to_string();
                    events.extend(message_events(&message, index));
                }
                WithheldPart::Other(kept) => {
                    events.extend(kept.iter().map(|event| with_index(event, index)));
                }
            }
        }
        for event in std::mem::take(&mut self.ending) {
            events.push(self.with_final_output(event, verdicts));
        }
        events
            .into_iter()
            .map(|event| self.numbered(event))
            .collect()
    }
}

impl ResponseStream {
    fn sift_item_event(&mut self, event: &Event, parsed: &Value, found: &mut Found) -> Fate {
        let kind = parsed["type"].as_str().unwrap_or_default();
        let key = key_of(parsed);
        if parsed["item"].is_object() {
            let is_done = kind == "response.output_item.done";
            self.read_item(event, parsed, &key, is_done, found);
        }
        match self.parts.place_of(&key) {
            Some(Place::Call(number)) => {
                let piece = parsed["delta"].as_str().unwrap_or_default();
                self.calls[number].pieces += piece;
                found.bytes += piece.len();
                Fate::Withheld
            }
            Some(Place::Withheld(position)) => self.parts.withhold(position, found.keep(event)),
            // No piece of a call may pass, even if it says that it belongs elsewhere.
            _ if PIECED_CALLS
                .iter()
                .any(|(_, _, events)| kind.starts_with(events)) =>
            {
                Fate::Withheld
            }
            Some(Place::Passed(index))
                if parsed["output_index"]
                    .as_u64()
                    .is_some_and(|own| own != index) =>
            {
                Fate::Becomes(with_index(event, index))
            }
            Some(Place::Passed(_)) | None => Fate::Passes,
        }
    }

    /// Finds the item its place, unless it has a fitting one.
    fn read_item(
        &mut self,
        event: &Event,
        parsed: &Value,
        key: &str,
        is_done: bool,
        found: &mut Found,
    ) {
        let json = event_members(event)
            .member("item")
            .map_or("", |item| item.get());
        let item = members_of(json);
        let place = self.parts.place_of(key);
        if is_client_call(&item) {
            let call = read_call(&item);
            // Some providers give an item another index at its end, or one index to all items.
            let is_same = |known: &AskedCall| {
                known.id == call.id && (!known.is_complete || known.arguments == call.arguments)
            };
            let number = match (found.calls.iter().rposition(is_same), place) {
                (Some(number), _) if !call.id.is_empty() => number,
                (_, Some(Place::Call(number))) if is_done && !found.calls[number].is_complete => {
                    number
                }
                _ => self.add_call(key.to_owned(), json, found),
            };
            self.parts.point_to_call(key.to_owned(), number);
            if is_done {
                self.finish_call(number, json, found);
            }
            return;
        }

        let kind = text_in(&item, "type");
        if matches!(place, None | Some(Place::Call(_))) {
            let index = parsed["output_index"].as_u64();
            self.parts
                .begin_other(key.to_owned(), index, kind == "message", found);
            if self.parts.has_withheld()
                && matches!(self.parts.place_of(key), Some(Place::Passed(_)))
            {
                self.overtaking_ids.insert(text_in(&item, "id").into());
            }
            self.follows_reasoning = kind == "reasoning";
        }
        if is_done {
            note_provider_run(&item, found);
        }
    }

    fn add_call(&mut self, key: String, json: &str, found: &mut Found) -> usize {
        // No message may come between a reasoning item and its call.
        if self.follows_reasoning {
            self.parts.keep_order();
        }
        let number = found.add_call(read_call(&members_of(json)));
        found.count(json.len());
        self.parts.begin_call(key, number);
        self.calls.push(CallItem {
            json: json.to_owned(),
            pieces: String::new(),
        });
        number
    }

    fn finish_call(&mut self, number: usize, json: &str, found: &mut Found) {
        found.count(json.len());
        found.calls[number] = finished_call(json);
        self.calls[number] = CallItem {
            json: json.to_owned(),
            pieces: String::new(),
        };
    }

    /// An event that repeats the response before its end, or after a failure, shows none of its calls.
    fn pass_response(&mut self, event: &Event, found: &mut Found) -> Fate {
        let response = members(event_members(event).member("response"));
        note_response_id(&response, found);
        if self.begun_response.is_none() {
            // The response repeats the request's tools and instructions, which no keep-alive needs.
            let edits = [
                ("output", Some("[]")),
                ("tools", Some("[]")),
                ("instructions", None),
            ];
            let begun = response.edited(&edits);
            found.count(begun.len());
            self.begun_response = Some(begun);
        }

        let mut output = items(response.member("output"));
        let count = output.len();
        output.retain(|item| !is_client_call(&members(Some(item))));
        if output.len() == count {
            return Fate::Passes;
        }
        let output = json::array(output.iter().map(|item| item.get().to_owned()));
        let response = response.edited(&[("output", Some(&output))]);
        Fate::Becomes(edited_event(event, &[("response", Some(&response))]))
    }

    /// The last event repeats every item, and may have calls that no other event had.
    fn end(&mut self, event: &Event, found: &mut Found) -> Fate {
        let response = members(event_members(event).member("response"));
        note_response_id(&response, found);
        let mut unmatched = Vec::from_iter(0..self.calls.len());
        for json in items(response.member("output")) {
            let item = members(Some(json));
            if !is_client_call(&item) {
                note_provider_run(&item, found);
                continue;
            }
            // Some providers make the ids anew for this event.
            let call = read_call(&item);
            let has_same_id = |number: &usize| found.calls[*number].id == call.id;
            let asks_the_same = |number: &usize| {
                let known = &found.calls[*number];
                known.name == call.name && known.arguments == call.arguments
            };
            let position = unmatched.iter().position(has_same_id);
            let number = match position.or_else(|| unmatched.iter().position(asks_the_same)) {
                Some(position) => unmatched.remove(position),
                None => self.add_call(format!("call {}", self.calls.len()), json.get(), found),
            };
            if !found.calls[number].is_complete {
                self.finish_call(number, json.get(), found);
            }
            self.final_order.push(number);
        }
        if found.calls.is_empty() {
            return Fate::Passes;
        }
        self.ending.push(found.keep(event));
        Fate::Withheld
    }

    /// The last event, with its items as the client has got them.
    fn with_final_output(&mut self, event: Event, verdicts: &[Verdict]) -> Event {
        let Some(response) = event_members(&event).member("response") else {
            return event;
        };
        let response = members(Some(response));
        let mut ahead = Vec::new();
        let mut behind = Vec::new();
        let mut call_numbers = self.final_order.iter();
        for json in items(response.member("output")) {
            let item = members(Some(json));
            if is_client_call(&item) {
                behind.extend(
                    call_numbers
                        .next()
                        .map(|number| self.calls[*number].json.clone()),
                );
            } else if behind.is_empty() || self.overtaking_ids.contains(&*text_in(&item, "id")) {
                ahead.push(json.get().to_owned());
            } else {
                behind.push(json.get().to_owned());
            }
        }
        // Some providers leave the list empty, since the client has had every item.
        if !behind.is_empty() {
            ahead.append(&mut self.notices);
        }
        ahead.append(&mut behind);
        let response = with_output(&response, ahead, verdicts);
        edited_event(&event, &[("response", Some(&response))])
    }

    /// Gives the event the next sequence number.
    fn numbered(&mut self, event: Event) -> Event {
        let Some(number) = self.next_sequence_number else {
            return event;
        };
        if event.data() == b"[DONE]" {
            return event;
        }
        self.next_sequence_number = Some(number.saturating_add(1));
        edited_event(&event, &[("sequence_number", Some(&number.to_string()))])
    }
}

/// What tells an event's item from the others. Not every provider sends an index.
fn key_of(event: &Value) -> String {
    let item = &event["item"];
    let keys = [
        &event["output_index"],
        &event["item_id"],
        &item["id"],
        &item["call_id"],
    ];
    let key = keys.into_iter().find(|key| !key.is_null());
    key.unwrap_or_default().to_string()
}

fn finished_call(json: &str) -> AskedCall {
    AskedCall {
        is_complete: true,
        ..read_call(&members_of(json))
    }
}

fn with_index(event: &Event, index: u64) -> Event {
    edited_event(event, &[("output_index", Some(&index.to_string()))])
}
