//! Events that leave by webhook.

use std::fs;

use crate::harness::*;

const LOG: &str = "workspaces/acme/webhooks/ops/deliveries";
const VENDOR_TOKEN: &str = "0123456789abcdef0123456789abcdef";

#[tokio::test]
async fn a_workspace_gets_its_chosen_events_signed_as_standard_webhooks() {
    let arrestor = Deployment::start().await;
    let receiver = Receiver::subscribe(&arrestor.admin, "ops", "*_KILLED, mcp_tool_result").await;
    arrestor.gateways[0]
        .agent(GLOBEX_KEY, "foreign")
        .call("lookup")
        .await
        .ok();
    arrestor.acme("läuft").call("lookup").await.ok();
    receiver.notices(1).await;
    arrestor.admin.kill("läuft").await;

    let console_url = &arrestor.flightdeck.url;
    let expected = json!([
        { "type": "MCP_TOOL_RESULT", "workspaceId": "acme", "sessionId": "läuft", "keyName": "agent", "consoleUrl": console_url },
        { "type": "MCP_SESSION_KILLED", "data": { "actor": "owner", "scope": "all_planes" } },
    ]);
    assert_has(&receiver.notices(2).await.into(), expected);
    let lines: String = receiver
        .requests()
        .iter()
        .map(|request| format!("{request}\n"))
        .collect();
    let verify = async |lines: &str| {
        fs::write(arrestor.path("requests"), lines).unwrap();
        let mut command = python("python", "verify_webhook.py");
        command.arg(Receiver::SECRET).arg(arrestor.path("requests"));
        run(&mut command).await
    };
    assert_says(&verify(&lines).await.success(), "2 webhooks verified");
    verify(&lines.replace("owner", "other"))
        .await
        .fails(1, "delivery 2");
}

#[tokio::test]
async fn a_delivery_outlasts_failures_and_a_restart_and_can_be_sent_again() {
    let mut arrestor = Deployment::start().await;
    let admin = arrestor.admin.clone();
    let receiver = Receiver::subscribe(&admin, "ops", "*_KILLED").await;
    let test = async || admin.act("workspaces/acme/webhooks/ops/test").await.ok();
    assert_has(
        &test().await,
        json!({ "type": "WEBHOOK_TEST", "status": "delivered" }),
    );
    receiver.answer_with(503);
    assert_has(
        &test().await,
        json!({ "status": "failed", "lastStatus": 503 }),
    );

    admin.kill("run").await;
    let failing = eventually("a second failure", async || {
        let delivery = admin
            .items(&format!("{LOG}?status=pending"), 1)
            .await
            .remove(0);
        let pause = |end: &str| {
            delivery[end]
                .as_str()?
                .parse::<chrono::DateTime<chrono::Utc>>()
                .ok()
        };
        // Two seconds follow the second attempt, once that is noted.
        ((pause("nextAttemptAt")? - pause("lastAttemptAt")?).num_seconds() == 2).then_some(delivery)
    })
    .await;
    assert_has(
        &failing,
        json!({ "lastStatus": 503, "lastError": "HTTP 503 Service Unavailable" }),
    );
    arrestor.flightdeck.process.kill();
    receiver.answer_with(200);
    arrestor.flightdeck.restart().await;
    admin.items(&format!("{LOG}?status=delivered"), 2).await;

    let sent = receiver.requests().len();
    admin
        .act(&format!(
            "{LOG}/{}/redeliver",
            failing["id"].as_str().unwrap()
        ))
        .await
        .ok();
    let notices = receiver.notices(sent + 1).await;
    assert!(notices[2..].iter().all(|notice| *notice == notices[2]));
}

#[tokio::test]
async fn an_endpoint_that_hangs_delays_no_other() {
    let arrestor = Deployment::start().await;
    let (admin, events) = (&arrestor.admin, "*_KILLED");
    let (slow, quick) = (
        Receiver::subscribe(admin, "a", events).await,
        Receiver::subscribe(admin, "b", events).await,
    );
    slow.answer_with(Receiver::HANG);
    // Taken in turn with these, the other's deliveries would outlast the test's patience.
    for number in 0..10 {
        admin.kill(&format!("run-{number}")).await;
    }
    quick.notices(10).await;
    slow.notices(1).await;
    admin
        .items("workspaces/acme/webhooks/a/deliveries?status=pending", 10)
        .await;
}

#[tokio::test]
async fn a_thousand_refusals_page_once_and_a_relapse_pages_again() {
    let mut arrestor = Deployment::start().await;
    let admin = arrestor.admin.clone();
    let receiver =
        Receiver::subscribe(&admin, "ops", "AGENT_LOOP_DETECTED, REFUSALS_COUNTED").await;
    let agent = arrestor.acme("runaway");
    let run_away = async |refusals: usize| {
        for _ in 0..4 + refusals {
            agent.call("lookup").await;
        }
    };
    run_away(1000).await;
    // A gateway that stops records its counts at once.
    arrestor.gateways[0].process.end(Signal::TERM);
    until("every refusal", async || {
        admin.items(LOG, 1).await[0]["repeats"] == 999
    })
    .await;
    assert_has(
        &receiver.notices(1).await.into(),
        json!([{ "type": "AGENT_LOOP_DETECTED" }]),
    );

    arrestor.gateways[0].restart().await;
    admin.act("sessions/runaway/revive?wait=true").await.ok();
    run_away(1).await;
    receiver.notices(2).await;
}

