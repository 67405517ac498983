//! Who sends an MCP request, and in which sessions. All three routes start from this.

use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::call::{Call, SessionId, SessionSource};
use arrestor_rules::digest::Digest;
use arrestor_rules::json::{self, Object};
use arrestor_rules::mcp::ToolCall;
use arrestor_rules::refusal::{Cause, Refusal};
use http::HeaderValue;
use serde_json::value::RawValue;

use super::ask_now_and_then;
use crate::admission::LocalApproval;
use crate::auth::Principal;
use crate::dispatch::{McpCaller, ServerQueries};
use crate::protocols::Exchange;
use crate::protocols::session::Session;
use crate::upstream::mcp::{Server, headers};

/// How long a call waits to learn whether its tool is read-only.
const LISTING_WAIT: Duration = Duration::from_secs(2);

pub struct Caller<'a> {
    pub exchange: &'a Exchange,
    pub principal: Arc<Principal>,
    session: Option<Session>,
    pub transport: Option<Transport>,
}

/// An MCP transport session. The client's id has the server's sealed inside, so any gateway can serve it.
#[derive(Clone)]
pub struct Transport {
    pub sealed_id: HeaderValue,
    pub inner_id: HeaderValue,
}

/// A transport session is good only for the principal and the route that it was opened with.
fn transport_owner(principal: &Principal, route: &str) -> Digest {
    Digest::of_parts(&[principal.id.as_bytes(), route.as_bytes()])
}

/// The id that a client gets for a transport session. `route` is the server's id, or empty for `/mcp`.
pub fn seal_transport(principal: &Principal, route: &str, inner_id: &[u8]) -> HeaderValue {
    let owner = transport_owner(principal, route);
    let sealed = principal.workspace.sealing.seal_text(&owner.0, inner_id);
    sealed.parse().expect("base64 suits a header")
}

fn open_transport(
    exchange: &Exchange,
    principal: &Principal,
) -> Result<Option<Transport>, Refusal> {
    let request_headers = &exchange.head.headers;
    let sealed_id = match request_headers.get(headers::SESSION) {
        Some(sealed_id) if !headers::is_stateless(request_headers) => sealed_id,
        _ => return Ok(None),
    };
    let owner = transport_owner(principal, exchange.named_upstream());
    if let Ok(opened) = principal
        .workspace
        .sealing
        .open_text(&owner.0, sealed_id.as_bytes())
        && let Ok(inner_id) = HeaderValue::try_from(opened)
    {
        return Ok(Some(Transport {
            sealed_id: sealed_id.clone(),
            inner_id,
        }));
    }
    Err(Cause::UnknownTransportSession
        .saying("This Mcp-Session-Id was not issued to this key; initialize again"))
}

impl<'a> Caller<'a> {
    pub async fn identify(
        exchange: &'a Exchange,
        principal: Arc<Principal>,
        meta: &Object<'_>,
    ) -> Result<Self, Refusal> {
        let transport = open_transport(exchange, &principal)?;
        let transport_name = transport
            .as_ref()
            .map(|transport| format!("mcp-{:016x}", Digest::of(&transport.sealed_id).short()));
        let mut session = Session::find(&exchange.head.headers, meta, &principal, transport_name)?;

        // Claude Code names its run only on model calls. A tool call names the model's request for it.
        if Session::is_unnamed(session.as_ref())
            && let Some(tool_use_id) = meta.member("claudecode/toolUseId")
        {
            let note = exchange
                .services
                .notes
                .tool_use(&principal.workspace, &json::unquoted(tool_use_id.get()));
            if let Some(noted) = note.read().await
                && let Ok(id) = SessionId::parse(&*noted)
            {
                session = Some(Session {
                    id,
                    source: SessionSource::ToolUse,
                });
            }
        }
        Ok(Self {
            exchange,
            principal,
            session,
            transport,
        })
    }

    pub fn session_id(&self) -> Option<&SessionId> {
        self.session.as_ref().map(|session| &session.id)
    }

    /// The session, if the request itself has named one.
    pub(super) fn named_session_id(&self) -> Option<&SessionId> {
        if Session::is_unnamed(self.session.as_ref()) {
            return None;
        }
        self.session_id()
    }

    /// The server that the route names.
    pub fn named_server(&self) -> Result<&Arc<Server>, Refusal> {
        self.principal
            .workspace
            .server(self.exchange.named_upstream())
    }

    /// Request ids are a client's own, so a cancellation must come from the session of its call.
    pub fn cancel_handle(&self, request_id: &RawValue) -> Digest {
        let client = match (&self.transport, self.session_id()) {
            (Some(transport), _) => transport.inner_id.as_bytes(),
            (None, Some(session)) => session.as_str().as_bytes(),
            (None, None) => &[],
        };
        let route = self.exchange.named_upstream().as_bytes();
        Digest::of_parts(&[
            self.principal.id.as_bytes(),
            route,
            client,
            request_id.get().as_bytes(),
        ])
    }

    /// This caller, as the gateway's own client tells it from others.
    pub fn for_client(&self) -> McpCaller {
        McpCaller {
            session: self.session_id().cloned(),
            transport: self
                .transport
                .as_ref()
                .map(|transport| transport.inner_id.clone()),
        }
    }

    pub fn queries(&self, server: &Arc<Server>) -> ServerQueries {
        self.queries_as(self.for_client(), server)
    }

    pub fn queries_as(&self, caller: McpCaller, server: &Arc<Server>) -> ServerQueries {
        self.exchange
            .dispatcher
            .server_queries(&self.principal, server, caller)
    }

    /// Refuses a revoked key, a disabled workspace and a paused caller. A killed session may still
    /// connect, and so learn of its kill.
    pub fn screen(&self) -> Result<(), Refusal> {
        self.exchange.screen_caller(&self.principal)
    }

    pub fn describe(&self, server: &Server, operation: String, arguments_digest: Digest) -> Call {
        let target = server.upstream.id.clone();
        self.exchange
            .call(self.session.as_ref(), target, operation, arguments_digest)
    }

    /// The call, and the approval that it may take over from the local call that asked for it.
    pub async fn describe_tool_call(
        &self,
        server: &Arc<Server>,
        tool: &ToolCall<'_>,
    ) -> (Call, Option<LocalApproval>) {
        let settings = &self.principal.workspace.settings;
        let mut call = self.describe(server, tool.name.to_string(), tool.arguments_digest);
        let mut local_approval = None;
        if self.may_follow_a_model() {
            local_approval =
                Box::pin(self.join_asking_call(server, &mut call, tool.arguments)).await;
        }
        let is_judged_by_progress = call.session.is_some()
            && settings.loops.enabled
            && settings.matching.is_by_progress(call.session_source);
        if is_judged_by_progress || settings.pauses.are_set() {
            call.read_only = Box::pin(self.is_read_only(server, &tool.name)).await;
        }
        (call, local_approval)
    }

    pub(super) async fn is_read_only(&self, server: &Arc<Server>, tool: &str) -> bool {
        if server.catalogue.is_read_only(tool).is_none() {
            self.learn_tools(server).await;
        }
        server.catalogue.is_read_only(tool).unwrap_or(false)
    }

    /// The client's own listing may have passed another gateway, so this one asks the server itself.
    pub(super) async fn learn_tools(&self, server: &Arc<Server>) {
        if self.screen().is_ok() {
            let listing = self.queries_as(McpCaller::default(), server).list_tools();
            ask_now_and_then(&server.catalogue.listing_asked_at, LISTING_WAIT, listing).await;
        }
    }
}
