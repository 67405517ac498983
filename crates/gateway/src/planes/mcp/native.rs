//! `/mcp/{server}`: either protocol era, passed through as bytes, with tool calls governed.

use std::sync::Arc;

use arrestor_rules::call::SessionId;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method};
use hyper::body::Incoming;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use super::message::{Message, ToolCall};
use super::{SESSION_HEADER, STATELESS_REVISION, VERSION_HEADER, find_server, govern, relay};
use crate::pipeline;
use crate::planes::{Exchange, JSON, Response, describe, json_text, read_request};
use crate::snapshot::Caller;

pub async fn answer(exchange: &Exchange<'_>, server: &str, body: Incoming) -> Response {
    let mut request_id = None;
    match handle(exchange, server, body, &mut request_id).await {
        Ok(response) => response,
        Err(refusal) => refuse(exchange, &refusal, request_id.as_deref()),
    }
}

async fn handle(
    exchange: &Exchange<'_>,
    server: &str,
    body: Incoming,
    request_id: &mut Option<Box<RawValue>>,
) -> Result<Response, Refusal> {
    let caller = exchange.authenticate()?;
    match exchange.head.method {
        Method::POST => {}
        Method::GET | Method::DELETE => {
            return Box::pin(Hop::new(exchange, caller, server)?.pass(Bytes::new())).await;
        }
        _ => return Err(Cause::MethodNotAllowed.saying("An MCP endpoint takes POST, GET and DELETE")),
    }
    let body = read_request(body).await?;
    let text = json_text(&body)?;
    let message = Message::parse(text)?;
    *request_id = message.id.filter(|_| message.method.is_some()).map(ToOwned::to_owned);
    let tool = message.tool_call()?;
    message.check_headers(&exchange.head.headers, tool.as_ref())?;

    let (hop, judged) = (Hop::new(exchange, caller, server)?, body.slice_ref(text.as_bytes()));
    if let Some((tool, id)) = tool.zip(message.id) {
        return hop.call_tool(&tool, id, judged).await;
    }
    if message.method.as_deref() == Some("notifications/cancelled")
        && let Some(id) = message.params.get("requestId")?
    {
        exchange.worker.shared.holds.cancel(hop.cancel_handle(id));
    }
    Box::pin(hop.pass(judged)).await
}

/// One message on its way from a client to a server.
struct Hop<'a> {
    exchange: &'a Exchange<'a>,
    caller: Arc<Caller>,
    server: &'a str,
    session: Option<SessionId>,
    /// The transport session: the id that the client holds, and the server's own id sealed inside it.
    transport: Option<(&'a HeaderValue, HeaderValue)>,
}

impl<'a> Hop<'a> {
    fn new(exchange: &'a Exchange<'a>, caller: Arc<Caller>, server: &'a str) -> Result<Self, Refusal> {
        let mut hop = Self { exchange, caller, server, session: exchange.session()?, transport: None };
        if let Some(sealed) = exchange.head.headers.get(SESSION_HEADER).filter(|_| !is_stateless(exchange)) {
            let opened = hop.caller.workspace.sealing.open_text(&hop.owner().0, sealed.as_bytes()).ok();
            let upstream = opened.and_then(|id| HeaderValue::try_from(id).ok()).ok_or_else(|| {
                Cause::UnknownTransportSession
                    .saying("This Mcp-Session-Id was not issued to this key; initialize again")
            })?;
            hop.transport = Some((sealed, upstream));
        }
        Ok(hop)
    }

    /// A transport session is good only for the key and server that it was opened with.
    fn owner(&self) -> Digest {
        Digest::of_parts(&[&self.caller.key.0, self.server.as_bytes()])
    }

    fn cancel_handle(&self, request_id: &RawValue) -> Digest {
        let transport = self.transport.as_ref().map(|(_, upstream)| upstream.as_bytes());
        let client = transport
            .or(self.session.as_ref().map(|session| session.as_str().as_bytes()))
            .unwrap_or_default();
        Digest::of_parts(&[&self.caller.key.0, self.server.as_bytes(), client, request_id.get().as_bytes()])
    }

