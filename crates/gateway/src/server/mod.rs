//! Accepts connections, and spreads them over one worker for each core.
//!
//! A call, its dispatch and its upstream connection then share a thread, and never wait on a hand-over.

mod health;
mod router;

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::server::{Accepted, Acceptor};
use arrestor_rules::refusal::Cause;
use futures_util::future::join_all;
pub use health::Health;
use router::Router;
use serde_json::json;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use crate::dispatch::{Dispatcher, DispatcherParts};
use crate::protocols::Services;
use crate::worker::Worker;

/// How long a shutdown waits for calls. It is under Kubernetes' 30 s, leaving time to ship the spool.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// How long after that the last answers may take to be written. Listening streams are cut then.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// How long the workers then have to drop their tasks.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Server {
    pub acceptor: Acceptor,
    pub services: Arc<Services>,
    pub dispatcher_parts: DispatcherParts,
    pub health: Arc<Health>,
}

impl Server {
    /// Serves until the gateway is told to stop, and then until its calls have ended.
    pub async fn run(self) -> anyhow::Result<()> {
        let mut workers = Vec::new();
        let mut routers = Vec::new();
        for _ in 0..std::thread::available_parallelism()?.get() {
            let spool = self.services.controls.recorder.spool.clone();
            workers.push(Worker::start(move || spool.flush_if_disk_is_quick())?);
            routers.push(self.new_router());
        }

        let connections = TaskTracker::new();
        for (worker, router) in workers.iter().zip(&routers).cycle() {
            let Some(connection) = self.acceptor.accept().await else {
                break;
            };
            let serving = serve_connection(router.clone(), connection);
            worker.spawn(connections.track_future(serving));
        }
        drop(self.acceptor);

        let busy = &self.services.busy;
        busy.close();
        if timeout(DRAIN_TIMEOUT, busy.wait()).await.is_err() {
            tracing::warn!("stopping with calls in flight; their outcome is recorded as unknown");
        }
        connections.close();
        let closing = routers.iter().map(|router| router.dispatcher.close());
        let closed = async { tokio::join!(connections.wait(), join_all(closing)) };
        timeout(CLOSE_TIMEOUT, closed).await.ok();

        // Stopping a worker drops its tasks, and each call among them records its result.

        let stopped = join_all(workers.into_iter().map(Worker::stop));
        if timeout(STOP_TIMEOUT, stopped).await.is_err() {
            tracing::warn!("a worker is still waiting for the disk, or at work on a large message");
        }
        Ok(())
    }

    fn new_router(&self) -> Arc<Router> {
        Arc::new(Router {
            services: self.services.clone(),
            dispatcher: Dispatcher::new(self.dispatcher_parts.clone()),
            health: self.health.clone(),
        })
    }
}

async fn serve_connection(router: Arc<Router>, connection: Accepted) {
    let is_over_limit = connection.is_over_limit();
    let answer = |request| router.answer(request, is_over_limit);
    connection.serve(answer, slow_head_refusal).await;
}

/// The headers and body that refuse a request whose head trickles in. Its route is not known.
fn slow_head_refusal(message: &str) -> (String, String) {
    let trace_id = Uuid::new_v4().simple();
    let error = json!({
        "message": message,
        "type": "mcp_error",
        "code": Cause::SlowRequest.code(),
        "trace_id": trace_id,
    });
    (
        format!("x-trace-id: {trace_id}\r\n"),
        json!({ "error": error }).to_string(),
    )
}
