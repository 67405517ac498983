//! Each call and each decision has one true record, however it ends.

use axum::http::header::CONNECTION;
use reqwest::Method;
use tokio_util::sync::CancellationToken;

use crate::harness::*;

const AN_HOUR_PASSES: &str = "UPDATE shipments SET shipped_at = shipped_at - interval '1 hour';
    UPDATE gateways SET live_until = live_until - interval '1 hour'";

#[tokio::test]
async fn a_grant_that_is_used_up_as_its_caller_leaves_is_on_record() {
    let mut arrestor = Deployment::with(Setup::settings(
        json!({ "approval.required-tools": "refund" }),
    ))
    .await;
    let held = arrestor.acme("run").begin("refund", json!({}));
    let approval = arrestor.admin.pending().await;
    // The lock keeps the claim on its way while the caller leaves.
    arrestor.gateways[0].process.signal(Signal::STOP);
    arrestor.admin.resolve(&approval, "approve").await.ok();
    let lock = arrestor
        .postgres
        .hold("SELECT FROM approvals FOR UPDATE")
        .await;
    arrestor.gateways[0].process.signal(Signal::CONT);
    arrestor.postgres.await_blocked("SET claimed_at", 1).await;
    held.abort();
    until("the caller to leave", async || {
        metric(&arrestor.gateways[0].url, "arrestor_held_calls").await == 0
    })
    .await;
    drop(lock);

    let call = &arrestor.admin.items("mcp/tool-calls", 1).await[0];
    assert_has(
        call,
        json!({ "code": "mcp_call_cancelled", "approvalId": approval }),
    );
    assert_eq!(arrestor.upstream.count(), 0);
}

#[tokio::test]
async fn a_refusal_that_uses_up_a_grant_is_never_only_counted() {
    let settings = json!({ "approval.required-tools": "refund", "budget.session-calls": 0 });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    for number in 0..12 {
        arrestor
            .acme("run")
            .call(&format!("lookup_{number}"))
            .await
            .refused(402, "mcp_budget_exceeded");
    }
    let held = arrestor.acme("run").begin("refund", json!({}));
    let approval = arrestor.admin.pending().await;
    arrestor.admin.resolve(&approval, "approve").await.ok();
    held.await.unwrap().refused(402, "mcp_budget_exceeded");
    assert_eq!(
        arrestor
            .admin
            .items("mcp/tool-calls?tool_name=refund", 1)
            .await[0]["approvalId"],
        approval
    );
}

#[tokio::test]
async fn a_request_that_a_content_rule_blocks_is_a_denial_wherever_the_content_is() {
    let arrestor = Deployment::with(Setup::settings(json!({ "pii.action": "block" }))).await;
    let _peer = arrestor.add_peer("python").await;
    let address = "billing@example.com";
    let rpc = arrestor.gateways[0]
        .rpc("/mcp/crm")
        .with("x-session-id", "run");
    let with_answers = json!({ "name": "refund", "inputResponses": { "to": address } });
    for (method, params) in [
        ("tools/call", with_answers.clone()),
        ("prompts/get", json!({ "name": "p", "to": address })),
    ] {
        assert_eq!(
            rpc.ask(method, params).await["error"]["data"]["code"],
            "mcp_pii_blocked"
        );
    }
    let list =
        json!({ "jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": { "owner": address } });
    assert_eq!(
        Reply::to(
            arrestor
                .acme("run")
                .request(Method::POST, "/a2a/pricing")
                .json(&list)
        )
        .await
        .status,
        403
    );
    arrestor.admin.events("MCP_TOOL_DENIED", 2).await;
    arrestor.admin.event("A2A_HOP_DENIED").await;

    arrestor.admin.kill("run").await;
    assert_eq!(
        rpc.ask("tools/call", with_answers).await["error"]["data"]["code"],
        "mcp_session_killed"
    );
}

