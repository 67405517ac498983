//! The REST routes: `{name, arguments}` in, and the MCP result object out.

use std::sync::Arc;

use arrestor_rules::json::{self, Object};
use arrestor_rules::mcp::ToolCall;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::text::excerpt;
use bytes::Bytes;
use http::Method;

use super::caller::Caller;
use super::client_call::{self, BareResult, ClientCodec};
use super::listed_tools;
use crate::auth::Principal;
use crate::boxed;
use crate::dispatch::Permit;
use crate::heavy;
use crate::protocols::request_body::{BufferedBody, json_text};
use crate::protocols::{Exchange, RequestBody};
use crate::response::{Response, json_response};
use crate::upstream::Upstream;
use crate::upstream::jsonrpc::{RpcResponse, UpstreamMessage};
use crate::upstream::mcp::Tool;

/// Answers `POST /mcp/{server}/tools/call`.
pub async fn call_tool(mut exchange: Exchange, body: RequestBody) -> Response {
    let result = tool_result(&mut exchange, body).await;
    result.map_or_else(|refusal| exchange.refuse(&refusal), json_response)
}

/// Answers `GET /mcp/{server}/tools/list`.
pub async fn list_tools(mut exchange: Exchange) -> Response {
    let list = tool_list(&mut exchange).await;
    list.map_or_else(|refusal| exchange.refuse(&refusal), json_response)
}

async fn tool_result(exchange: &mut Exchange, body: RequestBody) -> Result<Bytes, Refusal> {
    exchange.require(Method::POST)?;
    let principal = exchange.authenticate().await?;
    let body = exchange.read_body(&principal, body).await?;
    let size = body.bytes.len();
    let admitting = boxed::in_place(|| admit(exchange, principal.clone(), body));
    let permit = principal.work_on(size, admitting).await?;
    let response = permit
        .send(ClientCodec::default(), &exchange.outlet)
        .await?;
    if response.extensions().get::<BareResult>().is_some() {
        return Ok(response.into_body());
    }
    let response = response.into_body();
    let server = principal.workspace.server(exchange.named_upstream())?;
    heavy::step_aside_for(response.len()).await;
    result_of(&response, &server.upstream)
}

async fn admit(
    exchange: &Exchange,
    principal: Arc<Principal>,
    body: BufferedBody,
) -> Result<Box<Permit>, Refusal> {
    let bytes = body.bytes.clone();
    let request = Object::parse(json_text(&bytes)?)?;
    // Ignoring `args` for `arguments` would run the tool with none.
    for (key, _) in request.members() {
        if !matches!(key, "name" | "arguments" | "_meta") {
            let key = excerpt(key);
            return Err(Cause::InvalidRequest.saying(format_args!(
                "Unknown field `{key}`; send `name` and `arguments`"
            )));
        }
    }
    let tool = ToolCall::read(&request)?;
    let meta = request.object("_meta")?;
    exchange.trace.continue_from(&meta);
    let caller = Caller::identify(exchange, principal, &meta).await?;
    client_call::admit(
        &caller,
        caller.named_server()?,
        &tool,
        &request,
        body,
        &ClientCodec::default(),
    )
    .await
}

/// Takes the result out of a JSON-RPC response that the content rules have seen.
fn result_of(response: &Bytes, upstream: &Upstream) -> Result<Bytes, Refusal> {
    match UpstreamMessage::read(response).response() {
        Some(RpcResponse::Result(result)) => Ok(response.slice_ref(result.as_bytes())),
        Some(RpcResponse::Error(error)) => Err(upstream.answered_error(&error)),
        None => Err(upstream.failed("answered an error that cannot be read after its redaction")),
    }
}

async fn tool_list(exchange: &mut Exchange) -> Result<String, Refusal> {
    exchange.require(Method::GET)?;
    let principal = exchange.authenticate().await?;
    let caller = Caller::identify(exchange, principal, &Object::default()).await?;
    caller.screen()?;
    let server = caller.named_server()?;
    let tools = caller.queries(server).list_tools().await?;

    heavy::step_aside_for(Tool::total_size(&tools)).await;
    let workspace = &caller.principal.workspace;
    let shown = tools
        .iter()
        .map(|tool| listed_tools::shown(tool, &tool.name, &server.upstream.id, workspace));
    let shown = json::array(shown);
    Ok(json::object([("tools", shown.as_str())]))
}
