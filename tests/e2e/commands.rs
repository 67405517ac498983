//! `apply`, and how the servers refuse to start.

use std::fs;

use crate::harness::*;

const FLEET: &str = r#"workspaces:
  - id: acme
    settings:
      approval.required-tools: "delete_*, payment_refund"
    keys:
      - { name: triage, secret: "${TRIAGE_KEY}" }
    mcp-servers:
      - { id: crm, url: "${CRM_URL}", headers: { Authorization: "Bearer ${CRM_TOKEN}" } }
"#;
const TRIAGE_KEY: &str = "triage-key-0123456789abcdefghij";
const CRM_TOKEN: &str = "a\"b: #c ${d}";

async fn apply(arrestor: &Deployment, content: &str, flags: &[&str]) -> Outcome {
    fs::write(arrestor.path("fleet.yaml"), content).unwrap();
    let variables = [
        ("TRIAGE_KEY", TRIAGE_KEY),
        ("CRM_URL", &arrestor.upstream.url),
        ("CRM_TOKEN", CRM_TOKEN),
    ];
    run(arrestor
        .cli(&["apply", "-f", "fleet.yaml"])
        .args(flags)
        .envs(variables))
    .await
}

#[tokio::test]
async fn apply_prints_the_difference_and_returns_once_it_is_in_force() {
    let arrestor = Deployment::start().await;
    let triage = arrestor.gateways[0].agent(TRIAGE_KEY, "run");
    assert_says(
        &apply(&arrestor, FLEET, &["--dry-run"]).await.success(),
        "+ key triage",
    );
    arrestor
        .admin
        .get("workspaces/acme/keys/triage")
        .await
        .fails(404, "no key");

    let output = apply(&arrestor, FLEET, &[]).await.success();
    for line in [
        "+ setting approval.required-tools",
        "+ key triage",
        "~ mcp-server crm",
        "In force on: g1",
    ] {
        assert_says(&output, line);
    }
    triage.call("lookup").await.ok();
    assert_eq!(
        arrestor.upstream.calls()[0].headers["authorization"],
        format!("Bearer {CRM_TOKEN}")
    );

    let from_windows = format!("\u{feff}{}", FLEET.replace('\n', "\r\n"));
    assert_says(
        &apply(&arrestor, &from_windows, &[]).await.success(),
        "No changes.",
    );

    assert_says(
        &apply(&arrestor, FLEET, &["--prune"]).await.success(),
        "- key agent",
    );
    arrestor
        .acme("run")
        .call("lookup")
        .await
        .refused(401, "invalid_api_key");
    arrestor.gateways[0]
        .agent(GLOBEX_KEY, "run")
        .call("lookup")
        .await
        .ok();

    apply(
        &arrestor,
        &FLEET.replace("${TRIAGE_KEY}", "new-${TRIAGE_KEY}"),
        &[],
    )
    .await
    .success();
    triage.call("search").await.refused(401, "invalid_api_key");
}

#[tokio::test]
async fn a_blank_field_in_a_rule_gets_a_note() {
    let arrestor = Deployment::start().await;
    let fleet = "workspaces:
  - id: acme
    policies:
      - { id: deletes, planes: '', tools: 'delete_*', action: deny }
      - id: small-refunds
        tools: payment_refund
        when: # args.amount < 50
        action: allow";
    let notes = [("deletes", "planes"), ("small-refunds", "when")].map(|(rule, field)| {
        format!("workspace `acme`: policy `{rule}`: `{field}` is blank, so it counts as left out")
    });
    let applied = apply(&arrestor, fleet, &[]).await;
    assert_eq!(
        (applied.code, applied.stderr),
        (Some(0), format!("Note: {}\n", notes.join("\nNote: ")))
    );
    let import = arrestor
        .admin
        .request(reqwest::Method::POST, "config/import")
        .body(fleet);
    assert_eq!(Reply::to(import).await.ok()["notes"], json!(notes));
}

