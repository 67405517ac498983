//! Tests of what happens to a connection whose request body was not read, in paused time.

use std::convert::Infallible;

use axum::body::Body;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::*;

/// Returns the client's end of a body, and its request. The body ends when that end is dropped.
fn request_in_pieces() -> (mpsc::Sender<Bytes>, Request<Body>) {
    let (client, mut receiver) = mpsc::channel(1);
    let pieces = futures_util::stream::poll_fn(move |cx| {
        receiver
            .poll_recv(cx)
            .map(|piece| piece.map(Ok::<_, Infallible>))
    });
    (client, Request::new(Body::from_stream(pieces)))
}

async fn refuse(request: Request<Body>) -> Response<()> {
    answer(request, async |_unread| Response::new(())).await
}

fn says_close(response: &Response<()>) -> bool {
    response.headers().contains_key(CONNECTION)
}

#[tokio::test(start_paused = true)]
async fn a_body_that_was_read_whole_is_not_waited_for() {
    let (client, mut request) = request_in_pieces();
    request
        .headers_mut()
        .insert(EXPECT, HeaderValue::from_static("100-continue"));
    client.send("{}".into()).await.unwrap();
    drop(client);

    let start = Instant::now();
    let response = answer(request, async |request| {
        let body = request.into_body().collect().await.unwrap();
        assert_eq!(body.to_bytes(), "{}");
        Response::new(())
    });
    assert!(!says_close(&response.await));
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_follows_soon_keeps_the_connection() {
    let (client, request) = request_in_pieces();
    tokio::spawn(async move {
        sleep(MAX_ANSWER_DELAY / 2).await;
        client.send("{}".into()).await
    });
    assert!(!says_close(&refuse(request).await));
}

#[tokio::test(start_paused = true)]
async fn a_silent_client_is_answered_soon_and_then_cut_off() {
    let (client, request) = request_in_pieces();
    let start = Instant::now();
    assert!(says_close(&refuse(request).await));
    assert_eq!(start.elapsed(), MAX_ANSWER_DELAY);
    client.closed().await;
    assert_eq!(start.elapsed(), MAX_ANSWER_DELAY + MAX_DISCARD_PAUSE);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_trickles_is_cut_off() {
    let (client, request) = request_in_pieces();
    assert!(says_close(&refuse(request).await));
    let start = Instant::now();
    while client.send("x".into()).await.is_ok() {
        assert!(start.elapsed() <= MAX_DISCARD_TIME);
        sleep(Duration::from_secs(1)).await;
    }
    assert!(start.elapsed() >= MAX_DISCARD_TIME);
}

#[tokio::test(start_paused = true)]
async fn a_body_without_end_is_cut_off() {
    let (client, request) = request_in_pieces();
    let piece = Bytes::from(vec![b'x'; 1 << 20]);
    let flood = async {
        let mut bytes_sent = 0;
        while client.send(piece.clone()).await.is_ok() {
            bytes_sent += piece.len();
            assert!(bytes_sent < 2 * MAX_DISCARDED_BYTES);
        }
        bytes_sent
    };
    let (response, bytes_sent) = tokio::join!(refuse(request), flood);
    assert!(says_close(&response));
    assert!(bytes_sent > MAX_DISCARDED_BYTES);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_broke_in_the_handler_ends_the_connection() {
    let broken = futures_util::stream::iter([Err::<Bytes, _>("a chunk's size is no number")]);
    let response = answer(Request::new(Body::from_stream(broken)), async |request| {
        assert!(request.into_body().collect().await.is_err());
        Response::new(())
    });
    assert!(says_close(&response.await));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_the_answer_still_holds_ends_the_connection_unless_it_is_empty() {
    let echo = async |request: Request<LentBody<Body>>| Response::new(request.into_body());
    let (_client, request) = request_in_pieces();
    let response = answer(request, echo).await;
    assert!(response.headers().contains_key(CONNECTION));

    let response = answer(Request::new(Body::empty()), echo).await;
    assert!(!response.headers().contains_key(CONNECTION));
}
