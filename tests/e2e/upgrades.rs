//! Servers beside those of another release. What a later replica would store is written into Postgres here.

use arrestor_rules::abilities::Abilities;
use arrestor_wire::{self as wire, PollRequest};

use crate::harness::*;

/// Changes the database as another replica would, and waits until the gateway has taken that on.
async fn store(arrestor: &Deployment, statements: &str) {
    let announce = "UPDATE deployment SET configuration_version = configuration_version + 1";
    arrestor
        .postgres
        .execute(&format!("{statements}; {announce}"))
        .await;
    await_current(arrestor).await;
}

async fn await_current(arrestor: &Deployment) {
    let is_current = |gateway: &Value| gateway["configurationLag"] == 0 && gateway["listLag"] == 0;
    until("the gateway", async || {
        is_current(&arrestor.admin.items("fleet", 1).await[0])
    })
    .await;
}

async fn fleet(arrestor: &Deployment) -> String {
    run(&mut arrestor.cli(&["fleet"])).await.success()
}

/// Other workspaces still take changes.
async fn assert_globex_is_unspoilt(arrestor: &Deployment, session: &str) {
    let rule = json!([{ "id": "new", "tools": [session], "action": "deny" }]);
    assert_eq!(
        arrestor
            .admin
            .put("workspaces/globex/policies", rule)
            .await
            .ok()["confirmed"],
        json!(["g1"])
    );
    let agent = arrestor.gateways[0].agent(GLOBEX_KEY, session);
    agent.call("lookup").await.ok();
    agent.call(session).await.refused(403, "mcp_policy_denied");
    arrestor.admin.items("workspaces", 2).await;
}

#[tokio::test]
async fn unknown_settings_and_apis_are_named_and_spoil_nothing() {
    let arrestor = Deployment::start().await;
    let provider =
        json!({ "id": "google", "api": "openai", "url": arrestor.upstream.url, "models": "*" });
    arrestor.import(json!({ "providers": [provider] })).await;
    let later = r#"UPDATE workspaces SET settings = '{"capture.prompts": "all", "pii.action": "blur"}' WHERE id = 'acme';
        UPDATE upstreams SET offer = jsonb_set(offer, '{api}', '"converse"') WHERE id = 'google';
        UPDATE deployment SET settings = '{"gateway.later": true}'"#;
    store(&arrestor, later).await;

    arrestor.acme("run").call("lookup").await.ok();
    arrestor
        .acme("run")
        .chat(json!({}))
        .await
        .refused(404, "model_not_found");
    assert_globex_is_unspoilt(&arrestor, "other").await;

    std::fs::write(
        arrestor.path("fleet.yaml"),
        "workspaces: [{ id: acme, settings: { budget.daily-usd: 5 } }]",
    )
    .unwrap();
    let dry_run = run(&mut arrestor.cli(&["apply", "-f", "fleet.yaml", "--dry-run"]))
        .await
        .success();
    let applied = run(&mut arrestor.cli(&["apply", "-f", "fleet.yaml"]))
        .await
        .success();
    for output in [
        dry_run,
        applied,
        fleet(&arrestor).await,
        arrestor.console_page("").await,
    ] {
        for name in ["g1", "capture.prompts", "blur", "converse", "gateway.later"] {
            assert_says(&output, name);
        }
    }
    assert_eq!(
        arrestor.admin.get("workspaces/acme").await.ok()["settings"]["capture.prompts"],
        "all"
    );
    assert!(
        !arrestor
            .admin
            .get("fleet?workspace_id=globex")
            .await
            .text
            .contains("capture.prompts")
    );
}

#[tokio::test]
async fn an_approval_that_cannot_be_enforced_fails_closed() {
    let arrestor = Deployment::start().await;
    let rule = r#"UPDATE workspaces SET policies = '[{"id": "two", "tools": ["refund"], "action": "require-approval", "escalate-after": 2}]'
        WHERE id = 'acme'"#;
    store(&arrestor, rule).await;
    arrestor
        .acme("run")
        .call("refund")
        .await
        .fails(403, "until it is upgraded");
    arrestor.acme("run").call("lookup").await.ok();
    assert_says(&fleet(&arrestor).await, "policy `two` denies");

    store(
        &arrestor,
        r#"UPDATE workspaces SET settings = '{"approval.required-models": ["*"]}' WHERE id = 'acme'"#,
    )
    .await;
    arrestor
        .acme("run")
        .call("lookup")
        .await
        .fails(403, "until it is upgraded");
    assert_globex_is_unspoilt(&arrestor, "other").await;
}

