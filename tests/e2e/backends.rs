//! The same behaviour from one gateway's own state, from Raft and from Redis.

use futures_util::future::join_all;

use crate::harness::pods::{await_redis, on_redis};
use crate::harness::*;

fn spread(arrestor: &Deployment, session: &str, count: usize) -> Vec<Agent> {
    arrestor
        .gateways
        .iter()
        .cycle()
        .take(count)
        .map(|pod| pod.acme(session))
        .collect()
}

/// How many of these calls get through, one after another.
async fn admitted(arrestor: &Deployment, session: &str, tools: &[&str]) -> usize {
    let mut count = 0;
    for (agent, tool) in spread(arrestor, session, tools.len()).iter().zip(tools) {
        let reply = agent.call(tool).await;
        assert!(
            matches!(reply.status, 200 | 402 | 403 | 429),
            "{}",
            reply.text
        );
        count += usize::from(reply.status == 200);
    }
    count
}

async fn behaves(mut arrestor: Deployment) {
    let names = Vec::from_iter((0..70).map(|number| format!("tool_{number}")));
    let distinct = Vec::from_iter(names.iter().map(String::as_str));
    assert_eq!(admitted(&arrestor, "repeating", &["a"; 40]).await, 4);
    assert_eq!(
        admitted(&arrestor, "cycling", &["a", "b"].repeat(3)).await,
        5
    );
    assert_eq!(admitted(&arrestor, "hasty", &distinct).await, 60);
    let burst = join_all(
        spread(&arrestor, "at-once", 60)
            .iter()
            .map(|agent| agent.call("a")),
    )
    .await;
    assert_eq!(burst.iter().filter(|reply| reply.status == 200).count(), 4);
    arrestor
        .admin
        .act("sessions/repeating/revive?workspace_id=acme&wait=true")
        .await
        .ok();
    assert_eq!(admitted(&arrestor, "repeating", &["a"; 5]).await, 4);

    arrestor
        .configure(
            json!({ "agentic.loop-detection.match": "progress", "budget.session-calls": 25 }),
        )
        .await;
    assert_eq!(admitted(&arrestor, "failing", &["fail"; 4]).await, 2);
    assert_eq!(
        admitted(&arrestor, "polling", &["job_status"; 20]).await,
        20
    );
    let agents = spread(&arrestor, "spending", 40);
    let burst = join_all(
        agents
            .iter()
            .zip(&distinct)
            .map(|(agent, tool)| agent.call(tool)),
    )
    .await;
    assert_eq!(burst.iter().filter(|reply| reply.status == 200).count(), 25);

    let _provider = arrestor.add_provider().await;
    let [first, second] = &spread(&arrestor, "noted", 2)[..] else {
        unreachable!()
    };
    Reply::to(first.model_request("messages", json!({ "test": { "toolUse": "toolu_1" } })))
        .await
        .ok();
    let joined = json!({ "name": "crm__a", "_meta": { "claudecode/toolUseId": "toolu_1" } });
    arrestor
        .gateways
        .last()
        .unwrap()
        .rpc("/mcp")
        .ask("tools/call", joined)
        .await;
    assert_eq!(
        arrestor.upstream.calls().pop().unwrap().headers["x-session-id"],
        "noted"
    );

    // With Flightdeck down, only the shared state can tell the others of a kill. Model calls never ask it.
    arrestor
        .configure(json!({ "agentic.loop-detection.auto-kill": true }))
        .await;
    arrestor.flightdeck.process.kill();
    for _ in 0..5 {
        first.call("b").await;
    }
    until("the kill", async || {
        second.chat(json!({})).await.status == 403
    })
    .await;
    for pod in &arrestor.gateways {
        assert_eq!(metric(&pod.url, pods::FALLBACKS).await, 0);
    }
}

#[tokio::test]
async fn on_one_gateway() {
    behaves(Deployment::start().await).await;
}

#[tokio::test]
async fn over_raft() {
    behaves(pods::plain_cluster(pods::patient()).await).await;
}

#[tokio::test]
async fn over_redis() {
    let (arrestor, redis) = on_redis(pods::patient()).await;
    behaves(arrestor).await;
    // 40 commands would take 2 KB, had the log not been compacted.
    let length = redis
        .ask(&["-n", "3", "STRLEN", "arrestor:3:{acme:repeating}:session"])
        .await;
    assert!(
        (1..1000).contains(&length.trim().parse().unwrap()),
        "{length}"
    );
}

