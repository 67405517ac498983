//! A caller's own message on its way to an upstream, as a source for the relay.

use arrestor_rules::call::Plane;
use arrestor_rules::refusal::Refusal;
use bytes::Bytes;
use http::Request;

use super::{CancelNotice, HttpClient, Reply, Requester, SecondTry};
use crate::dispatch::flight::{FlightEvent, FlightState};
use crate::dispatch::relay::{Piece, Source};
use crate::limits::BufferLease;
use crate::upstream::Upstream;

pub struct MessageSource<'a> {
    http: &'a HttpClient,
    upstream: &'a Upstream,
    requester: Requester<'a>,
    /// `None` once it is sent.
    request: Option<Request<Bytes>>,
    /// The reply, if it is a stream.
    stream: Option<Box<Reply<'a>>>,
    pub cancel_notice: Option<CancelNotice>,
    pub second_try: Option<Box<SecondTry<'a>>>,
    pub may_stay_silent: bool,
}

impl<'a> MessageSource<'a> {
    pub fn new(
        http: &'a HttpClient,
        upstream: &'a Upstream,
        requester: Requester<'a>,
        request: Request<Bytes>,
    ) -> Self {
        Self {
            http,
            upstream,
            requester,
            request: Some(request),
            stream: None,
            cancel_notice: None,
            second_try: None,
            may_stay_silent: false,
        }
    }

    /// Sends a request to which the gateway has added a member, and if need be the caller's own.
    async fn send_with_second_try(
        &mut self,
        request: Request<Bytes>,
        second_try: Box<SecondTry<'_>>,
        takes_streams: bool,
    ) -> Result<Piece, Refusal> {
        let as_written = request.clone().map(|_| second_try.body.clone());
        match self.send(request, takes_streams).await? {
            Piece::Whole(head, body, _) if SecondTry::is_needed(head.status, &body) => {}
            piece => return Ok(piece),
        }
        let piece = self.send(as_written, takes_streams).await?;
        if let Piece::StreamHead(head) | Piece::Whole(head, ..) = &piece
            && head.status.is_success()
        {
            second_try.note_success();
        }
        Ok(piece)
    }

    async fn send(
        &mut self,
        request: Request<Bytes>,
        takes_streams: bool,
    ) -> Result<Piece, Refusal> {
        let mut reply = self
            .http
            .send(self.upstream, self.requester, request)
            .await?;
        if !takes_streams || !reply.is_stream() {
            let body = reply.read_whole().await?;
            return Ok(Piece::Whole(reply.head, body, reply.memory));
        }
        let head = std::mem::take(&mut reply.head);
        reply.may_stay_silent = self.may_stay_silent;
        self.stream = Some(Box::new(reply));
        Ok(Piece::StreamHead(head))
    }
}

impl Source for MessageSource<'_> {
    fn upstream(&self) -> &Upstream {
        self.upstream
    }

    async fn next(
        &mut self,
        state: &mut FlightState,
        takes_streams: bool,
    ) -> Result<Piece, Refusal> {
        if let Some(request) = self.request.take() {
            state.advance(FlightEvent::Sending);
            if let Some(second_try) = self.second_try.take() {
                let sending = self.send_with_second_try(request, second_try, takes_streams);
                return Box::pin(sending).await;
            }
            return self.send(request, takes_streams).await;
        }
        let stream = self
            .stream
            .as_mut()
            .expect("a whole reply is the last piece");
        let next_event = stream.next_event().await;
        // A client that can resume a stream asks for the rest by itself, however the stream ended.
        let is_resumable = stream.decoder.last_id.is_some();
        let is_from_model = self.upstream.plane == Plane::Llm;
        match next_event {
            Ok(Some((event, memory))) if is_from_model => {
                Ok(Piece::Event(event.bare_error().unwrap_or(event), memory))
            }
            Ok(None) if is_from_model => Ok(match stream.decoder.take_rest().bare_error() {
                Some(error) => Piece::Event(error, BufferLease::default()),
                None => Piece::StreamEnd { is_resumable },
            }),
            Ok(Some((event, memory))) => Ok(Piece::Event(event, memory)),
            Ok(None) => Ok(Piece::StreamEnd { is_resumable }),
            Err(_) if is_resumable && self.upstream.plane == Plane::Mcp => {
                Ok(Piece::StreamEnd { is_resumable })
            }
            Err(refusal) => Err(refusal),
        }
    }

    fn release(self) {
        if let Some(stream) = self.stream {
            stream.release();
        }
    }

    fn cancellation(&self) -> Option<Request<Bytes>> {
        Some(self.cancel_notice.as_ref()?.to_request(self.upstream))
    }
}
