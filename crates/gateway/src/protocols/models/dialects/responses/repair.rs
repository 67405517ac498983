//! Makes a request acceptable again whose conversation has an answer that the gateway changed.
//!
//! OpenAI knows its items by their ids. It refuses a reasoning item without the item that followed it,
//! a call without the reasoning before it, and an id that it never gave. It checks none of this for an
//! item without an id.

use arrestor_rules::json::{self, Object};
use memchr::memmem;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::items::{NOTICE_ID_PREFIX, OWN_ID_PREFIX};
use crate::protocols::models::dialects::common::{items, members, text_in};

/// Stands in for a refusal that the client only refers to, by its id.
const UNKNOWN_REFUSAL: &str = "[Arrestor] A tool call was refused here, and did not run.";

/// `None` if the request is fine as it is.
pub fn request(request: &Object, missing_outputs: &[Value]) -> Option<String> {
    let input = request.member("input");
    let json = input.map_or("", RawValue::get);
    let has_own_message = memmem::find(json.as_bytes(), OWN_ID_PREFIX.as_bytes()).is_some();
    if !has_own_message && missing_outputs.is_empty() {
        return None;
    }

    let given: Vec<Object> = items(input)
        .into_iter()
        .map(|item| members(Some(item)))
        .collect();
    let is_given = |output: &&Value| {
        given
            .iter()
            .any(|item| output["call_id"] == *text_in(item, "call_id"))
    };
    let missing = missing_outputs.iter().filter(|output| !is_given(output));
    let mut repaired: Vec<String> = missing.map(Value::to_string).collect();
    if json.starts_with('"') {
        repaired.push(json::object([("role", r#""user""#), ("content", json)]));
    }
    let has_own_item = given
        .iter()
        .any(|item| text_in(item, "id").starts_with(OWN_ID_PREFIX));
    if !has_own_item && missing_outputs.is_empty() {
        return None;
    }
    repaired.extend(without_own_ids(given));
    Some(request.edited(&[("input", Some(&json::array(repaired)))]))
}

fn without_own_ids(given: Vec<Object>) -> Vec<String> {
    let mut repaired = Vec::new();
    // The reasoning items whose follower is not known yet.
    let mut reasoning: Vec<Object> = Vec::new();
    // Whether the reasoning before the items that now come has lost its id.
    let mut is_detached = false;
    for item in given {
        let id = text_in(&item, "id");
        if id.starts_with(NOTICE_ID_PREFIX) {
            // It was for the person who waited, and stands between a reasoning item and its call.
            continue;
        }
        if is_reasoning(&item) {
            reasoning.push(item);
            continue;
        }

        let is_own = id.starts_with(OWN_ID_PREFIX);
        if !reasoning.is_empty() {
            is_detached = is_own;
        } else if item.member("role").is_some() && text_in(&item, "role") != "assistant" {
            is_detached = false;
        }
        for before in reasoning.drain(..) {
            if !is_own {
                repaired.push(before.edited(&[]));
            } else if before.member("encrypted_content").is_some() {
                repaired.push(before.edited(&[("id", None)]));
            }
        }
        repaired.push(match (is_own, is_reference(&item)) {
            (true, true) => json!({ "role": "assistant", "content": UNKNOWN_REFUSAL }).to_string(),
            (false, true) => item.edited(&[]),
            _ if is_own || (is_detached && needs_no_id(&item)) => item.edited(&[("id", None)]),
            _ => item.edited(&[]),
        });
    }
    repaired.extend(reasoning.iter().map(|item| item.edited(&[])));
    repaired
}

fn is_reference(item: &Object) -> bool {
    text_in(item, "type") == "item_reference"
}

fn is_reasoning(item: &Object) -> bool {
    text_in(item, "type") == "reasoning"
        || (is_reference(item) && text_in(item, "id").starts_with("rs_"))
}

/// Whether it is an item of the model's that is whole without its id.
fn needs_no_id(item: &Object) -> bool {
    let is_call = text_in(item, "type").ends_with("_call") && item.member("call_id").is_some();
    is_call || text_in(item, "role") == "assistant"
}
