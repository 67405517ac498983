//! A refusal in MCP's form: a JSON-RPC error, or a tool result that the model can read.

use arrestor_rules::call::Plane;
use arrestor_rules::jsonrpc;
use arrestor_rules::refusal::{Cause, Refusal};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::REVISIONS;
use crate::protocols::{Exchange, refusal};
use crate::response::Response;
use crate::upstream::mcp::headers;

/// As much as was known of a request when it was refused.
#[derive(Default)]
pub struct RefusedRequest {
    pub id: Option<Box<RawValue>>,
    /// Set for a tool call in a workspace with `mcp.refusals: result`.
    pub wants_result: bool,
}

pub fn refuse(exchange: &Exchange, refusal: &Refusal, request: &RefusedRequest) -> Response {
    let cause = refusal.cause;
    let request_headers = &exchange.head.headers;
    let is_stateless = headers::is_stateless(request_headers);

    let mut details = refusal::fields(refusal, Plane::Mcp, exchange.trace.id());
    details["http_status"] = cause.status().into();
    if cause == Cause::UnsupportedRevision {
        let requested = request_headers
            .get(headers::VERSION)
            .and_then(|version| version.to_str().ok());
        details["supported"] = json!(REVISIONS);
        details["requested"] = json!(requested);
    }

    // Most refusals get HTTP 200, because some clients do not survive an error status.
    let needs_status = request.id.is_none() || is_transport_fault(cause, is_stateless);
    let status = if needs_status { cause.status() } else { 200 };
    let (member, json) = if cause == Cause::ApprovalPending {
        // The model must read this one and call again, and its message says so.
        (
            "result",
            tool_result(&refusal.message, details, is_stateless),
        )
    } else if request.wants_result && !needs_status {
        let text = format!(
            "{}. {}",
            refusal.message.trim_end_matches('.'),
            advice(refusal)
        );
        ("result", tool_result(&text, details, is_stateless))
    } else {
        (
            "error",
            json!({ "code": cause.rpc_code(), "message": refusal.message, "data": details }),
        )
    };
    let body = jsonrpc::response(request.id.as_deref(), member, &json.to_string());
    exchange.refusal_response(refusal, status, body)
}

/// Whether the fault is in how the client speaks to the endpoint, and not in what it asks for.
fn is_transport_fault(cause: Cause, is_stateless: bool) -> bool {
    match cause {
        Cause::InvalidKey
        | Cause::InvalidSessionId
        | Cause::UnknownTransportSession
        | Cause::MalformedJson
        | Cause::InvalidRequest
        | Cause::HeaderMismatch
        | Cause::InvalidParams
        | Cause::UnsupportedRevision => true,
        // Before the stateless revision, a 404 would tell the client that its session has ended.
        Cause::UnknownMethod => is_stateless,
        _ => false,
    }
}

fn tool_result(text: &str, details: Value, is_stateless: bool) -> Value {
    let mut result = json!({
        "content": [{ "type": "text", "text": text }],
        "isError": true,
        "_meta": { "arrestor/refusal": details },
    });
    if is_stateless {
        result["resultType"] = "complete".into();
    }
    result
}

/// What the model should do next.
fn advice(refusal: &Refusal) -> String {
    if refusal.is_transient() {
        return match refusal.retry_after_seconds() {
            Some(seconds) => format!("The call did not run. You may repeat it in {seconds} s."),
            None => "The call did not run. You may repeat it later.".to_owned(),
        };
    }
    let advice = match refusal.cause {
        Cause::Loop | Cause::Rate => {
            "The call did not run. Do not repeat it: try another approach, or tell the user what is not working."
        }
        Cause::SessionKilled
        | Cause::KeyPaused
        | Cause::WorkspaceDisabled
        | Cause::BudgetExceeded => "Make no more calls. Stop, and tell the user why.",
        Cause::PolicyDenied | Cause::ApprovalDenied => {
            "The call did not run. Do not repeat it or work around it. Tell the user."
        }
        Cause::ApprovalTimeout | Cause::ApprovalUnavailable => {
            "The call did not run. Tell the user that it still needs approval."
        }
        Cause::OutcomeUnknown => "Find out whether it took effect before you call again.",
        _ => "Do not repeat the call as it is. Tell the user if you cannot go on.",
    };
    advice.to_owned()
}
