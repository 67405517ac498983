//! A kill that also ends the calls that are running.

use reqwest::Method;

use crate::harness::*;

/// Waits until the provider or the peer has this many requests.
async fn await_requests(fixture: &Fixture, count: usize) {
    until("the request to arrive", async || {
        fixture.requests().await.len() == count
    })
    .await;
}

#[tokio::test]
async fn an_interrupted_model_stream_makes_each_sdk_raise_and_closes_the_providers() {
    let arrestor = Deployment::start().await;
    let provider = arrestor.add_provider().await;
    let apis = [
        ("chat", "gpt-test"),
        ("responses", "gpt-test"),
        ("messages", "claude-test"),
    ];
    for (number, (api, model)) in apis.into_iter().enumerate() {
        let mut client = arrestor.model_client(api);
        let ask = json!({ "api": api, "model": model, "text": "hi", "stream": true, "test": { "gate": true } });
        client.send(ask).await;
        await_requests(&provider, number + 1).await;

        let kill = [
            "sessions",
            "kill",
            api,
            "--workspace",
            "acme",
            "--interrupt",
        ];
        run(&mut arrestor.cli(&kill)).await.success();
        let error = client.answer().await["error"].take();
        assert_says(error["class"].as_str().unwrap(), "Error");
        assert_says(&error["body"].to_string(), "Agent session has been killed");
        until("the provider to be left", async || {
            provider.requests().await[number]["left"] == true
        })
        .await;
    }

    for result in arrestor.admin.events("LLM_CALL_RESULT", 3).await {
        assert_has(
            &result["data"],
            json!({ "outcome": "unknown", "status": 403, "usage": { "estimated": true } }),
        );
    }
    arrestor.admin.events("SESSION_KILL_ENFORCED", 3).await;
    assert_eq!(
        arrestor.admin.events("AGENT_SESSION_KILLED", 3).await[0]["data"]["interrupt"],
        true
    );
}

#[tokio::test]
async fn a_plain_kill_lets_a_call_run_on_until_a_second_one_interrupts_it() {
    let arrestor = Deployment::start().await;
    let call = arrestor.acme("run").begin("wait", json!({}));
    until("the call to arrive", async || {
        arrestor.upstream.count() == 1
    })
    .await;
    arrestor.admin.kill("run").await;
    arrestor
        .acme("run")
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed");
    assert!(!call.is_finished());

    arrestor
        .admin
        .act("sessions/run/kill?workspace_id=acme&interrupt=true")
        .await
        .ok();
    call.await
        .unwrap()
        .fails(403, "interrupted, and may have run");
    let result = arrestor.admin.event("MCP_TOOL_RESULT").await;
    assert_has(
        &result["data"],
        json!({ "outcome": "unknown", "status": 403 }),
    );
}

#[tokio::test]
async fn an_interrupted_tool_call_is_cancelled_in_the_sdks_server_on_every_route() {
    let settings = json!({ "kill.interrupts-streams": true });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let gateway = &arrestor.gateways[0];

    // The older server knows only the handshake, and the newer one is spoken to without it.
    for environment in ["python-mcp1", "python"] {
        let _server = sdk_server(&arrestor, environment).await;
        let native = match environment {
            "python" => gateway.rpc("/mcp/crm").stateless(),
            _ => gateway.rpc("/mcp/crm").initialize().await,
        };
        let routes = [(native, "linger"), (gateway.rpc("/mcp"), "crm__linger")];
        for (number, (rpc, tool)) in routes.into_iter().enumerate() {
            let session = format!("{environment}-{number}");
            let rpc = rpc.with("x-session-id", &session);
            let call = tokio::spawn(async move { rpc.call(tool, json!({})).await });
            until("the tool to run", async || {
                executed(&arrestor, "linger") == number + 1
            })
            .await;

            arrestor.admin.kill(&session).await;
            assert_eq!(
                call.await.unwrap()["error"]["data"]["code"],
                "mcp_session_killed"
            );
            until("the tool to stop", async || {
                executed(&arrestor, "cancelled") == number + 1
            })
            .await;
        }
    }
    for result in arrestor.admin.events("MCP_TOOL_RESULT", 4).await {
        assert_eq!(result["data"]["outcome"], "unknown");
    }
}

#[tokio::test]
async fn with_the_setting_a_revocation_or_a_disabling_ends_whole_calls_on_every_plane() {
    let settings = json!({ "kill.interrupts-streams": true });
    for (method, route, status) in [
        (Method::DELETE, "keys/agent", 401),
        (Method::POST, "disable", 403),
    ] {
        let arrestor = Deployment::with(Setup::settings(settings.clone())).await;
        let never_answers = serve(axum::Router::new().fallback(std::future::pending::<()>)).await;
        let provider =
            json!({ "id": "openai", "api": "openai", "url": never_answers, "models": ["gpt-*"] });
        let agents = json!([{ "id": "pricing", "url": never_answers }]);
        arrestor
            .import(json!({ "providers": [provider], "agents": agents }))
            .await;

        let agent = arrestor.acme("run");
        let requests = [
            agent.tool_request("wait", json!({})),
            agent.model_request("chat/completions", json!({})),
            agent.message("pricing", "hi"),
        ];
        let calls = requests.map(|request| tokio::spawn(Reply::to(request)));
        for intent in ["MCP_TOOL_INTENT", "LLM_CALL_INTENT", "A2A_HOP_INTENT"] {
            arrestor.admin.event(intent).await;
        }
        let stop = arrestor
            .admin
            .request(method, &format!("workspaces/acme/{route}"));
        assert!(Reply::to(stop).await.status < 300);
        for call in calls {
            assert_eq!(call.await.unwrap().status, status);
        }
    }
}

#[tokio::test]
async fn a_call_that_still_waits_for_its_handshake_is_not_sent_after_a_plain_kill() {
    let arrestor = Deployment::start().await;
    let release = tokio_util::sync::CancellationToken::new();
    let (method_sender, mut methods) = tokio::sync::mpsc::unbounded_channel();
    let released = release.clone();
    let slow_to_start = async move |body: String| {
        let request: Value = serde_json::from_str(&body).unwrap();
        method_sender.send(request["method"].clone()).unwrap();
        released.cancelled().await;
        json!({ "jsonrpc": "2.0", "id": request["id"], "result": {} }).to_string()
    };
    arrestor
        .register(
            "crm",
            &serve(axum::Router::new().fallback(slow_to_start)).await,
        )
        .await;

    let call = arrestor.acme("run").begin("refund", json!({}));
    assert_eq!(methods.recv().await.unwrap(), "server/discover");
    arrestor.admin.kill("run").await;
    release.cancel();
    call.await.unwrap().refused(403, "mcp_session_killed");
    assert_eq!(
        arrestor.admin.event("MCP_TOOL_RESULT").await["data"]["outcome"],
        "not_sent"
    );
    arrestor.admin.event("SESSION_KILL_ENFORCED").await;
    while let Ok(method) = methods.try_recv() {
        assert_ne!(method, "tools/call");
    }
}
