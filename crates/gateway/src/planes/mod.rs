//! A plane only translates: a request into a `Call`, and an answer or a refusal back into its protocol.

pub mod mcp;
mod sse;

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::secret::bearer;
use arrestor_rules::Time;
use arrestor_rules::call::SessionId;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use chrono::Utc;
use http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderName, HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Either, Full, LengthLimitError, Limited};
use hyper::body::{Body as _, Incoming};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::pipeline;
use crate::server::Worker;
use crate::snapshot::Caller;

pub const X_TRACE_ID: HeaderName = HeaderName::from_static("x-trace-id");
const X_SESSION_ID: HeaderName = HeaderName::from_static("x-session-id");
const X_API_KEY: HeaderName = HeaderName::from_static("x-api-key");
const JSON: HeaderValue = HeaderValue::from_static("application/json");

const MAX_REQUEST_BYTES: usize = 16 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_mins(1);

pub type Body = Either<Full<Bytes>, UnsyncBoxBody<Bytes, hyper::Error>>;
pub type Response = http::Response<Body>;

/// One request, as every plane sees it.
pub struct Exchange<'a> {
    worker: &'a Arc<Worker>,
    head: &'a Parts,
    received_at: Time,
    pub trace_id: Uuid,
}

impl<'a> Exchange<'a> {
    pub fn new(worker: &'a Arc<Worker>, head: &'a Parts) -> Self {
        Self { worker, head, received_at: Utc::now(), trace_id: Uuid::new_v4() }
    }

    fn authenticate(&self) -> Result<Arc<Caller>, Refusal> {
        let header = |name| self.head.headers.get(name).map(HeaderValue::as_bytes);
        let key = header(AUTHORIZATION).and_then(bearer).or_else(|| header(X_API_KEY));
        pipeline::authenticate(&self.worker.shared, key.map(Digest::of), self.received_at)
    }

    fn session(&self) -> Result<Option<SessionId>, Refusal> {
        let mut values = self.head.headers.get_all(X_SESSION_ID).into_iter();
        let Some(first) = values.next() else { return Ok(None) };
        if values.any(|other| other != first) {
            return Err(Cause::InvalidSessionId.saying("X-Session-Id was sent twice, with different values"));
        }
        Ok(Some(SessionId::parse(first)?))
    }

    /// The refusal in the form that the REST routes use.
    pub fn refuse(&self, refusal: &Refusal) -> Response {
        let mut error = describe(refusal, self.trace_id);
        error["message"] = refusal.message.as_str().into();
        error["type"] = "mcp_error".into();
        self.refusal_response(refusal, refusal.cause.status(), json!({ "error": error }).to_string())
    }

    fn refusal_response(&self, refusal: &Refusal, status: u16, body: String) -> Response {
        self.worker.shared.metrics.refusals.get_or_create(&[("code", refusal.cause.code())]).inc();
        let mut response = json_response(body.into());
        *response.status_mut() = StatusCode::from_u16(status).expect("the catalogue holds valid statuses");
        let headers = response.headers_mut();
        if !refusal.is_transient() {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if let Some(seconds) = refusal.retry_after_seconds() {
            headers.insert(RETRY_AFTER, seconds.into());
        }
        if refusal.cause == Cause::InvalidKey {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

/// The fields that every form of a refusal has.
fn describe(refusal: &Refusal, trace_id: Uuid) -> Value {
    let mut fields = json!({ "code": refusal.cause.code(), "trace_id": trace_id.simple() });
    if let Some(detection) = refusal.detection {
        fields["loop_type"] = detection.loop_type().into();
    }
    if let Some(approval_id) = refusal.approval_id {
        fields["approval_id"] = json!(approval_id);
    }
    fields
}

fn json_response(json: Bytes) -> Response {
    let mut response = Response::new(Body::Left(Full::new(json)));
    response.headers_mut().insert(CONTENT_TYPE, JSON);
    response
}

async fn read_request(body: Incoming) -> Result<Bytes, Refusal> {
    let too_large =
        || Cause::TooLarge.saying(format_args!("The request is larger than {} MiB", MAX_REQUEST_BYTES >> 20));
    if body.size_hint().lower() > MAX_REQUEST_BYTES as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(REQUEST_TIMEOUT, Limited::new(body, MAX_REQUEST_BYTES).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => {
            Err(Cause::InvalidRequest.saying(format_args!("The request body broke off: {error}")))
        }
        Err(_) => Err(Cause::SlowRequest
            .saying(format_args!("The request body took over {REQUEST_TIMEOUT:?} to arrive"))),
    }
}

fn json_text(body: &[u8]) -> Result<&str, Refusal> {
    let text = str::from_utf8(body)
        .map_err(|why| Cause::MalformedJson.saying(format_args!("The body is not UTF-8: {why}")))?;
    Ok(text.trim_start_matches('\u{feff}'))
}
