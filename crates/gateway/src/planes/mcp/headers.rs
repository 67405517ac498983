//! The headers that repeat parts of a message.

use std::borrow::Cow;

use arrestor_rules::mcp::Message;
use arrestor_rules::refusal::{Cause, Refusal};
use base64::prelude::*;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::{METHOD_HEADER, NAME_HEADER, VERSION_HEADER, VERSION_KEY, rpc};

/// An upstream may route by these headers, so they must say what the judged body says.
pub fn check(message: &Message, headers: &HeaderMap) -> Result<(), Refusal> {
    let revision: Option<String> = message
        .meta
        .member(VERSION_KEY)
        .and_then(|it| serde_json::from_str(it.get()).ok());
    let are_required =
        message.request_id().is_some() && (revision.is_some() || rpc::is_stateless(headers));
    let agrees = |header: HeaderName, body: Option<&str>| {
        let same = |value| {
            decode_header(value).is_some_and(|text| Some(&*text) == body.map(str::as_bytes))
        };
        let fault = match headers.get_all(&header).iter().all(same) {
            false => "differs from the body",
            true if are_required && body.is_some() && !headers.contains_key(&header) => {
                "is missing"
            }
            true => return Ok(()),
        };
        Err(Cause::HeaderMismatch.saying(format_args!("The header `{header}` {fault}")))
    };
    if revision.is_some() {
        agrees(VERSION_HEADER, revision.as_deref())?;
    }
    agrees(METHOD_HEADER, message.method.as_deref())?;
    let named_by = match message.method.as_deref() {
        Some("tools/call" | "prompts/get") => "name",
        Some("resources/read") => "uri",
        Some("tasks/get" | "tasks/update" | "tasks/cancel") => "taskId",
        _ => return Ok(()),
    };
    agrees(NAME_HEADER, message.params.text(named_by)?.as_deref())
}

const ENCODED: (&str, &str) = ("=?base64?", "?=");

pub fn decode_header(value: &HeaderValue) -> Option<Cow<'_, [u8]>> {
    let bytes = value.as_bytes();
    match bytes
        .strip_prefix(ENCODED.0.as_bytes())
        .and_then(|rest| rest.strip_suffix(ENCODED.1.as_bytes()))
    {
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
