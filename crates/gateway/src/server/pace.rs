//! Refuses a request whose head trickles in. hyper's own timer cannot tell that from an idle connection.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use arrestor_rules::refusal::Cause;
use serde_json::json;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::tcp::ReadHalf;
use tokio::time::{Sleep, sleep};
use uuid::Uuid;

const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

/// hyper has no request to answer, so this is written past it.
fn refusal() -> String {
    let trace_id = Uuid::new_v4().simple();
    let (code, message) = (
        Cause::SlowRequest.code(),
        format!("The request's headers took over {HEAD_TIMEOUT:?} to arrive"),
    );
    format!(
        "HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-type: application/json\r\n\
         x-trace-id: {trace_id}\r\n\r\n{}",
        json!({ "error": { "message": message, "type": "mcp_error", "code": code, "trace_id": trace_id } })
    )
}

/// Where a connection stands.
#[derive(Default)]
pub struct Pace {
    head_has_begun: AtomicBool,
    /// While this is set, what arrives is no new head. It stays set after a connection's last answer.
    is_answering: AtomicBool,
}

impl Pace {
    pub fn set_answering(&self, is_answering: bool) {
        self.is_answering.store(is_answering, Relaxed);
        self.head_has_begun.store(false, Relaxed);
    }

    pub fn watch<'a>(&'a self, stream: ReadHalf<'a>) -> Paced<'a> {
        Paced {
            stream,
            pace: self,
            deadline: None,
        }
    }
}

pub struct Paced<'a> {
    stream: ReadHalf<'a>,
    pace: &'a Pace,
    /// Made only for a head that comes in several pieces.
    deadline: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Paced<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Pace {
            head_has_begun,
            is_answering,
        } = self.pace;
        let read = Pin::new(&mut self.stream).poll_read(cx, buffer);
        if read.is_ready() {
            if !is_answering.load(Relaxed) && !head_has_begun.swap(true, Relaxed) {
                self.deadline = None;
            }
        } else if head_has_begun.load(Relaxed) {
            ready!(
                self.deadline
                    .get_or_insert_with(|| Box::pin(sleep(HEAD_TIMEOUT)))
                    .as_mut()
                    .poll(cx)
            );
            self.stream.as_ref().try_write(refusal().as_bytes())?;
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        read
    }
}
