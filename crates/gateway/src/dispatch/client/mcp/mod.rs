//! The gateway as an MCP client. It declares no capabilities: no sampling, elicitation or roots.

mod cancel;
mod keeper;
mod listing;
mod rpc;
mod session;
mod tool_call;

use std::sync::Arc;

use arrestor_rules::call::SessionId;
use bytes::Bytes;
pub use cancel::CancelNotice;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, Request};
pub use keeper::Keepers;
use parking_lot::Mutex;
pub use tool_call::ToolCallSource;

use crate::auth::Principal;
use crate::dispatch::Dispatcher;
use crate::response::JSON;
use crate::upstream::mcp::{Server, SessionSlot};
use crate::upstream::{Sender, Upstream};

const ACCEPTED_TYPES: HeaderValue = HeaderValue::from_static("application/json, text/event-stream");

/// What tells one agent from the others of its principal. With neither, it gets a session for one use.
#[derive(Clone, Default)]
pub struct McpCaller {
    pub session: Option<SessionId>,
    /// The agent's transport session with the gateway.
    pub transport: Option<HeaderValue>,
}

/// One agent's way to one server.
pub struct McpClient {
    dispatcher: Arc<Dispatcher>,
    principal: Arc<Principal>,
    server: Arc<Server>,
    caller: McpCaller,
    /// The session of an agent that nothing identifies. It ends with this client.
    single_use: Mutex<Option<Arc<SessionSlot>>>,
}

impl McpClient {
    pub fn new(
        dispatcher: &Arc<Dispatcher>,
        principal: &Arc<Principal>,
        server: &Arc<Server>,
        caller: McpCaller,
    ) -> Self {
        Self {
            dispatcher: dispatcher.clone(),
            principal: principal.clone(),
            server: server.clone(),
            caller,
            single_use: Mutex::default(),
        }
    }

    fn upstream(&self) -> &Upstream {
        &self.server.upstream
    }

    fn request(&self, method: Method, headers: HeaderMap, body: String) -> Request<Bytes> {
        mcp_request(
            self.upstream(),
            method,
            headers,
            self.principal.sender(self.caller.session.as_ref()),
            body,
        )
    }
}

fn mcp_request(
    upstream: &Upstream,
    method: Method,
    mut headers: HeaderMap,
    sender: Sender,
    body: String,
) -> Request<Bytes> {
    headers.insert(CONTENT_TYPE, JSON);
    headers.insert(ACCEPT, ACCEPTED_TYPES);
    upstream.request(method, headers, sender, body.into())
}
