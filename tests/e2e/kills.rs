//! Kills, revoked keys and disabled workspaces.

use arrestor_wire::{self as wire, PollRequest};

use crate::harness::*;

const KILLED: &str = "mcp_session_killed";

#[tokio::test]
async fn polling_alone_stops_a_session_on_two_gateways_and_only_in_its_workspace() {
    let config = "gateway.revocations.push: false";
    let arrestor = Deployment::with(Setup {
        config,
        gateways: 2,
        ..Setup::default()
    })
    .await;
    arrestor.acme("run-1").call("lookup").await.ok();
    arrestor.admin.items("mcp/tool-calls", 1).await;

    let killed = arrestor
        .admin
        .post(
            "sessions/run-1/kill?wait=true",
            json!({ "reason": "it loops" }),
        )
        .await
        .ok();
    let kill = json!({ "source": "operator", "reason": "it loops", "killedBy": "owner" });
    assert_has(
        &killed,
        json!({ "active": false, "kill": kill, "confirmed": ["g1", "g2"], "unconfirmed": [] }),
    );

    for gateway in &arrestor.gateways {
        let agent = gateway.acme("run-1");
        let error =
            json!({ "message": "Agent session has been killed: run-1", "type": "mcp_error" });
        assert_has(agent.call("lookup").await.refused(403, KILLED), error);
        assert_eq!(
            agent.call_natively("lookup").await.ok()["error"]["data"]["code"],
            KILLED
        );
        let enforced = r#"dvara_session_kill_enforced_total{plane="mcp",source="operator"}"#;
        assert_eq!(metric(&gateway.url, enforced).await, 2);
        gateway.agent(GLOBEX_KEY, "run-1").call("lookup").await.ok();
    }
    assert_eq!(arrestor.upstream.count(), 3);

    let event = arrestor.admin.event("MCP_SESSION_KILLED").await;
    assert_has(
        &event,
        json!({ "actor": "owner", "workspaceId": "acme", "data": { "scope": "all_planes" } }),
    );
    arrestor.admin.events("MCP_TOOL_DENIED", 2).await;
    let enforced = arrestor.admin.events("SESSION_KILL_ENFORCED", 2).await;
    assert_ne!(enforced[0]["gateway"], enforced[1]["gateway"]);
    assert_eq!(
        metric(
            &arrestor.flightdeck.url,
            r#"mcp_agent_sessions_killed_total{source="operator"}"#
        )
        .await,
        1
    );
}

#[tokio::test]
async fn a_push_delivers_a_kill_that_another_replica_saved() {
    let config = "gateway.revocations: { poll-interval: 1h, stale-after: 2h }";
    let arrestor = Deployment::with(Setup {
        config,
        ..Setup::default()
    })
    .await;
    let (replica, _) = spawn_flightdeck(
        &arrestor.postgres,
        &arrestor.secrets,
        Some(&arrestor.path("config.yaml")),
    );
    replica.await_status("/readyz", 200).await;
    let admin = Admin::new(&replica.url, &arrestor.secrets["ARRESTOR_OWNER_TOKEN"]);
    for session in ["first", "second"] {
        assert_eq!(admin.kill(session).await["confirmed"], json!(["g1"]));
        arrestor
            .acme(session)
            .call("lookup")
            .await
            .refused(403, KILLED);
    }
}

