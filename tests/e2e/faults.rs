//! The audit trail through crashes and floods.

use std::collections::HashMap;

use arrestor_rules::json::canonical_digest;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::harness::*;

const MAX_CALLS_PER_AGENT: usize = 20_000;

/// Eight agents whose every call has arguments of its own.
struct Load {
    stop: CancellationToken,
    agents: JoinSet<()>,
}

impl Load {
    fn start(gateway: &Server) -> Self {
        let mut load = Self {
            stop: CancellationToken::new(),
            agents: JoinSet::new(),
        };
        for number in 0..8 {
            let (url, stop) = (gateway.url.clone(), load.stop.clone());
            load.agents.spawn(async move {
                for call in (0..MAX_CALLS_PER_AGENT).take_while(|_| !stop.is_cancelled()) {
                    let agent = Agent::new(&url, ACME_KEY, &format!("run-{number}-{}", call / 4));
                    let request =
                        agent.tool_request("lookup", json!({ "agent": number, "call": call }));
                    if let Ok(reply) = Reply::try_to(request).await {
                        reply.ok();
                    } else {
                        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                    }
                }
            });
        }
        load
    }

    async fn stop(self) {
        self.stop.cancel();
        self.agents.join_all().await;
    }
}

async fn more_calls(upstream: &Upstream) {
    let target = upstream.count() + 150;
    until("more calls", async || upstream.count() >= target).await;
}

/// Every call that the upstream saw has one intent, and every intent has one result.
async fn assert_accounted_for(arrestor: &mut Deployment) -> Vec<Value> {
    // A clean stop ships the whole spool, once Flightdeck is reachable again.
    arrestor.acme("last").call("lookup").await.ok();
    arrestor
        .admin
        .items("mcp/tool-calls?session_id=last", 1)
        .await;
    arrestor.gateways[0].process.signal(Signal::TERM);
    assert!(arrestor.gateways[0].process.exit().await.success());

    let events = arrestor.verified_events().await;
    let tally = |kind: &str, field: &str| {
        let mut counts = HashMap::<String, usize>::new();
        for event in events.iter().filter(|event| event["type"] == kind) {
            *counts
                .entry(event["data"][field].as_str().unwrap().into())
                .or_default() += 1;
        }
        counts
    };
    let intents = tally("MCP_TOOL_INTENT", "argumentsDigest");
    for call in arrestor.upstream.calls() {
        let arguments = call.params["arguments"].to_string();
        assert_eq!(
            intents.get(&canonical_digest(&arguments).unwrap().to_string()),
            Some(&1),
            "{arguments}"
        );
    }
    assert_eq!(
        tally("MCP_TOOL_INTENT", "callId"),
        tally("MCP_TOOL_RESULT", "callId")
    );
    assert!(
        events
            .iter()
            .all(|event| event["workspaceId"] != "_platform"),
        "a gap or an unreadable record"
    );
    events
}

#[tokio::test]
async fn every_call_is_on_record_once_after_a_gateway_is_killed_under_load() {
    let mut arrestor = Deployment::start().await;
    let cut_short = arrestor
        .acme("stuck")
        .begin("wait", json!({ "stuck": true }));
    until("the stuck call", async || arrestor.upstream.count() == 1).await;
    cut_short.abort();
    let load = Load::start(&arrestor.gateways[0]);
    for _ in 0..3 {
        more_calls(&arrestor.upstream).await;
        arrestor.gateways[0].restart().await;
    }
    load.stop().await;
    let events = assert_accounted_for(&mut arrestor).await;
    let stuck = events
        .iter()
        .find(|event| event["sessionId"] == "stuck" && event["type"] == "MCP_TOOL_RESULT");
    assert_eq!(stuck.unwrap()["data"]["outcome"], "unknown");
}

fn spooled(arrestor: &Deployment) -> String {
    let files = arrestor.path("g1/spool").read_dir().unwrap();
    // A file of an earlier run may be shipped and deleted meanwhile.
    files
        .filter_map(|file| std::fs::read_to_string(file.unwrap().path()).ok())
        .collect()
}

