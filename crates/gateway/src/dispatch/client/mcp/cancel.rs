//! Tells a server to stop a tool call. Before the stateless revision, a disconnect does not.

use std::sync::Arc;

use arrestor_rules::call::SessionId;
use arrestor_rules::json;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request};

use super::mcp_request;
use crate::upstream::mcp::headers;
use crate::upstream::{Sender, Upstream};

/// What it takes to cancel one request.
pub struct CancelNotice {
    /// As JSON.
    request_id: String,
    upstream_session: Option<HeaderValue>,
    revision: Option<HeaderValue>,
    caller: Arc<str>,
    agent_session: Option<SessionId>,
}

impl CancelNotice {
    /// `None` for a request of the stateless revision, which closing its connection cancels.
    pub fn for_request(
        request_id: String,
        request_headers: &HeaderMap,
        sender: Sender,
    ) -> Option<Self> {
        if headers::is_stateless(request_headers) {
            return None;
        }
        Some(Self {
            request_id,
            upstream_session: request_headers.get(headers::SESSION).cloned(),
            revision: request_headers.get(headers::VERSION).cloned(),
            caller: sender.caller.clone(),
            agent_session: sender.session.cloned(),
        })
    }

    pub fn to_request(&self, upstream: &Upstream) -> Request<Bytes> {
        let mut request_headers = HeaderMap::new();
        if let Some(id) = &self.upstream_session {
            request_headers.insert(headers::SESSION, id.clone());
        }
        if let Some(revision) = &self.revision {
            request_headers.insert(headers::VERSION, revision.clone());
        }
        let params = json::object([
            ("requestId", self.request_id.as_str()),
            ("reason", r#""The gateway has ended this call""#),
        ]);
        let body = json::object([
            ("jsonrpc", r#""2.0""#),
            ("method", r#""notifications/cancelled""#),
            ("params", &params),
        ]);
        mcp_request(
            upstream,
            Method::POST,
            request_headers,
            Sender {
                caller: &self.caller,
                session: self.agent_session.as_ref(),
            },
            body,
        )
    }
}
