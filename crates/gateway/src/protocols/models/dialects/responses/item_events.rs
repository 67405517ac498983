//! The events in which a stream gives one item, as OpenAI sends them.

use arrestor_rules::json;
use arrestor_rules::sse::Event;
use serde_json::{Value, json};

use crate::protocols::models::dialects::common::{members_of, text_in, typed_event};

/// For the calls whose text comes in pieces: the member that has it, and how its events are named.
pub const PIECED_CALLS: [(&str, &str, &str); 2] = [
    (
        "function_call",
        "arguments",
        "response.function_call_arguments",
    ),
    (
        "custom_tool_call",
        "input",
        "response.custom_tool_call_input",
    ),
];

/// That member and that name for a type of call, if its text comes in pieces.
pub fn pieced(kind: &str) -> Option<(&'static str, &'static str)> {
    let (_, member, events) = PIECED_CALLS.into_iter().find(|(own, _, _)| *own == kind)?;
    Some((member, events))
}

pub fn call_events(json: &str, index: u64) -> Vec<Event> {
    let item = members_of(json);
    let index = index.to_string();
    let index = ("output_index", index.as_str());
    let done = typed_event("response.output_item.done", &[index, ("item", json)]);
    let in_progress = ("status", Some(r#""in_progress""#));
    let Some((member, name)) = pieced(&text_in(&item, "type")) else {
        let begun = item.edited(&[in_progress]);
        return vec![
            typed_event("response.output_item.added", &[index, ("item", &begun)]),
            done,
        ];
    };

    let begun = item.edited(&[in_progress, (member, Some(r#""""#))]);
    let id = json::quoted(&text_in(&item, "id"));
    let id = ("item_id", id.as_str());
    let text = json::quoted(&text_in(&item, member));
    let tool = json::quoted(&text_in(&item, "name"));
    vec![
        typed_event("response.output_item.added", &[index, ("item", &begun)]),
        typed_event(&format!("{name}.delta"), &[index, id, ("delta", &text)]),
        typed_event(
            &format!("{name}.done"),
            &[index, id, ("name", &tool), (member, &text)],
        ),
        done,
    ]
}

/// The events of a message that has one text.
pub fn message_events(message: &Value, index: u64) -> Vec<Event> {
    let part = &message["content"][0];
    let mut begun = message.clone();
    begun["status"] = "in_progress".into();
    begun["content"] = json!([]);
    let mut empty_part = part.clone();
    empty_part["text"] = "".into();

    let of_item = |kind, item: &Value| {
        typed_event(
            kind,
            &[
                ("output_index", &index.to_string()),
                ("item", &item.to_string()),
            ],
        )
    };
    let of_part = |kind: &str, mut data: Value| {
        data["type"] = kind.into();
        data["output_index"] = index.into();
        data["item_id"] = message["id"].clone();
        data["content_index"] = 0.into();
        Event::named(kind, data.to_string())
    };
    vec![
        of_item("response.output_item.added", &begun),
        of_part("response.content_part.added", json!({ "part": empty_part })),
        of_part(
            "response.output_text.delta",
            json!({ "delta": part["text"], "logprobs": [] }),
        ),
        of_part(
            "response.output_text.done",
            json!({ "text": part["text"], "logprobs": [] }),
        ),
        of_part("response.content_part.done", json!({ "part": part })),
        of_item("response.output_item.done", message),
    ]
}
