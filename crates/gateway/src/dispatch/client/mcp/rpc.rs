//! One JSON-RPC request of the gateway's own, followed to its response.

use std::time::Duration;

use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::sse::Event;
use arrestor_rules::text::excerpt;
use arrestor_rules::{json, jsonrpc};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::McpClient;
use crate::dispatch::client::{Reply, Requester};
use crate::heavy;
use crate::limits::BufferLease;
use crate::upstream::jsonrpc::{RpcError, RpcResponse, UpstreamMessage};
use crate::upstream::mcp::{
    CAPABILITIES_KEY, STATELESS_REVISION, UpstreamSession, VERSION_KEY, headers,
};
use crate::upstream::{ReplyHead, Upstream};

/// The pause before a stream is resumed, if the server names none, and the bounds for one it names.
const RESUME_PAUSE: Duration = Duration::from_secs(1);
const MIN_RESUME_PAUSE: Duration = Duration::from_millis(50);
const MAX_RESUME_PAUSE: Duration = Duration::from_secs(30);

pub struct RpcRequest<'a> {
    /// As JSON. Callers' own ids could meet in a session that they share, so it is the gateway's.
    pub id: String,
    pub method: &'static str,
    /// Names, each with its JSON.
    pub params: &'a [(&'a str, &'a str)],
    pub meta: Vec<(&'a str, &'a str)>,
    pub headers: HeaderMap,
    pub wants_progress: bool,
}

impl<'a> RpcRequest<'a> {
    pub fn new(method: &'static str, params: &'a [(&'a str, &'a str)]) -> Self {
        let id = format!(r#""{}""#, Uuid::new_v4());
        Self {
            id,
            method,
            params,
            meta: Vec::new(),
            headers: HeaderMap::new(),
            wants_progress: false,
        }
    }

    fn body(&self, session: &UpstreamSession) -> String {
        let revision;
        let mut meta = self.meta.clone();
        if self.wants_progress {
            meta.push(("progressToken", &self.id));
        }
        if session.is_stateless() {
            revision = json::quoted(STATELESS_REVISION);
            meta.push((VERSION_KEY, &revision));
            meta.push((CAPABILITIES_KEY, "{}"));
        }
        let meta = (!meta.is_empty()).then(|| json::object(meta));
        let mut params = self.params.to_vec();
        if let Some(meta) = &meta {
            params.push(("_meta", meta));
        }

        let method = json::quoted(self.method);
        let params = json::object(params);
        let mut members = vec![("jsonrpc", r#""2.0""#)];
        if !self.method.starts_with("notifications/") {
            members.push(("id", &self.id));
        }
        members.extend([("method", method.as_str()), ("params", &params)]);
        json::object(members)
    }
}

/// How the server replied to a request.
pub struct RpcReply {
    pub head: ReplyHead,
    /// The whole body, or the event of a stream that was the response.
    pub message: Bytes,
    pub memory: BufferLease,
}

impl RpcReply {
    pub fn response(&self) -> Option<RpcResponse<'_>> {
        UpstreamMessage::read(&self.message).response_with(self.head.status)
    }

    pub fn error(&self) -> Option<RpcError<'_>> {
        match self.response()? {
            RpcResponse::Error(error) => Some(error),
            RpcResponse::Result(_) => None,
        }
    }

    pub fn has_error_of(&self, cause: Cause) -> bool {
        self.error()
            .is_some_and(|error| error.code == i64::from(cause.rpc_code()))
    }

    /// The result, or the refusal that says why there is none.
    pub fn result(&self, upstream: &Upstream) -> Result<&str, Refusal> {
        self.refuse_if_rate_limited(upstream, false)?;
        match self.response() {
            Some(RpcResponse::Result(result)) => Ok(result),
            Some(RpcResponse::Error(error)) => Err(upstream.answered_error(&error)),
            None => Err(upstream.sent_no_response(&self.head)),
        }
    }

    /// The caller does not see this reply's head, so the refusal must say when to call again.
    pub fn refuse_if_rate_limited(
        &self,
        upstream: &Upstream,
        may_quote: bool,
    ) -> Result<(), Refusal> {
        if self.head.status != StatusCode::TOO_MANY_REQUESTS {
            return Ok(());
        }
        let own_words = match self.response() {
            // Whatever the status says, the request was carried out.
            Some(RpcResponse::Result(_)) => return Ok(()),
            Some(RpcResponse::Error(error)) if may_quote => Some(excerpt(&error.message)),
            _ => None,
        };
        Err(upstream.is_rate_limited(&self.head, own_words.as_deref()))
    }
}

/// A request that was sent, and whose response has not been read yet.
pub struct PendingRpc<'a> {
    client: &'a McpClient,
    reply: Reply<'a>,
    session: UpstreamSession,
    /// When the server last said something other than a keep-alive.
    heard_at: Instant,
}

pub enum Heard {
    /// A progress notification.
    Progress(Bytes, BufferLease),
    Reply(RpcReply),
}

impl McpClient {
    pub(super) fn http_request(
        &self,
        session: &UpstreamSession,
        request: RpcRequest,
    ) -> Request<Bytes> {
        let body = request.body(session);
        let mut request_headers = request.headers;
        if request.method != "initialize" {
            session.add_headers(&mut request_headers);
        }
        if session.is_stateless() {
            request_headers.insert(headers::METHOD, HeaderValue::from_static(request.method));
        }
        self.request(Method::POST, request_headers, body)
    }