#[tokio::test]
async fn an_intent_is_written_before_its_call_is_sent_and_a_result_before_it_is_answered() {
    let mut arrestor = Deployment::start().await;
    let streaming = json!({ "id": "streaming", "url": arrestor.upstream.variant("streaming") });
    arrestor.import(json!({ "mcp-servers": [streaming] })).await;
    // The shipper writes what is staged too, unless it is waiting for Flightdeck.
    arrestor.flightdeck.process.signal(Signal::STOP);
    let written = |kind: &str| spooled(&arrestor).matches(kind).count();

    for round in 1..=3 {
        arrestor
            .acme("run")
            .call(&format!("lookup_{round}"))
            .await
            .ok();
        assert_eq!(written("MCP_TOOL_RESULT"), 2 * round - 1);
        // Unread, this answer is too large to leave the gateway whole.
        let screenshot = json!({ "name": "screenshot", "arguments": {} });
        let _unread = arrestor.gateways[0]
            .rpc("/mcp/streaming")
            .begin("tools/call", screenshot)
            .await;
        assert_eq!(written("MCP_TOOL_RESULT"), 2 * round);
    }
    let stuck = arrestor.acme("run").begin("wait", json!({}));
    until("the stuck call", async || arrestor.upstream.count() == 7).await;
    assert_eq!(written("MCP_TOOL_INTENT"), 7);
    stuck.abort();
}

#[tokio::test]
async fn a_call_whose_intent_the_disk_refuses_is_not_sent() {
    let mut arrestor = Deployment::start().await;
    arrestor.gateways[0]
        .process
        .restart_ignoring_file_size_signal();
    arrestor.gateways[0].await_status("/readyz", 200).await;
    // The limit applies to the log too, so the spool must be the larger.
    for number in 0..20 {
        let request = arrestor
            .acme(&format!("run-{number}"))
            .tool_request("lookup", json!({ "n": number }));
        Reply::to(request).await.ok();
    }
    arrestor.gateways[0]
        .process
        .limit_file_size(Some(spooled(&arrestor).len() as u64));
    for session in ["first", "second"] {
        let request = arrestor
            .acme(session)
            .tool_request("lookup", json!({ "refused": true }));
        Reply::to(request)
            .await
            .refused(503, "mcp_audit_unavailable");
    }
    assert_eq!(arrestor.upstream.count(), 20);

    arrestor.gateways[0].process.limit_file_size(None);
    let events = assert_accounted_for(&mut arrestor).await;
    let first = events
        .iter()
        .find(|it| it["sessionId"] == "first" && it["type"] == "MCP_TOOL_RESULT");
    assert_eq!(first.unwrap()["data"]["outcome"], "not_sent");
}

#[tokio::test]
async fn every_call_is_on_record_once_after_flightdeck_is_killed_under_load() {
    let mut arrestor = Deployment::start().await;
    let load = Load::start(&arrestor.gateways[0]);
    for _ in 0..3 {
        let url = &arrestor.flightdeck.url;
        until("shipping", async || {
            metric(url, "arrestor_audit_events_stored_total").await > 0
        })
        .await;
        arrestor.flightdeck.process.kill();
        more_calls(&arrestor.upstream).await;
        arrestor.flightdeck.restart().await;
    }
    load.stop().await;
    assert_accounted_for(&mut arrestor).await;
}

#[tokio::test]
async fn every_call_is_on_record_once_after_postgres_crashes_under_load() {
    let mut arrestor = Deployment::start().await;
    let load = Load::start(&arrestor.gateways[0]);
    for _ in 0..2 {
        let stored = async || {
            metric(
                &arrestor.flightdeck.url,
                "arrestor_audit_events_stored_total",
            )
            .await
        };
        let before = stored().await;
        until("shipping", async || stored().await > before).await;
        arrestor.postgres.crash();
        more_calls(&arrestor.upstream).await;
        arrestor.postgres.restart().await;
    }
    load.stop().await;
    assert_accounted_for(&mut arrestor).await;
}

