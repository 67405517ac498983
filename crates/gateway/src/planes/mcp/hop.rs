//! Who sends a request, and in which sessions. All three routes ask the pipeline through this.

use std::sync::Arc;

use arrestor_rules::call::{Call, SessionId, SessionSource};
use arrestor_rules::digest::Digest;
use arrestor_rules::json::{self, Object};
use arrestor_rules::mcp::ToolCall;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::text::excerpt;
use http::HeaderValue;
use serde_json::value::RawValue;

use super::client::Client;
use super::{SESSION_HEADER, Server, catalogue, rpc};
use crate::pipeline::{self, Inspector, Side};
use crate::planes::Exchange;
use crate::planes::session::{self, Session};
use crate::snapshot::Caller;

pub struct Hop<'a> {
    pub exchange: &'a Exchange,
    pub caller: Arc<Caller>,
    /// The server that the route names. `/mcp` names none.
    route: &'a str,
    session: Option<Session>,
    pub transport: Option<Transport<'a>>,
}

/// An MCP transport session. The client's id for it has the server's sealed inside, so any gateway can serve it.
pub struct Transport<'a> {
    pub sealed: &'a HeaderValue,
    pub inner: HeaderValue,
}

impl<'a> Hop<'a> {
    pub fn new(
        exchange: &'a Exchange,
        caller: Arc<Caller>,
        route: &'a str,
        meta: &Object,
    ) -> Result<Self, Refusal> {
        let mut hop = Self {
            exchange,
            caller,
            route,
            session: None,
            transport: None,
        };
        let headers = &exchange.head.headers;
        if let Some(sealed) = headers
            .get(SESSION_HEADER)
            .filter(|_| !rpc::is_stateless(headers))
        {
            let opened = hop
                .caller
                .workspace
                .sealing
                .open_text(&hop.owner().0, sealed.as_bytes())
                .ok();
            let inner = opened
                .and_then(|id| HeaderValue::try_from(id).ok())
                .ok_or_else(|| {
                    Cause::UnknownTransportSession
                        .saying("This Mcp-Session-Id was not issued to this key; initialize again")
                })?;
            hop.transport = Some(Transport { sealed, inner });
        }
        let transport = hop
            .transport
            .as_ref()
            .map(|it| format!("mcp-{:016x}", Digest::of(it.sealed).short()));
        hop.session = Session::find(headers, meta, &hop.caller, transport)?;
        Ok(hop)
    }

    /// Claude Code names its run only on model calls, and on a tool call only the model's request for it.
    pub async fn join_model_session(&mut self, meta: &Object<'_>) {
        if let Some(id) = meta
            .member("claudecode/toolUseId")
            .filter(|_| Session::is_unnamed(self.session.as_ref()))
            && let Some(id) = session::tool_use(
                &self.exchange.worker.shared,
                &self.caller,
                &json::unquoted(id.get()),
            )
            .read()
            .await
            && let Ok(id) = SessionId::parse(&*id)
        {
            self.session = Some(Session {
                id,
                source: SessionSource::ToolUse,
            });
        }
    }

    pub fn inspector(&self, server: &Server, method: &str, side: Side) -> Option<Inspector> {
        self.caller.workspace.scanner.as_ref()?;
        let call = self.describe(server, excerpt(method), Digest::of("{}"));
        Inspector::new(&self.exchange.worker.shared, &self.caller, &call, side)
    }

    /// A transport session is good only for the key and route that it was opened with.
    fn owner(&self) -> Digest {
        Digest::of_parts(&[&self.caller.key.0, self.route.as_bytes()])
    }

    pub fn seal_transport(&self, inner: &[u8]) -> HeaderValue {
        self.caller
            .workspace
            .sealing
            .seal_text(&self.owner().0, inner)
            .parse()
            .expect("base64 suits a header")
    }

    pub fn session_id(&self) -> Option<&SessionId> {
        self.session.as_ref().map(|session| &session.id)
    }

    /// Request ids are a client's own, so a cancellation must come from the session of the call that it names.
    pub fn cancel_handle(&self, request_id: &RawValue) -> Digest {
        let session = self.session_id().map(|id| id.as_str().as_bytes());
        let client = self
            .transport
            .as_ref()
            .map(|transport| transport.inner.as_bytes())
            .or(session);
        let request_id = request_id.get().as_bytes();
        Digest::of_parts(&[
            &self.caller.key.0,
            self.route.as_bytes(),
            client.unwrap_or_default(),
            request_id,
        ])
    }

    /// The gateway as this agent's client of a server.
    pub fn client(&self, server: &Arc<Server>) -> Client {
        let transport = self
            .transport
            .as_ref()
            .map(|transport| transport.inner.clone());
        Client::new(
            &self.exchange.worker,
            &self.caller,
            server,
            self.session_id().cloned(),
            transport,
        )
    }

    /// Refuses a revoked key and a disabled workspace. A killed session may still connect, and so learn of its kill.
    pub fn screen_caller(&self) -> Result<(), Refusal> {
        pipeline::screen(
            &self.exchange.worker.shared,
            &self.caller,
            None,
            self.exchange.received_at,
        )
        .map(drop)
    }

    /// Also refuses a killed session, on the record.
    pub fn screen_session(&self, server: &Server, method: &str) -> Result<(), Refusal> {
        let call = self.describe(server, excerpt(method), Digest::of("{}"));
        pipeline::screen_on_record(&self.exchange.worker.shared, &self.caller, &call)
    }

    pub async fn tool_call(
        &self,
        server: &Arc<Server>,
        tool: &ToolCall<'_>,
    ) -> Result<Call, Refusal> {
        let settings = &self.caller.workspace.settings;
        let mut call = self.describe(server, tool.name.to_string(), tool.arguments_digest);
        if call.session.is_some()
            && settings.loops.enabled
            && settings.matching.is_by_progress(call.session_source)
        {
            call.read_only = Box::pin(catalogue::is_read_only(self, server, &tool.name)).await;
        }
        Ok(call)
    }

    fn describe(&self, server: &Server, operation: String, arguments_digest: Digest) -> Call {
        self.exchange.call(
            self.session.as_ref(),
            server.id.clone(),
            operation,
            arguments_digest,
        )
    }
}
