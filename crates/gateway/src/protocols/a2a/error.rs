//! A refusal in A2A's form.

use arrestor_rules::call::Plane;
use arrestor_rules::jsonrpc;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::sse::Event;
use http::StatusCode;
use hyper::ext::ReasonPhrase;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::protocols::{Exchange, refusal};
use crate::response::Response;

/// Enough for a rule's message, and short enough for any proxy's buffer.
const MAX_REASON_CHARS: usize = 1200;

pub fn refuse(exchange: &Exchange, refusal: &Refusal, id: Option<&RawValue>) -> Response {
    let metadata = refusal::fields(refusal, Plane::A2a, exchange.trace.id());
    let body = error_response(refusal, metadata, id);
    let mut response = exchange.refusal_response(refusal, refusal.cause.status(), body);
    let reason = reason_phrase(response.status(), refusal);
    response.extensions_mut().insert(reason);
    response
}

/// The event with which the gateway ends an agent's stream.
pub fn stream_end(refusal: &Refusal, trace_id: Uuid, id: &RawValue) -> Event {
    let mut metadata = refusal::fields(refusal, Plane::A2a, trace_id);
    metadata["event"] = refusal.cause.code_on(Plane::A2a).to_lowercase().into();
    Event::named("error", error_response(refusal, metadata, Some(id)))
}

fn error_response(refusal: &Refusal, mut metadata: Value, id: Option<&RawValue>) -> String {
    let reason = metadata
        .as_object_mut()
        .and_then(|fields| fields.remove("code"));
    let info = json!({
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": reason,
        "domain": "arrestor",
        "metadata": metadata,
    });
    // In A2A, -32001 means that a task was not found.
    let code = if refusal.cause == Cause::ApprovalUnavailable {
        -31000
    } else {
        refusal.cause.rpc_code()
    };
    let error = json!({ "code": code, "message": refusal.message, "data": [info] });
    jsonrpc::response(id, "error", &error.to_string())
}

/// The official clients drop the body of a response with an error status, but show its status line.
fn reason_phrase(status: StatusCode, refusal: &Refusal) -> ReasonPhrase {
    let usual = status.canonical_reason().unwrap_or("Refused");
    let mut phrase = format!("{usual}: {}: ", refusal.cause.code_on(Plane::A2a));
    // The message can hold users' text, which must not break out of the line.
    for character in refusal.message.chars() {
        if phrase.len() >= MAX_REASON_CHARS {
            break;
        }
        match character {
            ' '..='~' => phrase.push(character),
            _ => phrase.extend(character.escape_default()),
        }
    }
    ReasonPhrase::try_from(phrase).expect("printable ASCII suits a status line")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_text_stays_inside_the_status_line() {
        let refusal =
            Cause::ApprovalDenied.saying(format!("nö\r\nset-cookie: a=b{}", "x".repeat(5000)));
        let phrase = reason_phrase(StatusCode::FORBIDDEN, &refusal);
        let start = r"Forbidden: A2A_APPROVAL_DENIED: n\u{f6}\r\nset-cookie: a=bxxx";
        assert!(phrase.as_bytes().starts_with(start.as_bytes()));
        assert_eq!(phrase.as_bytes().len(), MAX_REASON_CHARS);
    }
}
