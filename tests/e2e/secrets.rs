//! Secrets at rest, and their rotation.

use std::path::Path;

use crate::harness::*;

const CRM_TOKEN: &str = "crm-token-that-must-stay-secret";

async fn with_credentials() -> Deployment {
    let arrestor = Deployment::start().await;
    let server = json!({ "url": format!("{}?key={CRM_TOKEN}", arrestor.upstream.url), "headers": { "Authorization": CRM_TOKEN } });
    arrestor
        .admin
        .put("workspaces/acme/mcp-servers/crm", server)
        .await
        .ok();
    arrestor
}

fn all_files(path: &Path) -> String {
    match std::fs::read_dir(path) {
        Ok(entries) => entries
            .map(|entry| all_files(&entry.unwrap().path()))
            .collect(),
        Err(_) => String::from_utf8_lossy(&std::fs::read(path).unwrap()).into(),
    }
}

#[tokio::test]
async fn no_secret_and_no_argument_is_stored_logged_or_exported() {
    let arrestor = with_credentials().await;
    Reply::to(
        arrestor
            .acme("run")
            .tool_request("lookup", json!({ "card": "4111-1111" })),
    )
    .await
    .ok();
    arrestor.admin.event("MCP_TOOL_RESULT").await;

    let mut database = arrestor.postgres.connect().await;
    sqlx::raw_sql("SET xmlbinary = hex")
        .execute(&mut database)
        .await
        .unwrap();
    let dump = sqlx::query_scalar("SELECT schema_to_xml('public', true, true, '')::text");
    let mut everything: String = dump.fetch_one(&mut database).await.unwrap();
    let hex = |text: &str| {
        text.bytes()
            .map(|byte| format!("{byte:02X}"))
            .collect::<String>()
    };
    assert_says(&everything, &hex("WORKSPACE_CREATED"));
    everything += &all_files(&arrestor.path("g1"));
    everything += &(arrestor.flightdeck.process.log() + &arrestor.gateways[0].process.log());
    for route in [
        "config/export",
        "audit/export",
        "workspaces/acme/keys",
        "workspaces/acme/mcp-servers",
    ] {
        everything += &arrestor.admin.get(route).await.text;
    }
    // Calls' events are stored compressed, so it is the export that shows them.
    assert_says(&everything, "MCP_TOOL_INTENT");
    for secret in
        arrestor
            .secrets
            .values()
            .map(String::as_str)
            .chain([ACME_KEY, CRM_TOKEN, "4111-1111"])
    {
        assert!(
            !everything.contains(secret) && !everything.contains(&hex(secret)),
            "{secret} is exposed"
        );
    }
}

#[tokio::test]
async fn stored_credentials_outlast_an_export_but_do_not_follow_a_server_to_another_host() {
    let arrestor = with_credentials().await;
    let export = arrestor.admin.get("config/export").await.ok();
    assert_eq!(
        arrestor.admin.post("config/import", export).await.ok()["changes"],
        json!([])
    );
    let elsewhere = json!({ "url": "http://localhost/mcp?***", "headers": {} });
    arrestor
        .admin
        .put("workspaces/acme/mcp-servers/crm", elsewhere)
        .await
        .fails(400, "give its query");
    let moved = json!({ "url": arrestor.upstream.url.replace("127.0.0.1", "localhost") });
    arrestor
        .admin
        .put("workspaces/acme/mcp-servers/crm", moved)
        .await
        .fails(400, "give its `headers` again");
}

#[tokio::test]
async fn the_master_key_rotates_and_a_wrong_one_stops_the_start() {
    let mut arrestor = with_credentials().await;
    let (old, new) = (
        arrestor.secrets["ARRESTOR_MASTER_KEY"].clone(),
        keygen().await["ARRESTOR_MASTER_KEY"].clone(),
    );
    let flightdeck = &mut arrestor.flightdeck;
    flightdeck.process.command.env("ARRESTOR_MASTER_KEY", &new);
    flightdeck.process.restart();
    assert_eq!(flightdeck.process.exit().await.code(), Some(1));
    assert_says(
        &flightdeck.process.log(),
        "master key that this replica lacks",
    );

    for keys in [format!("{new},{old}"), new] {
        flightdeck.process.command.env("ARRESTOR_MASTER_KEY", keys);
        flightdeck.restart().await;
    }
    let gateway = arrestor.spawn_gateway("new", &[]);
    gateway.await_status("/readyz", 200).await;
    gateway.acme("run").call("lookup").await.ok();
    assert_eq!(
        arrestor.upstream.calls()[0].headers["authorization"],
        CRM_TOKEN
    );
    arrestor.admin.event("MCP_TOOL_RESULT").await;
    assert!(
        arrestor
            .verified_events()
            .await
            .iter()
            .all(|event| event["type"] != "AUDIT_GAP")
    );
}

#[tokio::test]
async fn every_key_rotates_with_no_outage_and_old_evidence_still_verifies() {
    const OF_GATEWAYS: [&str; 2] = ["ARRESTOR_VERIFY_KEY", "ARRESTOR_FLEET_TOKEN"];
    let mut arrestor = with_credentials().await;
    arrestor.acme("before").call("lookup").await.ok();
    arrestor.export("old.jsonl", &[]).await;
    let (old, new) = (arrestor.secrets.clone(), keygen().await);
    for (step, keys) in [vec![&old, &new], vec![&new, &old], vec![&new]]
        .into_iter()
        .enumerate()
    {
        for (name, value) in arrestor
            .secrets
            .iter_mut()
            .filter(|(name, _)| *name != "ARRESTOR_OWNER_TOKEN")
        {
            *value = Vec::from_iter(keys.iter().map(|keys| keys[name].as_str())).join(",");
        }
        for is_flightdecks_turn in [true, false] {
            if is_flightdecks_turn {
                arrestor.flightdeck.process.command.envs(&arrestor.secrets);
                arrestor.flightdeck.restart().await;
            } else {
                arrestor.gateways[0]
                    .process
                    .command
                    .envs(OF_GATEWAYS.map(|name| (name, &arrestor.secrets[name])));
                arrestor.gateways[0].restart().await;
            }
            let session = format!("step-{step}-{is_flightdecks_turn}");
            arrestor.acme(&session).call("lookup").await.ok();
            assert_eq!(
                arrestor.admin.kill(&session).await["confirmed"],
                json!(["g1"])
            );
            arrestor
                .acme(&session)
                .call("lookup")
                .await
                .refused(403, "mcp_session_killed");
        }
    }
    arrestor.admin.events("MCP_TOOL_RESULT", 7).await;
    assert!(
        arrestor
            .verified_events()
            .await
            .iter()
            .all(|event| event["type"] != "AUDIT_GAP")
    );
    let both = format!(
        "{},{}",
        new["ARRESTOR_VERIFY_KEY"], old["ARRESTOR_VERIFY_KEY"]
    );
    run(&mut arrestor.cli(&["audit", "verify", "old.jsonl", "--verify-key", &both]))
        .await
        .success();
}