/// A server that runs one round of a tool call, asks for another, and then stops listening.
async fn server_that_leaves_after_one_round() -> String {
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", free_port()))
        .await
        .unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let leaving = CancellationToken::new();
    let has_left = leaving.clone().cancelled_owned();
    let answer = move |body: String| async move {
        let request: Value = serde_json::from_str(&body).unwrap();
        let mut result = json!({ "supportedVersions": ["2026-07-28"] });
        if request["method"] == "tools/call" {
            leaving.cancel();
            result = json!({ "resultType": "input_required", "requestState": "half done" });
        }
        (
            [(CONNECTION, "close")],
            axum::Json(json!({ "jsonrpc": "2.0", "id": request["id"], "result": result })),
        )
    };
    let routes = axum::Router::new().fallback(answer);
    tokio::spawn(
        axum::serve(listener, routes)
            .with_graceful_shutdown(has_left)
            .into_future(),
    );
    url
}

#[tokio::test]
async fn a_call_whose_later_round_cannot_be_sent_is_not_recorded_as_unsent() {
    let arrestor = Deployment::start().await;
    arrestor
        .register("crm", &server_that_leaves_after_one_round().await)
        .await;
    let refusal = arrestor.acme("run").call("refund").await;
    refusal.refused(502, "mcp_upstream_outcome_unknown");
    assert_eq!(refusal.headers["x-should-retry"], "false");
    assert_eq!(
        arrestor.admin.event("MCP_TOOL_RESULT").await["data"]["outcome"],
        "unknown"
    );
}

/// Lets the running call end, and checks that its session counts it once, as the success that it was.
async fn assert_counted_once(arrestor: &Deployment, running: tokio::task::JoinHandle<Reply>) {
    arrestor.upstream.release.cancel();
    running.await.unwrap().ok();
    let has_succeeded =
        async || arrestor.admin.items("mcp/tool-calls", 1).await[0]["outcome"] == "success";
    until("the true result", has_succeeded).await;
    assert_has(
        &arrestor.admin.get("sessions/slow").await.ok(),
        json!({ "callCount": 1, "errorCount": 0 }),
    );
    assert_eq!(
        arrestor
            .postgres
            .number("SELECT sent_count FROM sessions WHERE session_id = 'slow'")
            .await,
        1
    );
}

#[tokio::test]
async fn a_flightdeck_that_returns_after_a_long_outage_closes_no_running_call() {
    let mut arrestor = Deployment::start().await;
    let running = arrestor.acme("slow").begin("wait", json!({}));
    arrestor.admin.event("MCP_TOOL_INTENT").await;
    arrestor.flightdeck.process.kill();
    arrestor.postgres.execute(AN_HOUR_PASSES).await;
    // Flightdeck is up before the gateway has found it again.
    arrestor.gateways[0].process.signal(Signal::STOP);
    arrestor.flightdeck.restart().await;
    arrestor.admin.get("fleet").await.ok();
    arrestor.gateways[0].process.signal(Signal::CONT);

    assert_counted_once(&arrestor, running).await;
    arrestor.admin.event("MCP_TOOL_RESULT").await;
}

#[tokio::test]
async fn the_result_of_a_gateway_that_was_given_up_replaces_the_unknown_one() {
    let mut arrestor = Deployment::start().await;
    // It must outlast the wait for the unknown result.
    let request = arrestor
        .acme("slow")
        .tool_request("wait", json!({}))
        .timeout(3 * PATIENCE);
    let running = tokio::spawn(Reply::to(request));
    arrestor.admin.event("MCP_TOOL_INTENT").await;
    arrestor.gateways[0].process.signal(Signal::STOP);
    arrestor.flightdeck.process.kill();
    arrestor.postgres.execute(AN_HOUR_PASSES).await;
    arrestor.flightdeck.restart().await;
    assert_eq!(
        arrestor.admin.event("MCP_TOOL_RESULT").await["data"]["outcome"],
        "unknown"
    );

    arrestor.gateways[0].process.signal(Signal::CONT);
    assert_counted_once(&arrestor, running).await;
}

