//! The sessions that the gateway keeps with a server, where it is that server's client.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use crate::harness::*;

/// A server with sessions, which pings each one on its own stream.
#[derive(Clone, Default)]
struct PingingServer {
    opened: Arc<AtomicUsize>,
    answered_pings: Arc<Mutex<Vec<String>>>,
    ended: Arc<Mutex<Vec<String>>>,
}

impl PingingServer {
    async fn register(arrestor: &Deployment) -> Self {
        let server = Self::default();
        let url = serve(
            axum::Router::new()
                .fallback(answer)
                .with_state(server.clone()),
        )
        .await;
        arrestor.register("crm", &url).await;
        server
    }

    async fn await_end_of(&self, session: &str) {
        until("the session to be ended", async || {
            self.ended.lock().contains(&session.into())
        })
        .await;
    }
}

async fn answer(
    State(server): State<PingingServer>,
    method: Method,
    headers: HeaderMap,
    body: String,
) -> Response {
    let session = headers
        .get("mcp-session-id")
        .map_or("", |id| id.to_str().unwrap())
        .to_owned();
    if method == Method::GET {
        let ping = format!(
            "data: {}\n\n",
            json!({ "jsonrpc": "2.0", "id": "p", "method": "ping" })
        );
        let events = stream::iter([Ok::<_, String>(ping)]).chain(stream::pending());
        return (
            [("content-type", "text/event-stream")],
            Body::from_stream(events),
        )
            .into_response();
    }
    if method == Method::DELETE {
        server.ended.lock().push(session);
        return StatusCode::OK.into_response();
    }

    let message: Value = serde_json::from_str(&body).unwrap();
    let respond =
        |result| axum::Json(json!({ "jsonrpc": "2.0", "id": message["id"], "result": result }));
    match message["method"].as_str() {
        Some("initialize") => {
            let id = format!("s{}", server.opened.fetch_add(1, Ordering::Relaxed) + 1);
            let result = json!({ "protocolVersion": "2025-11-25", "instructions": "Look up before you refund." });
            ([("mcp-session-id", id)], respond(result)).into_response()
        }
        _ if session.is_empty() => StatusCode::BAD_REQUEST.into_response(),
        Some("tools/call") => respond(json!({ "content": [], "session": session })).into_response(),
        Some(_notification) => StatusCode::ACCEPTED.into_response(),
        None => {
            assert_eq!(
                message,
                json!({ "jsonrpc": "2.0", "id": "p", "result": {} })
            );
            server.answered_pings.lock().push(session);
            StatusCode::ACCEPTED.into_response()
        }
    }
}

#[tokio::test]
async fn the_gateway_answers_pings_between_calls_and_passes_instructions_on() {
    let arrestor = Deployment::start().await;
    let server = PingingServer::register(&arrestor).await;
    let gateway = &arrestor.gateways[0];

    let rpc = gateway.rpc("/mcp").initialize().await;
    until("the ping to be answered", async || {
        *server.answered_pings.lock() == ["s1"]
    })
    .await;
    assert_eq!(
        rpc.call("crm__lookup", json!({})).await["result"]["session"],
        "s1"
    );

    let opened = server.opened.load(Ordering::Relaxed);
    let initialized = gateway.rpc("/mcp").ask("initialize", json!({})).await;
    let discovered = gateway
        .rpc("/mcp")
        .stateless()
        .ask("server/discover", json!({}))
        .await;
    for answer in [initialized, discovered] {
        let instructions = answer["result"]["instructions"].as_str().unwrap();
        assert_says(instructions, "crm__");
        assert_says(instructions, "Look up before you refund.");
    }
    assert_eq!(server.opened.load(Ordering::Relaxed), opened);
}

#[tokio::test]
async fn a_session_is_ended_when_it_is_idle_or_its_server_or_its_gateway_goes() {
    let mut arrestor = Deployment::with(Setup::settings(
        json!({ "upstream.session-idle-seconds": 1 }),
    ))
    .await;
    let server = PingingServer::register(&arrestor).await;
    assert_eq!(
        arrestor.acme("run").call("lookup").await.ok()["session"],
        "s1"
    );
    server.await_end_of("s1").await;

    arrestor
        .configure(json!({ "upstream.session-idle-seconds": 3600 }))
        .await;
    assert_eq!(
        arrestor.acme("run").call("lookup").await.ok()["session"],
        "s2"
    );
    let successor = PingingServer::register(&arrestor).await;
    server.await_end_of("s2").await;

    arrestor.acme("run").call("lookup").await.ok();
    arrestor.gateways[0].process.signal(Signal::TERM);
    arrestor.gateways[0].process.exit().await;
    assert_eq!(*successor.ended.lock(), ["s1"]);
}
