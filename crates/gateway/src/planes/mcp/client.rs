//! The gateway as an MCP client, for callers that speak no MCP themselves.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use arrestor_net::outbound::Outbound;
use arrestor_rules::audit::Outcome;
use arrestor_rules::call::SessionId;
use arrestor_rules::digest::Digest;
use arrestor_rules::json::excerpt;
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use hashlink::LruCache;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use uuid::Uuid;

use super::message::encode_header;
use super::param_headers::ParamHeaders;
use super::{METHOD_HEADER, NAME_HEADER, SESSION_HEADER, STATELESS_REVISION, Server, VERSION_HEADER, reply};
use crate::pipeline::Flight;
use crate::planes::JSON;

const HANDSHAKE_REVISION: &str = "2025-11-25";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_SESSIONS_PER_SERVER: usize = 10_000;
const MAX_TOOL_PAGES: usize = 1000;
const STATELESS_META: &str = concat!(
    r#""_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","#,
    r#""io.modelcontextprotocol/clientCapabilities":{}}"#
);

/// The terms on which a server is spoken to.
#[derive(Clone)]
struct Connection {
    revision: HeaderValue,
    session: Option<HeaderValue>,
}

impl Connection {
    const fn of(revision: &'static str) -> Self {
        Self { revision: HeaderValue::from_static(revision), session: None }
    }

    fn is_stateless(&self) -> bool {
        self.revision == STATELESS_REVISION
    }
}

type Agent = (Digest, Option<SessionId>);

/// What is known about one server.
pub struct Connections {
    /// A connection without a session, which serves every agent.
    shared: ArcSwapOption<Connection>,
    /// A server may keep state in a session, so no two agents share one.
    own: Mutex<LruCache<Agent, Arc<OnceCell<Arc<Connection>>>>>,
    param_headers: ArcSwap<ParamHeaders>,
}

impl Default for Connections {
    fn default() -> Self {
        let own = Mutex::new(LruCache::new(MAX_SESSIONS_PER_SERVER));
        Self { shared: ArcSwapOption::empty(), own, param_headers: ArcSwap::default() }
    }
}

struct Answer {
    status: StatusCode,
    session: Option<HeaderValue>,
    result: Option<Bytes>,
    error: Option<RpcError>,
}

#[derive(Deserialize)]
struct RpcError {
    code: i64,
    message: String,
}

impl Answer {
    /// Whether the server turned the request away unread, because it has forgotten the session.
    fn lost_session(&self, connection: &Connection) -> bool {
        let blames_session =
            || self.error.as_ref().is_some_and(|error| error.message.to_lowercase().contains("session"));
        let turned_away = self.status == StatusCode::NOT_FOUND
            || (self.status == StatusCode::BAD_REQUEST && blames_session());
        connection.session.is_some() && turned_away
    }

    fn wants_other_headers(&self) -> bool {
        let mismatch = i64::from(Cause::HeaderMismatch.rpc_code());
        self.status == StatusCode::BAD_REQUEST
            && self.error.as_ref().is_some_and(|error| error.code == mismatch)
    }

    fn into_result(self, server: &Server) -> Result<Bytes, Refusal> {
        match (self.result, self.error) {
            (_, Some(RpcError { code, message })) => {
                let failed = server.failed(format_args!("answered error {code}: {}", excerpt(&message)));
                let is_callers_fault = code == -32602;
                Err(if is_callers_fault {
                    Refusal { cause: Cause::InvalidRequest, ..failed }
                } else {
                    failed
                })
            }
            (Some(result), None) => Ok(result),
            (None, None) if reply::outcome_of_status(self.status) == Outcome::Unknown => {
                Err(server.lost(format_args!("HTTP {} without a JSON-RPC response", self.status)))
            }
            (None, None) => Err(server.failed(format_args!("answered HTTP {}", self.status))),
        }
    }

    fn result_json(&self) -> Value {
        self.result.as_ref().and_then(|result| serde_json::from_slice(result).ok()).unwrap_or_default()
    }
}

