//! `/mcp/{server}`: either protocol era, passed through as bytes, with tool calls governed.

mod relay;

use arrestor_rules::content::Inspection;
use arrestor_rules::json::{self, Object};
use arrestor_rules::mcp::{Message, ToolCall};
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use http::{HeaderMap, Method};
use serde_json::value::RawValue;

use super::headers::{decode_header, encode_header};
use super::hop::Hop;
use super::progress::Progress;
use super::{
    METHOD_HEADER, NAME_HEADER, OPAQUE, SESSION_HEADER, VERSION_HEADER, continuation, find_server,
    meta, rpc,
};
use crate::pipeline::{self, Extras, Proposal, Side};
use crate::planes::interim::Interim;
use crate::planes::reply::Reply;
use crate::planes::{Response, filter};

/// The requests that a killed session may still make: enough to connect, learn of its kill and wind down.
const HARMLESS: [&str; 7] = [
    "initialize",
    "server/discover",
    "ping",
    "tools/list",
    "logging/setLevel",
    "resources/unsubscribe",
    "tasks/cancel",
];

/// Forwards what is no tool call.
pub async fn pass(
    hop: &Hop<'_>,
    server: &str,
    message: Option<&Message<'_>>,
    body: Bytes,
    interim: &Interim,
) -> Result<Response, Refusal> {
    let (worker, server) = (&hop.exchange.worker, find_server(&hop.caller, server)?);
    let method = message.and_then(|message| message.method.as_deref());
    match method
        .filter(|method| !HARMLESS.contains(method) && !method.starts_with("notifications/"))
    {
        Some(method) => hop.screen_session(server, method)?,
        None => hop.screen_caller()?,
    }
    let inspector = |side| {
        let method = method.unwrap_or("message");
        if HARMLESS.contains(&method) {
            None
        } else {
            hop.inspector(server, method, side)
        }
    };
    let body = filter::request(inspector(Side::Request), body, &OPAQUE)?;
    let request = server.request(
        hop.exchange.head.method.clone(),
        upstream_headers(hop),
        hop.session_id(),
        body,
    );
    let upstream = server.send(&worker.outbound, request).await?;
    let (rules, shut_out) = (
        &hop.caller.workspace.settings.approval,
        pipeline::stopped(worker.shared.clone(), hop.caller.key, None),
    );
    let response = if method == Some("tools/list") && rules.holds_tools() {
        let mark = |message| Ok(relay::with_marks(message, &server.id, rules));
        relay::rewritten(Reply::new(server, upstream), interim, mark).await?
    } else if let mut inspector @ Some(_) = inspector(Side::Response) {
        let inspect = |message| filter::message(&mut inspector, message, &OPAQUE);
        tokio::select! {
            relayed = relay::rewritten(Reply::new(server, upstream), interim, inspect) => relayed?,
            refusal = shut_out => return Err(refusal),
        }
    } else {
        relay::untouched(upstream, shut_out)
    };
    Ok(seal_transport_session(hop, response))
}

