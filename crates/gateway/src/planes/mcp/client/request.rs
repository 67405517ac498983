//! One request of the gateway's own, followed to its response.

use std::time::Duration;

use arrestor_rules::json;
use arrestor_rules::jsonrpc;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::sse::Event;
use arrestor_rules::text::excerpt;
use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use serde::Deserialize;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::Client;
use super::connection::Connection;
use crate::pipeline::Inspector;
use crate::planes::mcp::progress::Progress;
use crate::planes::mcp::said::{Kind, Said};
use crate::planes::mcp::{
    CAPABILITIES_KEY, METHOD_HEADER, OPAQUE, SESSION_HEADER, STATELESS_REVISION, Server,
    VERSION_KEY,
};
use crate::planes::reply::Reply;
use crate::planes::{JSON, filter};

const RESUME_PAUSE: Duration = Duration::from_secs(1);

pub struct Request<'a> {
    pub method: &'static str,
    /// Names, each with its JSON.
    pub params: &'a [(&'a str, &'a str)],
    pub meta: &'a [(String, String)],
    pub headers: HeaderMap,
    pub progress: Option<&'a Progress>,
}

impl<'a> Request<'a> {
    pub fn new(method: &'static str, params: &'a [(&'a str, &'a str)]) -> Self {
        Self {
            method,
            params,
            meta: &[],
            headers: HeaderMap::new(),
            progress: None,
        }
    }

