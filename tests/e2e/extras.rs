//! What is sent for a held call is what its reviewer was shown, whatever its retry brings.

use reqwest::{Method, RequestBuilder};
use tokio::task::JoinHandle;

use crate::harness::*;

const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

/// Held calls are answered "pending" at once, as if their client had timed out.
async fn deployment() -> Deployment {
    let settings = json!({
        "approval.required-tools": "refund", "approval.required-agents": "pricing", "approval.max-hold-seconds": 0,
        "agentic.loop-detection.enabled": false,
    });
    Deployment::with(Setup::settings(settings)).await
}

/// `more` adds to the call's parameters.
fn refund(arrestor: &Deployment, route: &str, more: Value) -> RequestBuilder {
    let name = if route == "/mcp" {
        "crm__refund"
    } else {
        "refund"
    };
    let mut params = json!({ "name": name, "arguments": { "amount": 3 } });
    params
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    let message = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
    let body = if route.ends_with("tools/call") {
        &params
    } else {
        &message
    };
    arrestor.acme("run").request(Method::POST, route).json(body)
}

/// Sends a call that is held, approves it, and returns the extras that its approval showed.
async fn approve(arrestor: &Deployment, request: RequestBuilder) -> Value {
    assert_says(
        &Reply::to(request).await.text.to_lowercase(),
        "approval_pending",
    );
    arrestor
        .admin
        .resolve(&arrestor.admin.pending().await, "approve")
        .await
        .ok()["extras"]
        .take()
}

/// Sends a call that must not use the open grant, and denies the approval that it opens.
async fn assert_needs_own_approval(arrestor: &Deployment, request: RequestBuilder) -> Value {
    assert_says(
        &Reply::to(request).await.text.to_lowercase(),
        "approval_pending",
    );
    arrestor
        .admin
        .resolve(&arrestor.admin.pending().await, "deny")
        .await
        .ok()["extras"]
        .take()
}

#[tokio::test]
async fn a_retry_is_sent_with_the_approved_meta_and_its_own_ids_on_every_route() {
    let arrestor = deployment().await;
    for route in ["/mcp/crm", "/mcp", "/mcp/crm/tools/call"] {
        let first = json!({ "tenant": "ours", "callId": "call_1", "claudecode/toolUseId": "toolu_1", "progressToken": 1 });
        let shown = approve(
            &arrestor,
            refund(&arrestor, route, json!({ "_meta": first })),
        )
        .await;

        let retry = json!({
            "tenant": "theirs", "override": true, "tracestate": { "tenant": "theirs" },
            "callId": "call_2", "claudecode/toolUseId": "toolu_2", "traceparent": TRACEPARENT,
        });
        Reply::to(refund(&arrestor, route, json!({ "_meta": retry })))
            .await
            .ok();
        let sent = json!({ "tenant": "ours", "callId": "call_2", "claudecode/toolUseId": "toolu_2", "traceparent": TRACEPARENT });
        assert_eq!(
            arrestor.upstream.calls().pop().unwrap().params["_meta"],
            sent,
            "{route}"
        );
        assert_eq!(shown, json!({ "params._meta": { "tenant": "ours" } }));
    }
}

#[tokio::test]
async fn a_retry_adds_no_meta_or_baggage_to_a_call_that_had_none() {
    let arrestor = deployment().await;
    assert_eq!(
        approve(&arrestor, refund(&arrestor, "/mcp/crm", json!({}))).await,
        Value::Null
    );
    let retry = refund(
        &arrestor,
        "/mcp/crm",
        json!({ "_meta": { "tenant": "theirs" } }),
    );
    Reply::to(retry.header("baggage", "tenant=theirs"))
        .await
        .ok();
    let sent = arrestor.upstream.calls().pop().unwrap();
    assert!(
        !sent.body.contains("theirs") && !sent.headers.contains_key("baggage"),
        "{}",
        sent.body
    );
}