#[tokio::test]
async fn slack_pagerduty_and_splunk_take_every_event_and_an_agents_text_stays_text() {
    let arrestor = Deployment::with(Setup::settings(
        json!({ "approval.required-servers": "crm" }),
    ))
    .await;
    let (admin, record) = (&arrestor.admin, arrestor.path("vendors.jsonl"));
    let flags = [
        "--record",
        record.to_str().unwrap(),
        "--token",
        VENDOR_TOKEN,
    ];
    let vendors = Fixture::python("python", "webhook_vendors.py", &flags).await;
    let url = |path| vendors.at(path);
    let webhooks = json!([
        { "id": "slack", "format": "slack", "events": "*", "url": url("/slack") },
        { "id": "pager", "format": "pagerduty", "events": "*", "url": url("/v2/enqueue"), "token": VENDOR_TOKEN },
        { "id": "siem", "format": "splunk", "events": "*", "url": url("/services/collector/event"), "token": VENDOR_TOKEN },
    ]);
    admin
        .post(
            "config/import",
            json!({ "workspaces": [{ "id": "acme", "webhooks": webhooks }] }),
        )
        .await
        .ok();
    let received = |vendor: &str, words: &str| -> Vec<Value> {
        let lines = fs::read_to_string(&record).unwrap_or_default();
        let lines = lines
            .lines()
            .filter(|line| line.contains(words))
            .filter_map(|line| serde_json::from_str(line).ok());
        lines
            .filter(|line: &Value| line["vendor"] == vendor)
            .collect()
    };

    let hostile = "<!channel> <https://evil.example|*click*> @here";
    let held = arrestor
        .acme(hostile)
        .begin(&format!("{hostile}{}", "x".repeat(200)), json!({}));
    let id = admin.pending().await;
    until("the page", async || {
        !received("pagerduty", "/links/").is_empty()
    })
    .await;
    admin
        .post(
            &format!("approvals/{id}/resolve?action=deny"),
            json!({ "reason": hostile }),
        )
        .await
        .ok();
    held.await.unwrap();
    arrestor
        .configure(json!({ "approval.required-servers": "" }))
        .await;
    let busy = Vec::from_iter((0..20).map(|number| arrestor.acme(&number.to_string())));
    futures_util::future::join_all(busy.iter().map(|agent| agent.call("lookup"))).await;
    admin.events("MCP_TOOL_RESULT", 20).await;
    for webhook in ["slack", "pager", "siem"] {
        let log = format!("workspaces/acme/webhooks/{webhook}/deliveries");
        until("an empty outbox", async || {
            admin.get(&format!("{log}?status=pending")).await.ok()["items"] == json!([])
        })
        .await;
        admin.items(&format!("{log}?status=failed"), 0).await;
    }

    let live = Vec::from_iter(
        received("slack", "")
            .into_iter()
            .flat_map(|line| line["live"].as_array().unwrap().clone()),
    );
    let own_link = format!("<{}/links/", arrestor.flightdeck.url);
    assert!(
        live.len() == 2
            && live
                .iter()
                .all(|link| link.as_str().unwrap().starts_with(&own_link)),
        "{live:?}"
    );
    assert!(
        !received("slack", "<!channel>").is_empty()
            && received("pagerduty", "https://evil").is_empty()
    );
    let incident = received("pagerduty", "/links/").remove(0)["body"]["dedup_key"].take();
    assert_eq!(
        received("pagerduty", r#""resolve""#)[0]["body"]["dedup_key"],
        incident
    );
    assert!(
        received("splunk", "")
            .iter()
            .any(|batch| batch["body"].as_array().unwrap().len() > 1)
    );
    assert!(received("splunk", "/links/").is_empty());

    let mistyped = json!({ "format": "pagerduty", "events": "*", "token": "f".repeat(32) });
    admin
        .put("workspaces/acme/webhooks/pager", mistyped)
        .await
        .ok();
    let test = admin.act("workspaces/acme/webhooks/pager/test").await.ok();
    assert_says(test["lastError"].as_str().unwrap(), "Invalid routing key");
}

#[tokio::test]
async fn a_checkpoint_that_left_by_webhook_shows_a_cut_tail() {
    let arrestor = Deployment::start().await;
    arrestor
        .export("earlier.jsonl", &["--workspace", "acme"])
        .await;
    let receiver = Receiver::subscribe(&arrestor.admin, "ops", "AUDIT_CHECKPOINT").await;
    fs::write(
        arrestor.path("held.json"),
        receiver.notices(1).await[0].to_string(),
    )
    .unwrap();
    arrestor
        .export("later.jsonl", &["--workspace", "acme"])
        .await;

    let verify = async |export| {
        run(&mut arrestor.cli(&["audit", "verify", export, "--checkpoint", "held.json"])).await
    };
    assert_says(
        &verify("later.jsonl").await.success(),
        "held checkpoints: 1",
    );
    assert_eq!(verify("earlier.jsonl").await.code, Some(1));
}

#[tokio::test]
async fn a_webhook_that_cannot_work_is_refused_by_its_cause() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    for (member, value, words) in [
        ("events", "MCP_APROVAL_*", "matches no event"),
        ("secret", "hunter2", "whsec_"),
        ("format", "discord", "slack"),
        ("url", "ftp://127.0.0.1/", "http"),
        ("token", "abc", "no `token`"),
    ] {
        let mut webhook = json!({ "id": "ops", "url": arrestor.upstream.url, "secret": Receiver::SECRET, "events": "*" });
        webhook[member] = value.into();
        arrestor
            .admin
            .post("workspaces/acme/webhooks", webhook)
            .await
            .fails(400, words);
    }
    arrestor.admin.items("workspaces/acme/webhooks", 0).await;
}