    pub(super) async fn send(&self, request: Request<Bytes>) -> Result<Reply<'_>, Refusal> {
        let requester = Requester {
            principal: &self.principal,
            session: self.caller.session.as_ref(),
        };
        self.dispatcher
            .http
            .send(self.upstream(), requester, request)
            .await
    }

    pub(super) async fn start(
        &self,
        session: &UpstreamSession,
        request: Request<Bytes>,
    ) -> Result<PendingRpc<'_>, Refusal> {
        let reply = self.send(request).await?;
        // The reply to `initialize` is the first to name the session.
        let issued_id = reply.head.headers.get(headers::SESSION);
        let session = UpstreamSession {
            revision: session.revision.clone(),
            id: issued_id.or(session.id.as_ref()).cloned(),
        };
        Ok(PendingRpc {
            client: self,
            reply,
            session,
            heard_at: Instant::now(),
        })
    }

    /// Sends a request whose progress nobody follows.
    pub(super) async fn ask(
        &self,
        session: &UpstreamSession,
        request: RpcRequest<'_>,
    ) -> Result<RpcReply, Refusal> {
        let mut pending = self
            .start(session, self.http_request(session, request))
            .await?;
        loop {
            if let Heard::Reply(reply) = pending.next().await? {
                pending.release();
                return Ok(reply);
            }
        }
    }

    /// Answers the message if it is a request. The server waits, even for what was never offered.
    pub(super) async fn answer_server(
        &self,
        session: &UpstreamSession,
        message: &UpstreamMessage<'_>,
    ) {
        let (Some(id), Some(method)) = (message.id, &message.method) else {
            return;
        };
        let response = if method == "ping" {
            jsonrpc::response(Some(id), "result", "{}")
        } else {
            let error = r#"{"code":-32601,"message":"This client offers no such method"}"#;
            jsonrpc::response(Some(id), "error", error)
        };
        let mut request_headers = HeaderMap::new();
        session.add_headers(&mut request_headers);
        self.send(self.request(Method::POST, request_headers, response))
            .await
            .ok();
    }

    /// Asks for the server's own stream, or for the rest of one that had an event with `last_id`.
    pub(super) async fn get_stream(
        &self,
        session: &UpstreamSession,
        last_id: Option<&HeaderValue>,
        mut request_headers: HeaderMap,
    ) -> Result<Reply<'_>, Refusal> {
        session.add_headers(&mut request_headers);
        if let Some(last_id) = last_id {
            request_headers.insert("last-event-id", last_id.clone());
        }
        let mut reply = self
            .send(self.request(Method::GET, request_headers, String::new()))
            .await?;
        reply.decoder.last_id = last_id.cloned();
        Ok(reply)
    }
}

impl PendingRpc<'_> {
    pub async fn next(&mut self) -> Result<Heard, Refusal> {
        if self.reply.is_stream() {
            return Box::pin(self.next_in_stream()).await;
        }
        let message = self.reply.read_whole().await?;
        heavy::step_aside_for(message.len()).await;
        let memory = std::mem::take(&mut self.reply.memory);
        Ok(self.heard_reply(message, memory))
    }

    /// Lets the connection serve another request.
    pub fn release(self) {
        self.reply.release();
    }

    fn heard_reply(&mut self, message: Bytes, memory: BufferLease) -> Heard {
        Heard::Reply(RpcReply {
            head: std::mem::take(&mut self.reply.head),
            message,
            memory,
        })
    }

    async fn next_in_stream(&mut self) -> Result<Heard, Refusal> {
        loop {
            let (event, memory) = self.next_event().await?;
            let data = event.data.unwrap_or_default();
            heavy::step_aside_for(data.len()).await;
            let message = UpstreamMessage::read(&data);
            if message.response().is_some() {
                return Ok(self.heard_reply(data, memory));
            }
            if message.method.is_some() {
                self.heard_at = Instant::now();
            }
            if message.method.as_deref() == Some("notifications/progress") {
                return Ok(Heard::Progress(data, memory));
            }
            self.client.answer_server(&self.session, &message).await;
        }
    }

    /// Resumes the stream where the server closes it early.
    async fn next_event(&mut self) -> Result<(Event, BufferLease), Refusal> {
        loop {
            let failure = match self.reply.next_event().await {
                Ok(Some(event)) => return Ok(event),
                Ok(None) => self.client.upstream().ended_stream_early(),
                Err(failure) => failure,
            };
            if !self.resume().await {
                return Err(failure);
            }
        }
    }

    /// Returns whether the stream goes on.
    async fn resume(&mut self) -> bool {
        let Some(last_id) = self.reply.decoder.last_id.clone() else {
            return false;
        };
        if self.heard_at.elapsed() >= self.client.upstream().timeout {
            return false;
        }
        let pause = self.reply.decoder.retry;
        sleep(resume_pause(pause)).await;
        match self
            .client
            .get_stream(&self.session, Some(&last_id), HeaderMap::new())
            .await
        {
            Ok(reply) if reply.is_stream() => {
                self.reply = reply;
                self.reply.decoder.retry = pause;
                true
            }
            _ => false,
        }
    }
}

/// How long to wait before a stream is asked for again, given what the server `asked` for.
pub fn resume_pause(asked: Option<Duration>) -> Duration {
    asked
        .unwrap_or(RESUME_PAUSE)
        .clamp(MIN_RESUME_PAUSE, MAX_RESUME_PAUSE)
}
