//! Lets a handler speak before its answer. The first such event turns the response into an event stream.

use std::pin::Pin;

use arrestor_rules::sse::{self, Event};
use futures_util::future::maybe_done;
use http::HeaderValue;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http_body_util::{BodyExt, Collected, StreamBody};
use hyper::body::Frame;
use tokio::sync::mpsc;

use super::{Body, Response, X_ACCEL_BUFFERING};

/// The events are boxed, because each request's channel makes room for 32 at once.
#[derive(Clone)]
pub struct Interim(mpsc::Sender<Box<Event>>);

impl Interim {
    /// Waits while the caller is slow to read, and not at all once it has gone.
    pub async fn send(&self, event: Event) {
        self.0.send(event.into()).await.ok();
    }

    /// For events that a slow caller can do without.
    pub fn offer(&self, event: Event) {
        self.0.try_send(event.into()).ok();
    }

    pub async fn caller_left(&self) {
        self.0.closed().await;
    }
}

/// The answer of a handler that has said all in events.
pub fn streamed() -> Response {
    Response::new(Body::Left(Default::default()))
}

/// Once a stream has begun, the body of the handler's response, if it has one, becomes the last event.
///
/// The stream owns the handler, so a caller who leaves ends it, and a held call is never sent for nobody.
pub async fn respond<F>(handler: impl FnOnce(Interim) -> F) -> Response
where
    F: Future<Output = Response> + Send + 'static,
{
    let (sender, mut events) = mpsc::channel(4);
    let mut handler = Box::pin(maybe_done(handler(Interim(sender))));
    let mut next = next_event(&mut events, handler.as_mut()).await;
    if next.is_none() {
        return handler
            .as_mut()
            .take_output()
            .expect("events end only after the handler");
    }
    let frames = async_stream::try_stream! {
        while let Some(event) = next {
            yield Frame::data(event.encode());
            next = next_event(&mut events, handler.as_mut()).await;
        }
        let answer = handler.as_mut().take_output().expect("events end only after the handler");
        let answer = answer.into_body().collect().await.map(Collected::to_bytes).unwrap_or_default();
        if !answer.is_empty() {
            yield Frame::data(Event::message(answer).encode());
        }
    };
    let mut response = Response::new(Body::Right(StreamBody::new(frames).boxed_unsync()));
    let headers = [
        (CONTENT_TYPE, sse::MEDIA_TYPE),
        (CACHE_CONTROL, "no-cache"),
        (X_ACCEL_BUFFERING, "no"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn next_event(
    events: &mut mpsc::Receiver<Box<Event>>,
    handler: Pin<&mut impl Future>,
) -> Option<Box<Event>> {
    tokio::select! {
        biased;
        Some(event) = events.recv() => Some(event),
        _ = handler => events.try_recv().ok(),
    }
}
