//! The A2A plane.

use futures_util::future::join_all;
use reqwest::Method;

use crate::harness::*;

const CHAIN: &str = "x-delegation-chain";

async fn last_chain(peer: &Fixture) -> String {
    peer.requests().await.pop().unwrap()["headers"][CHAIN]
        .as_str()
        .unwrap()
        .into()
}

#[tokio::test]
async fn the_official_clients_of_both_versions_use_every_method_on_peers_of_both() {
    for peer_environment in ["python", "python-mcp1"] {
        let arrestor = Deployment::start().await;
        let peer = arrestor.add_peer(peer_environment).await;
        for environment in ["python", "python-mcp1"] {
            let (mut client, card) = arrestor.a2a_client(environment, environment).await;
            let mut ask = async |call: Value| {
                let answer = client.ask(call.clone()).await;
                assert!(
                    answer["error"].is_null(),
                    "{environment} to {peer_environment}: {call} {answer}"
                );
                answer
            };
            assert_eq!(
                ask(json!({ "method": "send", "text": "hi", "skill": "quote" })).await["text"],
                "echo: hi"
            );
            let streamed =
                ask(json!({ "method": "stream", "text": "hi", "test": { "piece": 2 } })).await;
            assert!(
                streamed["text"] == "echo: hi" && streamed["events"].as_u64().unwrap() > 4,
                "{streamed}"
            );
            let task = ask(
                json!({ "method": "send", "text": "hi", "wait": false, "test": { "gate": true } }),
            )
            .await["taskId"]
                .take();
            for method in ["get", "set_push", "get_push", "cancel"] {
                assert_says(
                    &ask(json!({ "method": method, "taskId": task }))
                        .await
                        .to_string(),
                    task.as_str().unwrap(),
                );
            }
            if (environment, peer_environment) == ("python", "python") {
                assert_says(
                    &ask(json!({ "method": "list" })).await.to_string(),
                    task.as_str().unwrap(),
                );
            }
            let extended = ask(json!({ "method": "extended_card" })).await.to_string();
            assert_says(&extended, "audit");
            assert!(!extended.contains(&peer.at("")) && !card.to_string().contains(&peer.at("")));

            let task = ask(json!({ "method": "send", "text": "hi", "skill": "x", "wait": false, "test": { "gate": true } })).await["taskId"].take();
            let received = peer.requests().await.len();
            client
                .send(json!({ "method": "subscribe", "taskId": task }))
                .await;
            until("the subscription", async || {
                peer.requests().await.len() > received
            })
            .await;
            arrestor.admin.kill(environment).await;
            assert_says(
                &client.answer().await["error"].to_string(),
                "Agent session has been killed",
            );
            assert_says(
                &client.ask(json!({ "method": "send", "text": "hi" })).await["error"].to_string(),
                "403",
            );
        }
    }
}

#[tokio::test]
async fn a_stream_is_live_and_a_kill_ends_it_with_one_error_event() {
    let arrestor = Deployment::start().await;
    let _peer = arrestor.add_peer("python").await;
    let gated = arrestor.acme("run").hop_request(
        "pricing",
        "SendStreamingMessage",
        "hi",
        json!({ "gate": true }),
    );
    let mut stream = Events::of(gated).await;
    while !stream
        .next()
        .await
        .unwrap()
        .to_string()
        .contains("TASK_STATE_WORKING")
    {}
    arrestor.admin.kill("run").await;
    let info =
        json!({ "reason": "A2A_SESSION_KILLED", "metadata": { "event": "a2a_session_killed" } });
    assert_has(
        &stream.rest().await.into(),
        json!([{ "id": 1, "error": { "data": [info] } }]),
    );
    assert_has(
        &arrestor.admin.event("A2A_HOP_RESULT").await["data"],
        json!({ "outcome": "unknown", "status": 403 }),
    );
    assert_eq!(
        arrestor.admin.event("SESSION_KILL_ENFORCED").await["data"]["plane"],
        "a2a"
    );
}

