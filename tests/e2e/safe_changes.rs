//! A change is made once, on the version that its author read, and can be tried out first.

use reqwest::Method;
use uuid::Uuid;

use crate::harness::*;

#[tokio::test]
async fn a_save_over_a_version_that_its_author_has_not_read_is_refused() {
    let arrestor = Deployment::start().await;
    let admin = &arrestor.admin;
    let rule = |id: &str| json!([{ "id": id, "tools": "delete", "action": "deny" }]);
    let server = |variant: &str| json!({ "url": arrestor.upstream.variant(variant) });
    let secret =
        |token: &str| json!({ "url": arrestor.upstream.url, "headers": { "X-Token": token } });
    let cap = |calls: u32| json!({ "budget": { "daily-calls": calls } });
    let timeout = |seconds: u32| json!({ "approval.timeout-seconds": seconds });

    for (part, first, second) in [
        ("policies", rule("first"), rule("second")),
        ("settings", timeout(10), timeout(20)),
        ("mcp-servers/crm", server("paged"), server("stateful")),
        ("mcp-servers/crm", secret("one"), secret("two")),
        ("mcp-servers/crm", secret("three"), secret("four")),
        ("keys/agent", cap(10), cap(20)),
    ] {
        let route = format!("workspaces/acme/{part}");
        let tag = admin.get(&route).await.headers["etag"].clone();
        let save = async |body: &Value| {
            let request = admin.request(Method::PUT, &route).header("if-match", &tag);
            Reply::to(request.json(body)).await
        };

        save(&first).await.ok();
        let after_first = admin.get(&route).await.ok();
        save(&second).await.refused(412, "precondition_failed");
        assert_eq!(admin.get(&route).await.ok(), after_first);

        // A program that gives no tag saves as it always could.
        admin.put(&route, second).await.ok();
        assert_ne!(admin.get(&route).await.ok(), after_first);
    }
}

#[tokio::test]
async fn an_action_with_an_id_happens_at_most_once_and_can_be_called_off() {
    let arrestor = Deployment::start().await;
    let admin = &arrestor.admin;
    let create_token = async |id: Uuid| {
        let request = admin
            .request(Method::POST, "tokens")
            .header("x-action-id", id.to_string());
        Reply::to(request.json(&json!({ "name": id, "role": "owner" }))).await
    };
    let has_happened =
        async |id: Uuid| admin.act(&format!("actions/{id}/settle")).await.ok()["happened"] == true;

    let answered = Uuid::now_v7();
    create_token(answered).await.ok();
    assert!(has_happened(answered).await);
    create_token(answered).await.refused(409, "conflict");

    // A request that a proxy has held back arrives after its sender was told that it failed.
    let delayed = Uuid::now_v7();
    assert!(!has_happened(delayed).await);
    create_token(delayed).await.fails(409, "called off");
    admin.items("tokens", 1).await;
}

#[tokio::test]
async fn a_trial_shows_a_rule_that_would_deny_everything_or_match_nothing() {
    let arrestor = Deployment::start().await;
    let admin = &arrestor.admin;
    arrestor.acme("run").call("payment_refund").await.ok();
    admin.items("calls", 1).await;
    let try_rule = async |tool: &str, when: &str| {
        let rule =
            json!({ "id": "big", "tools": tool, "when": when, "action": "require-approval" });
        let request = admin
            .request(Method::POST, "workspaces/acme/policy-trial")
            .query(&[("arguments", r#"{"amount": 900}"#)]);
        Reply::to(request.json(&rule)).await
    };

    let sound = try_rule("payment_refund", "args.amount > 500").await.ok();
    assert_has(
        &sound,
        json!({ "covered": 1, "matched": 1, "unjudged": 0, "warnings": [] }),
    );
    let quoted = try_rule("payment_refund", "args.amount > '500'").await.ok();
    assert_has(&quoted, json!({ "unjudged": 1 }));
    let misspelt = try_rule("payment_refnud", "args.amount > 500").await.ok();
    assert_says(&misspelt["warnings"].to_string(), "payment_refund");
    try_rule("payment_refund", "args.amount >")
        .await
        .fails(400, "`when`");
    admin.items("workspaces/acme/policies", 0).await;
}

#[tokio::test]
async fn a_key_of_any_name_can_be_paused_and_revoked() {
    let arrestor = Deployment::start().await;
    for (number, name) in ["..", ".", "a/b?c", " "].into_iter().enumerate() {
        let created = arrestor
            .admin
            .post("workspaces/acme/keys", json!({ "name": name }))
            .await
            .ok();
        let secret = created["secret"].as_str().unwrap();
        let agent = arrestor.gateways[0].agent(secret, &format!("run-{number}"));

        for (action, status) in [("pause", 403), ("resume", 200), ("revoke", 401)] {
            let command = ["keys", action, name, "--workspace", "acme"];
            run(&mut arrestor.cli(&command)).await.success();
            assert_eq!(agent.call("lookup").await.status, status, "{action} {name}");
        }
    }
}
