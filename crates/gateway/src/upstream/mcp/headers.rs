//! MCP's HTTP headers, some of which repeat parts of a message.

use std::borrow::Cow;

use arrestor_rules::content::Inspection;
use base64::prelude::*;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::STATELESS_REVISION;

pub const SESSION: HeaderName = HeaderName::from_static("mcp-session-id");
pub const VERSION: HeaderName = HeaderName::from_static("mcp-protocol-version");
pub const METHOD: HeaderName = HeaderName::from_static("mcp-method");
pub const NAME: HeaderName = HeaderName::from_static("mcp-name");
/// Begins the name of a header that repeats an argument.
pub const PARAM_PREFIX: &str = "mcp-param-";

/// These enclose a value that would not suit a header as it is.
const ENCODED_START: &str = "=?base64?";
const ENCODED_END: &str = "?=";

/// Whether a request with these headers is of a revision without a handshake.
pub fn is_stateless(headers: &HeaderMap) -> bool {
    headers
        .get(VERSION)
        .is_some_and(|version| version.as_bytes() >= STATELESS_REVISION.as_bytes())
}

pub fn decode(value: &HeaderValue) -> Option<Cow<'_, [u8]>> {
    let bytes = value.as_bytes();
    let encoded = bytes
        .strip_prefix(ENCODED_START.as_bytes())
        .and_then(|rest| rest.strip_suffix(ENCODED_END.as_bytes()));
    match encoded {
        Some(encoded) => BASE64_STANDARD.decode(encoded).ok().map(Cow::from),
        None => Some(bytes.into()),
    }
}

pub fn encode(text: &str) -> HeaderValue {
    let is_printable = text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    let is_plain = is_printable && text.trim() == text && !text.starts_with(ENCODED_START);
    let value = if is_plain {
        text.parse()
    } else {
        format!(
            "{ENCODED_START}{}{ENCODED_END}",
            BASE64_STANDARD.encode(text)
        )
        .parse()
    };
    value.expect("printable ASCII suits a header")
}

/// Redacts the headers that repeat arguments, so that they go on agreeing with the redacted body.
pub fn redact_params(headers: &mut HeaderMap, mut inspection: Inspection) {
    for (name, value) in headers.iter_mut() {
        if name.as_str().starts_with(PARAM_PREFIX)
            && let Some(text) = decode(value)
            && let Some(redacted) = inspection.text(&String::from_utf8_lossy(&text))
        {
            *value = encode(&redacted);
        }
    }
}
