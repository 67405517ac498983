//! The demo A2A peer. It answers every message with the same quote, in the version that it was asked in.

use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

const QUOTE: &str = "This is a demo, not a real agent. The price is 120.00 USD.";

pub fn routes() -> Router {
    // The gateway fills in the URLs.
    let card = json!({
        "name": "Demo pricing agent",
        "description": "A demo that answers every message with the same quote",
        "version": "1",
        "protocolVersion": "0.3.0",
        "url": "",
        "supportedInterfaces": [],
        "capabilities": { "streaming": true },
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{
            "id": "quote",
            "name": "Quote",
            "description": "Quote a price",
            "tags": ["demo"],
        }],
    });
    Router::new()
        .route("/pricing", post(answer))
        .route("/pricing/.well-known/agent-card.json", get(Json(card)))
}

async fn answer(Json(request): Json<Value>) -> Response {
    let method = request["method"].as_str().unwrap_or_default();
    let mut response = json!({ "jsonrpc": "2.0", "id": request["id"] });
    match method {
        "SendMessage" | "SendStreamingMessage" => {
            response["result"] = json!({
                "message": {
                    "messageId": "demo",
                    "role": "ROLE_AGENT",
                    "parts": [{ "text": QUOTE }],
                },
            });
        }
        "message/send" | "message/stream" => {
            response["result"] = json!({
                "kind": "message",
                "messageId": "demo",
                "role": "agent",
                "parts": [{ "kind": "text", "text": QUOTE }],
            });
        }
        _ => {
            response["error"] =
                json!({ "code": -32004, "message": "This demo only takes messages" });
        }
    }

    match method {
        "SendStreamingMessage" | "message/stream" => {
            super::event_stream(vec![response.to_string()])
        }
        _ => Json(response).into_response(),
    }
}