#[tokio::test]
async fn a_gateway_restarted_while_flightdeck_is_down_serves_and_enforces() {
    let mut arrestor = Deployment::start().await;
    arrestor.admin.kill("doomed").await;
    arrestor
        .admin
        .delete("workspaces/globex/keys/agent")
        .await
        .ok();
    arrestor.flightdeck.process.kill();
    arrestor.gateways[0].restart().await;

    arrestor.acme("fine").call("lookup").await.ok();
    arrestor
        .acme("doomed")
        .call("lookup")
        .await
        .refused(403, KILLED);
    arrestor.gateways[0]
        .agent(GLOBEX_KEY, "any")
        .call("lookup")
        .await
        .refused(401, "invalid_api_key");

    let newcomer = arrestor.spawn_gateway("newcomer", &[]);
    newcomer.process.await_log("not ready").await;
    newcomer.await_status("/healthz", 200).await;
    newcomer.await_status("/readyz", 503).await;
    newcomer
        .acme("fine")
        .call("lookup")
        .await
        .refused(503, "gateway_not_ready");

    arrestor.flightdeck.restart().await;
    newcomer.await_status("/readyz", 200).await;
    newcomer
        .acme("doomed")
        .call("lookup")
        .await
        .refused(403, KILLED);
    arrestor
        .admin
        .items("mcp/tool-calls?session_id=fine", 1)
        .await;
}

#[tokio::test]
async fn a_kill_by_id_needs_no_calls_and_ends_only_by_expiry_or_revival() {
    let arrestor = Deployment::start().await;
    let admin = &arrestor.admin;
    admin
        .act("sessions/unseen/kill")
        .await
        .fails(400, "acme, globex");
    admin
        .act("sessions/unseen/kill?workspace_id=acne")
        .await
        .fails(404, "no workspace `acne`");
    admin
        .act("sessions/a%00b/kill?workspace_id=acme")
        .await
        .fails(400, "control characters");
    admin
        .post(
            "sessions/unseen/kill?workspace_id=acme",
            json!({ "ttl": 5 }),
        )
        .await
        .fails(400, "ttlSeconds");

    let (odd, escaped) = ("run/7 é?'--", "run%2F7%20%C3%A9%3F'--");
    let route = format!("sessions/{escaped}/kill?tenant_id=acme&wait=true");
    assert_eq!(
        admin.post(&route, json!({ "ttlSeconds": 0 })).await.ok()["kill"]["expiresAt"],
        Value::Null
    );
    assert_eq!(admin.event("AGENT_SESSION_KILLED").await["sessionId"], odd);
    assert_eq!(
        admin.post(&route, json!({ "ttlSeconds": 1 })).await.ok()["kill"]["expiresAt"],
        Value::Null
    );

    admin
        .post(
            "sessions/brief/kill?workspace_id=acme&wait=true",
            json!({ "ttlSeconds": 1 }),
        )
        .await
        .ok();
    admin.items("sessions?active=true", 1).await;
    arrestor.acme("brief").call("lookup").await.ok();
    arrestor.acme(odd).call("lookup").await.refused(403, KILLED);

    admin
        .act(&format!("sessions/{escaped}/revive?wait=true"))
        .await
        .ok();
    arrestor.acme(odd).call("lookup").await.ok();
}

#[tokio::test]
async fn a_gateway_that_does_not_confirm_is_named_and_one_that_left_is_not() {
    let mut arrestor = Deployment::with(Setup {
        gateways: 3,
        ..Setup::default()
    })
    .await;
    arrestor.gateways[2].process.signal(Signal::TERM);
    assert!(arrestor.gateways[2].process.exit().await.success());
    arrestor.gateways[1].process.signal(Signal::STOP);
    assert_has(
        &arrestor.admin.kill("run").await,
        json!({ "confirmed": ["g1"], "unconfirmed": ["g2"], "silent": [] }),
    );
    let fleet = json!([{ "name": "g1", "listLag": 0 }, { "name": "g2", "listLag": 1 }, { "name": "g3", "live": false }]);
    assert_has(&arrestor.admin.get("fleet").await.ok()["items"], fleet);
}

