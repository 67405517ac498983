//! The demo model provider. It has no model: it repeats the last message, and counts words as tokens.

use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

pub const NAME: &str = "demo-model";

pub fn routes() -> Router {
    let models = json!({ "object": "list", "data": [{ "id": NAME, "object": "model" }] });
    Router::new()
        .route("/v1/chat/completions", post(chat))
        .route("/v1/models", get(Json(models)))
}

async fn chat(Json(request): Json<Value>) -> Response {
    let last = request["messages"]
        .as_array()
        .and_then(|messages| messages.last()?["content"].as_str())
        .unwrap_or_default();
    let text = format!("This is a demo, not a real model. You said: {last}");
    let [input, output] = [last, &text].map(|text| text.split_whitespace().count());
    let usage = json!({ "prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output });
    let answer = |object: &str, choices: Value, usage: &Value| json!({ "id": "demo", "object": object, "created": 0, "model": NAME, "choices": choices, "usage": usage });
    if request["stream"] != true {
        let choice = json!({ "index": 0, "message": { "role": "assistant", "content": text }, "finish_reason": "stop" });
        return Json(answer("chat.completion", json!([choice]), &usage)).into_response();
    }
    let chunk = |choices, usage| answer("chat.completion.chunk", choices, usage).to_string();
    let step = |delta: Value, end: Option<&str>| {
        chunk(
            json!([{ "index": 0, "delta": delta, "finish_reason": end }]),
            &Value::Null,
        )
    };
    let mut chunks = vec![step(json!({ "role": "assistant" }), None)];
    chunks.extend(
        text.split_inclusive(' ')
            .map(|word| step(json!({ "content": word }), None)),
    );
    chunks.extend([
        step(json!({}), Some("stop")),
        chunk(json!([]), &usage),
        "[DONE]".into(),
    ]);
    super::event_stream(chunks)
}
