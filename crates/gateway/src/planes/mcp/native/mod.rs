//! `/mcp/{server}`: either protocol era, passed through as bytes, with tool calls governed.

mod relay;

use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Method};
use serde_json::value::RawValue;

use super::hop::Hop;
use super::message::{Message, ToolCall};
use super::progress::Progress;
use super::reply::Reply;
use super::{SESSION_HEADER, continuation, find_server, rpc};
use crate::pipeline::{self, Proposal};
use crate::planes::interim::Interim;
use crate::planes::{JSON, Response};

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
    match method.filter(|method| !HARMLESS.contains(method) && !method.starts_with("notifications/")) {
        Some(method) => hop.screen_session(server, method)?,
        None => hop.screen_caller()?,
    }
    let request =
        server.request(hop.exchange.head.method.clone(), upstream_headers(hop), hop.session_id(), body);
    let upstream = server.send(&worker.outbound, request).await?;
    let rules = &hop.caller.workspace.settings.approval;
    let response = if method == Some("tools/list") && !rules.is_empty() {
        relay::tool_list(Reply::new(server, upstream), &server.id, rules, interim).await?
    } else {
        relay::untouched(upstream, pipeline::shut_out(worker.shared.clone(), hop.caller.key))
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
    let call = hop.tool_call(find_server(&hop.caller, server)?, &tool).await?;
    let (continues, body) = match continuation::open(&hop.caller, &call, message) {
        Some((round, unsealed)) => (Some(round), unsealed.into()),
        None => (None, body),
    };
    let proposal = Proposal {
        cancel_handle: Some(hop.cancel_handle(id)),
        continues,
        on_hold: &|waiting| progress.held(waiting),
        ..Proposal::new(call, tool.arguments, body.len())
    };
    let worker = hop.exchange.worker.clone();
    let permit = pipeline::govern(&worker.shared, hop.caller.clone(), proposal).await?;

    let (headers, id) = (upstream_headers(hop), id.to_owned());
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

fn upstream_headers(hop: &Hop) -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(12);
    for (name, value) in &hop.exchange.head.headers {
        let text = name.as_str();
        let is_passed_on = matches!(
            text,
            "accept" | "last-event-id" | "user-agent" | "traceparent" | "tracestate" | "baggage"
        );
        if is_passed_on || (text.starts_with("mcp-") && name != SESSION_HEADER) {
            headers.append(name, value.clone());
        }
    }
    // The caller's own content type could name a charset in which the body reads differently.
    if hop.exchange.head.method == Method::POST {
        headers.insert(CONTENT_TYPE, JSON);
    }
    headers.extend(hop.transport.as_ref().map(|transport| (SESSION_HEADER, transport.inner.clone())));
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