#[tokio::test]
async fn a_voided_grant_names_both_who_approved_it_and_who_voided_it() {
    let settings = json!({ "approval.required-tools": "refund", "approval.max-hold-seconds": 0 });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let reviewer = Admin::new(
        &arrestor.flightdeck.url,
        &arrestor.admin.token("admin").await,
    );
    for (session, method, stop) in [
        (
            "killed",
            Method::POST,
            "sessions/killed/kill?workspace_id=acme",
        ),
        ("revoked", Method::DELETE, "workspaces/acme/keys/agent"),
    ] {
        arrestor
            .acme(session)
            .call("refund")
            .await
            .refused(409, "mcp_approval_pending");
        let route = format!("approvals/{}", arrestor.admin.pending().await);
        let granted = reviewer
            .post(
                &format!("{route}/resolve?action=approve"),
                json!({ "reason": "checked" }),
            )
            .await
            .ok();
        Reply::to(arrestor.admin.request(method, stop)).await.ok();

        let expected = json!({
            "status": "voided", "decidedBy": "token:admin", "reason": "checked", "channel": "api",
            "decidedAt": granted["decidedAt"], "voiding": { "by": "owner" },
        });
        assert_has(&arrestor.admin.get(&route).await.ok(), expected);
        let shown = run(&mut arrestor.cli(&["approvals", "show", granted["id"].as_str().unwrap()]))
            .await
            .success();
        for words in [
            "decidedBy: token:admin",
            "reason: checked",
            r#""by":"owner""#,
        ] {
            assert_says(&shown, words);
        }
    }
    let history = arrestor.console_page("approvals/history").await;
    assert_says(
        &history,
        "Approved by token:admin: checked. Then voided by owner",
    );
}

#[tokio::test]
async fn a_flood_of_tool_uses_does_not_let_an_outage_release_a_held_call() {
    const MORE_THAN_ARE_KEPT: usize = 200_001;
    let settings = json!({ "approval.required-tools": "refund", "approval.default-action": "approve", "approval.max-hold-seconds": 0 });
    let mut arrestor = Deployment::with(Setup::settings(settings)).await;
    let blocks = Vec::from_iter(
        (0..MORE_THAN_ARE_KEPT).map(|number| format!(r#"{{"type":"tool_use","id":"{number}"}}"#)),
    );
    let answer = format!(r#"{{"content":[{}]}}"#, blocks.join(","));
    let url =
        serve(axum::Router::new().fallback(([("content-type", "application/json")], answer))).await;
    arrestor
        .import(json!({ "providers": [{ "id": "flood", "api": "anthropic", "url": url, "models": "*" }] }))
        .await;

    arrestor
        .acme("run")
        .call("refund")
        .await
        .refused(409, "mcp_approval_pending");
    Reply::to(
        arrestor
            .acme("run")
            .model_request("messages", json!({}))
            .timeout(3 * PATIENCE),
    )
    .await
    .ok();
    arrestor.flightdeck.process.kill();
    arrestor
        .acme("run")
        .call("refund")
        .await
        .refused(403, "mcp_approval_unavailable");
}

#[tokio::test]
async fn a_hop_that_is_refused_for_its_push_notifications_is_on_record() {
    let arrestor = Deployment::with(Setup::settings(json!({ "pii.action": "redact" }))).await;
    let _peer = arrestor.add_peer("python").await;
    let message = json!({ "messageId": "1", "role": "ROLE_USER", "parts": [{ "text": "hi" }] });
    let params =
        json!({ "message": message, "configuration": { "taskPushNotificationConfig": {} } });
    let body = json!({ "jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params });
    let refused = Reply::to(arrestor.acme("run").message("pricing", "hi").json(&body)).await;
    assert_eq!(
        arrestor.admin.event("A2A_HOP_DENIED").await["data"]["code"],
        refused.verdict().1
    );
}
