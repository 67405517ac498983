//! The right to send one call, once. It owns the final request.

use std::sync::Arc;

use arrestor_rules::refusal::{Cause, Refusal};
use http::Method;

use super::client::{CancelNotice, McpClient, MessageSource, Requester, SecondTry, ToolCallSource};
use super::flight::Flight;
use super::relay::{self, Relay};
use super::{Codec, Destination, Dispatcher, Draft, MessageDraft, Outlet, ToolCallDraft};
use crate::admission::Clearance;
use crate::auth::Principal;
use crate::boxed;
use crate::heavy;
use crate::limits::Lease;
use crate::response::Response;
use crate::trace::Trace;
use crate::workspace::Workspace;

pub struct Permit {
    dispatcher: Arc<Dispatcher>,
    flight: Flight,
    request: Draft,
    /// Counts the call among its principal's open requests, even after its caller has left.
    open_request: Option<Arc<Lease>>,
}

impl Permit {
    /// Makes the request final and stages its intent, unless the call has been stopped meanwhile.
    pub fn issue(
        dispatcher: &Arc<Dispatcher>,
        mut clearance: Box<Clearance>,
        draft: Draft,
        trace: Trace,
        open_request: Option<Arc<Lease>>,
    ) -> Result<Box<Self>, Refusal> {
        let request = draft.cleared_by(&mut clearance);
        let flight = Flight::begin(dispatcher, clearance, trace)?;
        Ok(Box::new(Self {
            dispatcher: dispatcher.clone(),
            flight,
            request,
            open_request,
        }))
    }

    /// The caller's workspace, as the configuration had it after any hold.
    pub fn workspace(&self) -> &Workspace {
        &self.flight.clearance.principal().workspace
    }

    pub fn needed_approval(&self) -> bool {
        self.flight.clearance.needed_approval()
    }

    pub fn principal(&self) -> &Arc<Principal> {
        self.flight.clearance.principal()
    }

    /// Sends the call, and relays its reply. When this returns, the call's result is on record.
    pub async fn send(
        self: Box<Self>,
        codec: impl Codec,
        outlet: &Outlet,
    ) -> Result<Response, Refusal> {
        let (response, _codec) = self.send_and_keep_codec(codec, outlet).await?;
        Ok(response)
    }

    /// As `send`, for a codec that has kept something of the reply.
    ///
    /// The work is a task of its own, so that a caller who disconnects does not cancel it.
    pub async fn send_and_keep_codec<C: Codec>(
        self: Box<Self>,
        codec: C,
        outlet: &Outlet,
    ) -> Result<(Response, Box<C>), Refusal> {
        let codec = Box::new(codec);
        let outlet = outlet.clone();
        let flying = boxed::in_place(|| self.fly(codec, outlet));
        let task = tokio::spawn(heavy::movable(flying));
        task.await.unwrap_or_else(|_| {
            Err(Cause::OutcomeUnknown
                .saying("The gateway lost track of this call; it may have run"))
        })
    }

    async fn fly<C: Codec>(
        self: Box<Self>,
        mut codec: Box<C>,
        outlet: Outlet,
    ) -> Result<(Response, Box<C>), Refusal> {
        let Self {
            dispatcher,
            mut flight,
            request,
            open_request: _open_request,
        } = *self;
        let relayed = send_and_relay(&dispatcher, &mut flight, request, &mut *codec, &outlet).await;
        flight.finish(relayed.as_ref().err()).await;
        let response = relay::word_refusal(relayed, &mut *codec, &outlet, |refusal| {
            flight.count_refusal(refusal)
        })?;
        Ok((response, codec))
    }
}

async fn send_and_relay(
    dispatcher: &Arc<Dispatcher>,
    flight: &mut Flight,
    request: Draft,
    codec: &mut dyn Codec,
    outlet: &Outlet,
) -> Result<Response, Refusal> {
    // 1. The intent reaches the disk before the call leaves.
    flight.await_intent().await?;

    // 2. The last checks. From here on the relay watches for stops, so none falls in between.
    let gate = &dispatcher.controls.gate;
    let relay = Relay::for_call(dispatcher, &flight.clearance, codec, outlet);
    let principal = flight.clearance.principal();
    let call = flight.clearance.call();
    let last_check = || {
        let checked = gate
            .containment
            .unless_stopped(principal, call.session.as_ref(), drop);
        if let Err(stop) = checked {
            dispatcher
                .controls
                .recorder
                .interrupted(principal, call, &stop);
            return Err(stop);
        }
        if outlet.has_caller_left() {
            return Err(Cause::Cancelled.saying("The caller left before its call was sent"));
        }
        Ok(())
    };
    last_check()?;

    // 3. The upstream is resolved only now, since it may have changed while the call waited.
    let Some(workspace) = gate.current_workspace(principal) else {
        return Err(Refusal::invalid_key());
    };

    // 4. The call is sent, and its reply relayed.
    match request {
        Draft::Message(message) => {
            let source = message_source(dispatcher, &flight.clearance, &workspace, message)?;
            relay.run(source, &mut flight.state).await
        }
        Draft::ToolCall(tool_call) => {
            let client = mcp_client(dispatcher, &flight.clearance, &workspace, &tool_call)?;
            let source = ToolCallSource::new(
                &client,
                &call.operation,
                tool_call,
                &flight.trace,
                &last_check,
            );
            boxed::in_place(|| relay.run(source, &mut flight.state)).await
        }
    }
}

fn message_source<'a>(
    dispatcher: &'a Dispatcher,
    clearance: &'a Clearance,
    workspace: &'a Workspace,
    message: MessageDraft,
) -> Result<MessageSource<'a>, Refusal> {
    let call = clearance.call();
    let sender = clearance.principal().sender(call.session.as_ref());
    let mut body = message.body;
    let mut cancel_notice = None;
    let mut second_try = None;
    let (upstream, uri) = match message.destination {
        Destination::Server { request_id } => {
            cancel_notice = CancelNotice::for_request(request_id, &message.headers, sender);
            (&workspace.server(&call.target)?.upstream, None)
        }
        Destination::Provider(request) => {
            let provider = workspace.provider(&call.target, request.api, &request.models)?;
            if let Some(addition) = request.addition
                && !provider.refuses_additions(&call.operation)
            {
                let with_addition = addition.set_in(&body);
                second_try = Some(Box::new(SecondTry {
                    provider,
                    model: call.operation.clone(),
                    body: std::mem::replace(&mut body, with_addition),
                }));
            }
            (&provider.upstream, Some(provider.uri(&request.endpoint)?))
        }
        Destination::Agent { query } => {
            let agent = workspace.agent(&call.target)?;
            (&agent.upstream, Some(agent.uri(query.as_deref())?))
        }
    };

    let mut request = upstream.request(Method::POST, message.headers, sender, body);
    if let Some(uri) = uri {
        *request.uri_mut() = uri;
    }
    let requester = Requester {
        principal: clearance.principal(),
        session: call.session.as_ref(),
    };
    let mut source = MessageSource::new(&dispatcher.http, upstream, requester, request);
    source.cancel_notice = cancel_notice;
    source.second_try = second_try;
    Ok(source)
}

fn mcp_client(
    dispatcher: &Arc<Dispatcher>,
    clearance: &Clearance,
    workspace: &Workspace,
    tool_call: &ToolCallDraft,
) -> Result<McpClient, Refusal> {
    let server = workspace.server(&clearance.call().target)?;
    Ok(McpClient::new(
        dispatcher,
        clearance.principal(),
        server,
        tool_call.caller.clone(),
    ))
}
