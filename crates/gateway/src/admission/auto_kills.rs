//! Puts in force the kills and the pauses that this gateway decides on.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::Cluster;
use arrestor_rules::revocations::AutoKill;

use crate::containment::Containment;
use crate::link::Link;
use crate::metrics::Metrics;

pub struct AutoKills {
    pub gateway_name: String,
    pub cluster: Arc<Cluster>,
    pub containment: Arc<Containment>,
    pub link: Arc<Link>,
    pub metrics: Arc<Metrics>,
}

impl AutoKills {
    /// Enforces it here and, if it is news, tells Flightdeck and the other gateways.
    pub(super) async fn publish(&self, kill: AutoKill, cluster_timeout: Duration) {
        let is_new = self.containment.auto_kill(kill.clone());
        if !is_new {
            return;
        }
        if !kill.is_pause() {
            self.metrics
                .sessions_killed
                .get_or_create(&[("source", "auto")])
                .inc();
        }
        self.link.poll_now.notify_one();
        self.cluster.kill(kill, cluster_timeout).await;
    }
}