#[tokio::test]
async fn an_import_undoes_neither_a_revocation_nor_a_disabling() {
    let arrestor = Deployment::start().await;
    let (admin, globex) = (
        &arrestor.admin,
        arrestor.gateways[0].agent(GLOBEX_KEY, "run"),
    );
    admin.delete("workspaces/acme/keys/agent").await.ok();
    admin.act("workspaces/globex/disable").await.ok();

    let keys = |secret| json!([{ "name": "agent", "secret": secret }]);
    let fleet = json!([{ "id": "acme", "keys": keys(ACME_KEY) }, { "id": "globex", "keys": keys(GLOBEX_KEY) }]);
    let report = admin
        .post("config/import", json!({ "workspaces": fleet }))
        .await
        .ok();
    assert_eq!(report["changes"], json!([]));
    assert_says(&report["notes"][0].to_string(), "was revoked");
    assert_says(&report["notes"][1].to_string(), "is disabled");
    admin
        .post(
            "workspaces/acme/keys",
            json!({ "name": "again", "secret": ACME_KEY }),
        )
        .await
        .fails(409, "revoked");

    arrestor
        .acme("run")
        .call("lookup")
        .await
        .refused(401, "invalid_api_key");
    globex
        .call("lookup")
        .await
        .refused(403, "mcp_workspace_disabled");
    admin.act("workspaces/globex/enable").await.ok();
    globex.call("lookup").await.ok();
}

#[tokio::test]
async fn a_kill_never_lands_in_a_deleted_workspace() {
    let arrestor = Deployment::start().await;
    arrestor.gateways[0]
        .agent(GLOBEX_KEY, "nightly")
        .call("lookup")
        .await
        .ok();
    arrestor.admin.items("sessions", 1).await;
    arrestor.admin.delete("workspaces/globex").await.ok();
    arrestor
        .admin
        .act("sessions/nightly/kill?workspace_id=globex")
        .await
        .fails(404, "no workspace");
    arrestor
        .admin
        .act("sessions/nightly/kill?wait=true")
        .await
        .ok();
    arrestor
        .acme("nightly")
        .call("lookup")
        .await
        .refused(403, KILLED);
}

#[tokio::test]
async fn a_restarted_gateway_hears_what_it_has_missed_before_it_serves() {
    let mut arrestor = Deployment::start().await;
    arrestor.gateways[0].process.end(Signal::TERM);
    arrestor
        .admin
        .act("sessions/doomed/kill?workspace_id=acme")
        .await
        .ok();
    let rule = json!([{ "id": "new", "tools": ["refund"], "action": "deny" }]);
    arrestor
        .admin
        .put("workspaces/acme/policies", rule)
        .await
        .ok();

    let slow_poll = arrestor.postgres.hold("LOCK TABLE revocations").await;
    arrestor.gateways[0].process.restart();
    arrestor.postgres.await_blocked("revocations", 1).await;
    let killed = arrestor.acme("doomed").begin("lookup", json!({}));
    let denied = arrestor.acme("run").begin("refund", json!({}));
    arrestor.admin.items("workspaces", 2).await;
    drop(slow_poll);
    killed.await.unwrap().refused(403, "mcp_session_killed");
    denied.await.unwrap().refused(403, "mcp_policy_denied");
}

#[tokio::test]
async fn a_poll_that_is_stored_after_a_gateways_goodbye_does_not_bring_it_back() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let poll = async |boot: u8, leaving: bool| {
        let boot = format!("00000000-0000-4000-8000-{boot:012}");
        let gateway = wire::Gateway {
            name: "g1".into(),
            boot,
            leaving,
            ..Default::default()
        };
        let request = PollRequest {
            gateway: Some(gateway),
            ..Default::default()
        };
        arrestor.as_gateway().poll(request).await.unwrap();
    };
    let is_live = async || arrestor.admin.items("fleet", 1).await[0]["live"] == true;
    poll(1, false).await;
    poll(1, true).await;
    until("the goodbye", async || !is_live().await).await;

    poll(1, false).await;
    assert_has(
        &arrestor.admin.kill("run").await,
        json!({ "unconfirmed": [], "silent": [] }),
    );

    poll(2, false).await;
    until("the next run to count", is_live).await;
}
