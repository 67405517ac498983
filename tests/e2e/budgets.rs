//! Caps that hold across a fleet.

use futures_util::future::{join_all, select_all};
use uuid::Uuid;

use crate::harness::*;

const EXCEEDED: &str = "budget_exceeded";

/// Asks for more than any cap, and returns what the refusal says is taken.
async fn taken(agent: &Agent) -> String {
    let refusal = agent.chat(json!({ "max_tokens": 100_000_000 })).await;
    refusal.refused(402, EXCEEDED)["message"]
        .as_str()
        .unwrap()
        .split(' ')
        .nth(3)
        .unwrap()
        .into()
}

#[tokio::test]
async fn of_eight_calls_at_once_only_the_one_that_fits_is_sent_and_no_restart_resets_spend() {
    // A call reserves a little over a cent.
    let mut arrestor = pods::plain_cluster(Setup {
        settings: json!({ "budget.daily-usd": "0.015" }),
        ..pods::patient()
    })
    .await;
    let provider = arrestor.add_provider().await;
    let agents = Vec::from_iter(
        arrestor
            .gateways
            .iter()
            .cycle()
            .take(8)
            .map(|pod| pod.acme("run")),
    );
    let mut calls = Vec::from_iter(
        agents
            .iter()
            .map(|agent| Box::pin(agent.chat(json!({ "test": { "gate": true } })))),
    );
    while calls.len() > 1 {
        let (refused, _, others) = select_all(calls).await;
        refused.refused(402, EXCEEDED);
        calls = others;
    }
    provider.release().await;
    calls.remove(0).await.ok();
    assert_eq!(provider.requests().await.len(), 1);

    let spent = format!("${CALL_USD}");
    assert_eq!(
        arrestor.admin.items("usage", 1).await[0]["costUsd"],
        CALL_USD
    );
    for agent in &agents[..3] {
        until("the counter to equal the ledger", async || {
            taken(agent).await == spent
        })
        .await;
    }
    arrestor
        .gateways
        .iter_mut()
        .for_each(|pod| pod.process.kill());
    arrestor.gateways[0].restart().await;
    assert_eq!(taken(&agents[0]).await, spent);
    agents[0].chat(json!({ "max_tokens": 500 })).await.ok();
    assert_has(
        &arrestor.admin.event("BUDGET_WARNING").await["data"],
        json!({ "budget": "budget.daily-usd", "limit": 0.015, "used": 0.0141 }),
    );
    agents[0]
        .chat(json!({ "model": "gpt-unpriced" }))
        .await
        .fails(402, "has no price");
}

#[tokio::test]
async fn a_sessions_calls_are_capped_over_all_planes_and_gateways() {
    let arrestor = pods::plain_cluster(Setup {
        settings: json!({ "budget.session-calls": 6 }),
        ..pods::patient()
    })
    .await;
    let _upstreams = tokio::join!(arrestor.add_provider(), arrestor.add_peer("python"));
    let agents = Vec::from_iter(arrestor.gateways.iter().map(|pod| pod.acme("run")));
    for replies in join_all(agents[..2].iter().map(|agent| agent.on_each_plane("hi"))).await {
        assert_eq!(replies.map(|reply| reply.status), [200; 3]);
    }
    let codes = ["mcp_budget_exceeded", EXCEEDED, "A2A_BUDGET_EXCEEDED"];
    assert_eq!(
        agents[2]
            .on_each_plane("hi")
            .await
            .each_ref()
            .map(Reply::verdict),
        codes.map(|code| (402, code))
    );
    assert_eq!(
        arrestor.admin.event("BUDGET_WARNING").await["sessionId"],
        "run"
    );
    arrestor.acme("other").call("lookup").await.ok();
}

#[tokio::test]
async fn a_dead_gateways_reservation_expires_and_a_running_calls_does_not() {
    let mut arrestor = pods::plain_cluster(Setup {
        settings: json!({ "budget.session-usd": 0.015 }),
        ..pods::patient()
    })
    .await;
    let provider = arrestor.add_provider().await;
    for (pod, session) in [(0, "running"), (1, "orphaned")] {
        let request = arrestor.gateways[pod]
            .acme(session)
            .model_request("chat/completions", json!({ "test": { "gate": true } }));
        tokio::spawn(Reply::try_to(request));
        until("the call", async || provider.requests().await.len() > pod).await;
    }
    let [running, orphaned] =
        ["running", "orphaned"].map(|session| arrestor.gateways[2].acme(session));
    let reserved = taken(&orphaned).await;
    assert_says(&reserved, "$0.010");
    arrestor.gateways[1].process.kill();
    // While a new leader is found, the gateway's own counter would say $0 of either.
    until("the lease to end", async || {
        taken(&orphaned).await == "$0" && taken(&running).await == reserved
    })
    .await;
}

