//! The official SDKs, the reference server and the conformance suite, in both eras of the protocol.

use reqwest::Method;

use crate::harness::*;

const CURRENT: &str = "2026-07-28";
const HANDSHAKE: &str = "2025-11-25";

/// One client meets progress, a grant and each refusal, and is still usable after every one.
async fn govern_client(arrestor: &Deployment, url: &str, sdk: Sdk, revision: &str) {
    let (admin, session) = (&arrestor.admin, uuid::Uuid::new_v4().to_string());
    let named = |tool: &str| format!("{}{tool}", if url.ends_with("/mcp") { "crm__" } else { "" });
    let (mut client, greeting) = sdk.connect(url, Some(&session)).await;
    assert_has(
        &greeting,
        json!({ "protocolVersion": revision, "held": [named("payment_refund")] }),
    );
    assert_says(&greeting["tools"].to_string(), &named("lookup_invoice"));

    client
        .send(json!({ "name": named("count"), "arguments": { "to": 3 }, "progress": true }))
        .await;
    let (progress, answer) = client.follow().await;
    assert_eq!(
        Vec::from_iter(
            progress
                .iter()
                .map(|step| step["progress"].as_f64().unwrap())
        ),
        [1., 2., 3.]
    );
    assert_says(&answer["result"].to_string(), "counted to 3");
    assert_eq!(
        client.call(&named("fail"), json!({})).await["result"]["isError"],
        true
    );

    let refunds = executed(arrestor, "payment_refund");
    let refund = json!({ "name": named("payment_refund"), "arguments": { "invoice_id": "INV-2", "amount": 40 }, "progress": true });
    for (action, expected) in [("deny", "mcp_approval_denied"), ("approve", "refunded 40")] {
        let notice = client.ask(refund.clone()).await;
        let approval = admin.pending().await;
        assert_says(notice["progress"]["message"].as_str().unwrap(), &approval);
        assert_eq!(executed(arrestor, "payment_refund"), refunds);
        admin.resolve(&approval, action).await.ok();
        assert_says(&client.follow().await.1.to_string(), expected);
    }
    assert_eq!(executed(arrestor, "payment_refund"), refunds + 1);

    let mut lookup = async || {
        client
            .call(&named("lookup_invoice"), json!({ "invoice_id": "INV-1" }))
            .await
    };
    let refusal = |code: &str, status: u16| json!({ "error": { "data": { "code": code, "http_status": status } } });
    for _ in 0..4 {
        assert_says(&lookup().await["result"].to_string(), "INV-1");
    }
    assert_has(&lookup().await, refusal("mcp_agent_loop_detected", 429));
    admin.kill(&session).await;
    assert_has(&lookup().await, refusal("mcp_session_killed", 403));
    admin
        .act(&format!(
            "sessions/{session}/revive?workspace_id=acme&wait=true"
        ))
        .await
        .ok();
    admin.act("workspaces/acme/disable?wait=true").await.ok();
    assert_has(&lookup().await, refusal("mcp_workspace_disabled", 403));
    admin.act("workspaces/acme/enable?wait=true").await.ok();
    assert_says(&lookup().await["result"].to_string(), "INV-1");
}

/// Each client comes with the revision that it should settle on with that server. `/mcp` offers it the newest.
async fn govern_clients(server_environment: &str, clients: &[(Sdk, &str)]) {
    let settings = json!({ "approval.required-tools": "payment_refund" });
    let arrestor = pods::plain_cluster(Setup {
        settings,
        ..pods::patient()
    })
    .await;
    let _server = sdk_server(&arrestor, server_environment).await;
    let balancer = Balancer::over(&arrestor.gateways).await;
    for (sdk, revision) in clients {
        eprintln!("{sdk:?}");
        govern_client(
            &arrestor,
            &format!("{}/mcp/crm", balancer.url),
            *sdk,
            revision,
        )
        .await;
        let newest = if matches!(sdk, Sdk::Python2("auto") | Sdk::TypeScript2("auto")) {
            CURRENT
        } else {
            HANDSHAKE
        };
        govern_client(&arrestor, &format!("{}/mcp", balancer.url), *sdk, newest).await;
    }
}

#[tokio::test]
async fn every_sdk_is_governed_on_both_routes_to_a_current_server() {
    let clients = [
        (Sdk::Python1, HANDSHAKE),
        (Sdk::Python2("auto"), CURRENT),
        (Sdk::TypeScript1, HANDSHAKE),
        (Sdk::TypeScript2("auto"), CURRENT),
    ];
    govern_clients("python", &clients).await;
}

