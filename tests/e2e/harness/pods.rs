//! Gateways that form a cluster.

use super::{Deployment, RedisServer, Server, Setup, eventually, free_port, metric, until};

pub const FALLBACKS: &str = "dvara_loop_detector_fallback_total";
/// Test machines stall, and a stall must not pass for a fault.
pub const PATIENT: &str = "gateway.agentic.loop-detection.cluster-timeout: 5s";

pub fn addresses(count: usize) -> Vec<String> {
    (0..count)
        .map(|_| format!("127.0.0.1:{}", free_port()))
        .collect()
}

pub fn spawn_pod(arrestor: &Deployment, number: usize, listen: &str, peers: &[String]) -> Server {
    let variables = [
        ("ARRESTOR_CLUSTER_LISTEN", listen),
        ("ARRESTOR_CLUSTER_PEERS", &peers.join(",")),
    ];
    arrestor.spawn_gateway(&format!("g{number}"), &variables)
}

/// Pods `g0` to `g2`, once they all vote.
pub async fn three_pods(
    setup: Setup,
    listen: &[String],
    peers_of: impl Fn(usize) -> Vec<String>,
) -> Deployment {
    let mut arrestor = Deployment::with(Setup {
        gateways: 0,
        ..setup
    })
    .await;
    arrestor.gateways = (0..3)
        .map(|pod| spawn_pod(&arrestor, pod, &listen[pod], &peers_of(pod)))
        .collect();
    await_leader(&arrestor).await;
    arrestor
}

pub async fn plain_cluster(setup: Setup) -> Deployment {
    let listen = addresses(3);
    three_pods(setup, &listen, |_| listen.clone()).await
}

pub fn patient() -> Setup {
    Setup {
        config: PATIENT,
        ..Setup::default()
    }
}

/// Waits for a leader and two voters, and returns the leader's number.
pub async fn await_leader(arrestor: &Deployment) -> usize {
    for pod in &arrestor.gateways {
        pod.await_status("/readyz", 200).await;
    }
    eventually("a leader and two voters", async || {
        let fleet = arrestor.admin.items("fleet", 3).await;
        let is_complete = fleet
            .iter()
            .filter(|pod| pod["clusterRole"] == "voter")
            .count()
            == 2;
        fleet
            .iter()
            .position(|pod| pod["clusterRole"] == "leader")
            .filter(|_| is_complete)
    })
    .await
}

/// Pods `g0` to `g2`, which share their state through a Redis of their own.
pub async fn on_redis(setup: Setup) -> (Deployment, RedisServer) {
    let (mut arrestor, port) = (
        Deployment::with(Setup {
            gateways: 0,
            ..setup
        })
        .await,
        free_port(),
    );
    let redis = RedisServer::start(&arrestor, port);
    let (url, ca) = (
        format!("rediss://:hunter2@localhost:{port}/3"),
        arrestor.path("ca"),
    );
    let variables = [
        ("ARRESTOR_REDIS_URL", &*url),
        ("ARRESTOR_REDIS_CA", ca.to_str().unwrap()),
    ];
    arrestor.gateways =
        Vec::from_iter(["g0", "g1", "g2"].map(|name| arrestor.spawn_gateway(name, &variables)));
    await_redis(&arrestor).await;
    (arrestor, redis)
}

pub async fn await_redis(arrestor: &Deployment) {
    for pod in &arrestor.gateways {
        pod.await_status("/readyz", 200).await;
        until("Redis", async || {
            metric(&pod.url, "arrestor_cluster_healthy").await == 1
        })
        .await;
    }
}
