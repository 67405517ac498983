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
