//! What `/mcp` and `/mcp/{server}` do alike: read and check one JSON-RPC message, and hand it on.

use std::sync::Arc;

use arrestor_rules::json::Object;
use arrestor_rules::mcp::Message;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::settings::McpRefusals;
use bytes::Bytes;
use http::Method;

use super::caller::Caller;
use super::client_call::ClientCodec;
use super::error::{self, RefusedRequest};
use super::native::ToolCallCodec;
use super::{header_check, merged, native};
use crate::auth::Principal;
use crate::boxed;
use crate::dispatch::Permit;
use crate::protocols::request_body::{BufferedBody, json_text};
use crate::protocols::{Exchange, RequestBody};
use crate::response::Response;

/// What is left to do once a message has been read.
enum Next {
    SendNatively(Box<Permit>, ToolCallCodec),
    SendAsClient(Box<Permit>, ClientCodec),
    Respond(Response),
}

/// Answers a request to `/mcp` or `/mcp/{server}`.
pub async fn answer(mut exchange: Exchange, body: RequestBody) -> Response {
    let mut request = RefusedRequest::default();
    let handled = handle(&mut exchange, body, &mut request).await;
    handled.unwrap_or_else(|refusal| error::refuse(&exchange, &refusal, &request))
}

/// Fills in `request` as soon as it is known, for the refusal.
async fn handle(
    exchange: &mut Exchange,
    body: RequestBody,
    request: &mut RefusedRequest,
) -> Result<Response, Refusal> {
    let principal = exchange.authenticate().await?;
    match exchange.head.method {
        Method::POST => {}
        Method::GET | Method::DELETE => {
            // Given back now, to be discarded, since the answer may be a stream that outlives it.
            drop(body);
            return Box::pin(answer_without_message(exchange, principal)).await;
        }
        _ => {
            return Err(
                Cause::MethodNotAllowed.saying("An MCP endpoint takes POST, GET and DELETE")
            );
        }
    }

    let body = exchange.read_body(&principal, body).await?;
    let size = body.bytes.len();
    let admitting = boxed::in_place(|| read_and_admit(exchange, principal.clone(), body, request));
    match principal.work_on(size, admitting).await? {
        Next::SendNatively(permit, codec) => permit.send(codec, &exchange.outlet).await,
        Next::SendAsClient(permit, codec) => permit.send(codec, &exchange.outlet).await,
        Next::Respond(response) => Ok(response),
    }
}

async fn answer_without_message(
    exchange: &Exchange,
    principal: Arc<Principal>,
) -> Result<Response, Refusal> {
    let caller = Caller::identify(exchange, principal, &Object::default()).await?;
    if is_merged(exchange) {
        merged::end_session(&caller).await
    } else {
        native::pass_on(&caller, None, Bytes::new()).await
    }
}

async fn read_and_admit(
    exchange: &Exchange,
    principal: Arc<Principal>,
    body: BufferedBody,
    request: &mut RefusedRequest,
) -> Result<Next, Refusal> {
    let text = json_text(&body.bytes)?;
    let message = Message::parse(text)?;
    exchange.trace.continue_from(&message.meta);
    request.id = message.request_id().map(ToOwned::to_owned);
    let tool = message.tool_call()?;
    request.wants_result =
        tool.is_some() && principal.workspace.settings.mcp_refusals == McpRefusals::Result;
    header_check::check(&message, &exchange.head.headers)?;

    let caller = Caller::identify(exchange, principal, &message.meta).await?;
    if message.method.as_deref() == Some("notifications/cancelled")
        && let Some(id) = message.params.get("requestId")?
    {
        let approvals = &exchange.controls().approvals;
        Box::pin(approvals.cancel(&caller.principal, caller.cancel_handle(id))).await;
    }

    let body = BufferedBody {
        bytes: body.bytes.slice_ref(text.as_bytes()),
        memory: body.memory,
    };
    match tool {
        Some(tool) if is_merged(exchange) => {
            let (permit, codec) =
                boxed::in_place(|| merged::admit(&caller, &message, tool, body)).await?;
            Ok(Next::SendAsClient(permit, codec))
        }
        Some(tool) => {
            let (permit, codec) = native::admit(&caller, &message, tool, body).await?;
            Ok(Next::SendNatively(permit, codec))
        }
        None if is_merged(exchange) => Box::pin(merged::answer(&caller, &message))
            .await
            .map(Next::Respond),
        None => Box::pin(native::pass_on(&caller, Some(&message), body.bytes))
            .await
            .map(Next::Respond),
    }
}

/// Whether the route is `/mcp`, which names no server.
fn is_merged(exchange: &Exchange) -> bool {
    exchange.named_upstream().is_empty()
}
