//! Gateways that form a cluster.

use super::{Deployment, Server, Setup, eventually, free_port};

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
