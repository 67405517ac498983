//! The framing that MCP and A2A share.

use serde_json::value::RawValue;

use crate::json::{self, Object};
use crate::refusal::{Cause, Refusal};

/// Reads the outer object of a single message. A batch is refused.
pub fn envelope(text: &str) -> Result<Object<'_>, Refusal> {
    if text.trim_start().starts_with('[') {
        return Err(Cause::InvalidRequest
            .saying("JSON-RPC batches are not accepted; send each message by itself"));
    }
    Ok(Object::parse(text)?)
}

/// Writes a response, in which `member` is `result` or `error`. The id stays raw, so that a long
/// number comes back as it was sent.
pub fn response(id: Option<&RawValue>, member: &str, json: &str) -> String {
    json::object([
        ("jsonrpc", r#""2.0""#),
        ("id", id.map_or("null", RawValue::get)),
        (member, json),
    ])
}
