//! What every protocol's form of a refusal has in common.

use arrestor_rules::call::Plane;
use arrestor_rules::refusal::{Cause, Refusal};
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};
use uuid::Uuid;

use super::Exchange;
use crate::response::{Response, json_response};

/// The fields by which a program tells one refusal from another.
pub fn fields(refusal: &Refusal, plane: Plane, trace_id: Uuid) -> Value {
    let mut fields = json!({ "code": refusal.cause.code_on(plane), "trace_id": trace_id.simple() });
    if let Some(detection) = refusal.detection {
        fields["loop_type"] = detection.loop_type().into();
    }
    if let Some(approval_id) = refusal.approval_id {
        fields["approval_id"] = json!(approval_id);
    }
    // MCP and A2A clients show no headers, and a stream that has begun has none left.
    if let Some(seconds) = refusal.retry_after_seconds() {
        fields["retry_after_seconds"] = match plane {
            Plane::Mcp | Plane::Llm | Plane::Local => seconds.into(),
            // All the values of an `ErrorInfo`'s metadata are text.
            Plane::A2a => seconds.to_string().into(),
        };
    }
    fields
}

impl Exchange {
    /// The refusal in the form that the REST routes use.
    pub fn refuse(&self, refusal: &Refusal) -> Response {
        let mut error = fields(refusal, self.plane, self.trace.id());
        error["message"] = refusal.message.as_str().into();
        error["type"] = "mcp_error".into();
        self.refusal_response(
            refusal,
            refusal.cause.status(),
            json!({ "error": error }).to_string(),
        )
    }

    /// Counts the refusal, and gives its `body` the headers that say whether to try again.
    pub(super) fn refusal_response(
        &self,
        refusal: &Refusal,
        status: u16,
        body: String,
    ) -> Response {
        self.services.metrics.count_refusal(refusal, self.plane);
        self.trace.fail(refusal.cause.code_on(self.plane));

        let mut response = json_response(body);
        *response.status_mut() =
            StatusCode::from_u16(status).expect("the catalogue holds valid statuses");
        let headers = response.headers_mut();
        if !refusal.is_transient_on(self.plane) {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if let Some(seconds) = refusal.retry_after_seconds() {
            headers.insert(RETRY_AFTER, seconds.into());
        }
        if refusal.cause == Cause::InvalidKey {
            headers.insert(WWW_AUTHENTICATE, self.challenge());
        }
        response
    }
}
