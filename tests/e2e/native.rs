//! `/mcp/{server}`, and what it shares with `/mcp`.

use reqwest::Method;

use crate::harness::*;

const ROUTES: [(&str, &str); 2] = [("/mcp/crm", ""), ("/mcp", "crm__")];

fn code(answer: &Value) -> &Value {
    &answer["error"]["data"]["code"]
}

fn text(answer: &Value) -> &str {
    answer["result"]["content"][0]["text"]
        .as_str()
        .unwrap_or_else(|| panic!("{answer}"))
}

#[tokio::test]
async fn a_transport_session_needs_no_sticky_pod_and_is_never_shared() {
    let mut arrestor = pods::plain_cluster(pods::patient()).await;
    let _server = sdk_server(&arrestor, "python-mcp1").await;
    let mut agents = Vec::new();
    for (route, prefix) in ROUTES.into_iter().chain(ROUTES) {
        let rpc = arrestor.gateways[0].rpc(route).initialize().await;
        assert_eq!(
            text(&rpc.call(&format!("{prefix}tally"), json!({})).await),
            "1"
        );
        agents.push((rpc, format!("{prefix}tally")));
    }
    arrestor.gateways[0].process.end(Signal::TERM);

    for (rpc, tally) in &agents {
        let [on_b, on_c] = [1, 2].map(|pod| rpc.via(&arrestor.gateways[pod]));
        assert!(on_b.tool_names().await.contains(tally));
        assert_eq!(text(&on_c.call(tally, json!({})).await), "2");
        assert_eq!(text(&on_b.call(tally, json!({})).await), "3");
        let thief = on_b.with("authorization", &format!("Bearer {GLOBEX_KEY}"));
        assert_eq!(
            Reply::to(thief.request("tools/list", json!({})))
                .await
                .status,
            404
        );
    }
}

#[tokio::test]
async fn a_session_that_the_server_forgot_is_a_404_or_made_again_and_the_tool_runs_once() {
    let arrestor = Deployment::start().await;
    let mut server = sdk_server(&arrestor, "python-mcp1").await;
    let native = arrestor.gateways[0].rpc("/mcp/crm").initialize().await;
    let merged = arrestor.gateways[0].rpc("/mcp").initialize().await;
    merged.call("crm__tally", json!({})).await;
    server.restart().await;

    assert_eq!(
        Reply::to(native.request("tools/call", json!({ "name": "tally" })))
            .await
            .status,
        404
    );
    assert_eq!(text(&merged.call("crm__tally", json!({})).await), "1");
    assert_eq!(executed(&arrestor, "tally"), 2);
}

#[tokio::test]
async fn each_client_gets_its_own_progress_and_one_that_asked_for_none_gets_none() {
    let arrestor = Deployment::start().await;
    let _server = sdk_server(&arrestor, "python").await;
    for (route, prefix) in ROUTES {
        let count = async |to: u8, meta: Value| {
            let params = json!({ "name": format!("{prefix}count"), "arguments": { "to": to }, "_meta": meta });
            let mut messages = arrestor.gateways[0]
                .rpc(route)
                .stateless()
                .begin("tools/call", params)
                .await
                .rest()
                .await;
            assert_eq!(text(&messages.pop().unwrap()), format!("counted to {to}"));
            for step in &messages {
                assert_eq!(step["params"]["progressToken"], 1);
                assert_eq!(step["params"]["total"].as_f64(), Some(to.into()));
            }
            messages.len()
        };
        let token = json!({ "progressToken": 1 });
        assert_eq!(
            tokio::join!(
                count(3, token.clone()),
                count(5, token),
                count(4, json!({}))
            ),
            (3, 5, 0)
        );
    }
}

