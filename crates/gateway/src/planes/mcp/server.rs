//! A registered MCP server, and how a request reaches it.

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::outbound::{Outbound, SendError};
use arrestor_rules::address::Reach;
use arrestor_rules::call::SessionId;
use arrestor_rules::configuration;
use arrestor_rules::digest::Digest;
use arrestor_rules::fleet::{upstream_header, upstream_uri};
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri};
use hyper::body::Incoming;

use super::catalogue::Catalogue;
use super::client::Connections;
use crate::planes::session::X_SESSION_ID;

pub const MAY_HAVE_ACTED: &str = ". It may have acted on the request, which was not sent again";

pub struct Server {
    pub id: Arc<str>,
    /// Changes with the address, where sessions with the old one mean nothing.
    pub(super) identity: Digest,
    uri: Uri,
    reach: Reach,
    credentials: Vec<(HeaderName, HeaderValue)>,
    /// How long the server may say nothing before a call's outcome counts as unknown.
    pub(super) patience: Duration,
    pub(super) connections: Connections,
    pub(super) catalogue: Catalogue,
}

impl Server {
    pub fn new(spec: &configuration::Server, reach: Reach, patience: Duration) -> Result<Self, String> {
        Ok(Self {
            id: spec.id.as_str().into(),
            identity: Digest::of_parts(&[spec.id.as_bytes(), spec.url.as_bytes()]),
            uri: upstream_uri(&spec.url)?,
            reach,
            credentials: spec
                .headers
                .iter()
                .map(|(name, value)| upstream_header(name, value))
                .collect::<Result<_, _>>()?,
            patience,
            connections: Connections::default(),
            catalogue: Catalogue::default(),
        })
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.uri, &self.reach, &self.credentials, self.patience)
            == (&other.uri, &other.reach, &other.credentials, other.patience)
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
        let response = match tokio::time::timeout(self.patience, outbound.send(request, &self.reach)).await {
            Ok(Ok(response)) => response,
            Ok(Err(SendError::NotSent(why))) => {
                return Err(Cause::UpstreamUnreachable
                    .saying(format_args!("MCP server '{}' is unreachable: {why}", self.id)));
            }
            Ok(Err(SendError::MayHaveBeenSent(why))) => return Err(self.lost(why)),
            Err(_) => return Err(self.silent()),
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
        Cause::OutcomeUnknown.saying(format_args!("MCP server '{id}' gave no answer ({why}){MAY_HAVE_ACTED}"))
    }

    pub(super) fn silent(&self) -> Refusal {
        self.lost(format_args!("silent for {:?}, the workspace's `upstream.timeout-seconds`", self.patience))
    }

    /// For a reply that is no JSON-RPC response.
    pub(super) fn unanswered(&self, status: StatusCode) -> Refusal {
        match status.is_client_error() {
            true => self.failed(format_args!("answered HTTP {status}")),
            false => self.lost(format_args!("HTTP {status} without a JSON-RPC response")),
        }
    }

    pub(super) fn failed(&self, how: impl std::fmt::Display) -> Refusal {
        Cause::UpstreamError.saying(format_args!("MCP server '{}' {how}", self.id))
    }
}
