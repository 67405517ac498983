//! The demo model provider. It has no model: it repeats the last message, and counts words as tokens.
//! To a message such as `Run ls`, it answers with a call to the client's shell.

use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use uuid::Uuid;

pub const NAME: &str = "demo-model";

pub fn routes() -> Router {
    let models = json!({ "object": "list", "data": [{ "id": NAME, "object": "model" }] });
    Router::new()
        .route("/v1/chat/completions", post(chat))
        .route("/v1/models", get(Json(models)))
}

async fn chat(Json(request): Json<Value>) -> Response {
    let last_message = request["messages"]
        .as_array()
        .and_then(|messages| messages.last());
    let prompt = last_message
        .and_then(|message| message["content"].as_str())
        .unwrap_or_default();
    let call = match last_message {
        Some(message) if message["role"] == "user" => command_in(prompt).map(shell_call),
        _ => None,
    };
    let text = match call {
        Some(_) => "I will run that.".to_owned(),
        None => format!("This is a demo, not a real model. You said: {prompt}"),
    };
    let finish_reason = if call.is_some() { "tool_calls" } else { "stop" };

    let input_tokens = prompt.split_whitespace().count();
    let output_tokens = text.split_whitespace().count();
    let usage = json!({
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    });

    if request["stream"] != true {
        let mut message = json!({ "role": "assistant", "content": text });
        if let Some(call) = call {
            message["tool_calls"] = json!([call]);
        }
        let choice = json!({ "index": 0, "message": message, "finish_reason": finish_reason });
        return Json(completion("chat.completion", json!([choice]), &usage)).into_response();
    }

    let mut chunks = vec![delta_chunk(json!({ "role": "assistant" }), None)];
    for word in text.split_inclusive(' ') {
        chunks.push(delta_chunk(json!({ "content": word }), None));
    }
    if let Some(mut call) = call {
        call["index"] = 0.into();
        chunks.push(delta_chunk(json!({ "tool_calls": [call] }), None));
    }
    chunks.push(delta_chunk(json!({}), Some(finish_reason)));
    chunks.push(chunk(json!([]), &usage));
    chunks.push("[DONE]".into());
    super::event_stream(chunks)
}

/// The command in a message such as `Run ls`.
fn command_in(prompt: &str) -> Option<&str> {
    let (first_word, command) = prompt.trim().split_once(' ')?;
    first_word
        .trim_end_matches(':')
        .eq_ignore_ascii_case("run")
        .then_some(command.trim())
}

fn shell_call(command: &str) -> Value {
    let arguments = json!({ "command": command }).to_string();
    json!({
        "id": format!("call_{}", Uuid::new_v4().simple()),
        "type": "function",
        "function": { "name": "bash", "arguments": arguments },
    })
}

/// The object that a whole completion and a chunk of a streamed one have in common.
fn completion(object: &str, choices: Value, usage: &Value) -> Value {
    json!({
        "id": "demo",
        "object": object,
        "created": 0,
        "model": NAME,
        "choices": choices,
        "usage": usage,
    })
}

fn chunk(choices: Value, usage: &Value) -> String {
    completion("chat.completion.chunk", choices, usage).to_string()
}

/// A chunk that adds `delta` to the message.
fn delta_chunk(delta: Value, finish_reason: Option<&str>) -> String {
    let choices = json!([{ "index": 0, "delta": delta, "finish_reason": finish_reason }]);
    chunk(choices, &Value::Null)
}
