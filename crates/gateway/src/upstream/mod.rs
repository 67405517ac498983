//! The servers, providers and agents that calls go to, and what the gateway has learnt of them.
//!
//! Nothing here can send. That takes the client, which is private to `dispatch`.

mod agent;
mod failures;
pub mod jsonrpc;
pub mod mcp;
mod provider;
mod token;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use agent::Agent;
use arrestor_rules::address::Reach;
use arrestor_rules::call::{Plane, SessionId};
use arrestor_rules::configuration;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::settings::WorkspaceSettings;
use arrestor_rules::upstream::{Api, upstream_header, upstream_uri};
use bytes::Bytes;
pub use failures::no_tool_was_called;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, Uri};
pub use mcp::Server;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
pub use provider::{Endpoint, PathStyle, Provider};
pub use token::RenewedToken;

pub const X_SESSION_ID: HeaderName = HeaderName::from_static("x-session-id");
const X_CALLER: HeaderName = HeaderName::from_static("x-arrestor-caller");
/// What is percent-encoded in a caller's name, beside all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// The address, credentials and time limits that every kind of upstream has.
#[derive(PartialEq)]
pub struct Upstream {
    pub id: Arc<str>,
    pub plane: Plane,
    pub uri: Uri,
    pub reach: Reach,
    credentials: Vec<(HeaderName, HeaderValue)>,
    /// It is set if the upstream takes a token that Flightdeck renews.
    pub token: Option<RenewedToken>,
    /// How long it may say nothing before a call's outcome counts as unknown.
    pub timeout: Duration,
    /// How long an unused connection to it is kept for the next request.
    pub idle_timeout: Duration,
    /// Whether it is told the name of each request's caller.
    is_told_caller: bool,
}

/// On whose behalf a request is sent.
#[derive(Clone, Copy)]
pub struct Sender<'a> {
    pub caller: &'a Arc<str>,
    pub session: Option<&'a SessionId>,
}

/// The status and headers of an upstream's reply.
#[derive(Default)]
pub struct ReplyHead {
    pub status: StatusCode,
    pub headers: HeaderMap,
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (initial, rest) = self.plane.noun().split_at(1);
        write!(f, "{}{rest} '{}'", initial.to_uppercase(), self.id)
    }
}

impl Upstream {
    pub fn new(
        spec: &configuration::Upstream,
        reach: Reach,
        settings: &WorkspaceSettings,
    ) -> Result<Self, String> {
        let mut credentials = Vec::new();
        if let Some(key) = &spec.api_key
            && let Some(offer) = &spec.offer
        {
            credentials.push(match offer.api {
                Api::OpenAi => upstream_header("authorization", &format!("Bearer {key}"))?,
                Api::Anthropic => upstream_header("x-api-key", key)?,
                Api::Gemini => upstream_header("x-goog-api-key", key)?,
            });
        }
        for (name, value) in &spec.headers {
            credentials.push(upstream_header(name, value)?);
        }
        Ok(Self {
            id: spec.id.as_str().into(),
            plane: spec.plane,
            uri: upstream_uri(&spec.url)?,
            reach,
            credentials,
            token: None,
            timeout: settings.upstream_timeout,
            idle_timeout: settings.upstream_idle_timeout,
            is_told_caller: settings
                .told_upstreams
                .iter()
                .any(|glob| glob.matches(&spec.id)),
        })
    }

    /// Another path on the same host. The caller's query follows the registered one.
    pub fn uri_with(&self, path: &str, query: Option<&str>) -> Result<Uri, Refusal> {
        let queries: Vec<&str> = self.uri.query().into_iter().chain(query).collect();
        let query = queries.join("&");
        let path_and_query = if query.is_empty() {
            path.parse()
        } else {
            format!("{path}?{query}").parse()
        };
        let path_and_query = path_and_query.map_err(|why| {
            Cause::InvalidRequest.saying(format_args!("The query cannot be passed on: {why}"))
        })?;

        let mut parts = self.uri.clone().into_parts();
        parts.path_and_query = Some(path_and_query);
        Ok(Uri::from_parts(parts).expect("only the path has changed"))
    }

    /// A request to the registered URL, with the upstream's credentials.
    pub fn request(
        &self,
        method: Method,
        mut headers: HeaderMap,
        sender: Sender,
        body: Bytes,
    ) -> Request<Bytes> {
        for (name, value) in &self.credentials {
            headers.insert(name, value.clone());
        }
        // The reply must be readable, for the content rules and for its outcome.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if self.is_told_caller {
            let name = utf8_percent_encode(sender.caller, ESCAPED).to_string();
            headers.insert(X_CALLER, name.parse().expect("it is visible ASCII"));
        }
        if let Some(session) = sender.session {
            let value = HeaderValue::from_bytes(session.as_str().as_bytes());
            headers.insert(
                X_SESSION_ID,
                value.expect("session ids have no control characters"),
            );
        }

        let mut request = Request::new(body);
        *request.method_mut() = method;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = headers;
        request
    }
}
