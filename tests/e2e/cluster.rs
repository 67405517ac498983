//! Several gateways, one verdict.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::join_all;
use tokio::sync::RwLock;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::harness::pods::*;
use crate::harness::*;

const EXACT: [u16; 5] = [200, 200, 200, 200, 429];
const MAX_SESSIONS_PER_AGENT: usize = 20_000;

async fn fallbacks(pods: &[&Server]) -> u64 {
    join_all(pods.iter().map(|pod| metric(&pod.url, pods::FALLBACKS)))
        .await
        .iter()
        .sum()
}

/// Five identical calls of a new session, spread over the pods. No call may fail.
async fn five_calls(pods: &[&Server]) -> Vec<u16> {
    let (session, mut statuses) = (Uuid::new_v4().to_string(), Vec::new());
    for pod in pods.iter().cycle().take(5) {
        let reply = pod.acme(&session).call("lookup").await;
        assert!(matches!(reply.status, 200 | 429), "{}", reply.text);
        statuses.push(reply.status);
    }
    statuses
}

async fn await_exact_verdicts(pods: &[&Server]) {
    until("exact verdicts", async || {
        let before = fallbacks(pods).await;
        five_calls(pods).await == EXACT && fallbacks(pods).await == before
    })
    .await;
}

fn all_but(pods: &[Server], absent: Option<usize>) -> Vec<&Server> {
    pods.iter()
        .enumerate()
        .filter(|(number, _)| Some(*number) != absent)
        .map(|(_, pod)| pod)
        .collect()
}

#[tokio::test]
async fn three_pods_refuse_the_same_call_as_one_would() {
    let arrestor = plain_cluster(patient()).await;
    let pods = all_but(&arrestor.gateways, None);
    assert_eq!(five_calls(&pods).await, EXACT);

    let agents: Vec<_> = pods
        .iter()
        .cycle()
        .take(40)
        .map(|pod| pod.acme("at-once"))
        .collect();
    let replies = join_all(agents.iter().map(|agent| agent.call("lookup"))).await;
    let count = |status| {
        replies
            .iter()
            .filter(|reply| reply.status == status)
            .count()
    };
    assert_eq!((count(200), count(429), fallbacks(&pods).await), (4, 36, 0));

    let table = run(&mut arrestor.cli(&["fleet"])).await.success();
    assert_eq!(
        (
            table.matches("leader").count(),
            table.matches("voter").count()
        ),
        (1, 2),
        "{table}"
    );
    let listed: Value =
        serde_json::from_str(&run(&mut arrestor.cli(&["fleet", "--json"])).await.success())
            .unwrap();
    assert_has(
        &listed["items"][2],
        json!({ "name": "g2", "listVersion": 0, "listLag": 0 }),
    );
}

/// Agents behind a load balancer, whose every session should see `EXACT`.
#[derive(Default)]
struct Traffic {
    rotation: RwLock<Vec<String>>,
    turn: AtomicUsize,
    sessions: AtomicUsize,
    miscounted: AtomicUsize,
    stop: CancellationToken,
}

impl Traffic {
    async fn run_sessions(self: Arc<Self>) {
        for _ in (0..MAX_SESSIONS_PER_AGENT).take_while(|_| !self.stop.is_cancelled()) {
            let (session, mut statuses) = (Uuid::new_v4().to_string(), Vec::new());
            for _ in 0..5 {
                let rotation = self.rotation.read().await;
                let url = &rotation[self.turn.fetch_add(1, Ordering::Relaxed) % rotation.len()];
                statuses.push(
                    Agent::new(url, ACME_KEY, &session)
                        .call("lookup")
                        .await
                        .status,
                );
            }
            assert!(
                statuses.iter().all(|status| matches!(status, 200 | 429)),
                "{statuses:?}"
            );
            self.miscounted
                .fetch_add(usize::from(statuses != EXACT), Ordering::Relaxed);
            self.sessions.fetch_add(1, Ordering::Relaxed);
        }
    }

    async fn add(&self, pods: &[Server]) {
        for pod in pods {
            pod.await_status("/readyz", 200).await;
            self.rotation.write().await.push(pod.url.clone());
        }
        let target = self.sessions.load(Ordering::Relaxed) + 10;
        until("more sessions", async || {
            self.sessions.load(Ordering::Relaxed) >= target
        })
        .await;
    }

    /// Stops these pods all at once, and returns how often they had fallen back.
    async fn retire(&self, pods: &mut [Server]) -> u64 {
        self.rotation
            .write()
            .await
            .retain(|url| pods.iter().all(|pod| pod.url != *url));
        let fallbacks = fallbacks(&Vec::from_iter(pods.iter())).await;
        pods.iter_mut()
            .for_each(|pod| pod.process.signal(Signal::TERM));
        for pod in pods {
            assert!(pod.process.exit().await.success());
        }
        fallbacks
    }
}

