//! The REST routes: `{name, arguments}` in, and the MCP result object out.

use arrestor_rules::json::{self, Object};
use arrestor_rules::mcp::ToolCall;
use arrestor_rules::refusal::Cause;
use arrestor_rules::text::excerpt;
use http::Method;

use super::hop::Hop;
use super::{find_server, meta};
use crate::pipeline::Proposal;
use crate::planes::{Exchange, RequestBody, Response, json_response, request};

pub async fn call_tool(exchange: &Exchange, server: &str, body: RequestBody) -> Response {
    let called = async {
        exchange.require(Method::POST)?;
        let caller = exchange.authenticate()?;
        let body = request::read(body).await?;
        let request = Object::parse(request::json_text(&body)?)?;
        // Ignoring `args` for `arguments` would run the tool with none.
        if let Some((key, _)) = request
            .members()
            .find(|(key, _)| !matches!(*key, "name" | "arguments" | "_meta"))
        {
            let key = excerpt(key);
            return Err(Cause::InvalidRequest.saying(format_args!(
                "Unknown field `{key}`; send `name` and `arguments`"
            )));
        }
        let (tool, meta) = (ToolCall::read(&request)?, request.object("_meta")?);
        let mut hop = Hop::new(exchange, caller, server, &meta)?;
        hop.join_model_session(&meta).await;
        let server = find_server(&hop.caller, server)?;
        let proposal = Proposal {
            extras: &|| meta::for_review_without_protocol(&meta),
            ..Proposal::new(
                hop.tool_call(server, &tool).await?,
                tool.arguments,
                body.len(),
            )
        };
        let permit = exchange.govern(hop.caller.clone(), proposal).await?;
        hop.client(server)
            .dispatch(permit, tool.arguments, &meta, None)
            .await?
            .into_result(server)
    };
    called
        .await
        .map_or_else(|refusal| exchange.refuse(&refusal), json_response)
}

pub async fn list_tools(exchange: &Exchange, server: &str) -> Response {
    let listed = async {
        exchange.require(Method::GET)?;
        let hop = Hop::new(
            exchange,
            exchange.authenticate()?,
            server,
            &Object::default(),
        )?;
        hop.screen_caller()?;
        let tools = hop
            .client(find_server(&hop.caller, server)?)
            .list_tools()
            .await?;
        let shown = tools
            .iter()
            .map(|tool| tool.shown(&tool.name, server, &hop.caller.workspace.settings.approval));
        Ok(json::object([("tools", &*json::array(shown))]).into())
    };
    listed
        .await
        .map_or_else(|refusal| exchange.refuse(&refusal), json_response)
}
