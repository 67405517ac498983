//! Reads a server's answer, whether it comes as one JSON object or in an event stream.

use arrestor_net::root_cause;
use arrestor_rules::audit::Outcome;
use arrestor_rules::refusal::Refusal;
use bytes::{Bytes, BytesMut};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::server::{SILENCE_LIMIT, Server};
use crate::planes::sse;

const MAX_REPLY_BYTES: usize = 64 << 20;

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let media_type =
        headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().get(.."text/event-stream".len()));
    media_type.is_some_and(|media_type| media_type.eq_ignore_ascii_case(b"text/event-stream"))
}

#[derive(Deserialize)]
struct ToolResult {
    #[serde(rename = "isError")]
    is_error: Option<bool>,
}

impl ToolResult {
    fn outcome(self) -> Outcome {
        if self.is_error == Some(true) { Outcome::Error } else { Outcome::Success }
    }
}

pub fn outcome_of_result(result: &[u8]) -> Outcome {
    serde_json::from_slice(result).map_or(Outcome::Error, ToolResult::outcome)
}

/// How a call ended, if this JSON-RPC message is a response.
pub fn outcome(message: &[u8]) -> Option<Outcome> {
    #[derive(Deserialize)]
    struct Response {
        result: Option<ToolResult>,
        error: Option<IgnoredAny>,
    }
    let Response { result, error } = serde_json::from_slice(message).ok()?;
    error.map(|_| Outcome::Error).or(result.map(ToolResult::outcome))
}

/// What an HTTP status says about a call when no JSON-RPC response came with it.
pub fn outcome_of_status(status: StatusCode) -> Outcome {
    if status.is_client_error() { Outcome::Error } else { Outcome::Unknown }
}

/// The next piece of a body, of which `held` bytes are in memory already.
pub async fn next_piece(server: &Server, body: &mut Incoming, held: usize) -> Result<Option<Bytes>, Refusal> {
    if held > MAX_REPLY_BYTES {
        return Err(server.lost(format_args!("its reply is larger than {} MiB", MAX_REPLY_BYTES >> 20)));
    }
    let frame =
        tokio::time::timeout(SILENCE_LIMIT, body.frame()).await.map_err(|silence| server.lost(silence))?;
    let frame = frame.transpose().map_err(|error| server.lost(root_cause(&error)))?;
    Ok(frame.and_then(|frame| frame.into_data().ok()))
}

pub async fn whole(server: &Server, mut body: Incoming) -> Result<Bytes, Refusal> {
    let Some(first) = next_piece(server, &mut body, 0).await? else { return Ok(Bytes::new()) };
    // Most replies come in one piece, which needs no copy.
    if hyper::body::Body::is_end_stream(&body) {
        return Ok(first);
    }
    let mut all = BytesMut::from(&first[..]);
    while let Some(piece) = next_piece(server, &mut body, all.len()).await? {
        all.extend_from_slice(&piece);
    }
    Ok(all.freeze())
}

/// The response message alone, without the notifications that may come before it.
pub async fn response(server: &Server, reply: Response<Incoming>) -> Result<Bytes, Refusal> {
    if !is_event_stream(reply.headers()) {
        return whole(server, reply.into_body()).await;
    }
    let (mut body, mut events) = (reply.into_body(), sse::Decoder::default());
    while let Some(piece) = next_piece(server, &mut body, events.buffered()).await? {
        if let Some(message) = events.feed(&piece).into_iter().find(|data| outcome(data).is_some()) {
            // Reading on to the stream's end lets the connection be used again.
            tokio::spawn(tokio::time::timeout(std::time::Duration::from_secs(1), async move {
                body.frame().await
            }));
            return Ok(message.into());
        }
    }
    Err(server.lost("its stream ended early"))
}
