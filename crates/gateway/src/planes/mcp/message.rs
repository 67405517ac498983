//! Reads from a caller's message just what governance needs.

use std::borrow::Cow;

use arrestor_rules::call::MAX_OPERATION_BYTES;
use arrestor_rules::digest::Digest;
use arrestor_rules::json::{self, Object};
use arrestor_rules::refusal::{Cause, Refusal};
use base64::prelude::*;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::value::RawValue;

use super::{METHOD_HEADER, NAME_HEADER, VERSION_HEADER, VERSION_KEY, rpc};

pub struct ToolCall<'a> {
    pub name: Cow<'a, str>,
    pub arguments: &'a str,
    pub arguments_digest: Digest,
}

impl<'a> ToolCall<'a> {
    pub fn read(params: &Object<'a>) -> Result<Self, Refusal> {
        let name = params.text("name")?.filter(|name| (1..=MAX_OPERATION_BYTES).contains(&name.len()));
        let name = name.ok_or_else(|| {
            Cause::InvalidRequest
                .saying(format_args!("`name` must name a tool, in 1 to {MAX_OPERATION_BYTES} bytes"))
        })?;
        let arguments = params.get("arguments")?.map_or("{}", RawValue::get);
        if !arguments.starts_with('{') {
            return Err(Cause::InvalidRequest.saying("`arguments` must be a JSON object"));
        }
        check_except(params, "arguments")?;
        Ok(Self { name, arguments, arguments_digest: json::canonical_digest(arguments)? })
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
        if text.trim_start().starts_with('[') {
            return Err(Cause::InvalidRequest
                .saying("JSON-RPC batches are not accepted; send each message by itself"));
        }
        let envelope = Object::parse(text)?;
        let (id, method) = (envelope.get("id")?, envelope.text("method")?);
        if method.is_none() && !envelope.members().any(|(key, _)| matches!(key, "result" | "error")) {
            return Err(
                Cause::InvalidRequest.saying("A JSON-RPC message needs a `method`, a `result` or an `error`")
            );
        }
        check_except(&envelope, "params")?;
        let params = envelope.object("params")?;
        Ok(Self { size: text.len(), meta: params.object("_meta")?, envelope, id, method, params })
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
                self.params.members().try_for_each(|(_, value)| json::check(value.get()))?;
                Ok(None)
            }
        }
    }

    /// An upstream may route by these headers, so they must say what the judged body says.
    pub fn check_headers(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let revision: Option<String> =
            self.meta.member(VERSION_KEY).and_then(|it| serde_json::from_str(it.get()).ok());
        let are_required = self.request_id().is_some() && (revision.is_some() || rpc::is_stateless(headers));
        let agrees = |header: HeaderName, body: Option<&str>| {
            let same =
                |value| decode_header(value).is_some_and(|text| Some(&*text) == body.map(str::as_bytes));
            let fault = match headers.get_all(&header).iter().all(same) {
                false => "differs from the body",
                true if are_required && body.is_some() && !headers.contains_key(&header) => "is missing",
                true => return Ok(()),
            };
            Err(Cause::HeaderMismatch.saying(format_args!("The header `{header}` {fault}")))
        };
        if revision.is_some() {
            agrees(VERSION_HEADER, revision.as_deref())?;
        }
        agrees(METHOD_HEADER, self.method.as_deref())?;
        let named_by = match self.method.as_deref() {
            Some("tools/call" | "prompts/get") => "name",
            Some("resources/read") => "uri",
            Some("tasks/get" | "tasks/update" | "tasks/cancel") => "taskId",
            _ => return Ok(()),
        };
        agrees(NAME_HEADER, self.params.text(named_by)?.as_deref())
    }
}

const ENCODED: (&str, &str) = ("=?base64?", "?=");

pub fn decode_header(value: &HeaderValue) -> Option<Cow<'_, [u8]>> {
    let bytes = value.as_bytes();
    match bytes.strip_prefix(ENCODED.0.as_bytes()).and_then(|rest| rest.strip_suffix(ENCODED.1.as_bytes())) {
        Some(encoded) => BASE64_STANDARD.decode(encoded).ok().map(Cow::from),
        None => Some(bytes.into()),
    }
}

pub fn encode_header(text: &str) -> HeaderValue {
    let is_plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        && text.trim() == text
        && !text.starts_with(ENCODED.0);
    let value = if is_plain {
        text.parse()
    } else {
        format!("{}{}{}", ENCODED.0, BASE64_STANDARD.encode(text), ENCODED.1).parse()
    };
    value.expect("printable ASCII suits a header")
}
