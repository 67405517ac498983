//! Accepts connections and spreads them over one single-threaded runtime per core.
//!
//! A call, its dispatch and its upstream connection then share a thread, and never wait on a hand-over.

mod pace;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arrestor_net::outbound::{Outbound, Trust};
use arrestor_net::unread_body;
use http::header::CONNECTION;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use pace::Pace;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use crate::{Shared, routes};

/// Under Kubernetes' default of 30 s, leaving time to ship the spool.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// Longer than load balancers keep an idle connection, so that it is they who close it.
const IDLE_TIMEOUT: Duration = Duration::from_mins(11);
const MAX_HEAD_BYTES: usize = 128 << 10;

/// What the requests on one thread share.
pub struct Worker {
    pub shared: Arc<Shared>,
    pub outbound: Outbound,
}

pub async fn serve(
    shared: &Arc<Shared>,
    listener: TcpListener,
    trust: &Trust,
) -> anyhow::Result<()> {
    let (mut inboxes, mut threads) = (Vec::new(), Vec::new());
    for _ in 0..std::thread::available_parallelism()?.get() {
        let (inbox, connections) = mpsc::unbounded_channel();
        let worker = Arc::new(Worker {
            shared: shared.clone(),
            outbound: Outbound::new(trust),
        });
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let thread = std::thread::Builder::new().name("gateway-worker".into());
        threads.push(thread.spawn(move || runtime.block_on(work(worker, connections)))?);
        inboxes.push(inbox);
    }

    for inbox in inboxes.iter().cycle() {
        let Some(accepted) = shared.stopping.run_until_cancelled(listener.accept()).await else {
            break;
        };
        match accepted.and_then(|(stream, _)| stream.into_std()) {
            Ok(stream) => inbox.send(stream)?,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }

    drop(listener);
    shared.busy.close();
    if timeout(DRAIN_TIMEOUT, shared.busy.wait()).await.is_err() {
        tracing::warn!("stopping with calls in flight; their outcome is recorded as unknown");
    }
    drop(inboxes);
    let all_ended =
        tokio::task::spawn_blocking(|| threads.into_iter().all(|thread| thread.join().is_ok()))
            .await?;
    anyhow::ensure!(all_ended, "a worker thread failed");
    Ok(())
}

async fn work(worker: Arc<Worker>, mut inbox: mpsc::UnboundedReceiver<std::net::TcpStream>) {
    let connections = TaskTracker::new();
    while let Some(stream) = inbox.recv().await {
        if let Ok(stream) = stream
            .set_nodelay(true)
            .and_then(|()| TcpStream::from_std(stream))
        {
            connections.spawn(converse(worker.clone(), stream));
        }
    }
    // Answers still being written get a moment. Listening streams never end, and are cut.
    connections.close();
    timeout(Duration::from_secs(1), connections.wait())
        .await
        .ok();
}

async fn converse(worker: Arc<Worker>, mut stream: TcpStream) {
    let stopping = worker.shared.stopping.child_token();
    let (pace, (reader, writer)) = (Pace::default(), stream.split());
    let service = service_fn(|request| {
        let (worker, pace) = (&worker, &pace);
        pace.set_answering(true);
        // Boxed, so that an idle connection does not keep the space for a whole request.
        Box::pin(async move {
            let response =
                unread_body::answer(request, |request| routes::answer(worker, request)).await;
            // What still arrives on a connection that closes is the rest of this body, and no new head.
            let closes = response
                .headers()
                .get(CONNECTION)
                .is_some_and(|value| value == "close");
            if !closes {
                pace.set_answering(false);
            }
            Ok::<_, Infallible>(response)
        })
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES);
    let stream = TokioIo::new(tokio::io::join(pace.watch(reader), writer));
    let mut connection = std::pin::pin!(http.serve_connection(stream, service));
    // A broken connection is the caller's business, and nothing to log.
    if stopping
        .run_until_cancelled(connection.as_mut())
        .await
        .is_none()
    {
        connection.as_mut().graceful_shutdown();
        connection.await.ok();
    }
}
