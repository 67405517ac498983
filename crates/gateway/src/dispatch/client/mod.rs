//! The client for upstreams. It is the only holder of a connection pool in the gateway.

mod mcp;
mod message;
mod reply;
mod second_try;
mod with_token;

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::outbound::{Egress, SendError};
use arrestor_rules::call::{Plane, SessionId};
use arrestor_rules::refusal::Refusal;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
pub use mcp::{CancelNotice, Keepers, McpCaller, McpClient, ToolCallSource};
pub use message::MessageSource;
use reply::Reply;
pub use second_try::SecondTry;
use tokio::time::timeout;

use crate::admission::Controls;
use crate::auth::Principal;
use crate::background;
use crate::limits::Buffers;
use crate::upstream::Upstream;

/// How long a request may take whose reply nobody needs.
const UNAWAITED_TIMEOUT: Duration = Duration::from_secs(30);

#[expect(clippy::disallowed_types, reason = "this is the one client")]
type Outbound = arrestor_net::outbound::Outbound;

pub struct HttpClient {
    outbound: Outbound,
    buffers: Arc<Buffers>,
    controls: Arc<Controls>,
}

/// On whose behalf a request is sent.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    pub principal: &'a Principal,
    pub session: Option<&'a SessionId>,
}

impl HttpClient {
    pub fn new(egress: &Egress, buffers: Arc<Buffers>, controls: Arc<Controls>) -> Self {
        Self {
            outbound: Outbound::new(egress.clone()),
            buffers,
            controls,
        }
    }

    /// Sends a request so that it runs once at most. The memory for its reply counts against
    /// the requester.
    pub async fn send<'a>(
        &'a self,
        upstream: &'a Upstream,
        requester: Requester<'_>,
        request: Request<Bytes>,
    ) -> Result<Reply<'a>, Refusal> {
        let response = match &upstream.token {
            Some(token) => {
                Box::pin(self.send_with_token(upstream, token, requester, request)).await?
            }
            None => self.send_once(upstream, request).await?,
        };

        // Relayed, these would send the caller to another address, or make it doubt its own key.
        // But a provider's own errors say more than the gateway could.
        let status = response.status();
        let refuses_gateway = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        if refuses_gateway && upstream.plane != Plane::Llm {
            let advice = match upstream.token {
                Some(_) => "check its `auth`",
                None => "check its `headers`, or give it an `auth` if it takes OAuth tokens",
            };
            return Err(upstream.failed(format_args!(
                "refused the gateway with HTTP {status}; {advice}"
            )));
        }
        if status.is_redirection() {
            return Err(upstream.failed(format_args!(
                "answered HTTP {status}; redirects are not followed, so check its `url`"
            )));
        }
        Ok(Reply::new(
            upstream,
            &self.buffers,
            requester.principal.id,
            response,
        ))
    }

    async fn send_once(
        &self,
        upstream: &Upstream,
        request: Request<Bytes>,
    ) -> Result<Response<Incoming>, Refusal> {
        let sending =
            self.outbound
                .send_with_idle_timeout(request, &upstream.reach, upstream.idle_timeout);
        match timeout(upstream.timeout, sending).await {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(SendError::NotSent(why))) => Err(upstream.unreachable(why)),
            Ok(Err(SendError::MayHaveBeenSent(why))) => Err(upstream.gave_no_answer(why)),
            Err(_) => Err(upstream.stayed_silent()),
        }
    }

    /// Sends a request whose reply changes nothing, such as a cancellation.
    pub fn send_and_forget(self: &Arc<Self>, upstream: &Upstream, request: Request<Bytes>) {
        background::spawn(self.send_unread(upstream, request));
    }

    fn send_unread(
        self: &Arc<Self>,
        upstream: &Upstream,
        mut request: Request<Bytes>,
    ) -> impl Future<Output = ()> + use<> {
        if let Some(value) = upstream.token.as_ref().and_then(|token| token.now().value) {
            with_token::authorize(&mut request, &value);
        }
        let client = self.clone();
        let reach = upstream.reach.clone();
        let idle_timeout = upstream.idle_timeout;
        async move {
            let sending = client
                .outbound
                .send_with_idle_timeout(request, &reach, idle_timeout);
            timeout(UNAWAITED_TIMEOUT, sending).await.ok();
        }
    }
}