#[tokio::test]
async fn a_held_call_hears_of_its_approval_again_and_again_and_progress_keeps_rising() {
    let arrestor = Deployment::with(Setup::settings(
        json!({ "approval.required-tools": "count" }),
    ))
    .await;
    let _server = sdk_server(&arrestor, "python").await;
    let rpc = arrestor.gateways[0].rpc("/mcp/crm").stateless();
    let mut params = json!({ "name": "count", "arguments": { "to": 2 } });
    let comment = rpc
        .begin("tools/call", params.clone())
        .await
        .next()
        .await
        .unwrap();
    let id = arrestor.admin.pending().await;
    assert_says(comment.as_str().unwrap(), &id);

    params["_meta"] = json!({ "progressToken": "mine" });
    let mut held = rpc.begin("tools/call", params).await;
    let mut messages = vec![held.next().await.unwrap(), held.next().await.unwrap()];
    for notice in &messages {
        assert_says(
            notice["params"]["message"].as_str().unwrap(),
            &format!("{id}, which expires at 2"),
        );
    }
    arrestor.admin.resolve(&id, "approve").await.ok();
    messages.extend(held.rest().await);
    assert_eq!(text(&messages.pop().unwrap()), "counted to 2");
    assert!(
        messages.len() >= 4
            && messages
                .iter()
                .all(|step| step["params"]["progressToken"] == "mine")
    );
    assert!(
        messages
            .iter()
            .map(|step| step["params"]["progress"].as_f64().unwrap())
            .is_sorted_by(|a, b| a < b)
    );
}

#[tokio::test]
async fn further_rounds_need_no_second_approval_and_cannot_be_replayed_or_forged() {
    let settings = json!({ "approval.required-tools": "confirm_delete", "agentic.loop-detection.repetition-threshold": 4 });
    let arrestor = Deployment::with(Setup {
        gateways: 2,
        ..Setup::settings(settings)
    })
    .await;
    let _server = sdk_server(&arrestor, "python").await;
    let (admin, rpc) = (
        &arrestor.admin,
        arrestor.gateways[0]
            .rpc("/mcp/crm")
            .stateless()
            .with("x-session-id", "run"),
    );
    let decided = async |params: &Value, action: &str| {
        let mut held = rpc.begin("tools/call", params.clone()).await;
        admin.resolve(&admin.pending().await, action).await.ok();
        held.last().await
    };
    let mut params =
        json!({ "name": "confirm_delete", "arguments": { "path": "/a", "rounds": 5 } });
    let mut answer = decided(&params, "approve").await;
    params["inputResponses"] =
        json!({ "confirm": { "action": "accept", "content": { "ok": true } } });
    for gateway in arrestor.gateways.iter().cycle().take(5) {
        assert_eq!(answer["result"]["resultType"], "input_required", "{answer}");
        params["requestState"] = answer["result"]["requestState"].take();
        answer = rpc.via(gateway).ask("tools/call", params.clone()).await;
    }
    assert_eq!(text(&answer), "deleted /a");

    assert_eq!(code(&decided(&params, "deny").await), "mcp_approval_denied");
    params["requestState"] = "5".into();
    assert_eq!(code(&decided(&params, "deny").await), "mcp_approval_denied");
    assert_eq!(executed(&arrestor, "confirm_delete"), 1);
}

#[tokio::test]
async fn a_killed_session_loses_resources_prompts_and_tasks_but_can_wind_down() {
    let arrestor = Deployment::start().await;
    let rpc = arrestor.gateways[0]
        .rpc("/mcp/crm")
        .with("x-session-id", "run");
    let (methods, params) = (
        ["resources/read", "prompts/get", "tasks/get"],
        json!({ "unknown": [1] }),
    );
    // More often than any tool could be called in a row.
    for method in methods.into_iter().flat_map(|method| [method; 6]) {
        assert_eq!(rpc.ask(method, params.clone()).await["result"], params);
    }
    arrestor.admin.kill("run").await;
    for method in methods {
        assert_eq!(
            code(&rpc.ask(method, params.clone()).await),
            "mcp_session_killed"
        );
    }
    assert_eq!(
        rpc.ask("tasks/cancel", params.clone()).await["result"],
        params
    );
}

