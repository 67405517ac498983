//! The bridge's side of Streamable HTTP.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arrestor_net::secret::new_token;
use arrestor_net::unread_body;
use arrestor_rules::json::Object;
use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::{Stream, StreamExt};
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::switchboard::Call;
use super::{Bridge, Entry};

const SESSION_HEADER: &str = "mcp-session-id";
const MAX_BODY_BYTES: usize = 16 << 20;
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(15);

type App = State<Arc<Bridge>>;

/// A failure of the bridge's own. It is no JSON-RPC response, so a gateway never takes it for the server's.
struct Fault(StatusCode, String);

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        (self.0, self.1 + "\n").into_response()
    }
}

impl From<anyhow::Error> for Fault {
    fn from(error: anyhow::Error) -> Self {
        tracing::warn!("{error:#}");
        Self(StatusCode::BAD_GATEWAY, format!("{error:#}"))
    }
}

pub fn router(bridge: &Arc<Bridge>) -> Router {
    Router::new()
        .route("/mcp", get(listen).post(post).delete(end))
        .layer(from_fn_with_state(bridge.clone(), guard))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .route("/healthz", get("ok\n"))
        .layer(from_fn(unread_body::middleware))
        .with_state(bridge.clone())
}

async fn guard(State(bridge): App, request: Request, next: Next) -> Result<Response, Fault> {
    bridge
        .site
        .check(request.headers())
        .map_err(|why| Fault(StatusCode::FORBIDDEN, why))?;
    let authorization = request
        .headers()
        .get(AUTHORIZATION)
        .map(HeaderValue::as_bytes);
    if bridge
        .token
        .as_ref()
        .is_some_and(|token| !token.accept(authorization))
    {
        return Err(Fault(
            StatusCode::UNAUTHORIZED,
            "The bearer token is missing or wrong".into(),
        ));
    }
    Ok(next.run(request).await)
}

fn find<'a>(bridge: &Bridge, headers: &'a HeaderMap) -> Result<(&'a str, Entry), Fault> {
    let missing = || {
        Fault(
            StatusCode::BAD_REQUEST,
            "Send `initialize` first, and then its Mcp-Session-Id".into(),
        )
    };
    let id = headers
        .get(SESSION_HEADER)
        .ok_or_else(missing)?
        .to_str()
        .unwrap_or_default();
    let entry = bridge.sessions.lock().get(id).cloned();
    Ok((
        id,
        entry.ok_or(Fault(
            StatusCode::NOT_FOUND,
            "That session has ended; initialize again".into(),
        ))?,
    ))
}

fn is_stateless(headers: &HeaderMap) -> bool {
    headers
        .get("mcp-protocol-version")
        .is_some_and(|revision| revision.as_bytes() >= b"2026-07-28".as_slice())
}

async fn end(State(bridge): App, headers: HeaderMap) -> Result<(), Fault> {
    let (id, entry) = find(&bridge, &headers)?;
    bridge.sessions.lock().remove(id);
    entry.end().await;
    Ok(())
}

async fn listen(State(bridge): App, headers: HeaderMap) -> Result<Response, Fault> {
    if is_stateless(&headers) {
        return Err(Fault(
            StatusCode::METHOD_NOT_ALLOWED,
            "Use `subscriptions/listen`".into(),
        ));
    }
    let (_, Entry { session, ended }) = find(&bridge, &headers)?;
    let messages = async_stream::stream! {
        let mut unprompted = session.unprompted.lock().await;
        while let Some(message) = unprompted.recv().await {
            yield message;
        }
    };
    Ok(event_stream(messages.take_until(ended.cancelled_owned())))
}

