//! What callers and the audit learn when an upstream changes, fails, or asks them to wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use futures_util::{StreamExt, stream};
use reqwest::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

const EVENT_STREAM: (&str, &str) = ("content-type", "text/event-stream");

/// Registers one URL as the server `crm`, the provider `openai` and the agent `pricing`.
async fn register_everywhere(arrestor: &Deployment, url: &str) {
    let provider = json!({ "id": "openai", "api": "openai", "url": url, "models": ["gpt-*"] });
    let workspace = json!({
        "mcp-servers": [{ "id": "crm", "url": url }],
        "providers": [provider],
        "agents": [{ "id": "pricing", "url": url }],
    });
    arrestor.import(workspace).await;
}

/// An upstream of any plane. It makes MCP's handshake, and gives `reply` to all else.
async fn upstream_replying<R: IntoResponse>(
    reply: impl Fn() -> R + Clone + Send + Sync + 'static,
) -> String {
    let answer = async move |body: String| {
        let request: Value = serde_json::from_str(&body).unwrap_or_default();
        match request["method"].as_str().unwrap_or_default() {
            "server/discover" | "initialize" | "notifications/initialized" => {
                json!({ "jsonrpc": "2.0", "id": request["id"], "result": {} })
                    .to_string()
                    .into_response()
            }
            _ => reply().into_response(),
        }
    };
    serve(Router::new().fallback(answer)).await
}

/// An upstream that answers each call with its own name.
async fn upstream_named(name: &'static str) -> String {
    upstream_replying(move || {
        json!({ "jsonrpc": "2.0", "id": 1, "result": { "name": name } }).to_string()
    })
    .await
}

/// Holds a call on each plane, lets `change` happen, approves them all, and returns their replies.
async fn approved_after(arrestor: &Deployment, change: impl AsyncFnOnce()) -> Vec<Reply> {
    let agent = arrestor.acme(&uuid::Uuid::new_v4().to_string());
    let requests = [
        agent.tool_request("refund", json!({})),
        agent.model_request("chat/completions", json!({})),
        agent.message("pricing", "hi"),
    ];
    let calls = requests.map(|request| tokio::spawn(Reply::to(request)));
    let approvals = arrestor.admin.items("approvals?status=pending", 3).await;
    change().await;
    for approval in approvals {
        arrestor
            .admin
            .resolve(approval["id"].as_str().unwrap(), "approve")
            .await
            .ok();
    }
    let replies = futures_util::future::join_all(calls).await;
    replies.into_iter().map(Result::unwrap).collect()
}

#[tokio::test]
async fn a_held_call_goes_to_the_upstream_as_it_is_at_dispatch_on_every_plane() {
    let arrestor = Deployment::start().await;
    arrestor
        .import(json!({ "policies": [{ "id": "all", "action": "require-approval" }] }))
        .await;
    register_everywhere(&arrestor, &upstream_named("old").await).await;

    let new_url = upstream_named("new").await;
    for reply in approved_after(&arrestor, async || {
        register_everywhere(&arrestor, &new_url).await
    })
    .await
    {
        assert_says(&reply.text, r#""name":"new""#);
    }

    let delete_all = async || {
        for path in ["mcp-servers/crm", "providers/openai", "agents/pricing"] {
            assert!(
                arrestor
                    .admin
                    .delete(&format!("workspaces/acme/{path}"))
                    .await
                    .status
                    < 300
            );
        }
    };
    let replies = approved_after(&arrestor, delete_all).await;
    let verdicts: Vec<_> = replies.iter().map(Reply::verdict).collect();
    assert_eq!(
        verdicts,
        [
            (404, "mcp_server_not_found"),
            (404, "model_not_found"),
            (404, "A2A_AGENT_NOT_FOUND")
        ]
    );
    let results = arrestor.admin.events("LLM_CALL_RESULT", 2).await;
    assert!(
        results
            .iter()
            .any(|result| result["data"]["outcome"] == "not_sent")
    );
}

#[tokio::test]
async fn the_error_page_of_a_proxy_leaves_the_outcome_unknown_on_every_route() {
    let arrestor = Deployment::start().await;
    let pages = [
        r#"{"error":"Gateway Timeout"}"#,
        r#"{"error":{"code":504,"message":"Timeout"}}"#,
    ];
    for page in pages {
        let url = upstream_replying(move || (StatusCode::GATEWAY_TIMEOUT, page)).await;
        register_everywhere(&arrestor, &url).await;

        let agent = arrestor.acme(page);
        agent
            .call("refund")
            .await
            .refused(502, "mcp_upstream_outcome_unknown");
        assert_eq!(
            agent.hop("hi").await.verdict(),
            (502, "A2A_UPSTREAM_OUTCOME_UNKNOWN")
        );
        for (route, tool) in [("/mcp/crm", "refund"), ("/mcp", "crm__refund")] {
            let answer = arrestor.gateways[0].rpc(route).call(tool, json!({})).await;
            assert_has(
                &answer,
                json!({ "jsonrpc": "2.0", "id": 1, "error": { "code": -31017 } }),
            );
        }
    }
    let mut results = arrestor.admin.events("MCP_TOOL_RESULT", 6).await;
    results.extend(arrestor.admin.events("A2A_HOP_RESULT", 2).await);
    for result in results {
        assert_eq!(result["data"]["outcome"], "unknown");
    }
}

#[tokio::test]
async fn an_upstreams_rate_limit_tells_the_caller_when_to_call_again() {
    let arrestor = Deployment::start().await;
    let rpc_error = r#"{"jsonrpc":"2.0","id":1,"error":{"code":-32000,"message":"Slow down"}}"#;
    let limited = |body| move || (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "37")], body);
    let also_in_handshake = serve(Router::new().fallback(async move || limited("")())).await;
    for url in [
        upstream_replying(limited("")).await,
        upstream_replying(limited(rpc_error)).await,
        also_in_handshake,
    ] {
        register_everywhere(&arrestor, &url).await;
        let agent = arrestor.acme(&url);
        let listing = Reply::to(agent.request(Method::GET, "/mcp/crm/tools/list")).await;
        for reply in [agent.call("refund").await, agent.hop("hi").await, listing] {
            assert_eq!(reply.headers["retry-after"], "37", "{}", reply.text);
            assert!(!reply.headers.contains_key("x-should-retry"));
        }

        let merged = arrestor.gateways[0]
            .rpc("/mcp")
            .call("crm__refund", json!({}))
            .await;
        assert_eq!(merged["error"]["data"]["retry_after_seconds"], 37);
        assert_says(merged["error"]["message"].as_str().unwrap(), "in 37 s");
    }
}