#[tokio::test]
async fn a_stop_of_an_unknown_kind_fails_closed_and_delays_no_kill() {
    let arrestor = Deployment::start().await;
    arrestor
        .import(json!({ "keys": [{ "name": "teammate", "secret": format!("{ACME_KEY}-2") }] }))
        .await;
    let publish = |is_lifted: bool| {
        let entry = json!({ "kind": "quarantine", "workspaceId": "acme", "keyName": "agent", "lifted": is_lifted });
        format!(
            "UPDATE deployment SET list_version = list_version + 1;
             INSERT INTO revocations SELECT 'acme', 'quarantine agent', list_version, '{entry}' FROM deployment
             ON CONFLICT (workspace_id, subject) DO UPDATE SET version = excluded.version, entry = excluded.entry"
        )
    };
    arrestor.postgres.execute(&publish(false)).await;
    assert_eq!(
        arrestor.admin.kill("doomed").await["confirmed"],
        json!(["g1"])
    );
    await_current(&arrestor).await;
    arrestor
        .acme("run")
        .call("lookup")
        .await
        .refused(403, "mcp_policy_denied");
    arrestor.gateways[0]
        .agent(&format!("{ACME_KEY}-2"), "run")
        .call("lookup")
        .await
        .ok();

    // A gateway of the later release gets the entry itself from this replica.
    let abilities = [Abilities::own().names(), vec!["stop=quarantine".into()]].concat();
    let later = wire::Gateway {
        abilities,
        ..Default::default()
    };
    let poll = PollRequest {
        gateway: Some(later),
        deployment: "not reported".into(),
        ..Default::default()
    };
    let list = arrestor
        .as_gateway()
        .poll(poll)
        .await
        .unwrap()
        .into_inner()
        .revocations
        .unwrap();
    assert_says(&list.payload, r#""kind":"quarantine""#);

    arrestor.postgres.execute(&publish(true)).await;
    await_current(&arrestor).await;
    arrestor.acme("run").call("lookup").await.ok();
}

#[tokio::test]
async fn one_workspaces_bad_configuration_spoils_no_others() {
    let mut arrestor = Deployment::start().await;
    arrestor.register("wiki", &arrestor.upstream.url).await;
    store(
        &arrestor,
        "UPDATE upstreams SET sealed_credentials = sealed_credentials || '\\x00' WHERE id = 'wiki'",
    )
    .await;
    assert_says(&fleet(&arrestor).await, "upstream `wiki` is not served");
    assert_globex_is_unspoilt(&arrestor, "first").await;

    let change = |settings: &str| {
        format!("UPDATE workspaces SET settings = settings || '{settings}' WHERE id = 'acme'")
    };
    store(
        &arrestor,
        &change(r#"{"upstream.timeout-seconds": "soon"}"#),
    )
    .await;
    assert_says(&fleet(&arrestor).await, "the last good one stays");
    arrestor.acme("run").call("refund").await.ok();
    assert_globex_is_unspoilt(&arrestor, "second").await;
    arrestor.gateways[0].restart().await;
    arrestor.acme("after-a-restart").call("refund").await.ok();

    store(&arrestor, &change(r#"{"session.when-missing": "refuse"}"#)).await;
    arrestor
        .acme("run")
        .call("refund")
        .await
        .refused(503, "gateway_not_ready");
    store(
        &arrestor,
        "UPDATE workspaces SET settings = '{}' WHERE id = 'acme'",
    )
    .await;
    assert!(!arrestor.path("g1/configuration-last-good.v1").exists());
    store(
        &arrestor,
        &change(r#"{"upstream.timeout-seconds": "soon"}"#),
    )
    .await;

    // The last good one would not hold this call.
    store(
        &arrestor,
        &change(r#"{"approval.required-tools": ["refund"]}"#),
    )
    .await;
    arrestor
        .acme("run")
        .call("refund")
        .await
        .refused(503, "gateway_not_ready");
    arrestor.gateways[0].restart().await;
    assert_globex_is_unspoilt(&arrestor, "third").await;
}

#[tokio::test]
async fn a_gateway_is_sent_only_what_it_says_that_it_understands() {
    let settings = json!({ "budget.daily-usd": 5, "pii.action": "log" });
    let arrestor = Deployment::with(Setup {
        settings,
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let settings_for = async |names: Vec<String>| {
        let signed = arrestor
            .as_gateway()
            .get_configuration_for(wire::Abilities { names })
            .await
            .unwrap();
        serde_json::from_str::<Value>(&signed.get_ref().payload).unwrap()["workspaces"][0]["settings"].take()
    };
    arrestor
        .postgres
        .execute(r#"UPDATE workspaces SET settings = settings || '{"later": 1}'"#)
        .await;

    let mut older = Abilities::own().names();
    older.retain(|name| name != "setting.budget.daily-usd");
    let mut newer = Abilities::own().names();
    newer.push("setting.later".into());
    assert_eq!(
        settings_for(older.clone()).await,
        json!({ "pii.action": "log" })
    );
    assert_eq!(
        settings_for(Vec::new()).await,
        json!({ "pii.action": "log", "budget.daily-usd": 5.0 })
    );
    assert_eq!(settings_for(newer).await["later"], 1);

    let boot = uuid::Uuid::new_v4().to_string();
    let gateway = wire::Gateway {
        name: "older".into(),
        boot,
        abilities: older,
        ..Default::default()
    };
    arrestor
        .as_gateway()
        .poll(PollRequest {
            gateway: Some(gateway),
            ..Default::default()
        })
        .await
        .unwrap();
    arrestor.admin.items("fleet", 1).await;
    let changed = arrestor
        .admin
        .put(
            "workspaces/acme/settings?wait=false",
            json!({ "budget.daily-usd": 6 }),
        )
        .await;
    assert_says(
        &changed.text,
        "on older: workspace `acme`: `budget.daily-usd`",
    );
}

#[tokio::test]
async fn a_gateway_of_the_first_release_is_named_in_the_fleet() {
    let arrestor = Deployment::start().await;
    let boot = uuid::Uuid::new_v4().to_string();
    let gateway = wire::Gateway {
        name: "old".into(),
        boot,
        poll_interval_ms: 60_000,
        ..Default::default()
    };
    arrestor
        .as_gateway()
        .poll(PollRequest {
            gateway: Some(gateway),
            ..Default::default()
        })
        .await
        .unwrap();
    arrestor.admin.items("fleet", 2).await;
    let shown = fleet(&arrestor).await;
    assert_says(&shown, "On old: it is of the first release");
    assert!(!shown.contains("On g1"), "{shown}");
}
