//! Discards the part of a request's body that its handler did not read, as happens with a wrong key.
//!
//! Left alone, hyper answers as if the connection stayed open, and then closes it. The client loses the next
//! request that it sends there. A client that is still writing the body loses the answer too.

#[cfg(test)]
mod tests;

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::BoxError;
use axum::middleware::Next;
use bytes::Bytes;
use http::header::{CONNECTION, EXPECT};
use http::{HeaderValue, Request, Response, Version};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, SizeHint};
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::time::timeout;

/// How long an answer waits for the rest of the body, in order to keep the connection.
const MAX_ANSWER_DELAY: Duration = Duration::from_millis(100);
/// Past any of these three limits the connection is cut, so that no stranger can keep a server reading.
const MAX_DISCARDED_BYTES: usize = 64 << 20;
const MAX_DISCARD_PAUSE: Duration = Duration::from_secs(5);
const MAX_DISCARD_TIME: Duration = Duration::from_secs(30);

/// Lets `handler` answer. Afterwards the connection is fit for another request, or the answer says that it closes.
pub async fn answer<B, R, F>(
    request: Request<B>,
    handler: impl FnOnce(Request<LentBody<B>>) -> F,
) -> Response<R>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
    F: Future<Output = Response<R>>,
{
    // With `Expect: 100-continue`, reading before the answer would ask the client for a body that nobody wants.
    let client_awaits_continue = request.headers().contains_key(EXPECT);
    let version = request.version();
    let (owner, mut given_back) = oneshot::channel();
    let response = handler(request.map(|body| LentBody::new(body, owner))).await;

    let mut unread = match given_back.try_recv() {
        // The body was read to its end.
        Err(TryRecvError::Closed) => return response,
        // The body broke, or the handler has kept it. Either way nothing can be discarded.
        Ok(Leftover::Broken) | Err(TryRecvError::Empty) => {
            return with_connection_close(response, version);
        }
        Ok(Leftover::Unread(body)) => Limited::new(body, MAX_DISCARDED_BYTES),
    };

    if !client_awaits_continue {
        let reached_end = timeout(MAX_ANSWER_DELAY, discard(&mut unread)).await;
        if reached_end == Ok(true) {
            return response;
        }
    }

    // hyper keeps the connection for as long as the body is being read.
    tokio::spawn(async move { timeout(MAX_DISCARD_TIME, discard(&mut unread)).await });
    with_connection_close(response, version)
}

/// Applies [`answer`] to an axum router. It belongs outside every layer that may refuse a request.
pub async fn middleware(request: axum::extract::Request, next: Next) -> axum::response::Response {
    answer(request, |request| {
        next.run(request.map(axum::body::Body::new))
    })
    .await
}

fn with_connection_close<R>(mut response: Response<R>, request_version: Version) -> Response<R> {
    // If the versions differed, hyper would add `keep-alive` for a client of HTTP/1.0.
    *response.version_mut() = request_version;
    response
        .headers_mut()
        .insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

/// Reads a body and throws it away. Returns whether it reached the body's end.
async fn discard(body: &mut (impl Body + Unpin)) -> bool {
    while !body.is_end_stream() {
        match timeout(MAX_DISCARD_PAUSE, body.frame()).await {
            Ok(Some(Ok(_))) => {}
            Ok(None) => return true,
            Ok(Some(Err(_))) | Err(_) => return false,
        }
    }
    true
}

/// A request's body, which goes back to [`answer`] if it is dropped before its end.
pub struct LentBody<B: Body>(Option<Loan<B>>);

/// A body that a handler is reading, and the way to give it back.
struct Loan<B> {
    body: B,
    /// Gives the body back to [`answer`]. Sending fails only once the request is answered or
    /// abandoned, and then nothing remains to be done.
    owner: oneshot::Sender<Leftover<B>>,
}

/// What is left of a body that its handler did not read to the end.
enum Leftover<B> {
    Unread(B),
    /// Reading failed, so nobody knows where the next request would begin.
    Broken,
}

impl<B: Body> LentBody<B> {
    fn new(body: B, owner: oneshot::Sender<Leftover<B>>) -> Self {
        if body.is_end_stream() {
            return Self(None);
        }
        Self(Some(Loan { body, owner }))
    }
}

impl<B: Body + Unpin> Body for LentBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let Some(loan) = &mut self.0 else {
            return Poll::Ready(None);
        };
        let frame = ready!(Pin::new(&mut loan.body).poll_frame(cx));
        if frame.is_none() {
            self.0 = None;
        } else if let Some(Err(_)) = frame
            && let Some(loan) = self.0.take()
        {
            loan.owner.send(Leftover::Broken).ok();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|loan| loan.body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Some(loan) => loan.body.size_hint(),
            None => SizeHint::with_exact(0),
        }
    }
}

impl<B: Body> Drop for LentBody<B> {
    fn drop(&mut self) {
        if let Some(Loan { body, owner }) = self.0.take()
            && !body.is_end_stream()
        {
            owner.send(Leftover::Unread(body)).ok();
        }
    }
}
