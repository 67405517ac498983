//! The model plane.

use reqwest::Method;

use crate::harness::*;

const APIS: [(&str, &str); 3] = [
    ("chat", "gpt-test"),
    ("responses", "gpt-test"),
    ("messages", "claude-test"),
];

#[tokio::test]
async fn the_official_clients_work_are_charged_and_are_stopped() {
    let arrestor = Deployment::start().await;
    let (provider, mut client) = (arrestor.add_provider().await, arrestor.model_client("run"));
    for (api, model) in APIS {
        let mut call = json!({ "api": api, "model": model, "text": "grüß dich" });
        assert_eq!(
            client.ask(call.clone()).await,
            json!({ "text": "echo: grüß dich" })
        );
        call["stream"] = true.into();
        assert_eq!(
            client.ask(call).await,
            json!({ "text": "echo: grüß dich", "final": "echo: grüß dich" })
        );
    }
    assert_eq!(
        client
            .ask(json!({ "api": "embeddings", "model": "gpt-unpriced", "text": "x" }))
            .await["dimensions"],
        3
    );
    assert_eq!(
        client
            .ask(json!({ "api": "count_tokens", "model": "claude-test", "text": "x" }))
            .await["tokens"],
        1000
    );
    for request in provider.requests().await {
        assert!(
            request["headers"].to_string().contains(PROVIDER_KEY)
                && !request.to_string().contains(ACME_KEY)
        );
    }
    arrestor.admin.events("LLM_CALL_RESULT", 8).await;
    let sum = |model: &str, calls: u32, cost: Option<f64>| json!({ "keyName": "agent", "model": model, "calls": calls, "inputTokens": 1000 * calls, "estimatedCalls": 0, "costUsd": cost });
    let expected = json!([
        sum("claude-test", 2, Some(0.0141)),
        sum("gpt-test", 4, Some(0.0282)),
        sum("gpt-unpriced", 1, None)
    ]);
    assert_has(&arrestor.admin.items("usage", 3).await.into(), expected);
    let total = json!({ "sessionId": "run", "unpricedCalls": 1, "outputTokens": 3000, "cacheReadTokens": 1200, "costUsd": 0.0423 });
    assert_has(
        &arrestor.admin.items("usage?group_by=session", 1).await[0],
        total,
    );

    for (api, model) in APIS {
        let cut = client
            .ask(json!({ "api": api, "model": model, "text": "x", "stream": true, "test": { "cut": true } }))
            .await;
        assert_says(&cut["error"].to_string(), "upstream_outcome_unknown");
    }
    arrestor.admin.kill("run").await;
    for (api, model) in APIS {
        let refused = client
            .ask(json!({ "api": api, "model": model, "text": "x" }))
            .await;
        assert_has(
            &refused["error"],
            json!({ "class": "PermissionDeniedError", "status": 403 }),
        );
        assert_says(
            &refused.to_string(),
            "Agent session has been killed: run. Start a new session.",
        );
    }
    assert_eq!(
        client.ask(json!({ "api": "models" })).await["models"],
        json!(["gpt-test", "gpt-unpriced", "claude-test"])
    );
    assert_eq!(
        client.ask(json!({ "api": "anthropic_models" })).await["models"],
        json!(["claude-test"])
    );
}

