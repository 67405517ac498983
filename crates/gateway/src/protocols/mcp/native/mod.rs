//! `/mcp/{server}`: any revision of the protocol, passed through, with tool calls governed.

mod continuation;
mod passage;
mod tool_call;

use std::sync::Arc;

use arrestor_rules::json;
use bytes::Bytes;
use http::HeaderMap;
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
pub use passage::pass_on;
pub use tool_call::{ToolCallCodec, admit};

use super::caller::{Caller, Transport, seal_transport};
use crate::auth::Principal;
use crate::response::{Response, empty_response};
use crate::upstream::ReplyHead;
use crate::upstream::mcp::{Server, headers};

/// The caller's headers as the server gets them, with the server's own session id.
fn upstream_headers(caller: &Caller) -> HeaderMap {
    let is_mcp = |name: &str| {
        name == "last-event-id" || (name.starts_with("mcp-") && name != headers::SESSION)
    };
    let mut passed = caller.exchange.passed_headers(is_mcp);
    if let Some(transport) = &caller.transport {
        passed.insert(headers::SESSION, transport.inner_id.clone());
    }
    passed
}

/// Turns the head of a server's reply into the caller's, with the session id sealed.
struct HeadTranslator {
    principal: Arc<Principal>,
    server_id: Arc<str>,
    transport: Option<Transport>,
}

impl HeadTranslator {
    fn new(caller: &Caller, server: &Server) -> Self {
        Self {
            principal: caller.principal.clone(),
            server_id: server.upstream.id.clone(),
            transport: caller.transport.clone(),
        }
    }

    fn translate(&self, upstream: &ReplyHead) -> Response {
        let mut response = empty_response(upstream.status);
        for name in [
            CONTENT_TYPE,
            CACHE_CONTROL,
            RETRY_AFTER,
            ALLOW,
            headers::VERSION,
        ] {
            if let Some(value) = upstream.headers.get(&name) {
                response.headers_mut().insert(name, value.clone());
            }
        }
        if let Some(inner_id) = upstream.headers.get(headers::SESSION) {
            let sealed_id = match &self.transport {
                Some(transport) if transport.inner_id == inner_id => transport.sealed_id.clone(),
                _ => seal_transport(&self.principal, &self.server_id, inner_id.as_bytes()),
            };
            response.headers_mut().insert(headers::SESSION, sealed_id);
        }
        response
    }
}

/// A server's response with another result. `None` if it cannot be edited.
fn with_result(response: &[u8], result: &str) -> Option<Bytes> {
    let edited = json::replaced(str::from_utf8(response).ok()?, &["result"], result)?;
    Some(edited.into())
}
