//! What the MCP routes send, pass back and refuse.

use reqwest::Method;

use crate::harness::*;

#[tokio::test]
async fn an_upstream_gets_its_own_credentials_and_its_result_comes_back_unchanged() {
    let arrestor = Deployment::start().await;
    let server =
        json!({ "url": arrestor.upstream.url, "headers": { "X-Crm-Token": "crm-secret" } });
    arrestor
        .admin
        .put("workspaces/acme/mcp-servers/crm", server)
        .await
        .ok();
    let agent = arrestor.acme(" run-1 ");
    assert_eq!(agent.call("odd").await.text, Upstream::ODD_RESULT);
    assert_says(&agent.call_natively("odd").await.text, Upstream::ODD_RESULT);
    let by_header = client().post(format!("{}/mcp/crm/tools/call", arrestor.gateways[0].url));
    Reply::to(
        by_header
            .header("x-api-key", ACME_KEY)
            .header("x-session-id", "run-1")
            .body(r#"{"name":"x"}"#),
    )
    .await
    .ok();

    assert_eq!(arrestor.upstream.count(), 3);
    for call in arrestor.upstream.calls() {
        assert_eq!(call.headers["x-crm-token"], "crm-secret");
        assert_eq!(call.headers["x-session-id"], "run-1");
        assert!(
            call.headers
                .values()
                .all(|value| !value.to_str().unwrap().contains(ACME_KEY))
        );
    }
}

#[tokio::test]
async fn bad_requests_are_refused_by_name_and_never_sent() {
    let arrestor = Deployment::start().await;
    let (agent, rest, native) = (arrestor.acme("run"), "/mcp/crm/tools/call", "/mcp/crm");
    let call = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a"}}"#;
    let nested = format!(
        r#"{{"name":"a","arguments":{{"x":{}{}}}}}"#,
        "[".repeat(5000),
        "]".repeat(5000)
    );
    let cases = [
        (rest, r#"{"name": "a""#, 400, "mcp_malformed_json"),
        (rest, "", 400, "mcp_malformed_json"),
        (rest, r#"{"arguments": {}}"#, 400, "mcp_invalid_request"),
        (
            rest,
            r#"{"name": "a", "name": "b"}"#,
            400,
            "mcp_invalid_request",
        ),
        (
            rest,
            r#"{"name": "a", "args": {}}"#,
            400,
            "mcp_invalid_request",
        ),
        (
            rest,
            r#"{"name": "a", "arguments": {"n": 1, "n": 2}}"#,
            400,
            "mcp_invalid_request",
        ),
        (rest, &nested, 400, "mcp_invalid_request"),
        (
            "/mcp/erp/tools/call",
            r#"{"name": "a"}"#,
            404,
            "mcp_server_not_found",
        ),
        ("/tools", "{}", 404, "route_not_found"),
    ];
    for (route, body, status, code) in cases {
        let reply = Reply::to(agent.request(Method::POST, route).body(body.to_owned())).await;
        assert_eq!(
            reply.refused(status, code)["trace_id"],
            reply.headers["x-trace-id"].to_str().unwrap()
        );
    }
    for body in [
        format!("[{call}]"),
        call.replace(r#""id":1,"#, ""),
        call.replace("\"id\"", r#""method":"ping","id""#),
    ] {
        let reply = Reply::to(agent.request(Method::POST, native).body(body)).await;
        assert_eq!(
            (reply.status, &reply.body["error"]["code"]),
            (400, &json!(-32600)),
            "{}",
            reply.text
        );
    }
    arrestor
        .acme(&"s".repeat(257))
        .call("a")
        .await
        .refused(400, "mcp_invalid_session_id");
    arrestor
        .acme("")
        .call("a")
        .await
        .refused(400, "mcp_invalid_session_id");
    let stranger = arrestor.gateways[0].agent(&arrestor.secrets["ARRESTOR_OWNER_TOKEN"], "run");
    stranger.call("a").await.refused(401, "invalid_api_key");
    assert_eq!(stranger.call_natively("a").await.status, 401);
    assert_eq!(arrestor.upstream.count(), 0);
}

#[tokio::test]
async fn a_failed_call_says_whether_it_may_have_run_and_is_never_sent_again() {
    let arrestor = Deployment::start().await;
    let agent = arrestor.acme("run");
    agent
        .call("vanish")
        .await
        .refused(502, "mcp_upstream_outcome_unknown");
    assert_eq!(
        agent.call_natively("vanish").await.ok()["error"]["data"]["code"],
        "mcp_upstream_outcome_unknown"
    );
    assert_eq!(arrestor.upstream.count(), 2);

    let nobody = format!("http://127.0.0.1:{}/mcp", free_port());
    arrestor
        .admin
        .put("workspaces/acme/mcp-servers/crm", json!({ "url": nobody }))
        .await
        .ok();
    agent
        .call("lookup")
        .await
        .refused(502, "mcp_upstream_unreachable");
    let results = arrestor.admin.events("MCP_TOOL_RESULT", 3).await;
    let outcomes: Vec<_> = results
        .iter()
        .rev()
        .map(|event| &event["data"]["outcome"])
        .collect();
    assert_eq!(outcomes, ["unknown", "unknown", "not_sent"]);
}

#[tokio::test]
async fn neither_a_caller_who_leaves_nor_a_shutdown_cuts_a_call_short() {
    let mut arrestor = Deployment::start().await;
    let (left, stayed) = (
        arrestor.acme("a").begin("wait", json!({})),
        arrestor.acme("b").begin("wait", json!({})),
    );
    until("both calls", async || arrestor.upstream.count() == 2).await;
    left.abort();
    let gateway = &mut arrestor.gateways[0];
    gateway.process.signal(Signal::TERM);
    until("the listener to close", async || {
        client().get(&gateway.url).send().await.is_err()
    })
    .await;

    arrestor.upstream.release.cancel();
    stayed.await.unwrap().ok();
    assert!(gateway.process.exit().await.success());
    for result in arrestor.admin.events("MCP_TOOL_RESULT", 2).await {
        assert_eq!(result["data"]["outcome"], "success");
    }
}