pub async fn call_tool(
    hop: &Hop<'_>,
    server: &str,
    (message, body): (&Message<'_>, Bytes),
    (tool, id): (ToolCall<'_>, &RawValue),
    progress: Progress,
) -> Result<Response, Refusal> {
    let call = hop
        .tool_call(find_server(&hop.caller, server)?, &tool)
        .await?;
    let (continues, body) = match continuation::open(&hop.caller, &call, message) {
        Some((round, unsealed)) => (Some(round), unsealed.into()),
        None => (None, body),
    };
    let proposal = Proposal {
        cancel_handle: &|| Some(hop.cancel_handle(id)),
        answers: message.params.get("inputResponses")?.map(RawValue::get),
        extras: &|| extras(hop, message, &body),
        continues,
        on_hold: &|waiting| progress.held(waiting),
        ..Proposal::new(call, tool.arguments, body.len())
    };
    let worker = hop.exchange.worker.clone();
    let mut permit = hop.exchange.govern(hop.caller.clone(), proposal).await?;

    let (mut headers, id, redacted) =
        (upstream_headers(hop), id.to_owned(), permit.take_redacted());
    if let Some(scanner) = redacted.as_ref().and(hop.caller.workspace.scanner.as_ref()) {
        redact_param_headers(&mut headers, Inspection::new(scanner.clone()));
    }
    if let Some(approved) = permit.approved_extras() {
        approved.restore_baggage(&mut headers);
    }
    let body = with_param(body, "arguments", redacted);
    let body = with_param(body, "inputResponses", permit.take_redacted_answers());
    let body = with_param(
        body,
        "_meta",
        meta::as_approved(&message.meta, permit.approved_extras()),
    );
    let response = permit.dispatch(|mut flight| async move {
        // Leaving is how this era cancels. What a person released runs to its end, so that its outcome is known.
        let may_cancel = rpc::is_stateless(&headers) && !flight.was_held();
        let relayed = async {
            let server = find_server(&flight.caller, &flight.call.target)?.clone();
            let request = server.request(Method::POST, headers, flight.call.session.as_ref(), body);
            flight.departs();
            let upstream = server.send(&worker.outbound, request).await?;
            relay::tool_result(&server, upstream, &mut flight, &id, &progress).await
        };
        let ended = tokio::select! {
            biased;
            relayed = progress.keep_alive(relayed) => relayed,
            () = progress.interim.caller_left(), if may_cancel => Err(Cause::Cancelled.saying("The caller left")),
        };
        ended.map_err(|refusal| flight.fail(refusal))
    });
    Ok(seal_transport_session(hop, response.await?))
}

/// `body` is the message as it will be sent, with the server's own `requestState`.
fn extras(hop: &Hop, message: &Message, body: &[u8]) -> Extras {
    let mut extras = meta::for_review(&message.meta);
    extras.add_members(
        "request",
        &message.envelope,
        &["jsonrpc", "id", "method", "params"],
    );
    let sent = Object::parse(str::from_utf8(body).unwrap_or_default())
        .and_then(|sent| sent.object("params"));
    let params = sent.expect("the message has been parsed");
    extras.add_members(
        "params",
        &params,
        &["name", "arguments", "_meta", "inputResponses"],
    );

    let mut headers = upstream_headers(hop);
    if let Some(scanner) = &hop.caller.workspace.scanner {
        redact_param_headers(&mut headers, Inspection::new(scanner.clone()));
    }
    // These belong to the connection, or were checked against the body.
    for header in [SESSION_HEADER, VERSION_HEADER, METHOD_HEADER, NAME_HEADER] {
        headers.remove(header);
    }
    extras.add_headers(&headers, |name| {
        name.starts_with("mcp-") || name == "last-event-id"
    });
    extras
}

fn with_param(message: Bytes, name: &str, value: Option<String>) -> Bytes {
    let edit =
        |value: String| json::replaced(str::from_utf8(&message).ok()?, &["params", name], &value);
    value
        .map(|value| edit(value).expect("the message has been parsed"))
        .map_or(message, Into::into)
}

/// These repeat arguments, and must go on agreeing with them.
fn redact_param_headers(headers: &mut HeaderMap, mut inspection: Inspection) {
    for (_, value) in headers
        .iter_mut()
        .filter(|(name, _)| name.as_str().starts_with("mcp-param-"))
    {
        let masked =
            decode_header(value).and_then(|text| inspection.text(&String::from_utf8_lossy(&text)));
        if let Some(masked) = masked {
            *value = encode_header(&masked);
        }
    }
}

fn upstream_headers(hop: &Hop) -> HeaderMap {
    let is_own = |name: &str| {
        name == "last-event-id" || (name.starts_with("mcp-") && name != SESSION_HEADER)
    };
    let mut headers = hop.exchange.passed_headers(is_own);
    headers.extend(
        hop.transport
            .as_ref()
            .map(|transport| (SESSION_HEADER, transport.inner.clone())),
    );
    headers
}

fn seal_transport_session(hop: &Hop, mut response: Response) -> Response {
    if let Some(issued) = response.headers_mut().get_mut(SESSION_HEADER) {
        *issued = match &hop.transport {
            Some(transport) if transport.inner == *issued => transport.sealed.clone(),
            _ => hop.seal_transport(issued.as_bytes()),
        };
    }
    response
}
