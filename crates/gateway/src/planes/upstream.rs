//! A registered server, provider or agent, and how a request reaches it.

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::outbound::{Outbound, SendError};
use arrestor_rules::address::Reach;
use arrestor_rules::call::{Plane, SessionId};
use arrestor_rules::configuration;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::upstream::{Api, upstream_header, upstream_uri};
use bytes::Bytes;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri};
use hyper::body::Incoming;

use super::reply::Reply;
use super::session::X_SESSION_ID;

pub const MAY_HAVE_ACTED: &str = ". It may have acted on the request, which was not sent again";

#[derive(PartialEq)]
pub struct Upstream {
    pub id: Arc<str>,
    plane: Plane,
    pub(super) uri: Uri,
    reach: Reach,
    credentials: Vec<(HeaderName, HeaderValue)>,
    /// How long it may say nothing before a call's outcome counts as unknown.
    pub(super) patience: Duration,
}

impl std::fmt::Display for Upstream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let noun = self.plane.noun();
        write!(
            f,
            "{}{} '{}'",
            noun[..1].to_uppercase(),
            &noun[1..],
            self.id
        )
    }
}

impl Upstream {
    pub fn new(
        spec: &configuration::Upstream,
        reach: Reach,
        patience: Duration,
    ) -> Result<Self, String> {
        let api_key =
            spec.api_key
                .as_ref()
                .zip(spec.offer.as_ref())
                .map(|(key, offer)| match offer.api {
                    Api::OpenAi => upstream_header("authorization", &format!("Bearer {key}")),
                    Api::Anthropic => upstream_header("x-api-key", key),
                });
        let headers = spec
            .headers
            .iter()
            .map(|(name, value)| upstream_header(name, value));
        let credentials = api_key
            .into_iter()
            .chain(headers)
            .collect::<Result<_, _>>()?;
        let (id, uri) = (spec.id.as_str().into(), upstream_uri(&spec.url)?);
        Ok(Self {
            id,
            plane: spec.plane,
            uri,
            reach,
            credentials,
            patience,
        })
    }

    /// Another path on the same host. The caller's query follows the registered one.
    pub(super) fn uri_with(&self, path: &str, query: Option<&str>) -> Result<Uri, Refusal> {
        let query = Vec::from_iter(self.uri.query().into_iter().chain(query)).join("&");
        let rest = if query.is_empty() {
            path.parse()
        } else {
            format!("{path}?{query}").parse()
        };
        let invalid = |why| {
            Cause::InvalidRequest.saying(format_args!("The query cannot be passed on: {why}"))
        };
        let mut parts = self.uri.clone().into_parts();
        parts.path_and_query = Some(rest.map_err(invalid)?);
        Ok(Uri::from_parts(parts).expect("only the path has changed"))
    }

    /// Reads a JSON document.
    pub(super) async fn get(
        &self,
        outbound: &Outbound,
        uri: Uri,
        headers: HeaderMap,
    ) -> Result<serde_json::Value, Refusal> {
        let mut request = self.request(Method::GET, headers, None, Bytes::new());
        *request.uri_mut() = uri;
        let read = async {
            let mut reply = Reply::new(self, self.send(outbound, request).await?);
            let (status, body) = (reply.head.status, reply.whole().await?);
            let document = serde_json::from_slice(&body)
                .ok()
                .filter(|_| status.is_success());
            document
                .filter(serde_json::Value::is_object)
                .ok_or_else(|| {
                    self.failed(format_args!("answered HTTP {status} without the document"))
                })
        };
        let patience = self.patience.min(Duration::from_secs(10));
        tokio::time::timeout(patience, read)
            .await
            .map_err(|_| self.failed(format_args!("gave no answer within {patience:?}")))?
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
        (
            *request.method_mut(),
            *request.uri_mut(),
            *request.headers_mut(),
        ) = (method, self.uri.clone(), headers);
        request
    }

    pub(super) async fn send(
        &self,
        outbound: &Outbound,
        request: Request<Bytes>,
    ) -> Result<Response<Incoming>, Refusal> {
        let response =
            match tokio::time::timeout(self.patience, outbound.send(request, &self.reach)).await {
                Ok(Ok(response)) => response,
                Ok(Err(SendError::NotSent(why))) => {
                    return Err(Cause::UpstreamUnreachable
                        .saying(format_args!("{self} is unreachable: {why}")));
                }
                Ok(Err(SendError::MayHaveBeenSent(why))) => return Err(self.lost(why)),
                Err(_) => return Err(self.silent()),
            };
        // Relayed, these would send the caller to another address, or make it doubt its own key.
        // A provider's own errors say more than the gateway could.
        match response.status() {
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
                if self.plane != Plane::Llm =>
            {
                Err(self.failed(format_args!(
                    "refused the gateway with HTTP {status}; check its `headers`"
                )))
            }
            status if status.is_redirection() => Err(self.failed(format_args!(
                "answered HTTP {status}; redirects are not followed, so check its `url`"
            ))),
            _ => Ok(response),
        }
    }

    pub(super) fn lost(&self, why: impl std::fmt::Display) -> Refusal {
        Cause::OutcomeUnknown.saying(format_args!(
            "{self} gave no answer ({why}){MAY_HAVE_ACTED}"
        ))
    }

    pub(super) fn silent(&self) -> Refusal {
        self.lost(format_args!(
            "silent for {:?}, the workspace's `upstream.timeout-seconds`",
            self.patience
        ))
    }

    /// For a reply that is no JSON-RPC response.
    pub(super) fn unanswered(&self, status: StatusCode) -> Refusal {
        match status.is_client_error() {
            true => self.failed(format_args!("answered HTTP {status}")),
            false => self.lost(format_args!("HTTP {status} without a JSON-RPC response")),
        }
    }

    pub(super) fn failed(&self, how: impl std::fmt::Display) -> Refusal {
        Cause::UpstreamError.saying(format_args!("{self} {how}"))
    }
}
