//! Reads the body of an upstream's reply, whole or event by event, within limits of size and time.

use std::time::Duration;

use arrestor_net::root_cause;
use arrestor_rules::refusal::Refusal;
use arrestor_rules::sse::{self, Decoder, Event};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::timeout;

use crate::auth::PrincipalId;
use crate::limits::{BufferLease, Buffers};
use crate::upstream::{ReplyHead, Upstream};

/// The limit for a whole body, and for one event.
const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// How long the end of a stream is waited for, after its last event.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Reply<'a> {
    upstream: &'a Upstream,
    buffers: &'a Buffers,
    principal: PrincipalId,
    pub head: ReplyHead,
    body: Incoming,
    pub decoder: Decoder,
    /// The room for the message that is being read. Whoever keeps the message takes this too.
    pub memory: BufferLease,
    /// Set for a listening stream, which has no limit on its silence.
    pub may_stay_silent: bool,
}

impl<'a> Reply<'a> {
    pub fn new(
        upstream: &'a Upstream,
        buffers: &'a Buffers,
        principal: PrincipalId,
        response: http::Response<Incoming>,
    ) -> Self {
        let (parts, body) = response.into_parts();
        Self {
            upstream,
            buffers,
            principal,
            head: ReplyHead {
                status: parts.status,
                headers: parts.headers,
            },
            body,
            decoder: Decoder::default(),
            memory: BufferLease::default(),
            may_stay_silent: false,
        }
    }

    pub fn is_stream(&self) -> bool {
        self.head.status.is_success() && sse::is_stream(&self.head.headers)
    }

    /// `None` at the end of the stream.
    pub async fn next_event(&mut self) -> Result<Option<(Event, BufferLease)>, Refusal> {
        while self.decoder.complete.is_empty() {
            let Some(chunk) = self.next_chunk().await? else {
                return Ok(None);
            };
            self.make_room(self.decoder.buffered() + chunk.len())
                .await?;
            self.decoder.feed(&chunk);
        }
        let event = self.decoder.complete.pop_front();
        Ok(event.map(|event| (event, std::mem::take(&mut self.memory))))
    }

    pub async fn read_whole(&mut self) -> Result<Bytes, Refusal> {
        let stated_length = self.body.size_hint().lower() as usize;
        self.make_room(stated_length).await?;

        let mut body = Vec::new();
        while let Some(chunk) = self.next_chunk().await? {
            self.make_room(body.len() + chunk.len()).await?;
            // Most replies come in one chunk, which needs no copy.
            if body.is_empty() && self.body.is_end_stream() {
                return Ok(chunk);
            }
            body.reserve(stated_length.saturating_sub(body.len()));
            body.extend_from_slice(&chunk);
        }
        Ok(body.into())
    }

    /// Reads on to a stream's end, so that its connection can be used again.
    pub fn release(self) {
        let mut body = self.body;
        if !body.is_end_stream() {
            tokio::spawn(timeout(RELEASE_TIMEOUT, async move { body.frame().await }));
        }
    }

    async fn make_room(&mut self, bytes: usize) -> Result<(), Refusal> {
        if bytes > MAX_MESSAGE_BYTES {
            let megabytes = MAX_MESSAGE_BYTES >> 20;
            return Err(self
                .upstream
                .gave_no_answer(format_args!("its reply is larger than {megabytes} MiB")));
        }
        if Buffers::is_counted(bytes) {
            let making_room =
                self.buffers
                    .make_room_for_reply(&mut self.memory, self.principal, bytes);
            let no_room = |_| {
                self.upstream
                    .gave_no_answer("this gateway had no room for its reply (--max-buffered-size)")
            };
            Box::pin(timeout(self.upstream.timeout, making_room))
                .await
                .map_err(no_room)?;
        }
        Ok(())
    }

    async fn next_chunk(&mut self) -> Result<Option<Bytes>, Refusal> {
        let upstream = self.upstream;
        let frame = if self.may_stay_silent {
            self.body.frame().await
        } else {
            timeout(upstream.timeout, self.body.frame())
                .await
                .map_err(|_| upstream.stayed_silent())?
        };
        match frame {
            Some(Ok(frame)) => Ok(frame.into_data().ok()),
            Some(Err(error)) => Err(upstream.gave_no_answer(root_cause(&error))),
            None => Ok(None),
        }
    }
}
