//! A refusal in the form that each API's SDKs read.

use arrestor_rules::call::Plane;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::upstream::Api;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::protocols::{Exchange, refusal};
use crate::response::Response;

pub fn refuse(exchange: &Exchange, api: Api, refusal: &Refusal) -> Response {
    let mut body = json!({ "error": error_object(refusal, api, exchange.trace.id()) });
    if api == Api::Anthropic {
        body["type"] = "error".into();
    }
    exchange.refusal_response(refusal, refusal.cause.status(), body.to_string())
}

/// Its `type` is the refusal's code. So is its `code`, except for Google, where that is the status.
pub fn error_object(refusal: &Refusal, api: Api, trace_id: Uuid) -> Value {
    let advice = if refusal.cause == Cause::SessionKilled && !refusal.quotes_operator {
        ". Start a new session."
    } else {
        ""
    };
    let mut error = refusal::fields(refusal, Plane::Llm, trace_id);
    error["message"] = format!("{}{advice}", refusal.message).into();
    error["type"] = error["code"].clone();
    if api == Api::Gemini {
        let status = refusal.cause.status();
        error["code"] = status.into();
        error["status"] = googles_name_for(status).into();
    }
    error
}

fn googles_name_for(status: u16) -> &'static str {
    match status {
        401 => "UNAUTHENTICATED",
        402 | 429 => "RESOURCE_EXHAUSTED",
        403 => "PERMISSION_DENIED",
        404 => "NOT_FOUND",
        408 | 504 => "DEADLINE_EXCEEDED",
        409 => "ABORTED",
        499 => "CANCELLED",
        500.. => "UNAVAILABLE",
        _ => "INVALID_ARGUMENT",
    }
}
