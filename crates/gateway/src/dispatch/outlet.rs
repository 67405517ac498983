//! The way to the caller before a handler has its response.
//!
//! The first thing sent through it turns the response into an event stream. The body of the
//! handler's own response then ends that stream.

use std::pin::Pin;
use std::sync::Arc;

use arrestor_rules::sse::{self, Event};
use bytes::Bytes;
use futures_util::future::{MaybeDone, maybe_done};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::response::{Response, WireBody, add_stream_headers};

/// How far an upstream may run ahead of a caller who is slow to read.
const QUEUED_CHUNKS: usize = 4;

#[derive(Clone)]
pub struct Outlet {
    chunks: mpsc::Sender<Bytes>,
    state: Arc<Mutex<OutletState>>,
}

/// The other end of an outlet, which makes the HTTP response.
pub struct Responder {
    chunks: mpsc::Receiver<Bytes>,
    state: Arc<Mutex<OutletState>>,
}

#[derive(Default)]
struct OutletState {
    /// The head that the stream begins with, if it is an upstream's.
    head: Option<Box<Response>>,
    last_sent_at: Option<Instant>,
}

pub fn outlet() -> (Outlet, Responder) {
    let (sender, receiver) = mpsc::channel(QUEUED_CHUNKS);
    let state = Arc::<Mutex<OutletState>>::default();
    (
        Outlet {
            chunks: sender,
            state: state.clone(),
        },
        Responder {
            chunks: receiver,
            state,
        },
    )
}

impl Outlet {
    /// Sends an event that a slow caller can do without.
    pub fn offer(&self, event: Event) {
        self.try_send(event.encode()).ok();
    }

    /// Whether the response is an event stream by now, so that its status can say nothing more.
    pub fn has_begun(&self) -> bool {
        self.last_sent_at().is_some()
    }

    pub(super) fn last_sent_at(&self) -> Option<Instant> {
        self.state.lock().last_sent_at
    }

    /// Has no effect on a stream that has begun.
    pub(super) fn set_head(&self, head: Response) {
        self.state.lock().head = Some(Box::new(head));
    }

    /// Hands the chunk back if the caller has not taken enough of the earlier ones.
    pub(super) fn try_send(&self, chunk: Bytes) -> Result<(), Bytes> {
        self.state.lock().last_sent_at = Some(Instant::now());
        match self.chunks.try_send(chunk) {
            Err(mpsc::error::TrySendError::Full(chunk)) => Err(chunk),
            _sent_or_closed => Ok(()),
        }
    }

    /// Waits while the caller is slow to read, and not at all once it has gone.
    pub(super) async fn send(&self, chunk: Bytes) {
        self.chunks.send(chunk).await.ok();
    }

    pub(super) fn has_caller_left(&self) -> bool {
        self.chunks.is_closed()
    }

    pub(super) async fn caller_leaves(&self) {
        self.chunks.closed().await;
    }
}

impl Responder {
    /// Runs the handler until it has its response, or has begun a stream.
    ///
    /// A stream owns its handler, so a caller who leaves ends it, and no held call is sent for nobody.
    pub async fn respond(
        mut self,
        handler: impl Future<Output = Response> + Send + 'static,
    ) -> http::Response<WireBody> {
        let mut handler = Box::pin(maybe_done(handler));
        let Some(first_chunk) = self.next_chunk(handler.as_mut()).await else {
            return take_response(handler.as_mut()).map(|body| WireBody::Left(body.into()));
        };

        let head = self.state.lock().head.take();
        let mut head = head.map(|head| *head).unwrap_or_default();
        add_stream_headers(head.headers_mut());
        let frames = async_stream::stream! {
            yield Ok(Frame::data(first_chunk));
            while let Some(chunk) = self.next_chunk(handler.as_mut()).await {
                yield Ok(Frame::data(chunk));
            }
            yield Ok(Frame::data(last_chunk(take_response(handler.as_mut()))));
        };
        head.map(|_| WireBody::Right(StreamBody::new(frames).boxed_unsync()))
    }

    /// `None` once the handler is done, and all that it sent is taken.
    async fn next_chunk(&mut self, handler: Pin<&mut impl Future>) -> Option<Bytes> {
        tokio::select! {
            biased;
            Some(chunk) = self.chunks.recv() => Some(chunk),
            _ = handler => self.chunks.try_recv().ok(),
        }
    }
}

fn take_response(handler: Pin<&mut MaybeDone<impl Future<Output = Response>>>) -> Response {
    handler
        .take_output()
        .expect("the chunks end only after the handler")
}

/// A response that is not events already becomes one.
fn last_chunk(response: Response) -> Bytes {
    if sse::is_stream(response.headers()) || response.body().is_empty() {
        return response.into_body();
    }
    Event::message(response.into_body()).encode()
}
