//! No verdict depends on one gateway's wall clock.

use arrestor_rules::Time;
use chrono::{TimeDelta, Utc};

use crate::harness::*;

const TEN_MINUTES: i64 = 600;

async fn on_clock(clock: &MachineClock, setup: Setup) -> Deployment {
    let mut arrestor = Deployment::with(Setup {
        gateways: 0,
        ..setup
    })
    .await;
    let gateway = arrestor.spawn_gateway("skewed", &clock.variables());
    gateway.await_status("/readyz", 200).await;
    arrestor.gateways.push(gateway);
    arrestor
}

async fn kill_for(arrestor: &Deployment, session: &str, seconds: u32) {
    let route = format!("sessions/{session}/kill?workspace_id=acme&wait=true");
    let killed = arrestor
        .admin
        .post(&route, json!({ "ttlSeconds": seconds }))
        .await
        .ok();
    assert_eq!(killed["confirmed"], json!(["skewed"]));
}

#[tokio::test]
async fn a_fast_clock_ends_no_kill_early_and_shows_in_the_fleet() {
    let clock = MachineClock::ahead_by(TEN_MINUTES);
    let mut arrestor = on_clock(&clock, Setup::default()).await;
    kill_for(&arrestor, "doomed", 300).await;
    arrestor
        .acme("doomed")
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed");

    let skew_ms = arrestor.admin.items("fleet", 1).await[0]["clockSkewMs"]
        .as_i64()
        .unwrap();
    assert!((skew_ms / 1000 - TEN_MINUTES).abs() < 30, "{skew_ms}");
    assert_says(
        &run(&mut arrestor.cli(&["fleet"])).await.success(),
        "On skewed: the machine's clock is off by +",
    );
    let scrape = Reply::to(client().get(format!("{}/metrics", arrestor.gateways[0].url)))
        .await
        .text;
    assert!(
        scrape.contains("arrestor_clock_skew_seconds 60")
            || scrape.contains("arrestor_clock_skew_seconds 59")
    );

    // Nor does one that has jumped while no gateway ran, with nobody there to tell the time.
    arrestor.flightdeck.process.kill();
    arrestor.gateways[0].process.kill();
    clock.set(100 * TEN_MINUTES);
    arrestor.gateways[0].restart().await;
    arrestor
        .acme("doomed")
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed");
}

#[tokio::test]
async fn keys_rules_and_records_go_by_the_databases_clock() {
    let in_minutes = |minutes| (Utc::now() + TimeDelta::minutes(minutes)).to_rfc3339();
    for seconds_ahead in [TEN_MINUTES, -TEN_MINUTES] {
        let clock = MachineClock::ahead_by(seconds_ahead);
        let arrestor = on_clock(&clock, Setup::default()).await;
        let key = |name: &str, minutes| json!({ "name": name, "secret": format!("{ACME_KEY}-{name}"), "expires-at": in_minutes(minutes) });
        let outside = format!(
            "now < timestamp('{}') || now > timestamp('{}')",
            in_minutes(-5),
            in_minutes(5)
        );
        let rule = json!({ "id": "hours", "when": outside, "action": "deny" });
        arrestor
            .import(json!({ "keys": [key("valid", 5), key("expired", -5)], "policies": [rule] }))
            .await;

        let agent = |name: &str| arrestor.gateways[0].agent(&format!("{ACME_KEY}-{name}"), "run");
        agent("valid").call("lookup").await.ok();
        agent("expired")
            .call("lookup")
            .await
            .refused(401, "invalid_api_key");
        let intent = arrestor.admin.event("MCP_TOOL_INTENT").await;
        let recorded: Time = intent["timestamp"].as_str().unwrap().parse().unwrap();
        assert!(
            (Utc::now() - recorded).abs() < TimeDelta::minutes(5),
            "{recorded}"
        );

        kill_for(&arrestor, "brief", 1).await;
        until("the kill to end", async || {
            arrestor.acme("brief").call("lookup").await.status == 200
        })
        .await;
    }
}

#[tokio::test]
async fn a_fast_clock_drops_no_other_gateways_reservation_or_history() {
    // A call reserves a little over a cent.
    let settings =
        json!({ "budget.daily-usd": "0.015", "agentic.loop-detection.max-calls-per-minute": 2 });
    let mut arrestor = pods::plain_cluster(Setup {
        settings,
        ..pods::patient()
    })
    .await;
    let provider = arrestor.add_provider().await;
    let clock = MachineClock::ahead_by(TEN_MINUTES);
    let fast = &mut arrestor.gateways[2];
    fast.process.command.envs(clock.variables());
    fast.process.end(Signal::TERM);
    fast.restart().await;
    arrestor.admin.kill("barrier").await;
    let [right, _, fast] = &arrestor.gateways[..] else {
        unreachable!()
    };

    let running = tokio::spawn(Reply::to(
        right
            .acme("a")
            .model_request("chat/completions", json!({ "test": { "gate": true } })),
    ));
    until("the first call", async || {
        provider.requests().await.len() == 1
    })
    .await;
    fast.acme("b")
        .chat(json!({}))
        .await
        .refused(402, "budget_exceeded");
    provider.release().await;
    running.await.unwrap().ok();

    right.acme("hasty").call("first").await.ok();
    right.acme("hasty").call("second").await.ok();
    fast.acme("hasty")
        .call("third")
        .await
        .refused(429, "mcp_agent_loop_detected");
}
