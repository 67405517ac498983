//! The A2A plane: JSON-RPC of versions 1.0 and 0.3, with each message to an agent governed as a hop.

mod card;
mod hop;
mod relay;

use std::sync::Arc;

use arrestor_rules::call::{Call, Plane};
use arrestor_rules::digest::Digest;
use arrestor_rules::json::{self, Object};
use arrestor_rules::jsonrpc;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::text::excerpt;
use bytes::Bytes;
pub use card::Agent;
use http::{HeaderMap, Method, Request};
use relay::Relay;
use serde_json::json;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::interim::{self, Interim};
use super::session::Session;
use super::{Exchange, RequestBody, Response, describe, filter, json_response, request};
use crate::pipeline::{self, Inspector, Side};
use crate::snapshot::Caller;

/// Members that hold ids, which the content rules must leave whole.
const OPAQUE: &[&str] = &[
    "taskId",
    "contextId",
    "messageId",
    "artifactId",
    "pageToken",
    "nextPageToken",
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Send,
    Stream,
    Read,
    /// Even a killed session may do this.
    WindDown,
    SetPush,
    Card,
}

impl Kind {
    /// What is not listed is refused, since a lenient agent might take it for a message.
    fn of(method: &str) -> Option<Self> {
        Some(match method {
            "SendMessage" | "message/send" => Self::Send,
            "SendStreamingMessage" | "message/stream" => Self::Stream,
            "GetTask" | "tasks/get" | "ListTasks" | "tasks/list" | "SubscribeToTask"
            | "tasks/resubscribe" => Self::Read,
            "GetTaskPushNotificationConfig" | "tasks/pushNotificationConfig/get" => Self::Read,
            "ListTaskPushNotificationConfigs" | "tasks/pushNotificationConfig/list" => Self::Read,
            "CancelTask" | "tasks/cancel" => Self::WindDown,
            "DeleteTaskPushNotificationConfig" | "tasks/pushNotificationConfig/delete" => {
                Self::WindDown
            }
            "CreateTaskPushNotificationConfig" | "tasks/pushNotificationConfig/set" => {
                Self::SetPush
            }
            "GetExtendedAgentCard" | "agent/getAuthenticatedExtendedCard" => Self::Card,
            _ => return None,
        })
    }
}

/// One request to one agent.
struct Ask<'a> {
    exchange: &'a Exchange,
    caller: Arc<Caller>,
    agent: Arc<Agent>,
    id: &'a RawValue,
    text: &'a str,
    params: Object<'a>,
    interim: Interim,
}

fn find_agent(caller: &Caller, id: &str) -> Result<Arc<Agent>, Refusal> {
    caller.workspace.agents.get(id).cloned().ok_or_else(|| {
        Cause::UnknownAgent.saying(format_args!(
            "Workspace '{}' has no agent '{}'",
            caller.workspace.id,
            excerpt(id)
        ))
    })
}

pub async fn show_card(exchange: &Exchange, agent: &str) -> Response {
    let shown = async {
        exchange.require(Method::GET)?;
        let caller = exchange.authenticate()?;
        pipeline::screen(&exchange.worker.shared, &caller, None, exchange.received_at)?;
        let agent = find_agent(&caller, agent)?;
        Ok(json_response(
            agent
                .rewritten(agent.fetch_card(exchange).await?, exchange, &caller)
                .to_string()
                .into(),
        ))
    };
    shown
        .await
        .unwrap_or_else(|refusal| refuse(exchange, &refusal, None))
}

pub async fn answer(exchange: Exchange, body: RequestBody) -> Response {
    let handler = |interim| async move {
        let mut id = None;
        let handled = handle(&exchange, body, interim, &mut id).await;
        handled.unwrap_or_else(|refusal| refuse(&exchange, &refusal, id.as_deref()))
    };
    interim::respond(handler).await
}

async fn handle(
    exchange: &Exchange,
    body: RequestBody,
    interim: Interim,
    request_id: &mut Option<Box<RawValue>>,
) -> Result<Response, Refusal> {
    exchange.require(Method::POST)?;
    let caller = exchange.authenticate()?;
    let body = request::read(body).await?;
    let text = request::json_text(&body)?.trim();
    let envelope = jsonrpc::envelope(text)?;
    *request_id = envelope.get("id")?.map(ToOwned::to_owned);
    json::check(text)?;
    let Some((id, method)) = envelope.get("id")?.zip(envelope.text("method")?) else {
        return Err(Cause::InvalidRequest.saying("A JSON-RPC request needs an `id` and a `method`"));
    };
    let unknown = || {
        Cause::UnknownMethod.saying(format_args!(
            "`{}` is no method of A2A 1.0 or 0.3",
            excerpt(&method)
        ))
    };
    let kind = Kind::of(&method).ok_or_else(unknown)?;
    let agent = find_agent(
        &caller,
        exchange
            .head
            .uri
            .path()
            .split('/')
            .nth(2)
            .unwrap_or_default(),
    )?;
    let ask = Ask {
        exchange,
        caller,
        agent,
        id,
        text,
        params: envelope.object("params")?,
        interim,
    };
    match kind {
        Kind::Send | Kind::Stream => hop::send(&ask, kind == Kind::Stream).await,
        _ => ask.pass(kind, &method).await,
    }
}

