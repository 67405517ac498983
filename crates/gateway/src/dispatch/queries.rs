//! What the gateway asks upstreams on its own account. None of it can run a tool.

use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::refusal::Refusal;
use bytes::Bytes;
use http::{HeaderMap, Method, Uri};
use serde_json::Value;
use tokio::time::timeout;

use super::client::{McpClient, Requester};
use super::{Dispatcher, McpCaller};
use crate::auth::Principal;
use crate::heavy;
use crate::upstream::Upstream;
use crate::upstream::mcp::{Server, Tool};

const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(10);

impl Dispatcher {
    /// Reads a JSON object, such as an agent's card or a provider's list of models.
    pub async fn fetch_document(
        &self,
        principal: &Principal,
        upstream: &Upstream,
        uri: Uri,
        headers: HeaderMap,
    ) -> Result<Value, Refusal> {
        let mut request =
            upstream.request(Method::GET, headers, principal.sender(None), Bytes::new());
        *request.uri_mut() = uri;
        let read = async {
            let requester = Requester {
                principal,
                session: None,
            };
            let mut reply = self.http.send(upstream, requester, request).await?;
            let body = reply.read_whole().await?;
            let status = reply.head.status;
            heavy::step_aside_for(body.len()).await;
            let document: Value = serde_json::from_slice(&body).unwrap_or_default();
            if status.is_success() && document.is_object() {
                return Ok(document);
            }
            if status == http::StatusCode::TOO_MANY_REQUESTS {
                return Err(upstream.is_rate_limited(&reply.head, None));
            }
            Err(upstream.failed(format_args!("answered HTTP {status} without the document")))
        };
        let limit = upstream.timeout.min(DOCUMENT_TIMEOUT);
        let too_slow = |_| upstream.failed(format_args!("gave no answer within {limit:?}"));
        timeout(limit, read).await.map_err(too_slow)?
    }

    pub fn server_queries(
        self: &Arc<Self>,
        principal: &Arc<Principal>,
        server: &Arc<Server>,
        caller: McpCaller,
    ) -> ServerQueries {
        ServerQueries(McpClient::new(self, principal, server, caller))
    }
}

/// The questions to one MCP server, in one caller's session with it.
pub struct ServerQueries(McpClient);

impl ServerQueries {
    /// Every page, each tool once. The server's catalogue learns them too.
    pub async fn list_tools(self) -> Result<Vec<Tool>, Refusal> {
        self.0.list_tools().await
    }

    /// Makes the handshake, in which the catalogue learns the server's instructions.
    pub async fn connect(self) -> Result<(), Refusal> {
        self.0.connect().await.map(drop)
    }

    /// Ends the caller's session with the server, if it has one.
    pub async fn disconnect(self) {
        self.0.disconnect().await;
    }
}
