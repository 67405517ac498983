//! Reads an upstream's reply, whether it comes as one JSON object or as an event stream.

use std::time::Duration;

use arrestor_net::root_cause;
use arrestor_rules::audit::Outcome;
use arrestor_rules::refusal::Refusal;
use arrestor_rules::sse::{self, Decoder, Event};
use bytes::{Bytes, BytesMut};
use http::response::Parts;
use http::{Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::timeout;

use super::Upstream;

const MAX_MESSAGE_BYTES: usize = 64 << 20;

pub struct Reply<'a> {
    upstream: &'a Upstream,
    pub head: Parts,
    body: Incoming,
    pub events: Decoder,
}

impl<'a> Reply<'a> {
    pub fn new(upstream: &'a Upstream, response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        Self {
            upstream,
            head,
            body,
            events: Decoder::default(),
        }
    }

    pub fn is_stream(&self) -> bool {
        self.head.status.is_success() && sse::is_stream(&self.head.headers)
    }

    pub async fn next_event(&mut self) -> Result<Option<Event>, Refusal> {
        while self.events.complete.is_empty()
            && let Some(piece) = self.next_piece(self.events.buffered()).await?
        {
            self.events.feed(&piece);
        }
        Ok(self.events.complete.pop_front())
    }

    pub async fn whole(&mut self) -> Result<Bytes, Refusal> {
        let mut all = BytesMut::new();
        while let Some(piece) = self.next_piece(all.len()).await? {
            // Most replies come in one piece, which needs no copy.
            if all.is_empty() && self.body.is_end_stream() {
                return Ok(piece);
            }
            all.extend_from_slice(&piece);
        }
        Ok(all.freeze())
    }

    /// Reading on to a stream's end lets its connection be used again.
    pub fn release(self) {
        let mut body = self.body;
        tokio::spawn(timeout(Duration::from_secs(1), async move {
            body.frame().await
        }));
    }

    async fn next_piece(&mut self, held: usize) -> Result<Option<Bytes>, Refusal> {
        let upstream = self.upstream;
        if held > MAX_MESSAGE_BYTES {
            return Err(upstream.lost(format_args!(
                "its reply is larger than {} MiB",
                MAX_MESSAGE_BYTES >> 20
            )));
        }
        let frame = timeout(upstream.patience, self.body.frame())
            .await
            .map_err(|_| upstream.silent())?;
        let frame = frame
            .transpose()
            .map_err(|error| upstream.lost(root_cause(&error)))?;
        Ok(frame.and_then(|frame| frame.into_data().ok()))
    }
}

/// What an HTTP status says about a call when no answer of its protocol came with it.
pub fn outcome_of_status(status: StatusCode) -> Outcome {
    if status.is_client_error() {
        Outcome::Error
    } else {
        Outcome::Unknown
    }
}