impl Ask<'_> {
    /// Notifications go from the agent straight to a URL of the caller's choice, past the content rules.
    fn check_push(&self, is_push_method: bool, call: &Call) -> Result<(), Refusal> {
        let configuration = self.params.object("configuration")?;
        let names_push = |(name, value): (&str, &RawValue)| {
            name.to_lowercase().contains("push") && value.get() != "null"
        };
        if self.caller.workspace.scanner.is_some()
            && (is_push_method || configuration.members().any(names_push))
        {
            let refusal = Cause::PushRefused
                .saying("Push notifications would bypass this workspace's content rules");
            return Err(pipeline::refuse_on_record(
                &self.exchange.worker.shared,
                &self.caller,
                call,
                refusal,
            ));
        }
        Ok(())
    }

    /// Forwards what is no hop.
    async fn pass(&self, kind: Kind, method: &str) -> Result<Response, Refusal> {
        let (exchange, shared) = (self.exchange, &self.exchange.worker.shared);
        let (_, session) = hop::origin(self, None)?;
        let call = exchange.call(
            session.as_ref(),
            self.agent.upstream.id.clone(),
            method.into(),
            Digest::of("{}"),
        );
        self.check_push(kind == Kind::SetPush, &call)?;
        match kind {
            Kind::WindDown | Kind::Card => {
                _ = pipeline::screen(shared, &self.caller, None, exchange.received_at)?
            }
            _ => pipeline::screen_on_record(shared, &self.caller, &call)?,
        }
        let inspector =
            |side| Inspector::new(shared, &self.caller, &call, side).filter(|_| kind != Kind::Card);
        let body = filter::request(
            inspector(Side::Request),
            Bytes::copy_from_slice(self.text.as_bytes()),
            &["id"],
        )?;
        let request = self.request(
            exchange.passed_headers(is_protocol_header),
            session.as_ref(),
            body,
        )?;
        let relay = Relay::new(self, call.clone(), inspector(Side::Response));
        let mut response = relay.run(request, None).await?;
        if kind == Kind::Card {
            response = self
                .agent
                .with_rewritten_card(response, exchange, &self.caller)
                .await;
        }
        Ok(response)
    }

    /// Calls go to the registered URL, whatever the agent's card says.
    fn request(
        &self,
        headers: HeaderMap,
        session: Option<&Session>,
        body: Bytes,
    ) -> Result<Request<Bytes>, Refusal> {
        let upstream = &self.agent.upstream;
        let mut request = upstream.request(Method::POST, headers, session.map(|it| &it.id), body);
        *request.uri_mut() =
            upstream.uri_with(upstream.uri.path(), self.exchange.head.uri.query())?;
        Ok(request)
    }
}

fn is_protocol_header(name: &str) -> bool {
    name.starts_with("a2a-") || name.starts_with("x-a2a-")
}

fn refuse(exchange: &Exchange, refusal: &Refusal, id: Option<&RawValue>) -> Response {
    exchange.refusal_response(
        refusal,
        refusal.cause.status(),
        error(refusal, exchange.trace_id, id, false),
    )
}

fn error(refusal: &Refusal, trace_id: Uuid, id: Option<&RawValue>, ends_stream: bool) -> String {
    let mut metadata = describe(refusal, Plane::A2a, trace_id);
    let reason = metadata
        .as_object_mut()
        .and_then(|fields| fields.remove("code"));
    if ends_stream {
        metadata["event"] = refusal.cause.code_on(Plane::A2a).to_lowercase().into();
    }
    let info = json!({ "@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason, "domain": "arrestor", "metadata": metadata });
    // In A2A, -32001 means that a task was not found.
    let code = if refusal.cause == Cause::ApprovalUnavailable {
        -31000
    } else {
        refusal.cause.rpc_code()
    };
    let error = json!({ "code": code, "message": refusal.message, "data": [info] }).to_string();
    jsonrpc::response(id, "error", &error)
}
