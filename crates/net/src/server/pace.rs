//! Ends a connection whose client trickles a request's head in, or does not take its answer.
//!
//! hyper's own timer cannot tell a slow head from an idle connection, and it has none for writes.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client may take nothing of an answer that is waiting for it.
pub const WRITE_TIMEOUT: Duration = Duration::from_mins(1);

/// Words the refusal of a slow head: further header lines, and a JSON body with this message.
pub type SlowHeadRefusal = fn(message: &str) -> (String, String);

/// Where a connection stands between requests.
#[derive(Default)]
pub(super) struct HeadPace {
    head_has_begun: AtomicBool,
    /// While this is set, what arrives is no new head. It stays set after the last answer.
    is_answering: AtomicBool,
}

impl HeadPace {
    pub fn set_answering(&self, is_answering: bool) {
        self.is_answering.store(is_answering, Relaxed);
        self.head_has_begun.store(false, Relaxed);
    }
}

pub(super) struct PacedStream<'a, S> {
    stream: S,
    pace: &'a HeadPace,
    refuse_slow_head: SlowHeadRefusal,
    /// Each of these two is made only when there is something to wait for.
    head_deadline: Option<Pin<Box<Sleep>>>,
    write_deadline: Option<Pin<Box<Sleep>>>,
}

impl<'a, S: AsyncWrite + Unpin> PacedStream<'a, S> {
    pub fn new(stream: S, pace: &'a HeadPace, refuse_slow_head: SlowHeadRefusal) -> Self {
        Self {
            stream,
            pace,
            refuse_slow_head,
            head_deadline: None,
            write_deadline: None,
        }
    }

    /// hyper has no request to answer, so this is written past it, if the socket takes it at once.
    fn write_refusal(&mut self, cx: &mut Context<'_>) {
        let message = format!("The request's headers took over {HEAD_TIMEOUT:?} to arrive");
        let (more_headers, body) = (self.refuse_slow_head)(&message);
        let refusal = format!(
            "HTTP/1.1 408 Request Timeout\r\nconnection: close\r\n\
             content-type: application/json\r\n{more_headers}\r\n{body}"
        );
        let _written = Pin::new(&mut self.stream).poll_write(cx, refusal.as_bytes());
    }

    fn limit_wait<T>(
        &mut self,
        written: Poll<io::Result<T>>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<T>> {
        if written.is_ready() {
            self.write_deadline = None;
            return written;
        }
        let deadline = self
            .write_deadline
            .get_or_insert_with(|| Box::pin(sleep(WRITE_TIMEOUT)));
        ready!(deadline.as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for PacedStream<'_, S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let pace = self.pace;
        let read = Pin::new(&mut self.stream).poll_read(cx, buffer);
        if read.is_ready() {
            let begins_head =
                !pace.is_answering.load(Relaxed) && !pace.head_has_begun.load(Relaxed);
            if begins_head {
                pace.head_has_begun.store(true, Relaxed);
                self.head_deadline = None;
            }
        } else if pace.head_has_begun.load(Relaxed) {
            let deadline = self
                .head_deadline
                .get_or_insert_with(|| Box::pin(sleep(HEAD_TIMEOUT)));
            ready!(deadline.as_mut().poll(cx));
            self.write_refusal(cx);
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for PacedStream<'_, S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.limit_wait(written, cx)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        self.limit_wait(written, cx)
    }

    /// With this, hyper writes a large body from where it is, and makes no copy of it.
    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
