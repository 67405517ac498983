//! Reads a server's reply, whether it comes as one JSON object or as an event stream.

use std::borrow::Cow;
use std::time::Duration;

use arrestor_net::root_cause;
use arrestor_rules::audit::Outcome;
use arrestor_rules::json::Object;
use arrestor_rules::refusal::Refusal;
use bytes::{Bytes, BytesMut};
use http::response::Parts;
use http::{Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::Server;
use crate::planes::sse::{self, Decoder, Event};

const MAX_MESSAGE_BYTES: usize = 64 << 20;

pub struct Reply<'a> {
    server: &'a Server,
    pub head: Parts,
    body: Incoming,
    pub events: Decoder,
}

impl<'a> Reply<'a> {
    pub fn new(server: &'a Server, response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        Self { server, head, body, events: Decoder::default() }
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
        tokio::spawn(timeout(Duration::from_secs(1), async move { body.frame().await }));
    }

    async fn next_piece(&mut self, held: usize) -> Result<Option<Bytes>, Refusal> {
        let server = self.server;
        if held > MAX_MESSAGE_BYTES {
            return Err(server.lost(format_args!("its reply is larger than {} MiB", MAX_MESSAGE_BYTES >> 20)));
        }
        let frame = timeout(server.patience, self.body.frame()).await.map_err(|_| server.silent())?;
        let frame = frame.transpose().map_err(|error| server.lost(root_cause(&error)))?;
        Ok(frame.and_then(|frame| frame.into_data().ok()))
    }
}

/// One JSON-RPC message from a server. Anything else reads as a message with no members.
#[derive(Default, Deserialize)]
pub struct Said<'a> {
    #[serde(borrow)]
    pub id: Option<&'a RawValue>,
    pub method: Option<Cow<'a, str>>,
    params: Option<&'a RawValue>,
    result: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Success,
    /// A result with `isError`.
    ToolError,
    NeedsInput,
    /// A JSON-RPC error.
    Error,
}

impl Kind {
    pub fn outcome(self) -> Outcome {
        if matches!(self, Self::Success | Self::NeedsInput) { Outcome::Success } else { Outcome::Error }
    }
}

impl<'a> Said<'a> {
    pub fn read(message: &'a [u8]) -> Self {
        serde_json::from_slice(message).unwrap_or_default()
    }

    /// The result or the error, if this is a response.
    pub fn answer(&self) -> Option<(Kind, &'a str)> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Facts {
            is_error: Option<bool>,
            result_type: Option<String>,
        }
        if let Some(error) = self.error {
            return Some((Kind::Error, error.get()));
        }
        let result = self.result?.get();
        let kind = match serde_json::from_str(result) {
            Ok(Facts { result_type: Some(kind), .. }) if kind == "input_required" => Kind::NeedsInput,
            Ok(Facts { is_error: None | Some(false), .. }) => Kind::Success,
            _ => Kind::ToolError,
        };
        Some((kind, result))
    }

    /// The parameters, if this is a progress notification.
    pub fn progress(&self) -> Option<Object<'a>> {
        let params = self.params.filter(|_| self.method.as_deref() == Some("notifications/progress"))?;
        Object::parse(params.get()).ok()
    }
}

/// What an HTTP status says about a call when no JSON-RPC response came with it.
pub fn outcome_of_status(status: StatusCode) -> Outcome {
    if status.is_client_error() { Outcome::Error } else { Outcome::Unknown }
}
