//! `arrestor apply --check`, which compares a deployment with a fleet file.

use crate::harness::*;

#[tokio::test]
async fn a_viewer_without_the_secrets_is_shown_each_kind_of_drift() {
    let arrestor = Deployment::start().await;
    let admin = &arrestor.admin;
    let viewer = admin.token("viewer").await;
    let acme = json!({
        "id": "acme",
        "settings": { "approval.timeout-seconds": 60 },
        "keys": [{ "name": "agent", "secret": "${AGENT_KEY}" }],
        "mcp-servers": [{ "id": "crm", "url": arrestor.upstream.url }],
    });
    let file = json!({ "workspaces": [acme] }).to_string();
    std::fs::write(arrestor.path("fleet.json"), file).unwrap();
    let check = async |flags: &[&str]| {
        let mut command =
            arrestor.cli(&["apply", "--check", "-f", "fleet.json", "--token", &viewer]);
        let outcome = run(command.args(flags)).await;
        assert_says(&outcome.stderr, "not compared");
        (outcome.code.unwrap(), outcome.stdout)
    };

    let (code, report) = check(&[]).await;
    assert_eq!(code, 3);
    assert_says(&report, "approval.timeout-seconds");
    assert_eq!(admin.get("workspaces/acme/settings").await.ok(), json!({}));

    let mut apply = arrestor.cli(&["apply", "-f", "fleet.json"]);
    run(apply.env("AGENT_KEY", ACME_KEY)).await.success();
    assert_eq!(check(&[]).await.0, 0);

    // A key that the file does not list is named, and is drift only for those who prune.
    arrestor.add_teammate().await;
    let (code, report) = check(&[]).await;
    assert_eq!(code, 0);
    assert_says(&report, "teammate");
    assert_eq!(check(&["--prune"]).await.0, 3);

    arrestor
        .configure(json!({ "approval.default-action": "approve" }))
        .await;
    let (code, report) = check(&[]).await;
    assert_eq!(code, 3);
    assert_says(&report, r#"acme: approval.default-action is "approve""#);
}

#[tokio::test]
async fn a_check_finds_what_a_dry_run_finds_but_lets_no_viewer_test_a_secret() {
    let arrestor = Deployment::start().await;
    let owner = &arrestor.admin;
    let viewer = Admin::new(&arrestor.flightdeck.url, &owner.token("viewer").await);
    let url = &arrestor.upstream.url;
    let provider =
        |id: &str| json!({ "id": id, "api": "openai", "url": url, "models": "*", "api-key": "k" });
    let rule = |id: &str| json!({ "id": id, "tools": "delete", "action": "deny" });
    let acme = json!({
        "id": "acme",
        "settings": { "budget": { "daily-usd": "5" }, "pii.action": "log" },
        "issuers": [{ "id": "ci", "issuer": url, "audience": "arrestor" }],
        "keys": [
            { "name": "agent", "secret": ACME_KEY, "expires-at": "2100-01-01T00:00:00.123456789Z" },
            { "name": "ci:capped", "budget": { "daily-calls": 5 } },
            { "name": "ci:plain" },
        ],
        "mcp-servers": [{ "id": "crm", "url": format!("{url}?token=a"), "headers": { "X-Token": "a" } }],
        "providers": [provider("second"), provider("first")],
        "policies": [rule("one"), rule("two")],
        "webhooks": [{ "id": "ops", "format": "splunk", "url": url, "token": "a", "events": "*KILLED" }],
    });
    arrestor.import(acme.clone()).await;

    // Each edit of the file, whether it makes a difference, and whether that is in a secret.
    for (pointer, value, differs, is_secret) in [
        ("/id", json!("acme"), false, false),
        (
            "/mcp-servers/0/url",
            json!(format!("{url}?***")),
            false,
            false,
        ),
        ("/settings/pii.action", json!(null), true, false),
        ("/issuers/0/audience", json!("other"), true, false),
        ("/keys/0/expires-at", json!(null), true, false),
        ("/keys/1/budget", json!({}), true, false),
        ("/mcp-servers/0/id", json!("erp"), true, false),
        (
            "/providers",
            json!([provider("first"), provider("second")]),
            true,
            false,
        ),
        ("/providers/0/models", json!("gpt-*"), true, false),
        ("/policies", json!([rule("two"), rule("one")]), true, false),
        ("/policies", json!([]), true, false),
        ("/policies/1/action", json!("allow"), true, false),
        ("/webhooks/0/events", json!("*LOOP*"), true, false),
        ("/keys/0/secret", json!(TEAMMATE_KEY), true, true),
        (
            "/mcp-servers/0/url",
            json!(format!("{url}?token=b")),
            true,
            true,
        ),
        ("/mcp-servers/0/headers/X-Token", json!("b"), true, true),
        ("/providers/0/api-key", json!(""), true, true),
        ("/webhooks/0/token", json!("b"), true, true),
    ] {
        let mut edited = acme.clone();
        *edited.pointer_mut(pointer).unwrap() = value;
        let finds_change = async |admin: &Admin, route: &str| {
            let report = admin.post(route, json!({ "workspaces": [edited] })).await;
            report.ok()["changes"] != json!([])
        };
        assert_eq!(
            finds_change(owner, "config/import?dry_run=true").await,
            differs,
            "{pointer}"
        );
        assert_eq!(
            finds_change(owner, "config/check").await,
            differs,
            "{pointer}"
        );
        assert_eq!(
            finds_change(&viewer, "config/check").await,
            differs && !is_secret,
            "{pointer}"
        );
    }

    // It needs no lock, so it can hold up no kill.
    let _lock = arrestor
        .postgres
        .hold("SELECT FROM audit_chains FOR UPDATE")
        .await;
    viewer
        .post("config/check", json!({ "workspaces": [acme] }))
        .await
        .ok();
}