#[tokio::test]
async fn a_monthly_cap_holds_while_flightdeck_is_down_and_counts_nothing_twice_after() {
    let mut arrestor =
        Deployment::with(Setup::settings(json!({ "budget.monthly-usd": 0.02 }))).await;
    let (_provider, agent) = (arrestor.add_provider().await, arrestor.acme("run"));
    agent.chat(json!({})).await.ok();
    arrestor.flightdeck.process.kill();
    agent.chat(json!({ "stream": true })).await.ok();
    agent
        .chat(json!({}))
        .await
        .fails(402, "`budget.monthly-usd` is $0.02: $0.0141 is spent");
    arrestor.flightdeck.restart().await;
    arrestor.admin.events("LLM_CALL_RESULT", 2).await;
    arrestor
        .configure(json!({ "budget.session-usd": 0.02 }))
        .await;
    until("the ledger", async || taken(&agent).await == "$0.0141").await;
    agent.chat(json!({ "max_tokens": 100 })).await.ok();
}

#[tokio::test]
async fn a_shipment_that_spans_midnight_warns_once_of_the_month() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::settings(json!({ "budget.monthly-usd": 100 }))
    })
    .await;
    let spent = |day: &str, dollars: u32| {
        let data = json!({ "plane": "llm", "outcome": "success", "usage": { "costUsd": dollars } });
        let timestamp = format!("2026-{day}T12:00:00Z");
        format!(
            "{}\n",
            json!({ "type": "LLM_CALL_RESULT", "timestamp": timestamp, "workspaceId": "acme", "data": data })
        )
    };
    let ship = arrestor.shipper();
    // Judged day by day, March would get no warning and April two.
    for (month, before, each_day) in [("03", 79, 4), ("04", 70, 6)] {
        ship(Uuid::new_v4(), 0, &spent(&format!("{month}-01"), before)).await;
        ship(
            Uuid::new_v4(),
            0,
            &["02", "03"]
                .map(|day| spent(&format!("{month}-{day}"), each_day))
                .concat(),
        )
        .await;
    }
    let warnings = arrestor.admin.events("BUDGET_WARNING", 2).await;
    assert_has(
        &warnings.into(),
        json!([{ "data": { "used": 82.0 } }, { "data": { "used": 87.0 } }]),
    );
}

#[tokio::test]
async fn a_call_that_is_approved_and_then_over_budget_names_the_approval_that_it_used() {
    let settings = json!({ "approval.required-tools": "refund", "budget.session-calls": 0 });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let held = arrestor.acme("run").begin("refund", json!({}));
    let approval_id = arrestor.admin.pending().await;
    arrestor.admin.resolve(&approval_id, "approve").await.ok();
    assert_eq!(
        held.await.unwrap().refused(402, "mcp_budget_exceeded")["approval_id"],
        approval_id
    );
}

#[tokio::test]
async fn a_cost_counts_once_whichever_call_first_hears_that_it_is_stored() {
    let settings =
        json!({ "budget.session-calls": 100, "budget.session-usd": 5, "budget.daily-usd": 5 });
    let config = "gateway.agentic.loop-detection.enabled: false";
    let arrestor = Deployment::with(Setup {
        config,
        settings,
        gateways: 1,
    })
    .await;
    let _provider = arrestor.add_provider().await;
    let agent = arrestor.acme("run");
    agent.chat(json!({})).await.ok();
    arrestor.admin.items("usage", 1).await;

    // A read of the totals waits for this lock, which shows that a tool call is the one that fetches them.
    let lock = arrestor.postgres.hold("LOCK TABLE spend").await;
    let is_reading = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%day_cost%'";
    let mut tool_call = agent.begin("lookup", json!({}));
    until("a fresh read", async || {
        if tool_call.is_finished() {
            tool_call = agent.begin("lookup", json!({}));
        }
        arrestor.postgres.number(is_reading).await > 0
    })
    .await;
    drop(lock);
    tool_call.await.unwrap().ok();
    assert_eq!(taken(&agent).await, format!("${CALL_USD}"));
}
