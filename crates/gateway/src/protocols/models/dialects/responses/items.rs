//! The items of a response that are tool calls, and those that the gateway puts in their place.

use arrestor_rules::audit::Outcome;
use arrestor_rules::json::{self, Object};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::protocols::models::dialects::common::{free_form_arguments, members, text_in};
use crate::protocols::models::tools::{AskedCall, Found, ProviderRun};

/// How the ids of the gateway's own messages begin. Providers ask for `msg`, and opencode shows no
/// message without an id.
pub const OWN_ID_PREFIX: &str = "msg_arrestor_";
pub const NOTICE_ID_PREFIX: &str = "msg_arrestor_wait_";

/// The calls that only a provider runs.
const PROVIDER_CALLS: [&str; 6] = [
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "clock_call",
];

/// A PNG of one pixel, since a computer call's output must be a picture.
const BLANK_SCREEN: &str = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg==";

/// Whether the client is to run this item. A type that is new counts, so that it is judged.
pub fn is_client_call(item: &Object) -> bool {
    text_in(item, "type").ends_with("_call") && !is_provider_call(item)
}

fn is_provider_call(item: &Object) -> bool {
    let kind = text_in(item, "type");
    let environment = members(item.member("environment"));
    PROVIDER_CALLS.contains(&&*kind)
        || (kind.ends_with("_call") && text_in(item, "execution") == "server")
        || (kind == "shell_call" && text_in(&environment, "type").starts_with("container"))
}

pub fn read_call(item: &Object) -> AskedCall {
    let kind = text_in(item, "type");
    let id = item.member("call_id").or(item.member("id"));
    AskedCall {
        id: json::unquoted(id.map_or("", |id| id.get())).into(),
        name: name_of(item, &kind),
        arguments: arguments_of(item),
        kind: kind.into(),
        ..AskedCall::default()
    }
}

/// A tool that OpenAI defines has the name of its type, such as `shell` or `apply_patch`.
fn name_of(item: &Object, kind: &str) -> String {
    let name = text_in(item, "name");
    if name.is_empty() {
        return kind.trim_end_matches("_call").to_owned();
    }
    match text_in(item, "namespace").trim_end_matches("__") {
        "" | "functions" => name.into(),
        namespace => format!("{namespace}__{name}"),
    }
}

fn arguments_of(item: &Object) -> String {
    if item.member("input").is_some() {
        return free_form_arguments(&text_in(item, "input"));
    }
    if let Some(actions) = item.member("actions") {
        return json::object([("actions", actions.get())]);
    }
    let mut names = ["arguments", "action", "operation"].into_iter();
    let name = names.find(|name| item.member(name).is_some());
    text_in(item, name.unwrap_or_default()).into()
}

/// Notes a finished item if it is a tool that the provider has run.
pub fn note_provider_run(item: &Object, found: &mut Found) {
    if !is_provider_call(item) {
        return;
    }
    let call = read_call(item);
    if found.runs.iter().any(|run| run.id == call.id) {
        return;
    }
    let outcome = match &*text_in(item, "status") {
        _ if item.member("error").is_some() => Outcome::Error,
        "failed" => Outcome::Error,
        "completed" | "" => Outcome::Success,
        _ => Outcome::Unknown,
    };
    found.add_run(ProviderRun {
        arguments: call.arguments().to_owned(),
        id: call.id,
        name: call.name,
        outcome,
    });
}

/// A finished message of the gateway's own.
pub fn own_message(id_prefix: &str, text: &str) -> Value {
    json!({
        "type": "message",
        "id": format!("{id_prefix}{}", Uuid::new_v4().simple()),
        "role": "assistant",
        "status": "completed",
        "content": [{ "type": "output_text", "text": text, "annotations": [], "logprobs": [] }],
    })
}

/// The output that tells a model that its call did not run.
pub fn output_for(call: &AskedCall, sentence: &str) -> Value {
    let mut item = match call.kind.as_str() {
        "shell_call" => {
            let outcome = json!({ "type": "exit", "exit_code": 1 });
            json!({ "output": [{ "stdout": "", "stderr": sentence, "outcome": outcome }] })
        }
        "apply_patch_call" => json!({ "status": "failed", "output": sentence }),
        "computer_call" => {
            json!({ "output": { "type": "computer_screenshot", "image_url": BLANK_SCREEN } })
        }
        "tool_search_call" => {
            json!({ "type": "tool_search_output", "execution": "client", "tools": [] })
        }
        _ => json!({ "output": sentence }),
    };
    if item["type"].is_null() {
        item["type"] = format!("{}_output", call.kind).into();
    }
    item["call_id"] = call.id.as_str().into();
    item
}
