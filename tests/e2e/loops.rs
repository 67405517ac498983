//! Loop detection, its settings, and auto-kill.

use crate::harness::*;

const LOOP: &str = "mcp_agent_loop_detected";

#[tokio::test]
async fn the_fifth_call_in_a_row_is_refused_and_on_record() {
    let arrestor = Deployment::start().await;
    let agent = arrestor.acme("triage");
    for _ in 0..4 {
        agent.call("lookup_invoice").await.ok();
    }
    let fifth = agent.call("lookup_invoice").await;
    let (message, trace_id) = (
        "Tool 'crm::lookup_invoice' called 5 times consecutively",
        fifth.headers["x-trace-id"].to_str().unwrap(),
    );
    assert_has(
        fifth.refused(429, LOOP),
        json!({ "message": message, "type": "mcp_error", "trace_id": trace_id }),
    );
    assert_eq!(fifth.headers["x-should-retry"], "false");
    assert_eq!(arrestor.upstream.count(), 4);

    let data = json!({ "loopType": "repetition", "serverId": "crm", "toolName": "lookup_invoice", "reason": message });
    let event = arrestor.admin.event("AGENT_LOOP_DETECTED").await;
    assert_has(
        &event,
        json!({ "sessionId": "triage", "traceId": trace_id, "data": data }),
    );
    let detections = r#"mcp_agent_loop_detected_total{loop_type="repetition"}"#;
    assert_eq!(metric(&arrestor.gateways[0].url, detections).await, 1);

    // Both routes share the history, and nobody else does.
    let native = agent.call_natively("lookup_invoice").await.ok();
    assert_has(
        &native,
        json!({ "id": 7, "error": { "code": -31004, "data": { "code": LOOP, "http_status": 429 } } }),
    );
    arrestor.acme("other").call("lookup_invoice").await.ok();
    arrestor.gateways[0]
        .agent(GLOBEX_KEY, "triage")
        .call("lookup_invoice")
        .await
        .ok();
    agent.call("search").await.ok();
}

#[tokio::test]
async fn a_cycle_is_refused_as_its_third_round_ends_and_a_rate_says_when_to_retry() {
    let arrestor = Deployment::start().await;
    let cycling = arrestor.acme("cycling");
    for tool in ["read", "write", "read", "write", "read"] {
        cycling.call(tool).await.ok();
    }
    assert_eq!(
        cycling.call("write").await.refused(429, LOOP)["loop_type"],
        "cycle"
    );

    let hasty = arrestor.acme("hasty");
    for number in 0..60 {
        hasty.call(&format!("tool_{number}")).await.ok();
    }
    let refused = hasty.call("one_more").await;
    assert_eq!(refused.refused(429, LOOP)["loop_type"], "rate");
    assert!(
        (1..=60).contains(
            &refused.headers["retry-after"]
                .to_str()
                .unwrap()
                .parse()
                .unwrap()
        )
    );
    assert!(!refused.headers.contains_key("x-should-retry"));
}

/// How many calls in a row a new session gets through, up to 10.
async fn allowance(gateway: &Server, key: &str) -> usize {
    let agent = gateway.agent(key, &uuid::Uuid::new_v4().to_string());
    let mut admitted = 0;
    while admitted < 10 && agent.call("lookup").await.status == 200 {
        admitted += 1;
    }
    admitted
}

#[tokio::test]
async fn workspace_settings_override_the_install_wide_file_which_is_followed_live() {
    let config = "dvara:\n  mcp-gateway:\n    agentic:\n      loop-detection:\n        repetition-threshold: 3\n";
    let settings = json!({ "agentic.loop-detection.repetition-threshold": "7" });
    let arrestor = Deployment::with(Setup {
        config,
        settings,
        gateways: 1,
    })
    .await;
    let gateway = &arrestor.gateways[0];
    assert_eq!(
        (
            allowance(gateway, ACME_KEY).await,
            allowance(gateway, GLOBEX_KEY).await
        ),
        (6, 2)
    );

    arrestor
        .admin
        .put(
            "workspaces/acme/settings",
            json!({ "agentic.loop-detection.enabled": "FALSE" }),
        )
        .await
        .ok();
    assert_eq!(allowance(gateway, ACME_KEY).await, 10);

    std::fs::write(
        arrestor.path("config.yaml"),
        "gateway.agentic.loop-detection.repetition-treshold: 9",
    )
    .unwrap();
    arrestor
        .flightdeck
        .process
        .await_log("`gateway.agentic.loop-detection.repetition-threshold`")
        .await;
    std::fs::write(arrestor.path("config.yaml"), "\u{feff}\r\n").unwrap();
    arrestor.flightdeck.process.await_log("is empty").await;
    assert_eq!(allowance(gateway, GLOBEX_KEY).await, 2);

    std::fs::write(
        arrestor.path("config.yaml"),
        "gateway.agentic.loop-detection.repetition-threshold: 4",
    )
    .unwrap();
    until("the new threshold", async || {
        allowance(gateway, GLOBEX_KEY).await == 3
    })
    .await;
    arrestor.admin.events("INSTALL_SETTINGS_CHANGED", 2).await;
}