#[tokio::test]
async fn the_sdk_retries_a_model_call_whose_connection_dropped_and_a_tool_call_stays_final() {
    let arrestor = Deployment::start().await;
    let requests = Arc::new(AtomicUsize::new(0));
    let drops_every_other = move || {
        if requests.fetch_add(1, Ordering::Relaxed).is_multiple_of(2) {
            return Body::from_stream(stream::iter([Err::<String, _>("dropped")])).into_response();
        }
        let message = json!({ "role": "assistant", "content": "second try" });
        axum::Json(json!({ "choices": [{ "index": 0, "message": message }] })).into_response()
    };
    register_everywhere(&arrestor, &upstream_replying(drops_every_other).await).await;

    let ask = json!({ "api": "chat", "model": "gpt-test", "text": "hi" });
    assert_eq!(
        arrestor.model_client("run").ask(ask).await["text"],
        "second try"
    );
    let tool_call = arrestor.acme("run").call("refund").await;
    tool_call.refused(502, "mcp_upstream_outcome_unknown");
    assert_eq!(tool_call.headers["x-should-retry"], "false");
}

#[tokio::test]
async fn a_responses_stream_that_is_blocked_or_breaks_makes_the_sdk_raise_and_is_counted() {
    let settings = json!({ "guardrail.action": "block", "guardrail.patterns": ["forbidden"] });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let _provider = arrestor.add_provider().await;
    let mut client = arrestor.model_client("run");

    for (test, code, response_code) in [
        (
            json!({ "reversed": "drow neddibrof a" }),
            "guardrail_blocked",
            "invalid_prompt",
        ),
        (
            json!({ "cut": true }),
            "upstream_outcome_unknown",
            "server_error",
        ),
    ] {
        let ask = json!({ "api": "responses", "model": "gpt-test", "text": "hi", "stream": true, "test": test });
        assert_has(
            &client.ask(ask).await["error"],
            json!({ "class": "APIError", "body": { "code": code } }),
        );

        let body = json!({ "input": "hi", "stream": true, "test": test });
        let last = Events::of(arrestor.acme("run").model_request("responses", body))
            .await
            .last()
            .await;
        let response = json!({ "status": "failed", "error": { "code": response_code } });
        assert_has(
            &last,
            json!({ "type": "response.failed", "response": response, "error": { "code": code } }),
        );
        let series = format!("arrestor_refusals_total{{code=\"{code}\"}}");
        assert_eq!(metric(&arrestor.gateways[0].url, &series).await, 2);
    }
}