#[tokio::test]
async fn the_calls_of_a_gateway_that_never_returns_end_as_unknown() {
    let mut arrestor = Deployment::start().await;
    let stuck = arrestor.acme("stuck").begin("wait", json!({}));
    arrestor.admin.event("MCP_TOOL_INTENT").await;
    stuck.abort();
    arrestor.gateways[0].process.kill();
    arrestor.flightdeck.process.kill();
    let an_hour_passes = "UPDATE shipments SET shipped_at = shipped_at - interval '1 hour';
        UPDATE gateways SET live_until = live_until - interval '1 hour'";
    arrestor.postgres.execute(an_hour_passes).await;
    arrestor.flightdeck.restart().await;
    assert_eq!(
        arrestor.admin.event("MCP_TOOL_RESULT").await["data"]["outcome"],
        "unknown"
    );
}

async fn with_small_spool() -> Deployment {
    let mut arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let gateway = arrestor.spawn_gateway("small", &[("ARRESTOR_SPOOL_SIZE", "64KiB")]);
    gateway.await_status("/readyz", 200).await;
    arrestor.gateways.push(gateway);
    arrestor
}

#[tokio::test]
async fn an_agent_hammering_refusals_in_an_outage_stops_no_other_workspace() {
    // Recorded one by one, these refusals would fill the spool several times over.
    const REFUSALS: u64 = 1000;
    let mut arrestor = with_small_spool().await;
    arrestor.admin.kill("runaway").await;
    arrestor.flightdeck.process.kill();
    for _ in 0..REFUSALS {
        arrestor
            .acme("runaway")
            .call("lookup")
            .await
            .refused(403, "mcp_session_killed");
    }
    arrestor.gateways[0]
        .agent(GLOBEX_KEY, "bystander")
        .call("search")
        .await
        .ok();

    arrestor.flightdeck.restart().await;
    arrestor.admin.event("MCP_TOOL_RESULT").await;
    arrestor.gateways[0].process.signal(Signal::TERM);
    arrestor.gateways[0].process.exit().await;
    arrestor.admin.event("SESSION_KILL_ENFORCED").await;
    assert_eq!(
        arrestor.admin.get("sessions/runaway").await.ok()["refusedCount"],
        REFUSALS
    );
}

/// Calls until one is refused, and checks that this one alone was not sent.
async fn first_refusal(arrestor: &Deployment) -> Reply {
    for number in 0..1000 {
        let request = arrestor
            .acme(&format!("run-{number}"))
            .tool_request("lookup", json!({ "number": number }));
        let reply = Reply::to(request).await;
        if reply.status != 200 {
            assert_eq!(arrestor.upstream.count(), number);
            return reply;
        }
    }
    panic!("no call was refused")
}

#[tokio::test]
async fn a_full_spool_refuses_new_calls_and_drops_nothing() {
    let mut arrestor = with_small_spool().await;
    arrestor.flightdeck.process.kill();
    first_refusal(&arrestor)
        .await
        .refused(503, "mcp_audit_spool_full");

    arrestor.flightdeck.restart().await;
    arrestor
        .admin
        .events("MCP_TOOL_RESULT", arrestor.upstream.count())
        .await;
    assert_accounted_for(&mut arrestor).await;
}

#[tokio::test]
async fn a_spool_that_cannot_start_its_next_file_refuses_new_calls_until_it_can() {
    let mut arrestor = with_small_spool().await;
    let (spool, elsewhere) = (arrestor.path("small/spool"), arrestor.path("elsewhere"));
    std::fs::rename(&spool, &elsewhere).unwrap();
    first_refusal(&arrestor)
        .await
        .refused(503, "mcp_audit_unavailable");

    std::fs::rename(&elsewhere, &spool).unwrap();
    assert_accounted_for(&mut arrestor).await;
}
