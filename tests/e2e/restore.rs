//! Flightdeck's database, restored from an older dump.

use arrestor_wire::HandBackRequest;

use crate::harness::*;

const KILLED: &str = "mcp_session_killed";
const LATE_KEY: &str = "late-key-0123456789abcdefghij";

async fn restore(arrestor: &mut Deployment, dump: &str) {
    arrestor.flightdeck.process.kill();
    arrestor.postgres.restore(dump).await;
    arrestor.flightdeck.restart().await;
}

/// What was true before the restore.
async fn assert_contained(gateway: &Server) {
    gateway
        .acme("killed-before-dump")
        .call("a")
        .await
        .refused(403, KILLED);
    gateway
        .acme("killed-after-dump")
        .call("a")
        .await
        .refused(403, KILLED);
    gateway
        .agent(LATE_KEY, "any")
        .call("a")
        .await
        .refused(401, "invalid_api_key");
    gateway
        .agent(GLOBEX_KEY, "any")
        .call("a")
        .await
        .refused(403, "mcp_workspace_disabled");
    gateway
        .acme("revived")
        .call(&uuid::Uuid::new_v4().to_string())
        .await
        .ok();
}

#[tokio::test]
async fn a_restore_lifts_nothing_and_new_kills_arrive_once_it_is_declared() {
    let settings = json!({ "approval.required-tools": "refund" });
    let mut arrestor = Deployment::with(Setup {
        gateways: 2,
        ..Setup::settings(settings)
    })
    .await;
    let admin = arrestor.admin.clone();
    for session in ["killed-before-dump", "revived", "killed-again"] {
        admin.kill(session).await;
    }
    admin
        .post(
            "workspaces/acme/keys",
            json!({ "name": "late", "secret": LATE_KEY }),
        )
        .await
        .ok();
    let held = arrestor.acme("run").begin("refund", json!({}));
    let approval = admin.pending().await;
    let dump = arrestor.postgres.dump().await;

    admin.resolve(&approval, "deny").await.ok();
    held.await.unwrap().refused(403, "mcp_approval_denied");
    admin.kill("killed-after-dump").await;
    for action in [
        "sessions/revived/revive",
        "sessions/killed-again/revive",
        "workspaces/globex/disable",
    ] {
        admin.act(action).await.ok();
    }
    admin.delete("workspaces/acme/keys/late").await.ok();
    arrestor.gateways[1].process.kill();
    restore(&mut arrestor, &dump).await;

    // The restored list overtakes the gateways' version numbers before one of them looks.
    for session in ["killed-again", "k1", "k2", "k3", "k4", "k5"] {
        admin
            .act(&format!("sessions/{session}/kill?workspace_id=acme"))
            .await
            .ok();
    }
    arrestor.gateways[1].restart().await;
    for gateway in &arrestor.gateways {
        gateway.process.await_log("run `arrestor restored`").await;
        assert_contained(gateway).await;
    }

    assert_says(
        &run(&mut arrestor.cli(&["fleet"])).await.success(),
        "Run `arrestor restored`",
    );
    assert_says(
        &run(&mut arrestor.cli(&["restored"])).await.success(),
        "In force on: g1, g2",
    );
    assert_eq!(admin.kill("new").await["confirmed"], json!(["g1", "g2"]));
    let newcomer = arrestor.spawn_gateway("newcomer", &[]);
    newcomer.await_status("/readyz", 200).await;
    for gateway in arrestor.gateways.iter().chain([&newcomer]) {
        assert_contained(gateway).await;
        for session in ["new", "k1", "killed-again"] {
            gateway.acme(session).call("a").await.refused(403, KILLED);
        }
    }
    assert_eq!(
        admin.get("sessions/killed-after-dump").await.ok()["active"],
        false
    );
    assert_eq!(admin.get("workspaces/globex").await.ok()["disabled"], true);
    admin.resolve(&approval, "approve").await.fails(409, "void");

    let events = arrestor.verified_events().await;
    let gaps = events
        .iter()
        .filter(|event| event["data"]["reason"] == "database_restored");
    assert_eq!(
        gaps.map(|gap| &gap["workspaceId"]).collect::<Vec<_>>(),
        ["_platform", "acme", "globex"]
    );
}

#[tokio::test]
async fn the_same_dump_can_be_restored_twice_and_a_key_that_it_lacks_stays_revoked() {
    let mut arrestor = Deployment::start().await;
    let (admin, key) = (
        arrestor.admin.clone(),
        json!({ "name": "late", "secret": LATE_KEY }),
    );
    let dump = arrestor.postgres.dump().await;
    admin.post("workspaces/acme/keys", key.clone()).await.ok();
    admin.delete("workspaces/acme/keys/late").await.ok();
    for session in ["first", "second"] {
        restore(&mut arrestor, &dump).await;
        until("the gateway's poll", async || {
            admin.items("fleet", 1).await[0]["aheadOfDatabase"] == true
        })
        .await;
        assert_eq!(admin.act("restored").await.ok()["confirmed"], json!(["g1"]));
        admin
            .post("workspaces/acme/keys", key.clone())
            .await
            .fails(409, "revoked");
        admin.kill(session).await;
    }
    admin.items("sessions?active=false", 2).await;
}

#[tokio::test]
async fn a_gateway_cannot_hand_back_the_end_of_a_kill_that_no_restore_came_after() {
    let arrestor = Deployment::start().await;
    arrestor.admin.kill("doomed").await;
    arrestor.admin.act("workspaces/globex/disable").await.ok();
    let changed_at = "2999-01-01T00:00:00Z";
    let entries = json!([
        { "kind": "session", "workspaceId": "acme", "sessionId": "doomed", "generation": 9, "changedAt": changed_at },
        { "kind": "workspace", "workspaceId": "globex", "disabled": false, "changedAt": changed_at },
    ]);
    let request = HandBackRequest {
        gateway: "impostor".into(),
        entries: entries.to_string().into(),
    };
    arrestor.as_gateway().hand_back(request).await.unwrap();
    assert_eq!(
        arrestor.admin.get("sessions/doomed").await.ok()["active"],
        false
    );
    assert_eq!(
        arrestor.admin.get("workspaces/globex").await.ok()["disabled"],
        true
    );
}
