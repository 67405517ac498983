//! An upstream may route by the headers that repeat parts of a message, so they must say what the
//! judged body says.

use arrestor_rules::mcp::Message;
use arrestor_rules::refusal::{Cause, Refusal};
use http::{HeaderMap, HeaderName};

use crate::upstream::mcp::{VERSION_KEY, headers};

pub fn check(message: &Message, request_headers: &HeaderMap) -> Result<(), Refusal> {
    let revision = message.meta.member(VERSION_KEY);
    let revision: Option<String> = revision.and_then(|json| serde_json::from_str(json.get()).ok());
    let is_stateless = revision.is_some() || headers::is_stateless(request_headers);
    let is_required = is_stateless && message.request_id().is_some();

    if revision.is_some() {
        check_one(
            request_headers,
            headers::VERSION,
            revision.as_deref(),
            is_required,
        )?;
    }
    check_one(
        request_headers,
        headers::METHOD,
        message.method.as_deref(),
        is_required,
    )?;
    let naming_param = match message.method.as_deref() {
        Some("tools/call" | "prompts/get") => "name",
        Some("resources/read") => "uri",
        Some("tasks/get" | "tasks/update" | "tasks/cancel") => "taskId",
        _ => return Ok(()),
    };
    let name = message.params.text(naming_param)?;
    check_one(request_headers, headers::NAME, name.as_deref(), is_required)
}

fn check_one(
    request_headers: &HeaderMap,
    name: HeaderName,
    in_body: Option<&str>,
    is_required: bool,
) -> Result<(), Refusal> {
    let mismatch =
        |fault| Cause::HeaderMismatch.saying(format_args!("The header `{name}` {fault}"));
    for value in request_headers.get_all(&name) {
        let agrees =
            in_body.is_some() && headers::decode(value).as_deref() == in_body.map(str::as_bytes);
        if !agrees {
            return Err(mismatch("differs from the body"));
        }
    }
    if is_required && in_body.is_some() && !request_headers.contains_key(&name) {
        return Err(mismatch("is missing"));
    }
    Ok(())
}
