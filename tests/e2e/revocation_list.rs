//! What a gateway accepts as its revocation list.

use base64::prelude::*;
use ring::signature::{ED25519, UnparsedPublicKey};

use crate::harness::*;

async fn await_refused_list(gateway: &Server, reason: &str) {
    let series = format!(r#"arrestor_revocation_lists_refused_total{{reason="{reason}"}}"#);
    gateway.await_status("/healthz", 200).await;
    until(&series, async || metric(&gateway.url, &series).await > 0).await;
}

#[tokio::test]
async fn the_published_list_verifies_with_the_public_key_alone() {
    let arrestor = Deployment::start().await;
    arrestor.admin.kill("doomed").await;
    let list = arrestor.admin.get("revocations").await.ok();
    let decode = |text: &str| BASE64_STANDARD.decode(text).unwrap();
    let [payload, signature] =
        ["payload", "signature"].map(|field| decode(list[field].as_str().unwrap()));
    let key = UnparsedPublicKey::new(&ED25519, decode(&arrestor.secrets["ARRESTOR_VERIFY_KEY"]));
    key.verify(&payload, &signature).unwrap();
    let entries = json!([{ "kind": "session", "workspaceId": "acme", "sessionId": "doomed" }]);
    assert_has(
        &serde_json::from_slice(&payload).unwrap(),
        json!({ "version": 1, "entries": entries }),
    );
}

#[tokio::test]
async fn a_gateway_with_the_wrong_key_or_token_says_so_and_is_not_ready() {
    let (arrestor, other) = (
        Deployment::with(Setup {
            gateways: 0,
            ..Setup::default()
        })
        .await,
        keygen().await,
    );
    let [wrong_key, wrong_token] = ["ARRESTOR_VERIFY_KEY", "ARRESTOR_FLEET_TOKEN"]
        .map(|variable| arrestor.spawn_gateway(variable, &[(variable, &other[variable])]));
    await_refused_list(&wrong_key, "untrusted").await;
    wrong_token
        .process
        .await_log("the fleet token is wrong")
        .await;
    for gateway in [wrong_key, wrong_token] {
        gateway
            .acme("run")
            .call("lookup")
            .await
            .refused(503, "gateway_not_ready");
    }
}

#[tokio::test]
async fn a_kill_survives_an_older_list_and_a_foreign_one() {
    let arrestor = Deployment::start().await;
    arrestor.admin.kill("doomed").await;
    arrestor
        .postgres
        .execute("DELETE FROM revocations; UPDATE deployment SET list_version = 0")
        .await;
    await_refused_list(&arrestor.gateways[0], "older").await;
    arrestor
        .postgres
        .execute("UPDATE deployment SET id = gen_random_uuid(), list_version = 9")
        .await;
    await_refused_list(&arrestor.gateways[0], "foreign").await;
    arrestor
        .acme("doomed")
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed");
}

#[tokio::test]
async fn a_new_gateway_is_ready_only_with_every_page_of_a_long_list() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    arrestor.admin.kill("s1").await;
    let copies = "INSERT INTO revocations
        SELECT workspace_id, 'session s' || n, n, jsonb_set(entry, '{sessionId}', to_jsonb('s' || n))
        FROM revocations, generate_series(2, 4500) n; UPDATE deployment SET list_version = 4500";
    arrestor.postgres.execute(copies).await;
    let gateway = arrestor.spawn_gateway("late", &[]);
    gateway.await_status("/readyz", 200).await;
    for session in ["s4500", "s2001", "s2000", "s1"] {
        gateway
            .acme(session)
            .call("lookup")
            .await
            .refused(403, "mcp_session_killed");
    }
}

#[tokio::test]
async fn a_bad_configuration_leaves_the_last_good_one_and_delays_no_kill() {
    let arrestor = Deployment::start().await;
    let corrupt = r#"UPDATE workspaces SET settings = '{"from.the.future": 1}';
        UPDATE deployment SET configuration_version = configuration_version + 1"#;
    arrestor.postgres.execute(corrupt).await;
    let url = &arrestor.gateways[0].url;
    until("the refusal", async || {
        metric(url, "arrestor_configurations_refused_total").await > 0
    })
    .await;
    assert_eq!(
        arrestor.admin.kill("doomed").await["confirmed"],
        json!(["g1"])
    );
    arrestor
        .acme("doomed")
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed");
    arrestor.acme("fine").call("lookup").await.ok();
}

#[tokio::test]
async fn only_a_workspace_that_asks_for_it_fails_closed_on_a_stale_list() {
    let config = "gateway.revocations: { poll-interval: 200ms, stale-after: 2s }";
    let settings =
        json!({ "revocations.when-stale": "refuse", "agentic.loop-detection.enabled": false });
    let mut arrestor = Deployment::with(Setup {
        config,
        settings,
        gateways: 1,
    })
    .await;
    let agent = arrestor.acme("run");
    arrestor.flightdeck.process.kill();
    until("the list to go stale", async || {
        agent.call("lookup").await.status != 200
    })
    .await;
    agent
        .call("lookup")
        .await
        .refused(503, "mcp_revocations_stale");
    arrestor.gateways[0]
        .agent(GLOBEX_KEY, "run")
        .call("lookup")
        .await
        .ok();
    arrestor.flightdeck.restart().await;
    until("a fresh list", async || {
        agent.call("lookup").await.status == 200
    })
    .await;
}
