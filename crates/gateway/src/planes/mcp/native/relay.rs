//! Passes a server's reply back to a native client.

use arrestor_rules::approval::ApprovalRules;
use arrestor_rules::json::Object;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::sse::{self, Event};
use bytes::Bytes;
use futures_util::StreamExt;
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::response::Parts;
use http::{HeaderValue, StatusCode};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Incoming;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::pipeline::Flight;
use crate::planes::interim::{Interim, streamed};
use crate::planes::mcp::progress::Progress;
use crate::planes::mcp::said::{Kind, Said};
use crate::planes::mcp::{OPAQUE, SESSION_HEADER, Server, VERSION_HEADER, catalogue, continuation};
use crate::planes::reply::{Reply, outcome_of_status};
use crate::planes::{Body, Response, X_ACCEL_BUFFERING, filter};

fn with_head(upstream: &Parts, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = upstream.status;
    for name in [
        CONTENT_TYPE,
        CACHE_CONTROL,
        RETRY_AFTER,
        ALLOW,
        VERSION_HEADER,
        SESSION_HEADER,
    ] {
        if let Some(value) = upstream.headers.get(&name) {
            response.headers_mut().insert(name, value.clone());
        }
    }
    response
}

/// An event stream may be open for days, so it lasts only `until` its caller is no longer welcome.
pub fn untouched(
    upstream: http::Response<Incoming>,
    until: impl Future + Send + 'static,
) -> Response {
    let (head, body) = upstream.into_parts();
    if !sse::is_stream(&head.headers) {
        return with_head(&head, Body::Right(body.boxed_unsync()));
    }
    let until = async { drop(until.await) };
    let frames = BodyStream::new(body).take_until(until);
    let mut response = with_head(&head, Body::Right(StreamBody::new(frames).boxed_unsync()));
    response
        .headers_mut()
        .insert(X_ACCEL_BUFFERING, HeaderValue::from_static("no"));
    response
}

/// The message with another result, or as it is if there is none.
fn with_result(message: Bytes, result: Option<String>) -> Bytes {
    let edit = |result: String| {
        Some(
            Object::parse(str::from_utf8(&message).ok()?)
                .ok()?
                .edited(&[("result", Some(&result))]),
        )
    };
    result.and_then(edit).map_or(message, Into::into)
}

pub fn with_marks(message: Bytes, server: &str, rules: &ApprovalRules) -> Bytes {
    let page = Said::read(&message)
        .answer()
        .filter(|(kind, _)| *kind == Kind::Success);
    let marked = page.and_then(|(_, page)| catalogue::marked_page(page, server, rules));
    with_result(message, marked)
}

pub async fn rewritten(
    mut reply: Reply<'_>,
    interim: &Interim,
    mut rewrite: impl FnMut(Bytes) -> Result<Bytes, Refusal>,
) -> Result<Response, Refusal> {
    if !reply.is_stream() {
        let message = rewrite(reply.whole().await?)?;
        return Ok(with_head(&reply.head, Body::Left(message.into())));
    }
    // A listening stream may be quiet for long, and its client waits for the head.
    interim.send(Event::comment("open")).await;
    while let Some(mut event) = reply.next_event().await? {
        event.data = event.data.map(&mut rewrite).transpose()?;
        interim.send(event).await;
    }
    Ok(streamed())
}

/// Reads on to the result even when the client has gone, so that the outcome is known.
pub async fn tool_result(
    server: &Server,
    upstream: http::Response<Incoming>,
    flight: &mut Flight,
    request_id: &RawValue,
    progress: &Progress,
) -> Result<Response, Refusal> {
    let mut reply = Reply::new(server, upstream);
    let (status, mut inspector) = (reply.head.status, flight.inspector());
    let mut inspect = |message| filter::message(&mut inspector, message, &OPAQUE);
    if !reply.is_stream() {
        let message = reply.whole().await?;
        let said = Said::read(&message);
        let answer = said.answer();
        flight.settle(
            answer.map_or(outcome_of_status(status), |(kind, _)| kind.outcome()),
            status.as_u16(),
        );
        // In a stream that has begun, the client would wait on past anything but the response to its request.
        let value = |id: &RawValue| serde_json::from_str::<Value>(id.get()).ok();
        let is_unfit = progress.has_begun()
            && (answer.is_none() || said.id.and_then(value) != value(request_id));
        // A bare 5xx ends some clients for good.
        if is_unfit || (answer.is_none() && status.is_server_error()) {
            return Err(match status {
                StatusCode::NOT_FOUND => Cause::UnknownTransportSession.saying(format_args!(
                    "MCP server '{}' has ended this session; initialize again",
                    server.id
                )),
                _ => server.unanswered(status),
            });
        }
        let sealed = match answer.filter(|_| status.is_success()) {
            Some(answer) => conclude(flight, answer).await,
            None => None,
        };
        return Ok(with_head(
            &reply.head,
            Body::Left(inspect(with_result(message, sealed))?.into()),
        ));
    }

    flight.streams();
    let lost = loop {
        let mut event = match reply.next_event().await {
            Ok(Some(event)) => event,
            Ok(None) => break server.lost("its stream ended early"),
            Err(lost) => break lost,
        };
        let said = Said::read(event.data());
        if let Some(answer) = said.answer() {
            let sealed = conclude(flight, answer).await;
            event.data = event
                .data
                .map(|message| inspect(with_result(message, sealed)))
                .transpose()?;
            // Nothing is awaited after this, so the result is written before this thread sends the event on.
            progress.interim.send(event).await;
            reply.release();
            return Ok(streamed());
        }
        if let Some(shifted) = said
            .progress()
            .filter(|_| progress.is_shifted())
            .and_then(|it| progress.continued(&it))
        {
            event.data = Some(shifted.into());
        }
        // A message that is blocked blocks the result too, once that is on record.
        if let Ok(shown) = event.data.take().map(&mut inspect).transpose() {
            event.data = shown;
            progress.interim.send(event).await;
        }
    };
    // A client that can resume will ask for the rest by itself.
    if reply.events.last_id.is_some() {
        Ok(streamed())
    } else {
        Err(lost)
    }
}

/// Returns the result to send in place of the server's, if that asks for another round.
async fn conclude(flight: &mut Flight, (kind, json): (Kind, &str)) -> Option<String> {
    if kind == Kind::NeedsInput {
        flight.settle(kind.outcome(), 200);
        return continuation::seal(flight, json);
    }
    flight.conclude(kind.outcome(), json).await;
    None
}
