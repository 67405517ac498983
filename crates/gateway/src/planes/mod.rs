//! A plane only translates: a request into a `Call`, and an answer or a refusal back into its protocol.

pub mod a2a;
mod filter;
mod interim;
pub mod llm;
pub mod mcp;
mod reply;
mod request;
mod session;
mod upstream;

use std::sync::Arc;

use arrestor_net::secret::bearer;
use arrestor_rules::Time;
use arrestor_rules::call::{Call, Plane};
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{Either, Full};
pub use request::RequestBody;
use serde_json::{Value, json};
use session::Session;
use tokio_util::task::task_tracker::TaskTrackerToken;
pub use upstream::Upstream;
use uuid::{NoContext, Timestamp, Uuid};

use crate::pipeline::{self, Permit, Proposal};
use crate::server::Worker;
use crate::snapshot::Caller;
use crate::trace::Trace;

pub const X_TRACE_ID: HeaderName = HeaderName::from_static("x-trace-id");
const X_API_KEY: HeaderName = HeaderName::from_static("x-api-key");
const X_ACCEL_BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");
const JSON: HeaderValue = HeaderValue::from_static("application/json");

pub type Body = Either<Full<Bytes>, UnsyncBoxBody<Bytes, hyper::Error>>;
pub type Response = http::Response<Body>;

/// One request, as every plane sees it.
pub struct Exchange {
    worker: Arc<Worker>,
    plane: Plane,
    pub head: Parts,
    received_at: Time,
    pub trace_id: Uuid,
    trace: Trace,
    _busy: TaskTrackerToken,
}

impl Exchange {
    pub fn new(worker: &Arc<Worker>, head: Parts) -> Self {
        let (worker, _busy) = (worker.clone(), worker.shared.busy.token());
        let route = head.uri.path().split('/').nth(1);
        let trace = worker
            .shared
            .tracer
            .begin(&head.headers, matches!(route, Some("mcp" | "v1" | "a2a")));
        let plane = match route {
            Some("v1") => Plane::Llm,
            Some("a2a") => Plane::A2a,
            _ => Plane::Mcp,
        };
        Self {
            received_at: worker.shared.clock.now(),
            worker,
            plane,
            head,
            trace_id: trace.id().unwrap_or_else(Uuid::new_v4),
            trace,
            _busy,
        }
    }

    fn authenticate(&self) -> Result<Arc<Caller>, Refusal> {
        let (shared, headers) = (&self.worker.shared, &self.head.headers);
        shared
            .site
            .check(headers)
            .map_err(|why| Cause::ForeignSite.saying(why))?;
        let header = |name| headers.get(name).map(HeaderValue::as_bytes);
        let key = header(AUTHORIZATION)
            .and_then(bearer)
            .or_else(|| header(X_API_KEY));
        pipeline::authenticate(shared, key.map(Digest::of), self.received_at)
    }

    fn require(&self, method: Method) -> Result<(), Refusal> {
        if self.head.method == method {
            return Ok(());
        }
        Err(Cause::MethodNotAllowed.saying(format_args!("This route takes {method}")))
    }

    fn call(
        &self,
        session: Option<&Session>,
        target: Arc<str>,
        operation: String,
        arguments_digest: Digest,
    ) -> Call {
        let at = self.received_at;
        Call {
            id: Uuid::new_v7(Timestamp::from_unix(
                NoContext,
                at.timestamp() as u64,
                at.timestamp_subsec_nanos(),
            )),
            trace_id: self.trace_id,
            received_at: at,
            session: session.map(|session| session.id.clone()),
            session_source: session.map(|session| session.source),
            ..Call::new(self.plane, target, operation, arguments_digest)
        }
    }

    /// The caller's headers that an upstream may see: those that any can use, and the plane's own.
    fn passed_headers(&self, is_planes_own: impl Fn(&str) -> bool) -> HeaderMap {
        let mut headers = HeaderMap::with_capacity(12);
        for (name, value) in &self.head.headers {
            let is_common = matches!(name.as_str(), "accept" | "user-agent" | "baggage");
            if is_common || is_planes_own(name.as_str()) {
                headers.append(name, value.clone());
            }
        }
        self.trace.pass_on(&mut headers);
        // The caller's own content type could name a charset in which the body reads differently.
        if self.head.method == Method::POST {
            headers.insert(CONTENT_TYPE, JSON);
        }
        headers
    }

    fn govern(
        &self,
        caller: Arc<Caller>,
        proposal: Proposal<'_>,
    ) -> impl Future<Output = Result<Permit, Refusal>> {
        pipeline::govern(&self.worker.shared, caller, proposal, &self.trace)
    }

    fn describe(&self, refusal: &Refusal) -> Value {
        describe(refusal, self.plane, self.trace_id)
    }

    /// The refusal in the form that the REST routes use.
    pub fn refuse(&self, refusal: &Refusal) -> Response {
        let mut error = self.describe(refusal);
        error["message"] = refusal.message.as_str().into();
        error["type"] = "mcp_error".into();
        self.refusal_response(
            refusal,
            refusal.cause.status(),
            json!({ "error": error }).to_string(),
        )
    }

    fn refusal_response(&self, refusal: &Refusal, status: u16, body: String) -> Response {
        self.worker
            .shared
            .metrics
            .refusals
            .get_or_create(&[("code", refusal.cause.code_on(self.plane))])
            .inc();
        self.trace.fail(refusal.cause.code_on(self.plane));
        let mut response = json_response(body.into());
        *response.status_mut() =
            StatusCode::from_u16(status).expect("the catalogue holds valid statuses");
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
fn describe(refusal: &Refusal, plane: Plane, trace_id: Uuid) -> Value {
    let mut fields = json!({ "code": refusal.cause.code_on(plane), "trace_id": trace_id.simple() });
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