#[tokio::test]
async fn every_sdk_is_governed_on_both_routes_to_a_handshake_era_server() {
    let sdks = [
        Sdk::Python1,
        Sdk::Python2("auto"),
        Sdk::TypeScript1,
        Sdk::TypeScript2("auto"),
    ];
    govern_clients("python-mcp1", &sdks.map(|sdk| (sdk, HANDSHAKE))).await;
}

#[tokio::test]
async fn every_sdk_reads_pending_and_then_a_timeout() {
    let settings =
        json!({ "approval.required-tools": "job_status", "approval.timeout-seconds": 2 });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    for sdk in [
        Sdk::Python1,
        Sdk::Python2("auto"),
        Sdk::TypeScript1,
        Sdk::TypeScript2("auto"),
    ] {
        let url = &arrestor.gateways[0].url;
        let (mut merged, _) = sdk.connect(&format!("{url}/mcp"), None).await;
        let (mut native, _) = sdk.connect(&format!("{url}/mcp/crm"), None).await;
        let arguments = json!({ "sdk": format!("{sdk:?}") });
        let mut both = async |attempt: u8| {
            let [first, second] =
                ["merged", "native"].map(|route| json!({ "of": [arguments, route, attempt] }));
            <[Value; 2]>::from(tokio::join!(
                merged.call("crm__job_status", first),
                native.call("job_status", second)
            ))
        };
        arrestor
            .configure(json!({ "approval.max-hold-seconds": 1, "approval.timeout-seconds": 60 }))
            .await;
        for pending in both(1).await {
            assert_eq!(pending["result"]["isError"], true, "{pending}");
            assert_says(
                pending["result"]["content"][0]["text"].as_str().unwrap(),
                "Call again",
            );
        }
        arrestor
            .configure(json!({ "approval.max-hold-seconds": 60, "approval.timeout-seconds": 1 }))
            .await;
        for timeout in both(2).await {
            assert_eq!(
                timeout["error"]["data"]["code"], "mcp_approval_timeout",
                "{timeout}"
            );
        }
    }
    assert_eq!(arrestor.upstream.count(), 0);
}

#[tokio::test]
async fn the_rest_route_speaks_to_both_eras_and_outlasts_a_forgotten_session() {
    for environment in ["python", "python-mcp1"] {
        let arrestor = Deployment::start().await;
        let (mut server, agent) = (
            sdk_server(&arrestor, environment).await,
            arrestor.acme("run"),
        );
        let listing = Reply::to(agent.request(Method::GET, "/mcp/crm/tools/list"))
            .await
            .ok();
        assert_says(&listing["tools"].to_string(), "lookup_invoice");
        let lookup = async || {
            Reply::to(agent.tool_request("lookup_invoice", json!({ "invoice_id": "INV-1" }))).await
        };
        assert_says(&lookup().await.ok()["content"].to_string(), "INV-1");

        server.restart().await;
        lookup().await.ok();
        assert_eq!(executed(&arrestor, "lookup_invoice"), 2);
    }
}

#[tokio::test]
async fn the_conformance_suite_passes_with_its_requests_spread_over_two_gateways() {
    // A rule for a tool that the suite never calls, so that the gateway rewrites each list of tools.
    let settings = json!({ "approval.required-tools": "payment_refund" });
    let arrestor = Deployment::with(Setup {
        gateways: 2,
        ..Setup::settings(settings)
    })
    .await;
    for revision in [HANDSHAKE, CURRENT] {
        let server = Fixture::python("python", "conformance_server", &[]).await;
        arrestor.register("crm", &server.url).await;
        let balancer = Balancer::over(&arrestor.gateways).await;
        let mut suite = node("node_modules/@modelcontextprotocol/conformance/dist/index.js");
        suite.args([
            "server",
            "--url",
            &format!("{}/mcp/crm", balancer.url),
            "--requirements",
            revision,
        ]);
        let outcome = run(suite.current_dir(arrestor.directory.path())).await;
        assert_eq!(
            outcome.code,
            Some(0),
            "{}{}",
            outcome.stdout,
            outcome.stderr
        );
        assert!(balancer.requests() > 50);
    }
}

#[tokio::test]
async fn the_reference_server_works_over_http() {
    let arrestor = Deployment::start().await;
    let server = Fixture::start(|port| {
        let mut command = everything("streamableHttp");
        command.env("PORT", port);
        command
    })
    .await;
    arrestor.register("crm", &server.url).await;
    use_everything(&arrestor).await;
}
