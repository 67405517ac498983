//! Serves HTTP/1 so that no client can make a server hold more, or wait longer, than it has stated.

mod accept;
mod bodies;
mod pace;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use accept::Slot;
pub use accept::{Accepted, Acceptor, OpenConnections};
use axum::BoxError;
use axum::response::IntoResponse;
use bodies::AnswerBody;
pub use bodies::{BodyError, PacedBody};
use bytes::Bytes;
use http::header::{CONNECTION, RETRY_AFTER};
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use pace::{HeadPace, PacedStream};
pub use pace::{SlowHeadRefusal, WRITE_TIMEOUT};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_util::task::TaskTracker;
use tower_service::Service;

use crate::unread_body::{self, LentBody};

const MAX_HEAD_BYTES: usize = 128 << 10;

/// The body of a request, as a handler gets it.
pub type RequestBody = PacedBody<LentBody<Incoming>>;

impl Accepted {
    /// Answers the connection's requests until it ends. Call it on the runtime that is to serve it.
    pub async fn serve<F, B>(
        self,
        handler: impl Fn(Request<RequestBody>) -> F,
        refuse_slow_head: SlowHeadRefusal,
    ) where
        F: Future<Output = Response<B>>,
        B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin + 'static,
    {
        if let Ok(stream) = TcpStream::from_std(self.stream) {
            serve_stream(stream, self.slot, handler, refuse_slow_head).await;
        }
    }
}

async fn serve_stream<F, B>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    slot: Slot,
    handler: impl Fn(Request<RequestBody>) -> F,
    refuse_slow_head: SlowHeadRefusal,
) where
    F: Future<Output = Response<B>>,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin + 'static,
{
    let pace = &HeadPace::default();
    let handler = &handler;
    let state = &slot.state;
    let service = service_fn(|request: Request<Incoming>| {
        pace.set_answering(true);
        state.mark_busy();
        // Boxed, so that an idle connection does not keep the space for a whole request.
        Box::pin(async move {
            let handle = |request: Request<_>| handler(request.map(PacedBody::new));
            let mut response = unread_body::answer(request, handle).await;
            if state.is_over_limit {
                response
                    .headers_mut()
                    .insert(CONNECTION, HeaderValue::from_static("close"));
            }
            // What still arrives on a connection that closes is the rest of this body, and no new head.
            let closes = response
                .headers()
                .get(CONNECTION)
                .is_some_and(|value| value == "close");
            if !closes {
                pace.set_answering(false);
            }
            Ok::<_, Infallible>(response.map(|body| AnswerBody::new(body, Arc::clone(state))))
        })
    });

    let mut http = http1::Builder::new();
    // The stream times a slow head, and the acceptor closes an idle connection.
    http.header_read_timeout(None).max_buf_size(MAX_HEAD_BYTES);
    let stream = TokioIo::new(PacedStream::new(stream, pace, refuse_slow_head));
    let mut connection = pin!(http.serve_connection(stream, service));
    // A broken connection is the client's business, and nothing to log.
    if state
        .closing
        .run_until_cancelled(connection.as_mut())
        .await
        .is_none()
    {
        connection.as_mut().graceful_shutdown();
        connection.await.ok();
    }
}

/// Serves an axum router until the acceptor is stopped, and then until its requests are answered.
pub async fn serve_router(acceptor: Acceptor, router: axum::Router) {
    let connections = TaskTracker::new();
    while let Some(connection) = acceptor.accept().await {
        let is_over_limit = connection.is_over_limit();
        let router = router.clone();
        let handler = move |request: Request<RequestBody>| {
            let mut router = router.clone();
            async move {
                // A probe must not take a crowded server for a dead one.
                if is_over_limit && !matches!(request.uri().path(), "/healthz" | "/readyz") {
                    return crowded_response();
                }
                let Ok(response) = router.call(request).await;
                response
            }
        };
        connections.spawn(connection.serve(handler, |message| {
            (String::new(), error_json("request_timeout", message))
        }));
    }
    drop(acceptor);
    connections.close();
    connections.wait().await;
}

fn crowded_response() -> axum::response::Response {
    let headers = [
        (RETRY_AFTER, "1"),
        (http::header::CONTENT_TYPE, "application/json"),
    ];
    let body = error_json(
        "unavailable",
        "This server has no room for another connection just now",
    );
    (StatusCode::SERVICE_UNAVAILABLE, headers, body).into_response()
}

fn error_json(code: &str, message: &str) -> String {
    use arrestor_rules::json::{object, quoted};
    let error = object([
        ("code", quoted(code).as_str()),
        ("message", quoted(message).as_str()),
    ]);
    object([("error", error.as_str())])
}
