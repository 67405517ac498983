//! What `/mcp` and `/mcp/{server}` do alike: read and check one JSON-RPC message, and hand it on.

use arrestor_rules::json::Object;
use arrestor_rules::mcp::Message;
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use http::Method;
use serde_json::value::RawValue;

use super::hop::Hop;
use super::progress::Progress;
use super::{headers, merged, native, rpc};
use crate::pipeline;
use crate::planes::interim::{self, Interim};
use crate::planes::{Exchange, RequestBody, Response, request};

pub async fn answer(exchange: Exchange, body: RequestBody) -> Response {
    let handler = |interim| async move {
        let mut request_id = None;
        let handled = handle(&exchange, body, interim, &mut request_id).await;
        handled.unwrap_or_else(|refusal| rpc::refuse(&exchange, &refusal, request_id.as_deref()))
    };
    interim::respond(handler).await
}

async fn handle(
    exchange: &Exchange,
    body: RequestBody,
    interim: Interim,
    request_id: &mut Option<Box<RawValue>>,
) -> Result<Response, Refusal> {
    let (caller, head) = (exchange.authenticate()?, &exchange.head);
    let server = head.uri.path().split('/').nth(2).unwrap_or_default();
    match head.method {
        Method::POST => {}
        Method::GET | Method::DELETE => {
            // Given back now, to be discarded, because the answer may be a stream that outlives the request.
            drop(body);
            let hop = Hop::new(exchange, caller, server, &Object::default())?;
            return match server {
                "" => Box::pin(merged::without_message(&hop)).await,
                _ => Box::pin(native::pass(&hop, server, None, Bytes::new(), &interim)).await,
            };
        }
        _ => {
            return Err(Cause::MethodNotAllowed.saying("An MCP endpoint takes POST, GET and DELETE"));
        }
    }
    let body = request::read(body).await?;
    let text = request::json_text(&body)?;
    let message = Message::parse(text)?;
    *request_id = message.request_id().map(ToOwned::to_owned);
    let tool = message.tool_call()?;
    headers::check(&message, &head.headers)?;

    let mut hop = Hop::new(exchange, caller, server, &message.meta)?;
    hop.join_model_session(&message.meta).await;
    if message.method.as_deref() == Some("notifications/cancelled")
        && let Some(id) = message.params.get("requestId")?
    {
        Box::pin(pipeline::cancel_hold(
            &exchange.worker.shared,
            &hop.caller,
            hop.cancel_handle(id),
        ))
        .await;
    }
    let (progress, judged) = (
        Progress::new(&message, &head.headers, interim),
        body.slice_ref(text.as_bytes()),
    );
    match (server, tool.zip(message.id)) {
        ("", tool) => {
            Box::pin(merged::answer(
                &hop,
                &message,
                tool.map(|(tool, _)| tool),
                progress,
            ))
            .await
        }
        (_, Some((tool, id))) => {
            native::call_tool(&hop, server, (&message, judged), (tool, id), progress).await
        }
        (_, None) => {
            Box::pin(native::pass(
                &hop,
                server,
                Some(&message),
                judged,
                &progress.interim,
            ))
            .await
        }
    }
}
