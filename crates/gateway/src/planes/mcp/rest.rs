//! The REST routes: `{name, arguments}` in, and the MCP result object out.

use arrestor_rules::json::Object;
use arrestor_rules::refusal::{Cause, Refusal};
use http::Method;
use hyper::body::Incoming;
use serde::Serialize;
use serde_json::value::RawValue;

use super::client::Client;
use super::message::ToolCall;
use super::{find_server, govern};
use crate::pipeline;
use crate::planes::{Exchange, Response, json_response, json_text, read_request};

fn require(exchange: &Exchange, method: Method) -> Result<(), Refusal> {
    if exchange.head.method == method {
        return Ok(());
    }
    Err(Cause::MethodNotAllowed.saying(format_args!("This route takes {method}")))
}

pub async fn call_tool(exchange: &Exchange<'_>, server: &str, body: Incoming) -> Response {
    let called = async {
        require(exchange, Method::POST)?;
        let (caller, session) = (exchange.authenticate()?, exchange.session()?);
        let body = read_request(body).await?;
        let request = Object::parse(json_text(&body)?)?;
        // Ignoring `args` for `arguments` would run the tool with none.
        if let Some((key, _)) =
            request.members().find(|(key, _)| !matches!(*key, "name" | "arguments" | "_meta"))
        {
            let key = arrestor_rules::json::excerpt(key);
            return Err(Cause::InvalidRequest
                .saying(format_args!("Unknown field `{key}`; send `name` and `arguments`")));
        }
        let tool = ToolCall::read(&request)?;
        let permit = govern(exchange, caller, server, session, &tool, None).await?;

        let worker = exchange.worker.clone();
        let arguments = tool.arguments.to_owned();
        let result = permit.dispatch(|mut flight| async move {
            let (caller, session) = (flight.caller.clone(), flight.call.session.clone());
            let server = find_server(&caller, &flight.call.target).map_err(|gone| flight.fail(gone))?;
            let client = Client { server, outbound: &worker.outbound, key: caller.key, session };
            client.call_tool(&mut flight, &arguments).await.map_err(|refusal| flight.fail(refusal))
        });
        result.await
    };
    called.await.map_or_else(|refusal| exchange.refuse(&refusal), json_response)
}

pub async fn list_tools(exchange: &Exchange<'_>, server: &str) -> Response {
    #[derive(Serialize)]
    struct Listing {
        tools: Vec<Box<RawValue>>,
    }
    let listed = async {
        require(exchange, Method::GET)?;
        let (worker, caller, session) = (exchange.worker, exchange.authenticate()?, exchange.session()?);
        pipeline::screen(&worker.shared, &caller, None, exchange.received_at)?;
        let client = Client {
            server: find_server(&caller, server)?,
            outbound: &worker.outbound,
            key: caller.key,
            session,
        };
        let listing = Listing { tools: client.list_tools().await? };
        Ok(serde_json::to_vec(&listing).expect("raw JSON serialises").into())
    };
    listed.await.map_or_else(|refusal| exchange.refuse(&refusal), json_response)
}