async fn post(State(bridge): App, headers: HeaderMap, body: String) -> Result<Response, Fault> {
    let invalid = |why| {
        Fault(
            StatusCode::BAD_REQUEST,
            format!("The body is not one JSON-RPC message: {why}"),
        )
    };
    let message = Object::parse(&body).map_err(invalid)?;
    let method = message
        .text("method")
        .map_err(invalid)?
        .filter(|_| message.member("id").is_some());
    let session = match (method.as_deref(), is_stateless(&headers)) {
        (Some("initialize"), _) => return initialize(&bridge, &message).await,
        (Some("server/discover"), true) => return discover(&bridge, &message).await,
        (None, true) => return Ok(StatusCode::ACCEPTED.into_response()),
        (_, true) => bridge.shared.clone(),
        (_, false) => find(&bridge, &headers)?.1.session,
    };
    let switchboard = session.switchboard(&bridge.launcher).await?;
    if method.is_none() {
        switchboard.tell(&message).await;
        return Ok(StatusCode::ACCEPTED.into_response());
    }
    let mut call = switchboard.request(&message).await;
    let Some(first) = call.events.recv().await else {
        let response = response(&mut call).await?;
        let status = if is_stateless(&headers) {
            stateless_status(&response)
        } else {
            StatusCode::OK
        };
        return Ok(json_response(status, response));
    };
    Ok(event_stream(async_stream::stream! {
        // A session is not idle while this is held.
        let _in_use = session;
        yield first;
        while let Some(message) = call.events.recv().await {
            yield message;
        }
        if let Ok(response) = response(&mut call).await {
            yield response;
        }
    }))
}

async fn response(call: &mut Call) -> Result<String, Fault> {
    let lost = |_| {
        Fault(
            StatusCode::BAD_GATEWAY,
            "The server ended, or was told to cancel, before it answered".into(),
        )
    };
    (&mut call.response).await.map_err(lost)
}

async fn initialize(bridge: &Bridge, message: &Object<'_>) -> Result<Response, Fault> {
    let full = || {
        Fault(
            StatusCode::SERVICE_UNAVAILABLE,
            "Too many sessions (--max-sessions)".into(),
        )
    };
    let (id, session) = (
        new_token("session"),
        bridge.open_session()?.ok_or_else(full)?,
    );
    let answer = response(
        &mut session
            .switchboard(&bridge.launcher)
            .await?
            .request(message)
            .await,
    )
    .await?;
    if error_code(&answer).is_some() {
        return Ok(json_response(StatusCode::OK, answer));
    }
    session.greeting.get_or_init(|| message.edited(&[]));
    bridge.sessions.lock().insert(
        id.clone(),
        Entry {
            session,
            ended: CancellationToken::new(),
        },
    );
    Ok((
        [(SESSION_HEADER, id)],
        json_response(StatusCode::OK, answer),
    )
        .into_response())
}

/// An older server may answer this in any way, or die of it. Clients fall back to `initialize` on a plain error.
async fn discover(bridge: &Bridge, message: &Object<'_>) -> Result<Response, Fault> {
    let mut call = bridge
        .shared
        .switchboard(&bridge.launcher)
        .await?
        .request(message)
        .await;
    Ok(match timeout(DISCOVERY_TIMEOUT, &mut call.response).await {
        Ok(Ok(answer)) if matches!(error_code(&answer), None | Some(-32022)) => {
            json_response(stateless_status(&answer), answer)
        }
        _ => {
            let error = json!({ "code": -32000, "message": "This server needs `initialize`" });
            json_response(
                StatusCode::BAD_REQUEST,
                json!({ "jsonrpc": "2.0", "id": message.member("id"), "error": error }).to_string(),
            )
        }
    })
}

fn error_code(response: &str) -> Option<i64> {
    serde_json::from_str::<Value>(Object::parse(response).ok()?.member("error")?.get()).ok()?["code"].as_i64()
}

fn stateless_status(response: &str) -> StatusCode {
    match error_code(response) {
        Some(-32601) => StatusCode::NOT_FOUND,
        Some(-32022..=-32020) => StatusCode::BAD_REQUEST,
        _ => StatusCode::OK,
    }
}

fn json_response(status: StatusCode, json: String) -> Response {
    (status, [(CONTENT_TYPE, "application/json")], json).into_response()
}

fn event_stream(messages: impl Stream<Item = String> + Send + 'static) -> Response {
    let events = messages.map(|message| Ok::<_, Infallible>(Event::default().data(message)));
    Sse::new(events)
        .keep_alive(KeepAlive::default())
        .into_response()
}