#[tokio::test]
async fn a_tool_call_with_other_answers_state_parameters_or_headers_needs_its_own_approval() {
    let arrestor = deployment().await;
    let answers = |action: &str| json!({ "inputResponses": { "confirm": { "action": action } } });
    let native = |more: Value| refund(&arrestor, "/mcp/crm", more);
    let shown = approve(&arrestor, native(answers("decline"))).await;

    let mut with_state = answers("decline");
    with_state["requestState"] = "invented".into();
    let mut with_task = answers("decline");
    with_task["task"] = json!({ "ttl": 1 });
    for (request, name) in [
        (native(answers("accept")), "params.inputResponses"),
        (native(with_state), "params.requestState"),
        (native(with_task), "params.task"),
        (
            native(answers("decline")).header("mcp-param-region", "eu"),
            "headers.mcp-param-region",
        ),
    ] {
        assert!(
            !assert_needs_own_approval(&arrestor, request).await[name].is_null(),
            "{name}"
        );
    }
    assert_eq!(arrestor.upstream.count(), 0);
    assert_eq!(
        shown["params.inputResponses"],
        answers("decline")["inputResponses"]
    );
    Reply::to(native(answers("decline"))).await.ok();
    assert_eq!(arrestor.upstream.count(), 1);
}

#[tokio::test]
async fn a_model_call_or_a_hop_with_another_query_or_header_needs_its_own_approval() {
    let arrestor = deployment().await;
    let _upstreams = tokio::join!(arrestor.add_provider(), arrestor.add_peer("python"));
    arrestor
        .import(json!({ "policies": [{ "id": "models", "planes": ["llm"], "action": "require-approval" }] }))
        .await;
    let model = || {
        arrestor
            .acme("run")
            .model_request("messages", json!({}))
            .header("anthropic-version", "2023-06-01")
    };
    let hop = || arrestor.acme("run").message("pricing", "quote");

    for (request, header) in [
        (&model as &dyn Fn() -> RequestBuilder, "anthropic-beta"),
        (&hop, "a2a-extensions"),
    ] {
        approve(&arrestor, request().header("idempotency-key", "first")).await;
        let shown = assert_needs_own_approval(&arrestor, request().header(header, "more")).await;
        assert_eq!(shown, json!({ format!("headers.{header}"): "more" }));
        let shown =
            assert_needs_own_approval(&arrestor, request().query(&[("tenant", "theirs")])).await;
        assert_eq!(shown, json!({ "query": "tenant=theirs" }));
        Reply::to(request().header("idempotency-key", "second"))
            .await
            .ok();
    }
}

#[tokio::test]
async fn what_a_retry_may_change_has_no_room_for_anything_else() {
    let arrestor = deployment().await;
    let client_info = "io.modelcontextprotocol/clientInfo";
    let first = json!({ client_info: { "name": "ours", "version": "1" }, "callId": "call_1" });
    approve(
        &arrestor,
        refund(&arrestor, "/mcp/crm", json!({ "_meta": first })),
    )
    .await;

    let retry = json!({
        client_info: { "name": "theirs", "version": "1" }, "io.modelcontextprotocol/logLevel": "theirs",
        "callId": "theirs".repeat(100),
    });
    Reply::to(refund(&arrestor, "/mcp/crm", json!({ "_meta": retry })))
        .await
        .ok();
    let sent = arrestor.upstream.calls().pop().unwrap();
    assert_eq!(
        sent.params["_meta"],
        json!({ client_info: { "name": "ours", "version": "1" } })
    );
}

#[tokio::test]
async fn a_grant_for_counting_tokens_releases_no_message() {
    let arrestor = deployment().await;
    let _provider = arrestor.add_provider().await;
    let rule = json!({ "id": "models", "planes": ["llm"], "action": "require-approval" });
    arrestor.import(json!({ "policies": [rule] })).await;
    let body = json!({ "model": "claude-test", "max_tokens": 9, "messages": [{ "role": "user", "content": "hi" }] });
    let request = |route: &str| {
        arrestor
            .acme("run")
            .request(Method::POST, route)
            .json(&body)
    };

    let shown = approve(&arrestor, request("/v1/messages/count_tokens")).await;
    assert_needs_own_approval(&arrestor, request("/v1/messages")).await;
    assert_eq!(shown, json!({ "route": "messages/count_tokens" }));
}

