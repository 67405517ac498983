//! Reads one JSON-RPC message of an MCP server or an A2A agent.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// A request, notification or response. Any other body reads as a message with no members.
#[derive(Default, Deserialize)]
pub struct UpstreamMessage<'a> {
    #[serde(borrow)]
    jsonrpc: Option<&'a RawValue>,
    #[serde(default, deserialize_with = "even_if_null")]
    pub id: Option<&'a RawValue>,
    #[serde(borrow)]
    pub method: Option<Cow<'a, str>>,
    pub params: Option<&'a RawValue>,
    #[serde(default, deserialize_with = "even_if_null")]
    result: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

/// What a response holds.
pub enum RpcResponse<'a> {
    Result(&'a str),
    Error(RpcError<'a>),
}

#[derive(Deserialize)]
pub struct RpcError<'a> {
    pub code: i64,
    pub message: String,
    /// The whole error object.
    #[serde(skip)]
    pub json: &'a str,
}

impl<'a> UpstreamMessage<'a> {
    pub fn read(body: &'a [u8]) -> Self {
        // serde would also read an array as this struct's fields.
        if !body.trim_ascii_start().starts_with(b"{") {
            return Self::default();
        }
        serde_json::from_slice(body).unwrap_or_default()
    }

    /// The result or the error, if this is a response.
    ///
    /// The error page of a proxy often has a member `error` too. It says nothing of what the
    /// upstream did, so an error counts only in a JSON-RPC envelope, and in JSON-RPC's form.
    pub fn response(&self) -> Option<RpcResponse<'a>> {
        let Some(error) = self.error else {
            return self.result.map(|result| RpcResponse::Result(result.get()));
        };
        let json = error.get();
        if !self.has_envelope() || !json.starts_with('{') {
            return None;
        }
        let error: RpcError = serde_json::from_str(json).ok()?;
        Some(RpcResponse::Error(RpcError { json, ..error }))
    }

    /// As `response`, for a whole body. With an error status, a result needs its envelope too.
    pub fn response_with(&self, status: http::StatusCode) -> Option<RpcResponse<'a>> {
        if status.is_success() || self.has_envelope() {
            self.response()
        } else {
            None
        }
    }

    fn has_envelope(&self) -> bool {
        self.jsonrpc.is_some() || self.id.is_some()
    }
}

/// Tells a member that is `null` from one that is absent.
fn even_if_null<'de, D: Deserializer<'de>>(input: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(input).map(Some)
}

#[cfg(test)]
mod tests {
    use http::StatusCode;

    use super::*;

    fn is_response(body: &str) -> bool {
        let message = UpstreamMessage::read(body.as_bytes());
        message.response_with(StatusCode::GATEWAY_TIMEOUT).is_some()
    }

    #[test]
    fn the_error_page_of_a_proxy_is_no_response() {
        for page in [
            r#"{"error":"Gateway Timeout"}"#,
            r#"{"error":{"code":504,"message":"Gateway Timeout"}}"#,
            r#"{"result":"error","message":"upstream timed out"}"#,
            r#"{"jsonrpc":"2.0","id":1,"error":"Gateway Timeout"}"#,
            r#"{"jsonrpc":"2.0","id":1,"error":{"code":"504","message":"Gateway Timeout"}}"#,
            r#"{"jsonrpc":"2.0","id":1,"error":[504,"Gateway Timeout"]}"#,
            r#"["2.0",1,null,null,{},null]"#,
            "<html>",
        ] {
            assert!(!is_response(page), "{page}");
        }
        assert!(is_response(
            r#"{"jsonrpc":"2.0","id":null,"error":{"code":-32000,"message":""}}"#
        ));
        assert!(is_response(
            r#"{"jsonrpc":"2.0","id":1,"result":null,"error":null}"#
        ));
    }
}