#[tokio::test]
async fn a_revoked_key_loses_its_open_event_stream() {
    let arrestor = Deployment::start().await;
    let _server = sdk_server(&arrestor, "python-mcp1").await;
    let mut stream = Events::of(
        arrestor.gateways[0]
            .rpc("/mcp/crm")
            .initialize()
            .await
            .http(Method::GET),
    )
    .await;
    assert_eq!(stream.response.status(), 200);
    arrestor
        .admin
        .delete("workspaces/acme/keys/agent")
        .await
        .ok();
    stream.rest().await;
}

#[tokio::test]
async fn the_session_comes_from_the_first_source_that_has_one() {
    let arrestor = Deployment::start().await;
    let session_sent = async |rpc: &Rpc, meta: Value| {
        let answer = rpc
            .ask(
                "tools/call",
                json!({ "name": "crm__lookup_invoice", "_meta": meta }),
            )
            .await;
        assert!(answer["result"].is_object(), "{answer}");
        let call = arrestor.upstream.calls().pop().unwrap();
        call.headers
            .get("x-session-id")
            .map(|id| id.to_str().unwrap().to_owned())
            .unwrap_or_default()
    };
    let (bare, meta) = (
        arrestor.gateways[0].rpc("/mcp"),
        json!({ "sessionId": "from-meta" }),
    );
    let mut rpc = bare.clone().initialize().await;
    assert_says(&session_sent(&rpc, json!({})).await, "mcp-");
    rpc = rpc.with("baggage", "user=1, session.id=from%20baggage;p=1");
    assert_eq!(session_sent(&rpc, json!({})).await, "from baggage");
    assert_eq!(session_sent(&rpc, meta.clone()).await, "from-meta");
    for header in ["session-id", "x-claude-code-session-id", "x-session-id"] {
        rpc = rpc.with(header, header);
        assert_eq!(session_sent(&rpc, meta.clone()).await, header);
    }
    let numbered = bare.request(
        "tools/call",
        json!({ "name": "crm__a", "_meta": { "sessionId": 7 } }),
    );
    assert_eq!(
        code(&Reply::to(numbered).await.body),
        "mcp_invalid_session_id"
    );

    assert_eq!(session_sent(&bare, json!({})).await, "");
    assert_eq!(
        metric(&arrestor.gateways[0].url, "arrestor_untracked_calls_total").await,
        1
    );
    arrestor
        .configure(json!({ "session.when-missing": "key" }))
        .await;
    assert_eq!(session_sent(&bare, json!({})).await, "key:agent");
    arrestor
        .configure(json!({ "session.when-missing": "untracked" }))
        .await;
    assert_eq!(
        session_sent(&bare.clone().initialize().await, json!({})).await,
        ""
    );
    arrestor
        .configure(json!({ "session.when-missing": "refuse" }))
        .await;
    assert_eq!(
        code(&bare.call("crm__lookup_invoice", json!({})).await),
        "mcp_session_required"
    );
}

#[tokio::test]
async fn a_slow_call_shows_signs_of_life_and_a_bare_5xx_becomes_a_typed_error() {
    let arrestor = Deployment::start().await;
    let slow = ROUTES.map(async |(route, prefix)| {
        let rpc = arrestor.gateways[0].rpc(route);
        assert_eq!(
            code(&rpc.call(&format!("{prefix}crash"), json!({})).await),
            "mcp_upstream_outcome_unknown"
        );
        let mut running = rpc
            .begin("tools/call", json!({ "name": format!("{prefix}wait") }))
            .await;
        assert_eq!(running.next().await.unwrap(), ": running");
        running
    });
    let slow = futures_util::future::join_all(slow).await;
    arrestor.upstream.release.cancel();
    for mut running in slow {
        assert_eq!(running.last().await["result"]["isError"], false);
    }
}