/// One agent's way to one server.
pub struct Client<'a> {
    pub server: &'a Server,
    pub outbound: &'a Outbound,
    pub key: Digest,
    pub session: Option<SessionId>,
}

impl Client<'_> {
    pub async fn call_tool(&self, flight: &mut Flight, arguments: &str) -> Result<Bytes, Refusal> {
        let params = format!(r#""name":{},"arguments":{arguments}"#, json!(flight.call.operation));
        let mut retried = false;
        loop {
            let (connection, tool) = (self.connect().await?, &flight.call.operation);
            let mut headers = HeaderMap::with_capacity(12);
            if connection.is_stateless() {
                headers.insert(NAME_HEADER, encode_header(tool));
                self.server.connections.param_headers.load().add(&mut headers, tool, arguments);
            }
            flight.departs();
            let answer = self.request(&connection, "tools/call", &params, headers).await?;

            // Only a request that the server turned away without running it is ever sent again.
            let turned_away = answer.lost_session(&connection) || answer.wants_other_headers();
            if std::mem::replace(&mut retried, true) || !turned_away {
                let result = answer.into_result(self.server)?;
                flight.settle(reply::outcome_of_result(&result), 200);
                return Ok(result);
            }
            flight.settle(Outcome::NotSent, answer.status.as_u16());
            if answer.wants_other_headers() {
                Box::pin(self.list_tools()).await.map_err(not_sent)?;
            }
        }
    }

    /// Every page, each tool once.
    pub async fn list_tools(&self) -> Result<Vec<Box<RawValue>>, Refusal> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Page {
            tools: Vec<Box<RawValue>>,
            next_cursor: Option<String>,
        }
        let (mut tools, mut seen, mut cursors, mut params) =
            (Vec::new(), HashSet::new(), HashSet::new(), String::new());
        while cursors.len() < MAX_TOOL_PAGES {
            let connection = self.connect().await?;
            let mut answer = self.request(&connection, "tools/list", &params, HeaderMap::new()).await?;
            if answer.lost_session(&connection) {
                answer =
                    self.request(&*self.connect().await?, "tools/list", &params, HeaderMap::new()).await?;
            }
            let page: Page = serde_json::from_slice(&answer.into_result(self.server)?)
                .map_err(|error| self.server.failed(format_args!("sent an unreadable tool list: {error}")))?;
            tools.extend(page.tools.into_iter().filter(|tool| seen.insert(Digest::of(tool.get()))));
            let Some(cursor) = page.next_cursor.filter(|cursor| cursors.insert(cursor.clone())) else {
                self.server.connections.param_headers.store(Arc::new(ParamHeaders::of(&tools)));
                return Ok(tools);
            };
            params = format!(r#""cursor":{}"#, json!(cursor));
        }
        Err(self.server.failed(format_args!("lists its tools on more than {MAX_TOOL_PAGES} pages")))
    }

    async fn connect(&self) -> Result<Arc<Connection>, Refusal> {
        let Connections { shared, own, .. } = &self.server.connections;
        if let Some(connection) = shared.load_full() {
            return Ok(connection);
        }
        let agent = (self.key, self.session.clone());
        let cell = {
            let mut own = own.lock();
            own.get(&agent).cloned().unwrap_or_else(|| {
                let cell = Arc::<OnceCell<_>>::default();
                own.insert(agent, cell.clone());
                cell
            })
        };
        let negotiate = || async {
            let negotiated = tokio::time::timeout(HANDSHAKE_TIMEOUT, self.negotiate()).await;
            negotiated
                .unwrap_or_else(|_| Err(self.server.failed("did not finish its handshake in time")))
                .map(Arc::new)
        };
        let connection = Box::pin(cell.get_or_try_init(negotiate)).await.map_err(not_sent)?;
        if connection.session.is_none() {
            shared.store(Some(connection.clone()));
            own.lock().clear();
        }
        Ok(connection.clone())
    }

    async fn negotiate(&self) -> Result<Connection, Refusal> {
        let stateless = Connection::of(STATELESS_REVISION);
        let discovered = self.post(&stateless, "server/discover", "", HeaderMap::new()).await;
        // An older server may answer a method that it does not know in any way at all.
        let supported =
            discovered.map(|answer| answer.result_json()["supportedVersions"].take()).unwrap_or_default();
        if supported.as_array().is_some_and(|revisions| revisions.contains(&json!(STATELESS_REVISION))) {
            return Ok(stateless);
        }

        let mut connection = Connection::of(HANDSHAKE_REVISION);
        let client = json!({ "name": "arrestor", "version": env!("CARGO_PKG_VERSION") });
        let params =
            format!(r#""protocolVersion":"{HANDSHAKE_REVISION}","capabilities":{{}},"clientInfo":{client}"#);
        let mut answer = self.post(&connection, "initialize", &params, HeaderMap::new()).await?;
        if let Some(Ok(revision)) = answer.result_json()["protocolVersion"].as_str().map(str::parse) {
            connection.revision = revision;
        }
        connection.session = answer.session.take();
        answer.into_result(self.server)?;
        self.post(&connection, "notifications/initialized", "", HeaderMap::new()).await?;
        Ok(connection)
    }

    /// As `post`, but a connection that the server rejects is negotiated anew next time.
    async fn request(
        &self,
        connection: &Connection,
        method: &'static str,
        params: &str,
        headers: HeaderMap,
    ) -> Result<Answer, Refusal> {
        let answer = self.post(connection, method, params, headers).await?;
        if answer.lost_session(connection) {
            self.server.connections.own.lock().remove(&(self.key, self.session.clone()));
        } else if answer.status.is_client_error() && connection.session.is_none() {
            self.server.connections.shared.store(None);
        }
        Ok(answer)
    }

    /// `params` are the members of the parameter object, without its braces.
    async fn post(
        &self,
        connection: &Connection,
        method: &'static str,
        params: &str,
        mut headers: HeaderMap,
    ) -> Result<Answer, Refusal> {
        #[derive(Default, Deserialize)]
        struct Response<'a> {
            #[serde(borrow)]
            result: Option<&'a RawValue>,
            error: Option<RpcError>,
        }
        headers.insert(CONTENT_TYPE, JSON);
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        if method != "initialize" {
            headers.insert(VERSION_HEADER, connection.revision.clone());
        }
        headers.extend(connection.session.clone().map(|session| (SESSION_HEADER, session)));
        let mut meta = ["", ""];
        if connection.is_stateless() {
            headers.insert(METHOD_HEADER, HeaderValue::from_static(method));
            meta = [if params.is_empty() { "" } else { "," }, STATELESS_META];
        }
        let id = if method.starts_with("notifications/") {
            String::new()
        } else {
            format!(r#""id":"{}","#, Uuid::new_v4())
        };
        let body = [
            r#"{"jsonrpc":"2.0","#,
            &id,
            r#""method":""#,
            method,
            r#"","params":{"#,
            params,
            meta[0],
            meta[1],
            "}}",
        ]
        .concat();

        let request = self.server.request(Method::POST, headers, self.session.as_ref(), body.into());
        let reply = self.server.send(self.outbound, request).await?;
        let (status, session) = (reply.status(), reply.headers().get(SESSION_HEADER).cloned());
        let message = reply::response(self.server, reply).await?;
        let Response { result, error } = serde_json::from_slice(&message).unwrap_or_default();
        Ok(Answer {
            status,
            session,
            result: result.map(|result| message.slice_ref(result.get().as_bytes())),
            error,
        })
    }
}

/// Whatever became of a request that only prepares a call, the call itself was not sent.
fn not_sent(refusal: Refusal) -> Refusal {
    match refusal.cause {
        Cause::UpstreamUnreachable => refusal,
        _ => Cause::UpstreamUnreachable
            .saying(format_args!("The handshake failed, so no tool was called: {}", refusal.message)),
    }
}
