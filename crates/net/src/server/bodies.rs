//! The wrappers around a request's body and around an answer's.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::{Body, Frame, SizeHint};
use tokio::time::{Instant, Sleep, sleep};

use super::accept::ConnectionState;

const MAX_PAUSE: Duration = Duration::from_secs(10);
const MAX_TIME: Duration = Duration::from_mins(1);

#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("The request body paused for {MAX_PAUSE:?}, or took over {MAX_TIME:?}")]
    TooSlow,
    #[error("The request body broke off: {0}")]
    BrokeOff(String),
}

/// A request's body, which fails if it arrives too slowly.
pub struct PacedBody<B> {
    body: B,
    /// Made at the first wait, since most bodies come with their heads.
    deadlines: Option<Deadlines>,
}

struct Deadlines {
    /// Set for the end of this pause, or for `end` if that comes sooner.
    timer: Pin<Box<Sleep>>,
    end: Instant,
    is_pausing: bool,
}

impl<B> PacedBody<B> {
    pub(super) fn new(body: B) -> Self {
        Self {
            body,
            deadlines: None,
        }
    }
}

impl<B: Body<Error: std::fmt::Display> + Unpin> Body for PacedBody<B> {
    type Data = B::Data;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, BodyError>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) {
            if let Some(deadlines) = &mut self.deadlines {
                deadlines.is_pausing = false;
            }
            let broke_off = |error: B::Error| BodyError::BrokeOff(error.to_string());
            return Poll::Ready(frame.map(|frame| frame.map_err(broke_off)));
        }

        let deadlines = self.deadlines.get_or_insert_with(|| Deadlines {
            timer: Box::pin(sleep(MAX_PAUSE)),
            end: Instant::now() + MAX_TIME,
            is_pausing: true,
        });
        if !deadlines.is_pausing {
            deadlines.is_pausing = true;
            let pause_end = Instant::now() + MAX_PAUSE;
            deadlines.timer.as_mut().reset(pause_end.min(deadlines.end));
        }
        ready!(deadlines.timer.as_mut().poll(cx));
        Poll::Ready(Some(Err(BodyError::TooSlow)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// An answer's body. Its connection counts as idle once that has been handed over in full.
pub(super) struct AnswerBody<B> {
    body: B,
    connection: Arc<ConnectionState>,
}

impl<B> AnswerBody<B> {
    pub fn new(body: B, connection: Arc<ConnectionState>) -> Self {
        Self { body, connection }
    }
}

impl<B: Body + Unpin> Body for AnswerBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B> Drop for AnswerBody<B> {
    fn drop(&mut self) {
        self.connection.mark_idle();
    }
}