#[tokio::test]
async fn a_rolling_restart_and_scaling_under_load_miscount_nothing() {
    let listen = addresses(7);
    let mut arrestor = three_pods(patient(), &listen, |_| listen[..3].to_vec()).await;
    for pod in arrestor.gateways.iter().cycle().take(4) {
        pod.acme("patient").call("lookup").await.ok();
    }
    let (traffic, mut agents, mut fell_back) = (Arc::new(Traffic::default()), JoinSet::new(), 0);
    *traffic.rotation.write().await = arrestor
        .gateways
        .iter()
        .map(|pod| pod.url.clone())
        .collect();
    (0..4).for_each(|_| _ = agents.spawn(traffic.clone().run_sessions()));

    for number in 0..3 {
        fell_back += traffic
            .retire(&mut arrestor.gateways[number..=number])
            .await;
        arrestor.gateways[number].process.restart();
        traffic.add(&arrestor.gateways[number..=number]).await;
    }
    // The first three do not list the newcomers, who know one of them by a DNS name.
    let seed = [listen[0].replace("127.0.0.1", "localhost")];
    let newcomers: Vec<_> = (3..7)
        .map(|number| spawn_pod(&arrestor, number, &listen[number], &seed))
        .collect();
    arrestor.gateways.extend(newcomers);
    traffic.add(&arrestor.gateways[3..]).await;
    fell_back += traffic.retire(&mut arrestor.gateways[..6]).await;
    traffic.add(&[]).await;
    arrestor.gateways[..2]
        .iter_mut()
        .for_each(|pod| pod.process.restart());
    traffic.add(&arrestor.gateways[..2]).await;

    traffic.stop.cancel();
    agents.join_all().await;
    fell_back += fallbacks(&[0, 1, 6].map(|number| &arrestor.gateways[number])).await;
    let [sessions, miscounted] =
        [&traffic.sessions, &traffic.miscounted].map(|count| count.load(Ordering::Relaxed) as u64);
    assert!(
        miscounted <= fell_back && fell_back * 100 <= sessions * 5,
        "{miscounted} and {fell_back} of {sessions}"
    );
    // Every process that saw its first four calls has gone.
    arrestor
        .acme("patient")
        .call("lookup")
        .await
        .refused(429, "mcp_agent_loop_detected");
}

#[tokio::test]
async fn the_history_outlasts_a_leader_that_is_killed_and_one_that_is_frozen() {
    let mut arrestor = plain_cluster(patient()).await;
    for (session, signal) in [("first", Signal::KILL), ("second", Signal::STOP)] {
        let leader = await_leader(&arrestor).await;
        for _ in 0..4 {
            arrestor.gateways[leader]
                .acme(session)
                .call("lookup")
                .await
                .ok();
        }
        arrestor.gateways[leader].process.signal(signal);
        let survivors = all_but(&arrestor.gateways, Some(leader));
        await_exact_verdicts(&survivors).await;
        survivors[0]
            .acme(session)
            .call("lookup")
            .await
            .refused(429, "mcp_agent_loop_detected");

        match signal {
            Signal::STOP => arrestor.gateways[leader].process.signal(Signal::CONT),
            _ => arrestor.gateways[leader].restart().await,
        }
        await_exact_verdicts(&all_but(&arrestor.gateways, None)).await;
    }
}

#[tokio::test]
async fn a_pod_without_a_majority_judges_by_itself_and_the_cluster_forms_again() {
    let mut arrestor = plain_cluster(Setup::default()).await;
    arrestor.gateways[1..]
        .iter_mut()
        .for_each(|pod| pod.process.kill());
    let alone = [&arrestor.gateways[0]];
    assert_eq!(five_calls(&alone).await, EXACT);
    assert!(fallbacks(&alone).await > 0);
    await_exact_verdicts(&alone).await;

    arrestor.gateways[0].process.kill();
    for pod in &mut arrestor.gateways {
        pod.process.restart();
    }
    await_leader(&arrestor).await;
    await_exact_verdicts(&all_but(&arrestor.gateways, None)).await;
}

