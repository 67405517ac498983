//! A plane only translates: a request into a `Call`, and an answer or a refusal back into its protocol.

mod interim;
pub mod mcp;
mod request;
mod session;
mod sse;

use std::sync::Arc;

use arrestor_net::secret::bearer;
use arrestor_rules::Time;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use chrono::Utc;
use http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderName, HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{Either, Full};
use serde_json::{Value, json};
use tokio_util::task::task_tracker::TaskTrackerToken;
use uuid::Uuid;

use crate::pipeline;
use crate::server::Worker;
use crate::snapshot::Caller;

pub const X_TRACE_ID: HeaderName = HeaderName::from_static("x-trace-id");
const X_API_KEY: HeaderName = HeaderName::from_static("x-api-key");
const X_ACCEL_BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");
const JSON: HeaderValue = HeaderValue::from_static("application/json");

pub type Body = Either<Full<Bytes>, UnsyncBoxBody<Bytes, hyper::Error>>;
pub type Response = http::Response<Body>;

/// One request, as every plane sees it.
pub struct Exchange {
    worker: Arc<Worker>,
    pub head: Parts,
    received_at: Time,
    pub trace_id: Uuid,
    _busy: TaskTrackerToken,
}

impl Exchange {
    pub fn new(worker: &Arc<Worker>, head: Parts) -> Self {
        let (worker, _busy) = (worker.clone(), worker.shared.busy.token());
        Self { worker, head, received_at: Utc::now(), trace_id: Uuid::new_v4(), _busy }
    }

    fn authenticate(&self) -> Result<Arc<Caller>, Refusal> {
        let (shared, headers) = (&self.worker.shared, &self.head.headers);
        shared.site.check(headers).map_err(|why| Cause::ForeignSite.saying(why))?;
        let header = |name| headers.get(name).map(HeaderValue::as_bytes);
        let key = header(AUTHORIZATION).and_then(bearer).or_else(|| header(X_API_KEY));
        pipeline::authenticate(shared, key.map(Digest::of), self.received_at)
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
