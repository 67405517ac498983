//! A registered MCP server, and how a request reaches it.

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::outbound::{Outbound, SendError};
use arrestor_rules::call::SessionId;
use arrestor_rules::configuration;
use arrestor_rules::fleet::{upstream_header, upstream_uri};
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri};
use hyper::body::Incoming;

use super::client::Connections;
use crate::planes::X_SESSION_ID;

/// How long a server may say nothing before a call's outcome counts as unknown.
pub const SILENCE_LIMIT: Duration = Duration::from_mins(15);

pub struct Server {
    pub id: Arc<str>,
    uri: Uri,
    credentials: Vec<(HeaderName, HeaderValue)>,
    pub(super) connections: Connections,
}

impl Server {
    pub fn new(spec: &configuration::Server) -> Result<Self, String> {
        Ok(Self {
            id: spec.id.as_str().into(),
            uri: upstream_uri(&spec.url)?,
            credentials: spec
                .headers
                .iter()
                .map(|(name, value)| upstream_header(name, value))
                .collect::<Result<_, _>>()?,
            connections: Connections::default(),
        })
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.uri, &self.credentials) == (&other.uri, &other.credentials)
    }

    pub(super) fn request(
        &self,
        method: Method,
        mut headers: HeaderMap,
        session: Option<&SessionId>,
        body: Bytes,
    ) -> Request<Bytes> {
        for (name, value) in &self.credentials {
            headers.insert(name, value.clone());
        }
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if let Some(session) = session {
            headers.insert(
                X_SESSION_ID,
                HeaderValue::from_bytes(session.as_str().as_bytes())
                    .expect("session ids have no control characters"),
            );
        }
        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
            (method, self.uri.clone(), headers);
        request
    }

    pub(super) async fn send(
        &self,
        outbound: &Outbound,
        request: Request<Bytes>,
    ) -> Result<Response<Incoming>, Refusal> {
        let response = match tokio::time::timeout(SILENCE_LIMIT, outbound.send(request)).await {
            Ok(Ok(response)) => response,
            Ok(Err(SendError::NotSent(why))) => {
                return Err(Cause::UpstreamUnreachable
                    .saying(format_args!("MCP server '{}' is unreachable: {why}", self.id)));
            }
            Ok(Err(SendError::MayHaveBeenSent(why))) => return Err(self.lost(why)),
            Err(silence) => return Err(self.lost(silence)),
        };
        // Relayed, these would send the caller to another address, or make it doubt its own key.
        match response.status() {
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                Err(self.failed(format_args!("refused the gateway with HTTP {status}; check its `headers`")))
            }
            status if status.is_redirection() => Err(self.failed(format_args!(
                "answered HTTP {status}; redirects are not followed, so check its `url`"
            ))),
            _ => Ok(response),
        }
    }

    pub(super) fn lost(&self, why: impl std::fmt::Display) -> Refusal {
        let id = &self.id;
        Cause::OutcomeUnknown.saying(format_args!("MCP server '{id}' gave no answer ({why}). It may have acted on the request, which was not sent again"))
    }

    pub(super) fn failed(&self, how: impl std::fmt::Display) -> Refusal {
        Cause::UpstreamError.saying(format_args!("MCP server '{}' {how}", self.id))
    }
}
