//! Tests of the limits on slow and idle clients, over in-memory connections and with paused time.

use std::time::Duration;

use http_body_util::{BodyExt, Full};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::accept::{IDLE_TIMEOUT, SWEEP_INTERVAL};
use super::*;

struct Client {
    stream: DuplexStream,
    server: JoinHandle<()>,
    is_over_limit: bool,
}

/// `/large` answers with a megabyte, `/slow` after an hour, and a body that fails with its error.
async fn handle(request: Request<RequestBody>) -> Response<Full<Bytes>> {
    let text = match request.uri().path() {
        "/large" => "x".repeat(1 << 20),
        "/slow" => {
            sleep(Duration::from_hours(1)).await;
            "late".to_owned()
        }
        _ => match request.into_body().collect().await {
            Ok(_) => "ok".to_owned(),
            Err(error) => error.to_string(),
        },
    };
    Response::new(text.into())
}

async fn connect(connections: &Arc<OpenConnections>, request: &str) -> Client {
    let (mut stream, server_side) = tokio::io::duplex(4096);
    let slot = connections.open(connections.permit().await);
    let is_over_limit = slot.state.is_over_limit;
    let refuse = |message: &str| (String::new(), message.to_owned());
    let server = tokio::spawn(serve_stream(server_side, slot, handle, refuse));
    stream.write_all(request.as_bytes()).await.unwrap();
    Client {
        stream,
        server,
        is_over_limit,
    }
}

fn limited_to(limit: usize) -> Arc<OpenConnections> {
    OpenConnections::new(limit, CancellationToken::new())
}

impl Client {
    async fn read_to_end(&mut self) -> String {
        let mut text = String::new();
        self.stream.read_to_string(&mut text).await.unwrap();
        text
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_head_and_a_slow_body_are_each_told_why_they_are_refused() {
    let connections = limited_to(10);
    let mut client = connect(&connections, "GET / HTTP/1.1\r\nhost").await;
    let answer = client.read_to_end().await;
    assert!(
        answer.starts_with("HTTP/1.1 408") && answer.ends_with("10s to arrive"),
        "{answer}"
    );

    let mut client = connect(
        &connections,
        "POST / HTTP/1.1\r\ncontent-length: 99\r\n\r\nx",
    )
    .await;
    let answer = client.read_to_end().await;
    assert!(
        answer.contains("The request body paused for 10s"),
        "{answer}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_body_that_never_pauses_for_long_still_ends_after_a_minute() {
    let mut client = connect(
        &limited_to(10),
        "POST / HTTP/1.1\r\ncontent-length: 99\r\n\r\n",
    )
    .await;
    for _ in 0..7 {
        sleep(Duration::from_secs(9)).await;
        client.stream.write_all(b"x").await.unwrap();
    }
    let mut answer = [0; 4096];
    let start = Instant::now();
    let length = client.stream.read(&mut answer).await.unwrap();
    assert!(String::from_utf8_lossy(&answer[..length]).contains("took over 60s"));
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_stops_reading_is_cut_off_and_a_slow_reader_is_not() {
    let connections = limited_to(10);
    let request = "GET /large HTTP/1.1\r\nconnection: close\r\n\r\n";
    let start = Instant::now();
    let stalled = connect(&connections, request).await;
    stalled.server.await.unwrap();
    assert_eq!(start.elapsed(), WRITE_TIMEOUT);

    let mut slow = connect(&connections, request).await;
    for _ in 0..5 {
        sleep(WRITE_TIMEOUT / 2).await;
        slow.stream.read_exact(&mut [0; 4096]).await.unwrap();
    }
    assert!(slow.read_to_end().await.len() > (1 << 20) - 5 * 4096);
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_stays_idle_is_closed_and_a_busy_one_is_not() {
    let connections = limited_to(10);
    tokio::spawn(connections.clone().keep_sweeping());
    let start = Instant::now();
    let mut busy = connect(&connections, "GET /slow HTTP/1.1\r\n\r\n").await;
    let mut used = connect(&connections, "GET / HTTP/1.1\r\n\r\n").await;
    let mut silent = connect(&connections, "").await;

    assert!(used.read_to_end().await.ends_with("ok"));
    assert_eq!(silent.read_to_end().await, "");
    assert!((IDLE_TIMEOUT..=IDLE_TIMEOUT + SWEEP_INTERVAL).contains(&start.elapsed()));
    assert!(busy.read_to_end().await.ends_with("late"));
}

#[tokio::test(start_paused = true)]
async fn at_the_limit_an_idle_connection_makes_way_and_a_busy_one_does_not() {
    let connections = limited_to(2);
    let busy = connect(&connections, "GET /slow HTTP/1.1\r\n\r\n").await;
    let mut idle = connect(&connections, "GET / HTTP/1.1\r\n\r\n").await;
    sleep(Duration::from_secs(2)).await;

    let newcomer = connect(&connections, "GET /slow HTTP/1.1\r\n\r\n").await;
    assert!(!newcomer.is_over_limit);
    assert!(idle.read_to_end().await.ends_with("ok"));
    sleep(Duration::from_secs(2)).await;

    let mut surplus = connect(&connections, "GET / HTTP/1.1\r\n\r\n").await;
    assert!(surplus.is_over_limit);
    assert!(surplus.read_to_end().await.contains("connection: close"));
    assert!(!busy.server.is_finished() && !newcomer.server.is_finished());
}