    fn body(&self, connection: &Connection) -> String {
        // Callers' own ids and tokens could meet on a connection that they share.
        let (id, revision) = (
            format!(r#""{}""#, Uuid::new_v4()),
            format!(r#""{STATELESS_REVISION}""#),
        );
        let mut meta = Vec::from_iter(
            self.meta
                .iter()
                .map(|(key, json)| (key.as_str(), json.as_str())),
        );
        meta.extend(self.progress.map(|_| ("progressToken", id.as_str())));
        if connection.is_stateless() {
            meta.extend([(VERSION_KEY, revision.as_str()), (CAPABILITIES_KEY, "{}")]);
        }
        let meta = (!meta.is_empty()).then(|| json::object(meta));
        let params = json::object(
            self.params
                .iter()
                .copied()
                .chain(meta.as_deref().map(|meta| ("_meta", meta))),
        );
        let id = (!self.method.starts_with("notifications/")).then_some(("id", id.as_str()));
        let method = json::quoted(self.method);
        json::object(
            [("jsonrpc", r#""2.0""#)]
                .into_iter()
                .chain(id)
                .chain([("method", &*method), ("params", &params)]),
        )
    }
}

/// A response's result or error.
pub struct Answer {
    pub kind: Kind,
    json: Bytes,
}

#[derive(Default, Deserialize)]
struct RpcError {
    code: i64,
    message: String,
}

impl Answer {
    fn of(message: &Bytes, said: &Said) -> Option<Self> {
        said.answer().map(|(kind, json)| Self {
            kind,
            json: message.slice_ref(json.as_bytes()),
        })
    }

    pub fn inspected(self, inspector: &mut Option<Inspector>) -> Result<Self, Refusal> {
        let masked = inspector
            .as_mut()
            .map(|inspector| inspector.json(self.json(), &OPAQUE))
            .transpose()?;
        Ok(Self {
            json: masked.flatten().map_or(self.json, Into::into),
            ..self
        })
    }

    pub fn json(&self) -> &str {
        str::from_utf8(&self.json).expect("it was read as JSON")
    }

    fn error(&self) -> Option<RpcError> {
        (self.kind == Kind::Error).then(|| serde_json::from_slice(&self.json).unwrap_or_default())
    }

    pub fn into_result(self, server: &Server) -> Result<Bytes, Refusal> {
        let Some(RpcError { code, message }) = self.error() else {
            return Ok(self.json);
        };
        let failed = server.failed(format_args!("answered error {code}: {}", excerpt(&message)));
        let is_callers_fault = code == i64::from(Cause::InvalidParams.rpc_code());
        Err(if is_callers_fault {
            Refusal {
                cause: Cause::InvalidRequest,
                ..failed
            }
        } else {
            failed
        })
    }
}

pub struct Replied {
    pub status: StatusCode,
    pub session: Option<HeaderValue>,
    pub answer: Option<Answer>,
    /// The server turned the request away unread, because it has forgotten the session.
    pub has_lost_session: bool,
}

impl Replied {
    pub fn error_code(&self) -> Option<i64> {
        Some(self.answer.as_ref()?.error()?.code)
    }

    pub fn blames_session(&self, connection: &Connection) -> bool {
        let error = || self.answer.as_ref().and_then(Answer::error);
        let names_session =
            || error().is_some_and(|error| error.message.to_lowercase().contains("session"));
        let turned_away = self.status == StatusCode::NOT_FOUND
            || (self.status == StatusCode::BAD_REQUEST && names_session());
        connection.session.is_some() && turned_away
    }

    pub fn wants_other_headers(&self) -> bool {
        self.status == StatusCode::BAD_REQUEST
            && self.error_code() == Some(Cause::HeaderMismatch.rpc_code().into())
    }

    pub fn into_answer(self, server: &Server) -> Result<Answer, Refusal> {
        self.answer.ok_or_else(|| server.unanswered(self.status))
    }
}

impl Client {
    pub(super) async fn post(
        &self,
        connection: &Connection,
        request: Request<'_>,
    ) -> Result<Replied, Refusal> {
        let (body, mut headers) = (request.body(connection), request.headers);
        if request.method != "initialize" {
            connection.add_headers(&mut headers);
        }
        if connection.is_stateless() {
            headers.insert(METHOD_HEADER, HeaderValue::from_static(request.method));
        }
        let mut reply = self.send(Method::POST, headers, body).await?;
        let (status, session) = (
            reply.head.status,
            reply.head.headers.get(SESSION_HEADER).cloned(),
        );
        let answer = if reply.is_stream() {
            let mut headers = HeaderMap::new();
            connection.add_headers(&mut headers);
            headers.extend(session.clone().map(|session| (SESSION_HEADER, session)));
            Some(Box::pin(self.follow(reply, headers, request.progress)).await?)
        } else {
            let message = reply.whole().await?;
            Answer::of(&message, &Said::read(&message))
        };
        Ok(Replied {
            status,
            session,
            answer,
            has_lost_session: false,
        })
    }

    async fn send(
        &self,
        method: Method,
        mut headers: HeaderMap,
        body: String,
    ) -> Result<Reply<'_>, Refusal> {
        headers.insert(CONTENT_TYPE, JSON);
        headers.insert(
            ACCEPT,
            HeaderValue::from_static("application/json, text/event-stream"),
        );
        let request = self
            .server
            .request(method, headers, self.session.as_ref(), body.into());
        Ok(Reply::new(
            &self.server,
            self.server.send(&self.worker.outbound, request).await?,
        ))
    }

    /// Reads a stream up to its response, and resumes it where the server closes it early.
    async fn follow<'a>(
        &'a self,
        mut reply: Reply<'a>,
        headers: HeaderMap,
        progress: Option<&Progress>,
    ) -> Result<Answer, Refusal> {
        let mut heard_at = Instant::now();
        loop {
            let message = match reply.next_event().await {
                Ok(Some(event)) => event.data.unwrap_or_default(),
                ended => {
                    let lost = ended
                        .err()
                        .unwrap_or_else(|| self.server.lost("its stream ended early"));
                    let is_patient = heard_at.elapsed() < self.server.patience;
                    reply = self.resume(reply, &headers, is_patient).await.ok_or(lost)?;
                    continue;
                }
            };
            let said = Said::read(&message);
            if let Some(answer) = Answer::of(&message, &said) {
                reply.release();
                return Ok(answer);
            }
            if said.method.is_some() {
                heard_at = Instant::now();
            }
            if let Some((caller, params)) = progress.zip(said.progress()) {
                if let Some(notification) = caller.continued(&params) {
                    let shown =
                        filter::message(&mut self.inspector.lock(), notification.into(), &OPAQUE);
                    // A notification that is blocked blocks the result too, once that is on record.
                    if let Ok(shown) = shown {
                        caller.interim.send(Event::message(shown)).await;
                    }
                }
            } else if let Some((id, method)) = said.id.zip(said.method) {
                // The server waits for an answer, so it gets one even for what was never offered.
                let (member, json) = match &*method {
                    "ping" => ("result", "{}"),
                    _ => (
                        "error",
                        r#"{"code":-32601,"message":"This client offers no such method"}"#,
                    ),
                };
                self.send(
                    Method::POST,
                    headers.clone(),
                    jsonrpc::response(Some(id), member, json),
                )
                .await
                .ok();
            }
        }
    }

    async fn resume(
        &self,
        ended: Reply<'_>,
        headers: &HeaderMap,
        is_patient: bool,
    ) -> Option<Reply<'_>> {
        let (last_id, retry) = (
            ended.events.last_id.filter(|_| is_patient)?,
            ended.events.retry,
        );
        sleep(
            retry
                .unwrap_or(RESUME_PAUSE)
                .clamp(RESUME_PAUSE / 20, RESUME_PAUSE * 30),
        )
        .await;
        let mut headers = headers.clone();
        headers.insert("last-event-id", last_id.clone());
        let mut reply = self
            .send(Method::GET, headers, String::new())
            .await
            .ok()
            .filter(Reply::is_stream)?;
        (reply.events.last_id, reply.events.retry) = (Some(last_id), retry);
        Some(reply)
    }
}