#[tokio::test]
async fn apply_names_what_is_wrong() {
    let arrestor = Deployment::start().await;
    apply(&arrestor, &FLEET.replace("TRIAGE_KEY", "UNSET_KEY"), &[])
        .await
        .fails(1, "UNSET_KEY is not set");
    apply(&arrestor, &FLEET.replace("    keys:", "    kyes:"), &[])
        .await
        .fails(1, "line 5");
    apply(&arrestor, &FLEET.replace("-tools", "-tool"), &[])
        .await
        .fails(1, "workspace `acme`");
    apply(&arrestor, FLEET, &["--token", ACME_KEY])
        .await
        .fails(1, "token is missing or wrong");
    apply(&arrestor, FLEET, &["--url", &arrestor.gateways[0].url])
        .await
        .fails(1, "does not look like Flightdeck");
    let nobody = format!("http://127.0.0.1:{}", free_port());
    apply(&arrestor, FLEET, &["--url", &nobody])
        .await
        .fails(1, "cannot reach Flightdeck");
    run(&mut arrestor.cli(&["apply", "-f", "missing.yaml"]))
        .await
        .fails(1, "missing.yaml");
    arrestor.admin.items("workspaces/acme/keys", 1).await;
}

#[tokio::test]
async fn a_server_that_cannot_start_says_why() {
    let arrestor = Deployment::start().await;
    let flightdeck = |variable: &str, value: &str| {
        let mut command = arrestor.cli(&["flightdeck"]);
        command.envs([("ARRESTOR_LISTEN", "0"), ("ARRESTOR_INTERNAL_LISTEN", "0")]);
        command
            .env("ARRESTOR_DATABASE_URL", &arrestor.postgres.url)
            .env(variable, value);
        command
    };
    let (taken, closed) = (&arrestor.flightdeck.url["http://".len()..], free_port());
    fs::write(
        arrestor.path("bad.yaml"),
        "gateway.revocations.poll-interval: 5",
    )
    .unwrap();
    let database_down = format!("postgres://me:hunter2@127.0.0.1:{closed}/db");
    let cases = [
        ("ARRESTOR_LISTEN", taken, 1, "Address already in use"),
        (
            "ARRESTOR_INTERNAL_LISTEN",
            "0.0.0.0:0",
            1,
            "--insecure-plaintext",
        ),
        (
            "ARRESTOR_DATABASE_URL",
            &database_down,
            1,
            "Connection refused",
        ),
        (
            "ARRESTOR_DATABASE_URL",
            &format!("{}2", arrestor.postgres.url),
            1,
            "\"postgres2\" does not exist",
        ),
        ("ARRESTOR_CONFIG", "bad.yaml", 1, "with its unit"),
        ("ARRESTOR_CONFIG", "missing.yaml", 1, "missing.yaml"),
        ("ARRESTOR_SIGNING_KEY", "hunter2", 2, "--signing-key"),
        (
            "ARRESTOR_OWNER_TOKEN",
            &arrestor.secrets["ARRESTOR_FLEET_TOKEN"],
            1,
            "must differ",
        ),
    ];
    for (variable, value, code, words) in cases {
        let outcome = run(&mut flightdeck(variable, value)).await;
        outcome.fails(code, words);
        assert!(!outcome.stderr.contains("hunter2"), "{outcome:?}");
    }
    run(flightdeck("ARRESTOR_LOG", "info").env_remove("ARRESTOR_MASTER_KEY"))
        .await
        .fails(2, "--master-key");

    let gateway = |flags: &[&str]| {
        let mut command = arrestor.cli(&["gateway", "--flightdeck", &arrestor.internal_url]);
        command.env("ARRESTOR_LISTEN", "0").args(flags);
        command
    };
    run(&mut gateway(&["--listen", taken]))
        .await
        .fails(1, "Address already in use");
    run(&mut gateway(&["--data-dir", "g1"]))
        .await
        .fails(1, "another gateway");
    run(gateway(&[]).env_remove("ARRESTOR_VERIFY_KEY"))
        .await
        .fails(2, "--verify-key");
}
