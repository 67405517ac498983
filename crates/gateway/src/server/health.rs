//! The routes for probes and for Prometheus.

use std::sync::Arc;

use arrestor_net::metrics::Scrape;
use arrestor_net::server::OpenConnections;
use http::{HeaderMap, StatusCode};
use tokio_util::sync::CancellationToken;

use crate::protocols::Services;
use crate::response::{Response, empty_response};

pub struct Health {
    pub services: Arc<Services>,
    pub scrape: Scrape,
    pub connections: Arc<OpenConnections>,
    pub stopping: CancellationToken,
}

impl Health {
    pub fn liveness() -> Response {
        text_response(StatusCode::OK, "ok\n")
    }

    pub fn readiness(&self) -> Response {
        match self.obstacle() {
            Some(obstacle) => text_response(StatusCode::SERVICE_UNAVAILABLE, obstacle),
            None => text_response(StatusCode::OK, "ready\n"),
        }
    }

    /// Why calls should not come to this gateway, if they should not.
    fn obstacle(&self) -> Option<&'static str> {
        let controls = &self.services.controls;
        let spool = &controls.recorder.spool;
        if self.stopping.is_cancelled() {
            Some("stopping\n")
        } else if !controls.gate.is_ready() {
            Some("waiting for Flightdeck\n")
        } else if spool.is_stuck() {
            Some("the audit spool cannot be written\n")
        } else if !spool.has_room() {
            Some("the audit spool is full\n")
        } else if !self.services.notes.cluster.has_settled() {
            Some("joining the cluster\n")
        } else {
            None
        }
    }

    pub fn metrics(&self, request_headers: &HeaderMap) -> Response {
        let services = &self.services;
        let metrics = &services.metrics;
        let controls = &services.controls;
        let containment = &controls.gate.containment;
        let spool = &controls.recorder.spool;

        let list_age = containment.clock.now() - containment.heard_at();
        let skew_ms = containment.clock.skew_ms().unwrap_or_default();
        metrics.list_age.set(list_age.num_seconds());
        metrics.clock_skew.set(skew_ms as f64 / 1000.0);
        metrics.spool_bytes.set(spool.unshipped_bytes() as i64);
        metrics.spool_capacity.set(spool.capacity as i64);
        metrics
            .held_calls
            .set(controls.approvals.held_count() as i64);
        metrics
            .cluster_healthy
            .set(services.notes.cluster.is_healthy().into());
        metrics
            .buffered_bytes
            .set(services.buffers.bytes_in_use() as i64);
        metrics
            .open_connections
            .set(self.connections.count() as i64);
        self.scrape
            .answer(request_headers)
            .map(|body| body.into_inner().unwrap_or_default())
    }
}

fn text_response(status: StatusCode, text: &'static str) -> Response {
    empty_response(status).map(|_| text.into())
}
