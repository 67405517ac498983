//! An MCP server that records the tool calls that it receives.
//!
//! `wait` answers once it is released, `vanish` drops the connection, `fail` reports an error,
//! `odd` returns `ODD_RESULT`, and any other tool echoes its arguments.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

#[derive(Clone)]
pub struct Received {
    pub headers: HeaderMap,
    pub body: String,
    pub params: Value,
}

#[derive(Clone)]
pub struct Upstream {
    pub url: String,
    calls: Arc<Mutex<Vec<Received>>>,
    pub release: CancellationToken,
}

impl Upstream {
    pub const ODD_RESULT: &str =
        r#"{"structuredContent":{"n":12345678901234567890123, "x":1.10},"future":[]}"#;

    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/mcp", listener.local_addr().unwrap());
        let upstream = Self { url, calls: Arc::default(), release: CancellationToken::new() };
        let routes =
            axum::Router::new().route("/mcp", axum::routing::post(answer)).with_state(upstream.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
        upstream
    }

    pub fn calls(&self) -> Vec<Received> {
        self.calls.lock().clone()
    }

    pub fn count(&self) -> usize {
        self.calls.lock().len()
    }
}

async fn answer(State(upstream): State<Upstream>, headers: HeaderMap, body: String) -> Response {
    let request: Value = serde_json::from_str(&body).unwrap();
    let params = &request["params"];
    let result = match request["method"].as_str().unwrap() {
        "initialize" => {
            json!({ "protocolVersion": "2025-11-25", "capabilities": { "tools": {} } }).to_string()
        }
        "tools/list" => json!({ "tools": [{ "name": "lookup_invoice", "inputSchema": {} }] }).to_string(),
        "tools/call" => {
            upstream.calls.lock().push(Received { headers, body, params: params.clone() });
            if params["name"] == "wait" {
                upstream.release.cancelled().await;
            }
            match params["name"].as_str().unwrap() {
                "vanish" => {
                    let broken = futures_util::stream::iter([Err::<String, _>("the server is gone")]);
                    return Body::from_stream(broken).into_response();
                }
                "odd" => Upstream::ODD_RESULT.into(),
                tool => json!({ "content": [], "structuredContent": params["arguments"], "isError": tool == "fail" })
                    .to_string(),
            }
        }
        "notifications/initialized" => return StatusCode::ACCEPTED.into_response(),
        _ => return StatusCode::BAD_REQUEST.into_response(),
    };
    let response = format!(r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#, request["id"]);
    ([(CONTENT_TYPE, "application/json")], response).into_response()
}
