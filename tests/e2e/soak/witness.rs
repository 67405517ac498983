//! The MCP server, the provider, the A2A peer and the webhook. They note all that they receive, and sometimes fail.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::post;
use axum::{Json, Router};
use chrono::Utc;
use parking_lot::Mutex;

use super::history::{Arrival, Attempt, Errand, History};
use crate::harness::{Value, json, serve};

const ELSEWHERE: &str = "/elsewhere";

type Recorded = Arc<Mutex<History>>;

pub async fn start(recorded: Recorded) -> String {
    serve(
        Router::new()
            .route("/hook", post(hear_notice))
            .fallback(answer)
            .with_state(recorded),
    )
    .await
}

/// Whether the upstream spoils this errand's answer, after acting on it.
pub fn mishandles(errand: usize) -> bool {
    errand % 20 < 2
}

async fn hear_notice(State(recorded): State<Recorded>, Json(notice): Json<Value>) {
    let text = |field: &str| notice["data"][field].as_str().map(String::from);
    if let (Some(id), Some(approve), Some(deny)) =
        (text("eventId"), text("approveUrl"), text("denyUrl"))
    {
        recorded.lock().links.insert(id, [approve, deny]);
    }
}

async fn answer(
    State(recorded): State<Recorded>,
    uri: Uri,
    headers: HeaderMap,
    body: String,
) -> Response {
    let request: Value = serde_json::from_str(&body).unwrap();
    let Some(errand) = Errand::named_in(&body) else {
        return introduce(&request);
    };
    let trace_id = headers["traceparent"]
        .to_str()
        .unwrap()
        .split('-')
        .nth(1)
        .unwrap();
    let (attempt, was_redirected) = (Attempt::id_of(trace_id).unwrap(), uri.path() == ELSEWHERE);
    recorded.lock().arrivals.push(Arrival {
        attempt,
        errand,
        at: Utc::now(),
        was_redirected,
    });

    // A slow answer keeps calls in flight when a fault strikes.
    if errand.is_multiple_of(7) {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let usage = json!({ "choices": [], "usage": { "prompt_tokens": 10, "completion_tokens": 2 } });
    match uri.path() {
        _ if mishandles(errand) && errand.is_multiple_of(2) => {
            Redirect::temporary(ELSEWHERE).into_response()
        }
        _ if mishandles(errand) => {
            Body::from_stream(futures_util::stream::iter([Err::<String, _>("gone")]))
                .into_response()
        }
        "/mcp" => result(&request, json!({ "content": [] })),
        "/a2a" => result(
            &request,
            json!({ "message": { "role": "ROLE_AGENT", "parts": [{ "text": "done" }] } }),
        ),
        _ if request["stream"] == true => (
            [(CONTENT_TYPE, "text/event-stream")],
            format!("data: {usage}\n\ndata: [DONE]\n\n"),
        )
            .into_response(),
        _ => Json(usage).into_response(),
    }
}

/// What the gateway asks an MCP server by itself.
fn introduce(request: &Value) -> Response {
    match request["method"].as_str().unwrap() {
        "initialize" => result(
            request,
            json!({ "protocolVersion": "2025-11-25", "capabilities": { "tools": {} } }),
        ),
        "tools/list" => result(request, json!({ "tools": [] })),
        "notifications/initialized" => StatusCode::ACCEPTED.into_response(),
        _ => StatusCode::BAD_REQUEST.into_response(),
    }
}

fn result(request: &Value, result: Value) -> Response {
    Json(json!({ "jsonrpc": "2.0", "id": request["id"], "result": result })).into_response()
}
