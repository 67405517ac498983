//! Accepts connections, and spreads them over one runtime for each core.
//!
//! A call, its dispatch and its upstream connection then share a thread, and never wait on a hand-over.

mod health;
mod router;

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::server::{Accepted, Acceptor};
use arrestor_rules::refusal::Cause;
pub use health::Health;
use router::Router;
use serde_json::json;
use tokio::runtime::Runtime;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use crate::dispatch::{Dispatcher, DispatcherParts};
use crate::protocols::Services;

/// How long a shutdown waits for calls. It is under Kubernetes' 30 s, leaving time to ship the spool.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// How long after that the last answers may take to be written. Listening streams are cut then.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Server {
    pub acceptor: Acceptor,
    pub services: Arc<Services>,
    pub dispatcher_parts: DispatcherParts,
    pub health: Arc<Health>,
}

struct Worker {
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
    router: Arc<Router>,
}

impl Server {
    /// Serves until the gateway is told to stop, and then until its calls have ended.
    pub async fn run(self) -> anyhow::Result<()> {
        let mut workers = Vec::new();
        for _ in 0..std::thread::available_parallelism()?.get() {
            workers.push(self.start_worker()?);
        }

        let connections = TaskTracker::new();
        for worker in workers.iter().cycle() {
            let Some(connection) = self.acceptor.accept().await else {
                break;
            };
            let serving = serve_connection(worker.router.clone(), connection);
            worker.runtime().spawn(connections.track_future(serving));
        }
        drop(self.acceptor);

        let busy = &self.services.busy;
        busy.close();
        if timeout(DRAIN_TIMEOUT, busy.wait()).await.is_err() {
            tracing::warn!("stopping with calls in flight; their outcome is recorded as unknown");
        }
        connections.close();
        let closing = workers
            .iter()
            .map(|worker| worker.router.dispatcher.close());
        let closed =
            async { tokio::join!(connections.wait(), futures_util::future::join_all(closing)) };
        timeout(CLOSE_TIMEOUT, closed).await.ok();

        // Dropping a runtime drops its tasks, and each call among them records its result.
        let runtimes: Vec<_> = workers
            .iter_mut()
            .map(|worker| worker.runtime.take())
            .collect();
        tokio::task::spawn_blocking(move || drop(runtimes)).await?;
        Ok(())
    }

    fn start_worker(&self) -> std::io::Result<Worker> {
        // Only this kind of runtime can move its tasks to another thread during heavy work.
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("gateway-worker")
            .enable_all()
            .build()?;
        let router = Router {
            services: self.services.clone(),
            dispatcher: Dispatcher::new(self.dispatcher_parts.clone()),
            health: self.health.clone(),
        };
        Ok(Worker {
            runtime: Some(runtime),
            router: Arc::new(router),
        })
    }
}

impl Worker {
    fn runtime(&self) -> &Runtime {
        self.runtime
            .as_ref()
            .expect("a worker has its runtime while it serves")
    }
}

impl Drop for Worker {
    /// If the gateway fails, this runs inside another runtime, where it must not block.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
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
