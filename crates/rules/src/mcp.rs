//! Reads from a caller's MCP message just what governance needs.

use std::borrow::Cow;

use serde_json::value::RawValue;

use crate::call::MAX_OPERATION_BYTES;
use crate::digest::Digest;
use crate::json::{self, Object};
use crate::jsonrpc;
use crate::refusal::{Cause, Refusal};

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
    let mut others = object.members().filter(|(key, _)| *key != read_later);
    Ok(others.try_for_each(|(_, value)| json::check(value.get()))?)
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
        let (id, method) = (envelope.get("id")?, envelope.text("method")?);
        if method.is_none()
            && !envelope
                .members()
                .any(|(key, _)| matches!(key, "result" | "error"))
        {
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

    pub fn request_id(&self) -> Option<&'a RawValue> {
        self.id.filter(|_| self.method.is_some())
    }

    /// The tool call in this message, if it is one. Either way, all of the message has then been checked.
    pub fn tool_call(&self) -> Result<Option<ToolCall<'a>>, Refusal> {
        match self.method.as_deref() {
            Some("tools/call") if self.id.is_some() => ToolCall::read(&self.params).map(Some),
            Some("tools/call") => {
                Err(Cause::InvalidRequest.saying("`tools/call` is a request, and needs an `id`"))
            }
            // A lenient server might run what only looks like a tool call.
            Some(method)
                if method
                    .trim_matches(|c: char| !c.is_ascii_alphabetic())
                    .eq_ignore_ascii_case("tools/call") =>
            {
                Err(Cause::InvalidRequest.saying("The method must be spelled exactly `tools/call`"))
            }
            _ => {
                self.params
                    .members()
                    .try_for_each(|(_, value)| json::check(value.get()))?;
                Ok(None)
            }
        }
    }
}