    fn upstream_headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::with_capacity(12);
        for (name, value) in &self.exchange.head.headers {
            let name_text = name.as_str();
            let is_passed_on = matches!(
                name_text,
                "accept" | "last-event-id" | "user-agent" | "traceparent" | "tracestate" | "baggage"
            );
            if is_passed_on || (name_text.starts_with("mcp-") && name != SESSION_HEADER) {
                headers.append(name, value.clone());
            }
        }
        // The caller's own content type could name a charset in which the body reads differently.
        if self.exchange.head.method == Method::POST {
            headers.insert(CONTENT_TYPE, JSON);
        }
        headers.extend(self.transport.as_ref().map(|(_, upstream)| (SESSION_HEADER, upstream.clone())));
        headers
    }

    fn seal_transport_session(&self, mut response: Response) -> Response {
        if let Some(issued) = response.headers_mut().get_mut(SESSION_HEADER) {
            *issued = match &self.transport {
                Some((sealed, upstream)) if upstream == issued => (*sealed).clone(),
                _ => {
                    let sealed = self.caller.workspace.sealing.seal_text(&self.owner().0, issued.as_bytes());
                    sealed.parse().expect("base64 suits a header")
                }
            };
        }
        response
    }

    /// Forwards what is no tool call. A killed session can still connect, and so learn that it is killed.
    async fn pass(self, body: Bytes) -> Result<Response, Refusal> {
        let (worker, method) = (self.exchange.worker, self.exchange.head.method.clone());
        pipeline::screen(&worker.shared, &self.caller, None, self.exchange.received_at)?;
        let server = find_server(&self.caller, self.server)?;
        let request = server.request(method, self.upstream_headers(), self.session.as_ref(), body);
        Ok(self.seal_transport_session(relay::untouched(server.send(&worker.outbound, request).await?)))
    }

    async fn call_tool(self, tool: &ToolCall<'_>, id: &RawValue, body: Bytes) -> Result<Response, Refusal> {
        let (caller, session, handle) = (self.caller.clone(), self.session.clone(), self.cancel_handle(id));
        let permit = govern(self.exchange, caller, self.server, session, tool, Some(handle)).await?;
        let (worker, headers, id) = (self.exchange.worker.clone(), self.upstream_headers(), id.to_owned());
        let response = permit.dispatch(|mut flight| async move {
            let server = find_server(&flight.caller, &flight.call.target)
                .cloned()
                .map_err(|gone| flight.fail(gone))?;
            let request = server.request(Method::POST, headers, flight.call.session.as_ref(), body);
            flight.departs();
            let reply =
                server.send(&worker.outbound, request).await.map_err(|refusal| flight.fail(refusal))?;
            relay::watched(server, reply, flight, id).await
        });
        Ok(self.seal_transport_session(response.await?))
    }
}

fn is_stateless(exchange: &Exchange) -> bool {
    exchange
        .head
        .headers
        .get(VERSION_HEADER)
        .is_some_and(|version| version.as_bytes() >= STATELESS_REVISION.as_bytes())
}

/// A JSON-RPC response. The id stays raw, so that a long number comes back as it was sent.
fn response_message(id: Option<&RawValue>, result: Option<Value>, error: Option<Value>) -> String {
    #[derive(Serialize)]
    struct Response<'a> {
        jsonrpc: &'static str,
        id: Option<&'a RawValue>,
        #[serde(skip_serializing_if = "Option::is_none")]
        result: Option<Value>,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<Value>,
    }
    serde_json::to_string(&Response { jsonrpc: "2.0", id, result, error }).expect("JSON values serialise")
}

fn details(refusal: &Refusal, trace_id: Uuid) -> Value {
    let mut details = describe(refusal, trace_id);
    details["http_status"] = refusal.cause.status().into();
    details
}

pub(super) fn error_message(refusal: &Refusal, id: Option<&RawValue>, trace_id: Uuid) -> String {
    let error = json!({ "code": refusal.cause.rpc_code(), "message": refusal.message, "data": details(refusal, trace_id) });
    response_message(id, None, Some(error))
}

/// A refused request gets HTTP 200, because some clients do not survive an error status.
fn refuse(exchange: &Exchange, refusal: &Refusal, id: Option<&RawValue>) -> Response {
    use Cause::*;
    let is_transport_fault = matches!(
        refusal.cause,
        InvalidKey
            | InvalidSessionId
            | UnknownTransportSession
            | MalformedJson
            | InvalidRequest
            | HeaderMismatch
    );
    let status = if id.is_none() || is_transport_fault { refusal.cause.status() } else { 200 };
    if refusal.cause != ApprovalPending {
        return exchange.refusal_response(refusal, status, error_message(refusal, id, exchange.trace_id));
    }
    // The model should read this one and call again, so it comes as a tool result.
    let mut result = json!({
        "content": [{ "type": "text", "text": refusal.message }],
        "isError": true,
        "_meta": { "arrestor/refusal": details(refusal, exchange.trace_id) },
    });
    if is_stateless(exchange) {
        result["resultType"] = "complete".into();
    }
    exchange.refusal_response(refusal, status, response_message(id, Some(result), None))
}
