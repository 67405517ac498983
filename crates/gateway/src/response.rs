//! The HTTP responses that the gateway writes.

use std::convert::Infallible;

use arrestor_rules::sse::{self, Event};
use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{Either, Full};

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");
const X_ACCEL_BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");

/// A response whose body is all there. Handlers answer with one.
pub type Response = http::Response<Bytes>;

/// A body as it goes on the wire: whole, or as a stream of events.
pub type WireBody = Either<Full<Bytes>, UnsyncBoxBody<Bytes, Infallible>>;

pub fn json_response(json: impl Into<Bytes>) -> Response {
    let mut response = Response::new(json.into());
    response.headers_mut().insert(CONTENT_TYPE, JSON);
    response
}

pub fn empty_response(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}

/// Marks a response as an event stream, which no proxy on the way may buffer.
pub fn add_stream_headers(headers: &mut HeaderMap) {
    let media_type = HeaderValue::from_static(sse::MEDIA_TYPE);
    let no_cache = HeaderValue::from_static("no-cache");
    headers.entry(CONTENT_TYPE).or_insert(media_type);
    headers.entry(CACHE_CONTROL).or_insert(no_cache);
    headers.insert(X_ACCEL_BUFFERING, HeaderValue::from_static("no"));
}

/// The events as they are written in a stream.
pub fn encode_events(mut events: Vec<Event>) -> Bytes {
    // There is usually one, which then needs no further copy.
    if events.len() == 1 {
        return events.remove(0).encode();
    }
    let encoded: Vec<Bytes> = events.into_iter().map(Event::encode).collect();
    encoded.concat().into()
}

/// The headers of `source` whose names `is_wanted` accepts.
pub fn select_headers(source: &HeaderMap, is_wanted: impl Fn(&str) -> bool) -> HeaderMap {
    // Room for the few that are added afterwards.
    let mut selected = HeaderMap::with_capacity(12);
    for (name, value) in source {
        if is_wanted(name.as_str()) {
            selected.append(name, value.clone());
        }
    }
    selected
}
