//! Reads from a caller's MCP message just what governance needs.

use std::borrow::Cow;

use serde_json::value::RawValue;

use crate::call::MAX_OPERATION_BYTES;
use crate::digest::Digest;
use crate::json::{self, Object};
use crate::jsonrpc;
use crate::refusal::{Cause, Refusal};

/// Marks the `GET` with which a gateway listens to a session only to answer the server's pings.
pub const PINGS_ONLY_HEADER: &str = "x-arrestor-pings-only";

/// The tool and arguments of a `tools/call` request.
pub struct ToolCall<'a> {
    pub name: Cow<'a, str>,
    pub arguments: &'a str,
    pub arguments_digest: Digest,
}

impl<'a> ToolCall<'a> {
    pub fn read(params: &Object<'a>) -> Result<Self, Refusal> {
        let name = params
            .text("name")?
            .filter(|name| (1..=MAX_OPERATION_BYTES).contains(&name.len()));
        let name = name.ok_or_else(|| {
            Cause::InvalidRequest.saying(format_args!(
                "`name` must name a tool, in 1 to {MAX_OPERATION_BYTES} bytes"
            ))
        })?;

        let arguments = params.get("arguments")?.map_or("{}", RawValue::get);
        if !arguments.starts_with('{') {
            return Err(Cause::InvalidRequest.saying("`arguments` must be a JSON object"));
        }
        check_except(params, "arguments")?;
        Ok(Self {
            name,
            arguments,
            arguments_digest: json::canonical_digest(arguments)?,
        })
    }
}

/// Checks every member but the one that is checked as it is read, since that one may be large.
fn check_except(object: &Object, read_later: &str) -> Result<(), Refusal> {
    for (key, value) in object.members() {
        if key != read_later {
            json::check(value.get())?;
        }
    }
    Ok(())
}

/// A JSON-RPC request, notification or response.
pub struct Message<'a> {
    pub size: usize,
    pub envelope: Object<'a>,
    pub id: Option<&'a RawValue>,
    pub method: Option<Cow<'a, str>>,
    pub params: Object<'a>,
    pub meta: Object<'a>,
}

impl<'a> Message<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Refusal> {
        let envelope = jsonrpc::envelope(text)?;
        let id = envelope.get("id")?;
        let method = envelope.text("method")?;
        let is_response = || {
            envelope
                .members()
                .any(|(key, _)| matches!(key, "result" | "error"))
        };
        if method.is_none() && !is_response() {
            return Err(Cause::InvalidRequest
                .saying("A JSON-RPC message needs a `method`, a `result` or an `error`"));
        }

        check_except(&envelope, "params")?;
        let params = envelope.object("params")?;
        Ok(Self {
            size: text.len(),
            meta: params.object("_meta")?,
            envelope,
            id,
            method,
            params,
        })
    }

    /// The id, if the message is a request. A response has an id too, but no method.
    pub fn request_id(&self) -> Option<&'a RawValue> {
        if self.method.is_some() { self.id } else { None }
    }

    /// The tool call in this message, if it is one. Either way, all of the message has then been
    /// checked.
    pub fn tool_call(&self) -> Result<Option<ToolCall<'a>>, Refusal> {
        match self.method.as_deref() {
            Some("tools/call") if self.id.is_some() => ToolCall::read(&self.params).map(Some),
            Some("tools/call") => {
                Err(Cause::InvalidRequest.saying("`tools/call` is a request, and needs an `id`"))
            }
            // A lenient server might run what only looks like a tool call.
            Some(method) if resembles_tool_call(method) => {
                Err(Cause::InvalidRequest.saying("The method must be spelled exactly `tools/call`"))
            }
            _ => {
                for (_, value) in self.params.members() {
                    json::check(value.get())?;
                }
                Ok(None)
            }
        }
    }
}

/// Whether a method is `tools/call` but for letter case, or for stray characters at its ends.
fn resembles_tool_call(method: &str) -> bool {
    method
        .trim_matches(|c: char| !c.is_ascii_alphabetic())
        .eq_ignore_ascii_case("tools/call")
}