#[tokio::test]
async fn a_partition_fails_no_call_and_heals_into_one_group_with_its_kills() {
    let listen = addresses(3);
    let mut cables = Vec::new();
    for (from, to) in (0..3).flat_map(|from| (0..3).map(move |to| (from, to))) {
        cables.push((from, to, Cable::to(&listen[to]).await));
    }
    let peers_of = |pod| {
        cables
            .iter()
            .filter(|cable| cable.0 == pod)
            .map(|cable| cable.2.address.clone())
            .collect()
    };
    let mut arrestor = three_pods(Setup::default(), &listen, peers_of).await;
    let leader = await_leader(&arrestor).await;
    let set_cut = |is_cut| {
        let crossing = cables
            .iter()
            .filter(|(from, to, _)| (*from == leader) != (*to == leader));
        crossing.for_each(|(.., cable)| cable.set_cut(is_cut));
    };

    set_cut(true);
    let (isolated, majority) = (
        [&arrestor.gateways[leader]],
        all_but(&arrestor.gateways, Some(leader)),
    );
    assert_eq!(five_calls(&isolated).await, EXACT);
    assert!(fallbacks(&isolated).await > 0);
    await_exact_verdicts(&majority).await;
    await_exact_verdicts(&isolated).await;

    // By now the isolated pod has a group of its own, which it must give up, though not its kill.
    arrestor
        .admin
        .put(
            "workspaces/globex/settings",
            json!({ "agentic.loop-detection.auto-kill": true }),
        )
        .await
        .ok();
    arrestor.flightdeck.process.kill();
    until("the auto-kill", async || {
        isolated[0]
            .agent(GLOBEX_KEY, "run")
            .call("lookup")
            .await
            .status
            == 403
    })
    .await;
    set_cut(false);
    await_exact_verdicts(&[isolated[0], majority[0], majority[1]]).await;
    let (url, agent) = (&majority[0].url, majority[0].agent(GLOBEX_KEY, "run"));
    until("the kill", async || {
        agent.call(&Uuid::new_v4().to_string()).await.status == 403
    })
    .await;
    assert_eq!(
        metric(url, r#"mcp_agent_sessions_killed_total{source="auto"}"#).await,
        0
    );
}

#[tokio::test]
async fn an_auto_kill_needs_no_flightdeck_outlives_its_pod_and_is_revived_for_good() {
    let settings =
        json!({ "agentic.loop-detection": { "auto-kill": true, "repetition-threshold": 2 } });
    let mut arrestor = plain_cluster(Setup {
        settings,
        ..patient()
    })
    .await;
    let unclustered = arrestor.spawn_gateway("unclustered", &[]);
    unclustered.await_status("/readyz", 200).await;
    arrestor.flightdeck.process.kill();

    let agents: Vec<_> = arrestor
        .gateways
        .iter()
        .map(|pod| pod.acme("runaway"))
        .collect();
    agents[0].call("lookup").await.ok();
    agents[1]
        .call("lookup")
        .await
        .refused(429, "mcp_agent_loop_detected");
    for agent in &agents {
        agent.call("other").await.refused(403, "mcp_session_killed");
    }

    arrestor.gateways[1].process.kill();
    arrestor.flightdeck.restart().await;
    assert_eq!(
        arrestor.admin.event("AGENT_SESSION_KILLED").await["actor"],
        "gateway:g1"
    );
    let is_refused =
        async |agent: &Agent| agent.call(&Uuid::new_v4().to_string()).await.status == 403;
    until("the kill outside the cluster", async || {
        is_refused(&unclustered.acme("runaway")).await
    })
    .await;

    // The pod that comes back reports its kill, and is told it by the cluster, after the revival.
    arrestor.admin.act("sessions/runaway/revive").await.ok();
    arrestor.gateways[1].restart().await;
    for agent in &agents {
        until("the revival", async || !is_refused(agent).await).await;
    }
    assert_eq!(
        arrestor.admin.get("sessions/runaway").await.ok()["active"],
        true
    );
}

#[tokio::test]
async fn a_pod_that_stops_leaves_a_held_approval_open_for_another() {
    let mut arrestor = plain_cluster(Setup::settings(
        json!({ "approval.required-tools": "refund" }),
    ))
    .await;
    let held = arrestor.acme("run").begin("refund", json!({}));
    let approval = arrestor.admin.pending().await;
    arrestor.gateways[0].process.signal(Signal::TERM);
    held.await.unwrap().refused(409, "mcp_approval_pending");
    assert!(arrestor.gateways[0].process.exit().await.success());
    assert_eq!(
        arrestor.admin.event("MCP_TOOL_DENIED").await["gateway"],
        "g0"
    );

    arrestor.admin.resolve(&approval, "approve").await.ok();
    arrestor.gateways[1].acme("run").call("refund").await.ok();
}

#[tokio::test]
async fn a_pod_with_another_fleet_token_is_kept_out() {
    let (listen, token) = (
        addresses(4),
        keygen().await.remove("ARRESTOR_FLEET_TOKEN").unwrap(),
    );
    let arrestor = three_pods(patient(), &listen, |_| listen.clone()).await;
    let variables = [
        ("ARRESTOR_CLUSTER_LISTEN", &*listen[3]),
        ("ARRESTOR_CLUSTER_PEERS", &listen[0]),
        ("ARRESTOR_FLEET_TOKEN", &token),
    ];
    let stranger = arrestor.spawn_gateway("stranger", &variables);
    stranger
        .process
        .await_log(&format!(
            "{} does not answer: the fleet token is wrong",
            listen[0]
        ))
        .await;
    stranger.process.await_log("is_founder=true").await;
}