fn auto_killing() -> Setup {
    let settings =
        json!({ "agentic.loop-detection": { "auto-kill": true, "repetition-threshold": 2 } });
    Setup {
        gateways: 2,
        ..Setup::settings(settings)
    }
}

async fn run_into_a_loop(agent: &Agent) {
    agent.call("lookup").await.ok();
    agent.call("lookup").await.refused(429, LOOP);
    agent.call("other").await.refused(403, "mcp_session_killed");
}

#[tokio::test]
async fn an_auto_kill_reaches_other_gateways_and_a_revival_clears_it_with_the_history() {
    let arrestor = Deployment::with(auto_killing()).await;
    run_into_a_loop(&arrestor.acme("runaway")).await;
    let event = arrestor.admin.event("AGENT_SESSION_KILLED").await;
    assert_has(
        &event,
        json!({ "actor": "gateway:g1", "data": { "scope": "all_planes", "source": "auto" } }),
    );
    let elsewhere = arrestor.gateways[1].acme("runaway");
    until("the kill on g2", async || {
        elsewhere
            .call(&uuid::Uuid::new_v4().to_string())
            .await
            .status
            == 403
    })
    .await;
    let enforced = r#"dvara_session_kill_enforced_total{plane="mcp",source="auto"}"#;
    assert_eq!(metric(&arrestor.gateways[1].url, enforced).await, 1);

    let revived = arrestor
        .admin
        .act("sessions/runaway/revive?wait=true")
        .await
        .ok();
    assert_has(
        &revived,
        json!({ "active": true, "kill": null, "confirmed": ["g1", "g2"] }),
    );
    elsewhere.call("other").await.ok();
    run_into_a_loop(&arrestor.acme("runaway")).await;
    arrestor.admin.events("AGENT_SESSION_KILLED", 2).await;
}

#[tokio::test]
async fn an_auto_kill_outlasts_an_outage_and_a_restart_but_cannot_undo_a_revival() {
    let mut arrestor = Deployment::with(auto_killing()).await;
    arrestor.flightdeck.process.kill();
    run_into_a_loop(&arrestor.acme("kept")).await;
    run_into_a_loop(&arrestor.acme("revived")).await;
    arrestor.gateways[0].process.kill();

    arrestor.flightdeck.restart().await;
    arrestor
        .admin
        .act("sessions/revived/revive?workspace_id=acme")
        .await
        .ok();
    arrestor.gateways[0].restart().await;
    arrestor
        .acme("kept")
        .call("other")
        .await
        .refused(403, "mcp_session_killed");
    assert_eq!(
        arrestor.admin.event("AGENT_SESSION_KILLED").await["sessionId"],
        "kept"
    );
    until("the revival", async || {
        arrestor.acme("revived").call("other").await.status == 200
    })
    .await;
    assert_eq!(
        arrestor.admin.get("sessions/revived").await.ok()["active"],
        true
    );
}

#[tokio::test]
async fn matching_by_progress_lets_work_through_and_stops_what_repeats() {
    let arrestor = Deployment::with(Setup::settings(
        json!({ "agentic.loop-detection.match": "progress" }),
    ))
    .await;
    let call = async |session: &str, tool: &str, arguments: Value| {
        arrestor
            .acme(session)
            .begin(tool, arguments)
            .await
            .unwrap()
            .status
    };
    for number in 0..20 {
        assert_eq!(
            call("paging", "lookup_invoice", json!({ "page": number })).await,
            200
        );
        assert_eq!(call("polling", "job_status", json!({})).await, 200);
        assert_eq!(
            call("spamming", "send_message", json!({})).await,
            if number < 4 { 200 } else { 429 }
        );
        assert_eq!(
            call("failing", "fail", json!({})).await,
            if number < 2 { 200 } else { 429 }
        );
        for tool in ["search", "move", "edit"] {
            assert_eq!(call("editing", tool, json!({ "file": number })).await, 200);
        }
    }
}

#[tokio::test]
async fn observing_records_a_loop_and_refuses_nothing() {
    let settings = json!({ "agentic.loop-detection": { "mode": "observe", "auto-kill": true } });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    for _ in 0..5 {
        arrestor.acme("run").call("lookup").await.ok();
    }
    arrestor.acme("run").call("search").await.ok();
    assert_eq!(
        arrestor.admin.event("AGENT_LOOP_DETECTED").await["data"]["observed"],
        true
    );
}
