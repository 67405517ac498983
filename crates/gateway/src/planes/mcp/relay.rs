//! Passes a server's reply back to a native client, watching a tool call's for its outcome.

use std::sync::Arc;

use arrestor_rules::refusal::Refusal;
use bytes::Bytes;
use http::HeaderValue;
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::response::Parts;
use http_body_util::BodyExt;
use http_body_util::channel::{Channel, Sender};
use hyper::body::Incoming;
use serde_json::value::RawValue;

use super::{SESSION_HEADER, Server, VERSION_HEADER, native, reply};
use crate::pipeline::Flight;
use crate::planes::{Body, Response, sse};

fn with_head(upstream: Parts, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = upstream.status;
    for name in [CONTENT_TYPE, CACHE_CONTROL, RETRY_AFTER, ALLOW, VERSION_HEADER, SESSION_HEADER] {
        if let Some(value) = upstream.headers.get(&name) {
            response.headers_mut().insert(name, value.clone());
        }
    }
    if reply::is_event_stream(&upstream.headers) {
        response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    }
    response
}

pub fn untouched(upstream: http::Response<Incoming>) -> Response {
    let (head, body) = upstream.into_parts();
    with_head(head, Body::Right(body.boxed_unsync()))
}

pub async fn watched(
    server: Arc<Server>,
    upstream: http::Response<Incoming>,
    mut flight: Flight,
    request_id: Box<RawValue>,
) -> Result<Response, Refusal> {
    let (head, body) = upstream.into_parts();
    if head.status.is_success() && reply::is_event_stream(&head.headers) {
        let (client, stream) = Channel::new(1);
        tokio::spawn(pump(server, body, client, flight, request_id));
        return Ok(with_head(head, Body::Right(stream.boxed_unsync())));
    }
    let message = reply::whole(&server, body).await.map_err(|refusal| flight.fail(refusal))?;
    flight.settle(
        reply::outcome(&message).unwrap_or(reply::outcome_of_status(head.status)),
        head.status.as_u16(),
    );
    Ok(with_head(head, Body::Left(message.into())))
}

/// Reads on to the result even when the client has gone, so that the outcome is known.
async fn pump(
    server: Arc<Server>,
    mut upstream: Incoming,
    mut client: Sender<Bytes, hyper::Error>,
    mut flight: Flight,
    request_id: Box<RawValue>,
) {
    let mut events = sse::Decoder::default();
    let lost = loop {
        let piece = match reply::next_piece(&server, &mut upstream, events.buffered()).await {
            Ok(Some(piece)) => piece,
            Ok(None) => break server.lost("its stream ended early"),
            Err(lost) => break lost,
        };
        let Some(outcome) = events.feed(&piece).iter().find_map(|data| reply::outcome(data)) else {
            client.send_data(piece).await.ok();
            continue;
        };
        flight.settle(outcome, 200);
        drop(flight);
        let mut next = Some(piece);
        while let Some(piece) = next
            && client.send_data(piece).await.is_ok()
        {
            next = reply::next_piece(&server, &mut upstream, 0).await.ok().flatten();
        }
        return;
    };
    // A client that cannot resume would otherwise wait for a result that never comes.
    if !events.resumable {
        let error = native::error_message(&lost, Some(&request_id), flight.call.trace_id);
        client.send_data(format!("\n\nevent: message\ndata: {error}\n\n").into()).await.ok();
    }
}