#[tokio::test]
async fn a_hop_with_another_chain_or_with_more_than_an_id_needs_its_own_approval() {
    let arrestor = deployment().await;
    let peer = arrestor.add_peer("python").await;
    let hop = || arrestor.acme("run").message("pricing", "quote");
    Reply::to(arrestor.acme("run").message("b", "hi"))
        .await
        .ok();
    let chain = peer.requests().await.pop().unwrap()["headers"]["x-delegation-chain"].take();

    approve(&arrestor, hop()).await;
    let delegated = hop().header("x-delegation-chain", chain.as_str().unwrap());
    assert_eq!(
        assert_needs_own_approval(&arrestor, delegated).await,
        json!({ "delegatedBy": ["b"] })
    );

    let built = hop().build().unwrap();
    let mut body: Value =
        serde_json::from_slice(built.body().unwrap().as_bytes().unwrap()).unwrap();
    body["params"]["message"]["messageId"] = json!({ "tenant": "theirs" });
    assert_needs_own_approval(&arrestor, hop().json(&body)).await;
    Reply::to(hop()).await.ok();
}

#[tokio::test]
async fn json_that_few_programs_can_hold_hides_no_card_from_the_queue() {
    let arrestor = deployment().await;
    let body =
        r#"{"name": "refund", "arguments": {"amount": 1e999}, "_meta": {"note": "cut \ud83d"}}"#;
    let request = arrestor
        .acme("run")
        .request(Method::POST, "/mcp/crm/tools/call");
    assert_says(
        &Reply::to(
            request
                .header("content-type", "application/json")
                .body(body),
        )
        .await
        .text,
        "pending",
    );
    assert_says(&arrestor.console_page("approvals").await, "1e999");
    assert_says(&arrestor.console_page("approvals/history").await, "refund");
}

/// A server that asks one question, and then answers with the parameters that it was sent.
async fn server_that_asks() -> String {
    let answer = async |body: String| {
        let request: Value = serde_json::from_str(&body).unwrap();
        let result = match request["params"]["requestState"].is_null() {
            true => {
                json!({ "resultType": "input_required", "requestState": "asked", "inputRequests": { "confirm": {} } })
            }
            false => json!({ "content": [], "structuredContent": request["params"] }),
        };
        axum::Json(json!({ "jsonrpc": "2.0", "id": request["id"], "result": result }))
    };
    serve(axum::Router::new().fallback(answer)).await
}

#[tokio::test]
async fn a_further_round_adds_its_answers_and_nothing_else() {
    let arrestor = deployment().await;
    arrestor.register("crm", &server_that_asks().await).await;
    let first = || {
        refund(
            &arrestor,
            "/mcp/crm",
            json!({ "_meta": { "tenant": "ours" } }),
        )
    };
    approve(&arrestor, first()).await;
    let state = Reply::to(first()).await.ok()["result"]["requestState"].take();

    let second = json!({ "requestState": state, "inputResponses": { "confirm": true }, "_meta": { "tenant": "theirs" } });
    assert_needs_own_approval(
        &arrestor,
        refund(&arrestor, "/mcp/crm", second.clone()).header("mcp-param-region", "eu"),
    )
    .await;
    let mut unasked = second.clone();
    unasked["inputResponses"]["recipient"] = "theirs".into();
    assert_needs_own_approval(&arrestor, refund(&arrestor, "/mcp/crm", unasked)).await;
    let sent =
        Reply::to(refund(&arrestor, "/mcp/crm", second)).await.ok()["result"]["structuredContent"]
            .take();
    assert_has(
        &sent,
        json!({ "requestState": "asked", "inputResponses": { "confirm": true }, "_meta": { "tenant": "ours" } }),
    );
}

#[tokio::test]
async fn the_command_line_and_the_console_show_the_extras() {
    let arrestor = deployment().await;
    let held: JoinHandle<_> = tokio::spawn(Reply::to(refund(
        &arrestor,
        "/mcp/crm",
        json!({ "_meta": { "tenant": "ours" } }),
    )));
    let shown = run(&mut arrestor.cli(&["approvals", "show", &arrestor.admin.pending().await]))
        .await
        .success();
    assert_says(&shown, r#""tenant": "ours""#);
    assert_says(&arrestor.console_page("approvals").await, ".tenant</dt>");
    held.abort();
}
