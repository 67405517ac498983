//! What holds on all three planes alike.

use reqwest::Method;

use crate::harness::*;

#[tokio::test]
async fn one_kill_one_disabling_and_one_revocation_each_stop_every_plane_on_every_gateway() {
    let arrestor = pods::plain_cluster(pods::patient()).await;
    let (provider, peer) = tokio::join!(arrestor.add_provider(), arrestor.add_peer("python"));
    let stops = [
        (
            Method::POST,
            "sessions/run-0/kill?wait=true&workspace_id=acme",
            403,
            ["mcp_session_killed", "session_killed", "A2A_SESSION_KILLED"],
        ),
        (
            Method::POST,
            "workspaces/acme/disable",
            403,
            [
                "mcp_workspace_disabled",
                "workspace_disabled",
                "A2A_WORKSPACE_DISABLED",
            ],
        ),
        (
            Method::DELETE,
            "workspaces/acme/keys/agent",
            401,
            ["invalid_api_key", "invalid_api_key", "INVALID_API_KEY"],
        ),
    ];
    for (round, (method, route, status, codes)) in stops.into_iter().enumerate() {
        let agents = Vec::from_iter(
            arrestor
                .gateways
                .iter()
                .map(|pod| pod.acme(&format!("run-{round}"))),
        );
        for agent in &agents {
            assert_eq!(
                agent.on_each_plane("hi").await.map(|reply| reply.status),
                [200; 3]
            );
        }
        Reply::to(arrestor.admin.request(method, route)).await.ok();
        for agent in &agents {
            assert_eq!(
                agent
                    .on_each_plane("hi")
                    .await
                    .each_ref()
                    .map(Reply::verdict),
                codes.map(|code| (status, code))
            );
        }
        let received = [
            arrestor.upstream.count(),
            provider.requests().await.len(),
            peer.requests().await.len(),
        ];
        assert_eq!(received, [3 * (round + 1); 3]);
        arrestor.admin.act("workspaces/acme/enable").await.ok();
    }
    arrestor.admin.events("SESSION_KILL_ENFORCED", 9).await;
    for plane in ["mcp", "llm", "a2a"] {
        let series =
            format!(r#"dvara_session_kill_enforced_total{{plane="{plane}",source="operator"}}"#);
        assert_eq!(metric(&arrestor.gateways[2].url, &series).await, 1);
    }
}

#[tokio::test]
async fn a_timeline_interleaves_the_planes_and_hops_have_an_audit_chain_of_their_own() {
    let mut arrestor = Deployment::start().await;
    let _upstreams = tokio::join!(arrestor.add_provider(), arrestor.add_peer("python"));
    for _ in 0..2 {
        arrestor.acme("run").on_each_plane("hi").await;
        arrestor.flightdeck.restart().await;
    }
    arrestor.admin.events("A2A_HOP_RESULT", 2).await;
    let round = [
        json!({ "plane": "mcp" }),
        json!({ "model": "gpt-test", "costUsd": CALL_USD }),
        json!({ "agentId": "pricing" }),
    ];
    let expected = json!({ "toolCallCount": 2, "modelCallCount": 2, "hopCount": 2, "costUsd": 2. * CALL_USD, "timeline": ([round.clone(), round].concat()) });
    assert_has(
        &arrestor.admin.get("sessions/run/export").await.ok(),
        expected,
    );
    for route in ["mcp/tool-calls", "llm/calls", "a2a/hops?server_id=pricing"] {
        arrestor.admin.items(route, 2).await;
    }

    arrestor.verified_events().await;
    let lines = arrestor
        .export("acme.jsonl", &["--workspace", "acme"])
        .await;
    let records = lines
        .iter()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|line| line["event"].is_string());
    let chains = Vec::from_iter(records.map(|record| {
        (
            record["chain"] == "a2a",
            record["event"].as_str().unwrap().contains("A2A_HOP"),
        )
    }));
    assert!(
        chains.contains(&(true, true)) && chains.iter().all(|(in_a2a, is_hop)| in_a2a == is_hop)
    );
}

#[tokio::test]
async fn providers_agents_and_policies_survive_an_export_which_holds_no_secret() {
    let arrestor = Deployment::start().await;
    let (admin, _provider) = (&arrestor.admin, arrestor.add_provider().await);
    let (agents, keys) = (
        json!([{ "id": "b", "url": arrestor.upstream.url }]),
        json!([{ "name": "agent", "agent": "b" }]),
    );
    arrestor
        .import(json!({ "agents": agents, "keys": keys, "policies": [{ "id": "all", "action": "allow" }] }))
        .await;
    let mut export = admin.get("config/export").await;
    assert!(!export.text.contains(PROVIDER_KEY));
    assert_eq!(
        admin
            .post("config/import?prune=true", export.body.clone())
            .await
            .ok()["changes"],
        json!([])
    );

    export.body["workspaces"][0]["providers"]
        .as_array_mut()
        .unwrap()
        .reverse();
    admin.post("config/import", export.body).await.ok();
    assert_has(
        &admin.items("workspaces/acme/providers", 2).await.into(),
        json!([{ "id": "anthropic" }, { "models": ["gpt-*"] }]),
    );
    arrestor.acme("run").chat(json!({})).await.ok();
    let moved = json!({ "api": "openai", "models": "*", "url": "http://localhost:1/v1" });
    admin
        .put("workspaces/acme/providers/openai", moved)
        .await
        .fails(400, "`api-key` again");
    admin.delete("workspaces/acme/providers/openai").await.ok();
    arrestor
        .acme("run")
        .chat(json!({}))
        .await
        .refused(404, "model_not_found");
}
