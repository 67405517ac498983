//! The gateway's own JSON-RPC responses.

use arrestor_rules::jsonrpc::response;
use arrestor_rules::refusal::{Cause, Refusal};
use http::HeaderMap;
use serde_json::json;
use serde_json::value::RawValue;

use super::{REVISIONS, STATELESS_REVISION, VERSION_HEADER};
use crate::planes::{Exchange, Response};

pub fn is_stateless(headers: &HeaderMap) -> bool {
    headers
        .get(VERSION_HEADER)
        .is_some_and(|version| version.as_bytes() >= STATELESS_REVISION.as_bytes())
}

/// A refused request gets HTTP 200, because some clients do not survive an error status.
pub fn refuse(exchange: &Exchange, refusal: &Refusal, id: Option<&RawValue>) -> Response {
    use Cause::*;
    let (cause, headers) = (refusal.cause, &exchange.head.headers);
    let is_transport_fault = match cause {
        InvalidKey
        | InvalidSessionId
        | UnknownTransportSession
        | MalformedJson
        | InvalidRequest => true,
        HeaderMismatch | InvalidParams | UnsupportedRevision => true,
        // In the handshake era, a 404 would tell the client that its session has ended.
        UnknownMethod => is_stateless(headers),
        _ => false,
    };
    let status = if id.is_none() || is_transport_fault {
        cause.status()
    } else {
        200
    };

    let mut details = exchange.describe(refusal);
    details["http_status"] = cause.status().into();
    if cause == UnsupportedRevision {
        details["supported"] = json!(REVISIONS);
        details["requested"] = json!(
            headers
                .get(VERSION_HEADER)
                .and_then(|version| version.to_str().ok())
        );
    }
    let (member, answer) = if cause == ApprovalPending {
        // The model should read this one and call again, so it comes as a tool result.
        let content = json!([{ "type": "text", "text": refusal.message }]);
        let mut result = json!({ "content": content, "isError": true, "_meta": { "arrestor/refusal": details } });
        if is_stateless(headers) {
            result["resultType"] = "complete".into();
        }
        ("result", result)
    } else {
        (
            "error",
            json!({ "code": cause.rpc_code(), "message": refusal.message, "data": details }),
        )
    };
    exchange.refusal_response(refusal, status, response(id, member, &answer.to_string()))
}