#[tokio::test]
async fn every_url_on_a_card_leads_to_the_gateway_and_calls_go_to_the_registered_one() {
    let arrestor = Deployment::start().await;
    let wrong = "http://127.0.0.1:1/wrong";
    let interfaces = ["GRPC", "JSONRPC", "HTTP+JSON"]
        .map(|binding| json!({ "url": wrong, "protocolBinding": binding, "tenant": "t" }));
    let card = json!({
        "name": "odd", "url": wrong, "preferredTransport": "GRPC", "additionalInterfaces": [{ "url": wrong }], "supportedInterfaces": interfaces,
        "signatures": [{ "signature": "x" }], "securitySchemes": { "own": { "openIdConnectUrl": wrong } },
    });
    let routes = axum::Router::new()
        .route(
            "/.well-known/agent-card.json",
            axum::routing::get(axum::Json(card)),
        )
        .route(
            "/rpc",
            axum::routing::post(format!(r#"{{"id":1,"result":{}}}"#, Upstream::ODD_RESULT)),
        );
    arrestor
        .import(json!({ "agents": [{ "id": "pricing", "url": serve(routes).await + "/rpc" }] }))
        .await;

    let (agent, url) = (
        arrestor.acme("run"),
        format!("{}/a2a/pricing", arrestor.gateways[0].url),
    );
    let shown =
        Reply::to(agent.request(Method::GET, "/a2a/pricing/.well-known/agent-card.json")).await;
    assert!(!shown.text.contains(wrong));
    let interface = json!({ "url": url, "protocolBinding": "JSONRPC", "tenant": "t" });
    assert_has(
        &shown.body,
        json!({ "url": url, "preferredTransport": "JSONRPC", "supportedInterfaces": [interface], "signatures": null }),
    );
    assert_says(&agent.hop("hi").await.text, Upstream::ODD_RESULT);
    let lookalike = agent.hop_request("pricing", "sendmessage", "hi", json!({}));
    assert_eq!(
        Reply::to(lookalike).await.verdict(),
        (404, "A2A_METHOD_NOT_FOUND")
    );
}

#[tokio::test]
async fn the_fifth_hop_is_a_loop_but_fanning_out_is_not_and_the_rate_never_kills() {
    let settings = json!({ "agentic.loop-detection": { "auto-kill": true, "enabled": false, "repetition-threshold": 2 } });
    let arrestor = pods::plain_cluster(Setup {
        settings,
        ..pods::patient()
    })
    .await;
    let peer = arrestor.add_peer("python").await;
    let agents = |session: &str, count: usize| {
        Vec::from_iter(
            arrestor
                .gateways
                .iter()
                .cycle()
                .take(count)
                .map(|pod| pod.acme(session)),
        )
    };
    let mut verdicts = Vec::new();
    for agent in agents("looping", 6) {
        verdicts.push(agent.hop("hi").await.verdict().1.to_owned());
    }
    assert_eq!(
        verdicts,
        ["", "", "", "", "A2A_LOOP_DETECTED", "A2A_SESSION_KILLED"]
    );

    let parallel = agents("parallel", 8).into_iter().map(|agent| {
        Reply::to(agent.hop_request("pricing", "SendMessage", "hi", json!({ "gate": true })))
    });
    let release = async {
        until("all eight", async || peer.requests().await.len() == 12).await;
        peer.release().await;
    };
    assert!(
        tokio::join!(join_all(parallel), release)
            .0
            .iter()
            .all(|reply| reply.status == 200)
    );

    arrestor.acme("busy").hop("hi").await.ok();
    let chain = last_chain(&peer).await;
    for (agent, number) in agents("busy", 61).iter().zip(2..) {
        let reply = Reply::to(
            agent
                .message("b", &format!("part {number}"))
                .header(CHAIN, &chain),
        )
        .await;
        assert_eq!(
            reply.verdict(),
            if number <= 60 {
                (200, "")
            } else {
                (429, "A2A_SESSION_RATE_LIMITED")
            }
        );
    }
    arrestor.acme("busy").call("lookup").await.ok();
    arrestor.admin.event("A2A_LOOP_DETECTED").await;
}

#[tokio::test]
async fn the_delegation_guard_refuses_the_first_offending_hop_and_any_chain_that_is_not_the_callers()
 {
    const BOUND_KEY: &str = "key-of-agent-b-0123456789abcdef";
    const INVALID: (u16, &str) = (403, "A2A_DELEGATION_CHAIN_INVALID");
    let arrestor =
        Deployment::with(Setup::settings(json!({ "a2a.max-delegation-depth": 3 }))).await;
    let (peer, agent) = (arrestor.add_peer("python").await, arrestor.acme("run"));
    arrestor
        .import(json!({ "keys": [{ "name": "b", "secret": BOUND_KEY, "agent": "b" }] }))
        .await;
    let onward = async |from: &Agent, to: &str, chain: &str| {
        Reply::to(from.message(to, "hi").header(CHAIN, chain)).await
    };
    let (bound, foreign) = (
        arrestor.gateways[0].agent(BOUND_KEY, "run"),
        arrestor.gateways[0].agent(GLOBEX_KEY, "run"),
    );
    arrestor
        .admin
        .put("workspaces/globex/agents/b", json!({ "url": peer.at("/") }))
        .await
        .ok();

    agent.hop("hi").await.ok();
    let first = last_chain(&peer).await;
    assert_eq!(onward(&agent, "b", &first[1..]).await.verdict(), INVALID);
    assert_eq!(onward(&foreign, "b", &first).await.verdict(), INVALID);
    assert_eq!(onward(&bound, "c", &first).await.verdict(), INVALID);
    assert_eq!(
        Reply::to(bound.message("b", "hi")).await.verdict(),
        (403, "A2A_DELEGATION_CYCLE")
    );
    onward(&agent, "b", &first).await.ok();
    let second = last_chain(&peer).await;
    onward(&bound, "pricing", &second)
        .await
        .fails(403, "loops back: pricing -> b -> pricing");
    onward(&bound, "c", &second).await.ok();
    assert_eq!(
        onward(&agent, "d", &last_chain(&peer).await)
            .await
            .verdict(),
        (403, "A2A_DELEGATION_TOO_DEEP")
    );

    // A peer that passes on the chain but no session id is still in the session.
    arrestor.admin.kill("run").await;
    let unnamed = arrestor.gateways[0]
        .rpc("/a2a/c")
        .request("SendMessage", json!({ "message": {} }))
        .header(CHAIN, &first);
    assert_eq!(
        Reply::to(unnamed).await.verdict(),
        (403, "A2A_SESSION_KILLED")
    );
    assert_eq!(peer.requests().await.len(), 3);
}

#[tokio::test]
async fn hops_are_held_by_agent_and_by_skill_and_one_that_names_no_skill_could_be_any() {
    let settings = json!({ "approval.required-agents": "b", "approval.required-skills": "ref*" });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let (peer, admin, agent) = (
        arrestor.add_peer("python").await,
        &arrestor.admin,
        arrestor.acme("run"),
    );
    let with_skill = |to, skill| Reply::to(agent.message(to, "hi").header("x-a2a-skill", skill));
    with_skill("pricing", "quote").await.ok();
    for (to, skill) in [("b", "quote"), ("pricing", "refund"), ("pricing", "")] {
        let deny = async { admin.resolve(&admin.pending().await, "deny").await.ok() };
        assert_eq!(
            tokio::join!(with_skill(to, skill), deny).0.verdict(),
            (403, "A2A_APPROVAL_DENIED")
        );
    }
    admin.events("A2A_APPROVAL_DENIED", 3).await;

    // A retry has another message id.
    let mut older =
        Events::of(agent.hop_request("c", "SendStreamingMessage", "hi", json!({}))).await;
    let retry = Events::of(agent.hop_request("c", "SendStreamingMessage", "hi", json!({})))
        .await
        .response;
    assert_eq!(
        older.last().await["error"]["data"][0]["reason"],
        "A2A_APPROVAL_PENDING"
    );
    admin.resolve(&admin.pending().await, "approve").await.ok();
    assert_says(&retry.text().await.unwrap(), "echo: hi");
    admin.event("A2A_APPROVAL_GRANTED").await;
    assert_eq!(peer.requests().await.len(), 2);
}