#[tokio::test]
async fn a_redis_that_is_flushed_frozen_or_restarted_fails_no_call() {
    let config = "gateway.agentic.loop-detection.cluster-timeout: 1s";
    let (arrestor, mut redis) = on_redis(Setup {
        config,
        ..Setup::default()
    })
    .await;
    assert_eq!(admitted(&arrestor, "flushed", &["a"; 3]).await, 3);
    redis.ask(&["FLUSHALL"]).await;
    redis.ask(&["SCRIPT", "FLUSH"]).await;
    assert_eq!(admitted(&arrestor, "flushed", &["a"; 5]).await, 4);

    for (signal, session) in [(Signal::STOP, "frozen"), (Signal::KILL, "dead")] {
        redis.process.signal(signal);
        // Each gateway still stops a loop by itself.
        assert_eq!(admitted(&arrestor, session, &["a"; 15]).await, 12);
    }
    assert_eq!(metric(&arrestor.gateways[0].url, pods::FALLBACKS).await, 10);
    redis.process.restart();
    await_redis(&arrestor).await;
    assert_eq!(admitted(&arrestor, "restarted", &["a"; 6]).await, 4);
    assert!(!arrestor.gateways[0].process.log().contains("hunter2"));
}

#[tokio::test]
async fn an_outage_releases_no_call_that_this_gateway_held_even_if_the_shared_state_is_lost() {
    let settings =
        json!({ "approval.required-tools": "refund*", "approval.default-action": "approve" });
    let (mut arrestor, redis) = on_redis(Setup {
        settings,
        ..pods::patient()
    })
    .await;
    let held = arrestor.acme("run").begin("refund", json!({}));
    arrestor.admin.pending().await;
    held.abort();
    redis.ask(&["FLUSHALL"]).await;
    arrestor.flightdeck.process.kill();
    arrestor
        .acme("run")
        .call("refund")
        .await
        .refused(403, "mcp_approval_unavailable");
    arrestor.acme("run").call("refund_another").await.ok();
}

#[tokio::test]
async fn a_redis_user_who_lacks_a_permission_shows_as_unhealthy_with_the_cause() {
    let (arrestor, redis) = on_redis(pods::patient()).await;
    let gateway = &arrestor.gateways[0];
    for (denied, cause) in [
        ("-@scripting", "'evalsha'"),
        ("-append", "'append'"),
        ("-del", "'del'"),
        ("-publish", "'publish'"),
    ] {
        redis.ask(&["ACL", "SETUSER", "default", denied]).await;
        redis.ask(&["CLIENT", "KILL", "TYPE", "normal"]).await;
        gateway.process.await_log(cause).await;
        assert_eq!(
            metric(&gateway.url, "arrestor_cluster_healthy").await,
            0,
            "{denied}"
        );
        gateway.acme(denied).call("lookup").await.ok();

        redis.ask(&["ACL", "SETUSER", "default", "+@all"]).await;
        await_redis(&arrestor).await;
    }
    // A permission that is taken away from a connection that stays open.
    redis
        .ask(&["ACL", "SETUSER", "default", "-@scripting"])
        .await;
    until("the probe", async || {
        metric(&gateway.url, "arrestor_cluster_healthy").await == 0
    })
    .await;
}

#[tokio::test]
async fn a_redis_that_passes_its_probes_but_fails_calls_shows_as_unhealthy() {
    let (arrestor, redis) = on_redis(pods::patient()).await;
    let gateway = &arrestor.gateways[0];
    redis
        .ask(&[
            "ACL",
            "SETUSER",
            "default",
            "resetkeys",
            "~arrestor:1:probe",
        ])
        .await;
    gateway.acme("run").call("lookup").await.ok();
    // A probe logs this once it has passed.
    gateway
        .process
        .await_log("cannot share a call's state through Redis")
        .await;
    assert_eq!(metric(&gateway.url, "arrestor_cluster_healthy").await, 0);

    redis.ask(&["ACL", "SETUSER", "default", "allkeys"]).await;
    gateway.acme("run").call("lookup").await.ok();
    await_redis(&arrestor).await;
}

#[tokio::test]
async fn a_redis_that_is_too_slow_for_calls_is_logged() {
    let (arrestor, redis) = on_redis(Setup::default()).await;
    let gateway = &arrestor.gateways[0];
    let is_logged = async || {
        redis.ask(&["CLIENT", "PAUSE", "1000"]).await;
        gateway.acme("run").call("lookup").await;
        gateway.process.log().contains("no answer within 50ms")
    };
    until("the warning", is_logged).await;
}