#[tokio::test]
async fn a_providers_errors_headers_and_query_pass_through() {
    let arrestor = Deployment::start().await;
    let (provider, agent) = (arrestor.add_provider().await, arrestor.acme("run"));
    let request = agent.model_request("messages?beta=true", json!({ "test": { "status": 429 } }));
    let reply = Reply::to(request.header("anthropic-beta", "x-1")).await;
    assert_eq!(
        (reply.status, &reply.body["error"]["type"]),
        (429, &json!("rate_limit_error"))
    );
    assert_eq!(
        [
            &reply.headers["retry-after"],
            &reply.headers["x-ratelimit-remaining-requests"]
        ],
        ["7", "41"]
    );
    assert_has(
        &provider.requests().await[0],
        json!({ "query": "beta=true", "headers": { "anthropic-beta": "x-1" } }),
    );
    assert_has(
        &arrestor.admin.event("LLM_CALL_RESULT").await["data"],
        json!({ "outcome": "error", "usage": null }),
    );

    let unknown = Reply::to(agent.model_request("messages", json!({ "model": "gpt-test" }))).await;
    assert_has(
        &unknown.body,
        json!({ "type": "error", "error": { "code": "model_not_found" } }),
    );
    Reply::to(agent.model_request("responses", json!({ "background": true })))
        .await
        .fails(400, "`background`");
    let twice = agent
        .request(Method::POST, "/v1/responses")
        .body(r#"{"model":"gpt-test","Model":"gpt-9"}"#);
    Reply::to(twice).await.refused(400, "invalid_request");
}

#[tokio::test]
async fn a_stream_is_live_outlasts_a_kill_and_is_charged_though_it_asked_for_no_usage() {
    let arrestor = Deployment::start().await;
    let provider = arrestor.add_provider().await;
    let gated = json!({ "stream": true, "test": { "gate": true } });
    let mut stream = Events::of(
        arrestor
            .acme("run")
            .model_request("chat/completions", gated),
    )
    .await;
    while stream.next().await.unwrap()["choices"][0]["delta"]["content"] != "echo" {}
    arrestor.admin.kill("run").await;
    provider.release().await;
    let rest = stream.rest().await;
    assert_eq!(rest.last().unwrap()["choices"][0]["finish_reason"], "stop");
    let usage = json!({ "inputTokens": 1000, "costUsd": CALL_USD, "estimated": false });
    assert_has(
        &arrestor.admin.event("LLM_CALL_RESULT").await["data"],
        json!({ "outcome": "success", "usage": usage }),
    );
}

#[tokio::test]
async fn a_caller_who_leaves_closes_the_providers_stream_and_is_charged_an_estimate() {
    let arrestor = Deployment::start().await;
    let provider = arrestor.add_provider().await;
    let gated = json!({ "stream": true, "test": { "gate": true } });
    let mut stream = Events::of(
        arrestor
            .acme("run")
            .model_request("chat/completions", gated),
    )
    .await;
    while stream.next().await.unwrap()["choices"][0]["delta"]["content"] != "echo" {}
    drop(stream);
    until("the provider to notice", async || {
        provider.requests().await[0]["left"] == true
    })
    .await;
    let sum = arrestor.admin.items("usage", 1).await.remove(0);
    assert_has(&sum, json!({ "estimatedCalls": 1, "outputTokens": 1 }));
    assert!(sum["costUsd"].as_f64().unwrap() > 0.);
}

#[tokio::test]
async fn a_tool_call_joins_the_session_of_the_model_call_that_asked_for_it() {
    let arrestor = pods::plain_cluster(pods::patient()).await;
    let _provider = arrestor.add_provider().await;
    for (id, stream) in [("toolu_1", true), ("toolu_2", false)] {
        let body = json!({ "model": "claude-test", "messages": [{ "role": "user", "content": "hi" }], "stream": stream, "test": { "toolUse": id } });
        let claude = arrestor.gateways[0]
            .rpc("/v1/messages")
            .with("x-claude-code-session-id", "run");
        Reply::to(claude.http(Method::POST).json(&body)).await.ok();
    }
    let rpc = arrestor.gateways[1].rpc("/mcp").initialize().await;
    let call = async |id: &str| {
        rpc.ask(
            "tools/call",
            json!({ "name": "crm__lookup", "_meta": { "claudecode/toolUseId": id } }),
        )
        .await
    };
    call("toolu_1").await;
    assert_eq!(arrestor.upstream.calls()[0].headers["x-session-id"], "run");
    arrestor.admin.kill("run").await;
    assert_eq!(
        call("toolu_2").await["error"]["data"]["code"],
        "mcp_session_killed"
    );
    assert!(call("toolu_unknown").await["result"].is_object());
}
