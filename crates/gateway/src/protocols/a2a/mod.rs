//! The A2A plane: JSON-RPC of versions 1.0 and 0.3, with each message to an agent governed as a hop.

mod artifacts;
mod card;
mod codec;
mod error;
mod hop;

use std::sync::Arc;

use arrestor_rules::call::Call;
use arrestor_rules::content::Layout;
use arrestor_rules::digest::Digest;
use arrestor_rules::json::{self, Object};
use arrestor_rules::jsonrpc;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::text::excerpt;
use bytes::Bytes;
use card::CardRewriter;
pub use card::show_card;
use codec::AgentCodec;
use http::Method;
use serde_json::value::RawValue;

use super::request_body::{BufferedBody, json_text};
use super::{Exchange, RequestBody};
use crate::auth::Principal;
use crate::boxed;
use crate::dispatch::{Passage, Permit};
use crate::response::Response;
use crate::upstream::Agent;

/// The members that hold ids, which the content rules must leave whole.
const LAYOUT: Layout = Layout::with_opaque(&[
    "taskId",
    "contextId",
    "messageId",
    "artifactId",
    "pageToken",
    "nextPageToken",
]);

#[derive(Clone, Copy, PartialEq, Eq)]
enum MethodKind {
    Send,
    Stream,
    Read,
    /// Even a killed session may do this.
    WindDown,
    SetPush,
    Card,
}

impl MethodKind {
    /// What is not listed is refused, since a lenient agent might take it for a message.
    fn of(method: &str) -> Result<Self, Refusal> {
        Ok(match method {
            "SendMessage" | "message/send" => Self::Send,
            "SendStreamingMessage" | "message/stream" => Self::Stream,
            "GetTask" | "tasks/get" | "ListTasks" | "tasks/list" => Self::Read,
            "SubscribeToTask" | "tasks/resubscribe" => Self::Read,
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
            _ => {
                let method = excerpt(method);
                return Err(Cause::UnknownMethod
                    .saying(format_args!("`{method}` is no method of A2A 1.0 or 0.3")));
            }
        })
    }
}

/// One request to one agent.
struct AgentRequest<'a> {
    exchange: &'a Exchange,
    principal: &'a Arc<Principal>,
    agent: &'a Agent,
    kind: MethodKind,
    id: &'a RawValue,
    /// The whole message.
    body: Bytes,
    envelope: &'a Object<'a>,
    params: Object<'a>,
}

/// What is left to do once a request has been read.
enum Next {
    Send(Box<Permit>, Box<AgentCodec>),
    Respond(Response),
}

/// Answers a request to `/a2a/{agent}`.
pub async fn answer(mut exchange: Exchange, body: RequestBody) -> Response {
    let mut request_id = None;
    let handled = handle(&mut exchange, body, &mut request_id).await;
    handled.unwrap_or_else(|refusal| error::refuse(&exchange, &refusal, request_id.as_deref()))
}

/// Sets `request_id` as soon as it is known, for the refusal.
async fn handle(
    exchange: &mut Exchange,
    body: RequestBody,
    request_id: &mut Option<Box<RawValue>>,
) -> Result<Response, Refusal> {
    exchange.require(Method::POST)?;
    let principal = exchange.authenticate().await?;
    let body = exchange.read_body(&principal, body).await?;
    let size = body.bytes.len();
    let admitting = boxed::in_place(|| read_and_admit(exchange, &principal, body, request_id));
    match principal.work_on(size, admitting).await? {
        Next::Send(permit, codec) => permit.send(*codec, &exchange.outlet).await,
        Next::Respond(response) => Ok(response),
    }
}

async fn read_and_admit(
    exchange: &Exchange,
    principal: &Arc<Principal>,
    body: BufferedBody,
    request_id: &mut Option<Box<RawValue>>,
) -> Result<Next, Refusal> {
    let text = json_text(&body.bytes)?.trim();
    let envelope = jsonrpc::envelope(text)?;
    let id = envelope.get("id")?;
    *request_id = id.map(ToOwned::to_owned);
    json::check(text)?;
    let (Some(id), Some(method)) = (id, envelope.text("method")?) else {
        return Err(Cause::InvalidRequest.saying("A JSON-RPC request needs an `id` and a `method`"));
    };

    let kind = MethodKind::of(&method)?;
    let request = AgentRequest {
        exchange,
        principal,
        agent: principal.workspace.agent(exchange.named_upstream())?,
        kind,
        id,
        body: body.bytes.slice_ref(text.as_bytes()),
        envelope: &envelope,
        params: envelope.object("params")?,
    };
    if matches!(kind, MethodKind::Send | MethodKind::Stream) {
        let permit = hop::admit(&request, body.memory).await?;
        return Ok(Next::Send(permit, Box::new(request.codec())));
    }
    Box::pin(request.pass_on(&method)).await.map(Next::Respond)
}

impl AgentRequest<'_> {
    fn codec(&self) -> AgentCodec {
        let is_card = self.kind == MethodKind::Card;
        let card_rewriter =
            is_card.then(|| CardRewriter::new(self.exchange, self.principal, self.agent));
        AgentCodec::new(self.id, self.exchange.trace.id(), self.kind, card_rewriter)
    }

    /// Notifications go from the agent straight to a URL of the caller's choice, past the content rules.
    fn check_push(&self, call: &Call) -> Result<(), Refusal> {
        let configuration = self.params.object("configuration")?;
        let names_push = |(name, value): (&str, &RawValue)| {
            name.to_lowercase().contains("push") && value.get() != "null"
        };
        let sets_up_push =
            self.kind == MethodKind::SetPush || configuration.members().any(names_push);
        if sets_up_push && self.principal.workspace.scanner.is_some() {
            let refusal = Cause::PushRefused
                .saying("Push notifications would bypass this workspace's content rules");
            return Err(self
                .exchange
                .controls()
                .recorder
                .refused(self.principal, call, refusal));
        }
        Ok(())
    }

    /// Passes on a request that is no hop.
    async fn pass_on(&self, method: &str) -> Result<Response, Refusal> {
        let exchange = self.exchange;
        let upstream = &self.agent.upstream;
        let (_chain, session) = hop::origin(self, None)?;
        let call = exchange.call(
            session.as_ref(),
            upstream.id.clone(),
            method.into(),
            Digest::of("{}"),
        );
        self.check_push(&call)?;
        match self.kind {
            MethodKind::WindDown | MethodKind::Card => exchange.screen_caller(self.principal)?,
            _ => {
                exchange
                    .controls()
                    .screen_on_record(self.principal, &call)
                    .await?
            }
        }

        let passage = Passage {
            principal: self.principal,
            call,
            upstream,
            uri: Some(self.agent.uri(exchange.head.uri.query())?),
            method: Method::POST,
            headers: exchange.passed_headers(is_protocol_header),
            body: self.body.clone(),
            layout: const { &Layout::with_opaque(&["id"]) },
            is_inspected: self.kind != MethodKind::Card,
            is_listening: false,
        };
        exchange
            .dispatcher
            .pass_on(passage, self.codec(), &exchange.outlet)
            .await
    }
}

fn is_protocol_header(name: &str) -> bool {
    name.starts_with("a2a-") || name.starts_with("x-a2a-")
}