#[tokio::test]
async fn a_silent_model_or_agent_keeps_its_caller_alive_before_and_after_its_head() {
    let arrestor = Deployment::start().await;
    let silent_body = || {
        (
            [EVENT_STREAM],
            Body::from_stream(stream::pending::<Result<String, String>>()),
        )
    };
    let routes = Router::new()
        .route("/responses", post(std::future::pending::<()>))
        .fallback(async move || silent_body());
    register_everywhere(&arrestor, &serve(routes).await).await;

    let agent = arrestor.acme("run");
    let requests = [
        agent.model_request("responses", json!({ "stream": true })),
        agent.model_request("chat/completions", json!({ "stream": true })),
        agent.hop_request("pricing", "SendStreamingMessage", "hi", json!({})),
    ];
    let first_events =
        requests.map(async |request| Events::of(request).await.next().await.unwrap());
    for event in futures_util::future::join_all(first_events).await {
        assert!(event.as_str().unwrap().starts_with(':'), "{event}");
    }
}

/// A server that keeps a connection for as long as the client does. Returns its URL and the number
/// of connections that the gateway has closed.
async fn server_with_header(header: &'static str) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let closed = Arc::new(AtomicUsize::new(0));
    let counter = closed.clone();
    let converse = move |mut connection: TcpStream, counter: Arc<AtomicUsize>| async move {
        let response = format!("HTTP/1.1 202 Accepted\r\n{header}content-length: 0\r\n\r\n");
        // Each request is small, and comes in one piece.
        while connection.read(&mut [0; 4096]).await.unwrap() > 0 {
            connection.write_all(response.as_bytes()).await.unwrap();
        }
        counter.fetch_add(1, Ordering::Relaxed);
    };
    tokio::spawn(async move {
        while let Ok((connection, _)) = listener.accept().await {
            tokio::spawn(converse(connection, counter.clone()));
        }
    });
    (url, closed)
}

#[tokio::test]
async fn an_idle_connection_is_given_up_by_the_setting_or_by_the_servers_own_timeout() {
    let arrestor = Deployment::start().await;
    let rpc = arrestor.gateways[0].rpc("/mcp/crm");

    // An hour is longer than a test waits, so only the header can end this connection.
    for (idle_timeout_ms, header) in [(3_600_000, "keep-alive: timeout=1\r\n"), (0, "")] {
        arrestor
            .configure(json!({ "upstream.idle-timeout-ms": idle_timeout_ms }))
            .await;
        let (url, closed) = server_with_header(header).await;
        arrestor.register("crm", &url).await;
        // Each worker learns of the header by itself, so one of them must get a second request.
        for _ in 0..=std::thread::available_parallelism().unwrap().get() {
            rpc.notify("notifications/initialized", json!({})).await;
        }
        until("the connection to close", async || {
            closed.load(Ordering::Relaxed) > 0
        })
        .await;
    }
}

#[tokio::test]
async fn the_official_a2a_clients_show_why_they_were_refused() {
    let arrestor = Deployment::start().await;
    let _peer = arrestor.add_peer("python").await;
    let rule = json!({ "id": "quiet", "planes": ["a2a"], "action": "deny", "message": "Ask the\ncafé team" });
    arrestor.import(json!({ "policies": [rule] })).await;

    for environment in ["python", "python-mcp1"] {
        let (mut client, _card) = arrestor.a2a_client(environment, "run").await;
        for method in ["send", "stream"] {
            let error =
                client.ask(json!({ "method": method, "text": "hi" })).await["error"].to_string();
            for words in ["403", "A2A_POLICY_DENIED", "Policy 'quiet' denies", "team"] {
                assert_says(&error, words);
            }
        }
    }
}

#[tokio::test]
async fn an_agents_stream_keeps_its_extensions_and_its_card_gets_a_tag_of_its_own() {
    let arrestor = Deployment::start().await;
    let event = "data: {\"jsonrpc\":\"2.0\",\"id\":1,\"result\":{}}\n\n";
    let stream = async move || {
        (
            [EVENT_STREAM, ("a2a-extensions", "https://example.com/ext")],
            event,
        )
    };
    let card = async || {
        (
            [("etag", "\"agents-own\"")],
            r#"{"name":"pricing","url":"http://elsewhere"}"#,
        )
    };
    let routes = Router::new()
        .route("/.well-known/agent-card.json", get(card))
        .fallback(stream);
    register_everywhere(&arrestor, &serve(routes).await).await;

    let agent = arrestor.acme("run");
    let streamed =
        Reply::to(agent.hop_request("pricing", "SendStreamingMessage", "hi", json!({}))).await;
    assert_eq!(
        streamed.headers["a2a-extensions"],
        "https://example.com/ext"
    );

    let card_request = || agent.request(Method::GET, "/a2a/pricing/.well-known/agent-card.json");
    let card = Reply::to(card_request().header("if-none-match", "\"agents-own\"")).await;
    assert_eq!(card.status, 200);
    let tag = &card.headers["etag"];
    assert_ne!(tag, "\"agents-own\"");
    assert_eq!(
        Reply::to(card_request().header("if-none-match", tag))
            .await
            .status,
        304
    );
}

#[tokio::test]
async fn the_model_of_the_openai_agents_sdk_can_read_why_its_call_was_refused() {
    let arrestor = Deployment::with(Setup::settings(json!({ "mcp.refusals": "result" }))).await;
    let _server = sdk_server(&arrestor, "python").await;
    let mut command = python("python", "agents_client.py");
    command.arg(format!("{}/mcp/crm", arrestor.gateways[0].url));
    command.args(["--key", ACME_KEY, "--session", "run"]);

    let ask = json!({ "name": "lookup_invoice", "arguments": { "invoice_id": "7" }, "times": 5 });
    let outputs = Driven::spawn(command).ask(ask).await["outputs"].take();
    assert_says(&outputs[3].to_string(), "invoice 7 is paid");
    assert_says(&outputs[4].to_string(), "called 5 times consecutively");
    assert_says(&outputs[4].to_string(), "Do not repeat it");
    assert_eq!(executed(&arrestor, "lookup_invoice"), 4);
}

/// A stream that says something ten times a second, for ever. It counts itself while it is open.
fn dripping(open_streams: &Arc<()>, event: String) -> axum::response::Response {
    let open = open_streams.clone();
    let events = stream::repeat(event).then(move |event| {
        let _counted = &open;
        async move {
            tokio::time::sleep(Duration::from_millis(100)).await;
            Ok::<_, String>(event)
        }
    });
    ([EVENT_STREAM], Body::from_stream(events)).into_response()
}

#[tokio::test]
async fn nothing_outlives_its_deadline_when_a_caller_has_gone_or_its_key_has_expired() {
    let arrestor =
        Deployment::with(Setup::settings(json!({ "upstream.timeout-seconds": 2 }))).await;
    let open_streams = Arc::new(());
    let counter = Arc::downgrade(&open_streams);
    let large_event = format!(
        "data: {}\n\n",
        json!({ "method": "note", "params": "x".repeat(1 << 20) })
    );
    let url =
        upstream_replying(move || dripping(&counter.upgrade().unwrap(), large_event.clone())).await;
    register_everywhere(&arrestor, &url).await;
    let agent = arrestor.acme("run");
    let rpc = arrestor.gateways[0].rpc("/mcp/crm");

    // One caller leaves a tool call, and another stays connected to a model without reading.
    drop(rpc.begin("tools/call", json!({ "name": "export" })).await);
    let _unread = agent
        .model_request("chat/completions", json!({ "stream": true }))
        .send()
        .await
        .unwrap();
    assert_eq!(
        arrestor.admin.event("MCP_TOOL_RESULT").await["data"]["outcome"],
        "unknown"
    );
    assert_eq!(
        arrestor.admin.event("LLM_CALL_RESULT").await["data"]["status"],
        499
    );
    until("the upstream's streams to close", async || {
        Arc::strong_count(&open_streams) == 1
    })
    .await;

    let mut listening = Events::of(rpc.http(Method::GET)).await;
    assert!(listening.next().await.is_some());
    let key = json!({ "name": "agent", "secret": ACME_KEY, "expires-at": "2020-01-01T00:00:00Z" });
    arrestor.import(json!({ "keys": [key] })).await;
    while listening.response.chunk().await.unwrap().is_some() {}
}

#[tokio::test]
async fn no_word_of_an_upstream_passes_the_content_rules_in_a_sequel_or_a_refusal() {
    let arrestor = Deployment::with(Setup::settings(json!({ "pii.action": "redact" }))).await;
    let delta = |delta, finish_reason| json!([{ "index": 0, "delta": delta, "finish_reason": finish_reason }]);
    let first = json!({ "cited": "ada@example.com", "choices": delta(json!({ "content": "Ask bob" }), None) });
    let last = json!({ "choices": delta(json!({}), Some("stop")) });
    let stream = format!("data: {first}\n\ndata: {last}\n\n");
    register_everywhere(
        &arrestor,
        &upstream_replying(move || ([EVENT_STREAM], stream.clone())).await,
    )
    .await;
    let streamed = arrestor
        .acme("run")
        .chat(json!({ "stream": true }))
        .await
        .text;
    assert_says(&streamed, "bob");
    assert!(!streamed.contains("ada@"), "{streamed}");

    let error = r#"{"jsonrpc":"2.0","id":1,"error":{"code":-32000,"message":"ada@example.com"}}"#;
    register_everywhere(
        &arrestor,
        &upstream_replying(move || (StatusCode::TOO_MANY_REQUESTS, error)).await,
    )
    .await;
    let limited = arrestor.acme("run").call("refund").await;
    limited.fails(502, "429");
    assert!(!limited.text.contains("ada@"), "{}", limited.text);
}
