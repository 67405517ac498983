//! The bridge's side of Streamable HTTP.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arrestor_net::secret::new_token;
use arrestor_rules::json::Object;
use arrestor_rules::mcp::PINGS_ONLY_HEADER;
use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::{Stream, StreamExt};
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::switchboard::Call;
use super::{Bridge, SessionEntry};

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
        .with_state(bridge.clone())
}

/// Refuses a request from a foreign site, or one without the bearer token.
async fn guard(State(bridge): App, request: Request, next: Next) -> Result<Response, Fault> {
    bridge
        .site
        .check(request.headers())
        .map_err(|why| Fault(StatusCode::FORBIDDEN, why))?;
    let authorization = request
        .headers()
        .get(AUTHORIZATION)
        .map(HeaderValue::as_bytes);
    if let Some(token) = &bridge.token
        && !token.accept(authorization)
    {
        return Err(Fault(
            StatusCode::UNAUTHORIZED,
            "The bearer token is missing or wrong".into(),
        ));
    }
    Ok(next.run(request).await)
}

/// Finds the session that the request's header names, and returns it with its id.
fn find_session<'a>(
    bridge: &Bridge,
    headers: &'a HeaderMap,
) -> Result<(&'a str, SessionEntry), Fault> {
    let Some(header) = headers.get(SESSION_HEADER) else {
        return Err(Fault(
            StatusCode::BAD_REQUEST,
            "Send `initialize` first, and then its Mcp-Session-Id".into(),
        ));
    };
    let id = header.to_str().unwrap_or_default();
    let entry = bridge.sessions.lock().get(id).cloned();
    let Some(entry) = entry else {
        return Err(Fault(
            StatusCode::NOT_FOUND,
            "That session has ended; initialize again".into(),
        ));
    };
    Ok((id, entry))
}

/// Whether the client speaks a revision of MCP that has no transport sessions.
fn is_stateless(headers: &HeaderMap) -> bool {
    headers
        .get("mcp-protocol-version")
        .is_some_and(|revision| revision.as_bytes() >= b"2026-07-28".as_slice())
}

/// Handles DELETE, which ends a session.
async fn end(State(bridge): App, headers: HeaderMap) -> Result<(), Fault> {
    let (id, entry) = find_session(&bridge, &headers)?;
    bridge.sessions.lock().remove(id);
    entry.end().await;
    Ok(())
}

/// Handles GET, which streams a session's messages that belong to no request.
async fn listen(State(bridge): App, headers: HeaderMap) -> Result<Response, Fault> {
    if is_stateless(&headers) {
        return Err(Fault(
            StatusCode::METHOD_NOT_ALLOWED,
            "Use `subscriptions/listen`".into(),
        ));
    }
    // Such a stream would make an idle session look used, so that it never made room for a new one.
    if headers.contains_key(PINGS_ONLY_HEADER) {
        return Err(Fault(
            StatusCode::METHOD_NOT_ALLOWED,
            "This server sends no pings".into(),
        ));
    }
    let (_, SessionEntry { session, ended }) = find_session(&bridge, &headers)?;
    let messages = async_stream::stream! {
        let mut unprompted = session.unprompted.lock().await;
        while let Some(message) = unprompted.recv().await {
            yield message;
        }
    };
    Ok(event_stream(messages.take_until(ended.cancelled_owned())))
}

/// Handles POST, which carries one JSON-RPC message to a child.
async fn post(State(bridge): App, headers: HeaderMap, body: String) -> Result<Response, Fault> {
    let invalid = |why| {
        Fault(
            StatusCode::BAD_REQUEST,
            format!("The body is not one JSON-RPC message: {why}"),
        )
    };
    let message = Object::parse(&body).map_err(invalid)?;
    let method = message.text("method").map_err(invalid)?;
    // Only a request has both a method and an id. A notification or a response lacks one.
    let has_id = message.member("id").is_some();
    let request_method = if has_id { method.as_deref() } else { None };

    let session = match request_method {
        Some("initialize") => return initialize(&bridge, &message).await,
        Some("server/discover") if is_stateless(&headers) => {
            return discover(&bridge, &message).await;
        }
        None if is_stateless(&headers) => return Ok(StatusCode::ACCEPTED.into_response()),
        _ if is_stateless(&headers) => bridge.shared.clone(),
        _ => {
            let (_, entry) = find_session(&bridge, &headers)?;
            entry.session
        }
    };
    let switchboard = session.switchboard(&bridge.launcher).await?;
    if request_method.is_none() {
        switchboard.forward(&message).await;
        return Ok(StatusCode::ACCEPTED.into_response());
    }

    // The response is plain JSON, unless the child sends something else for this request first.
    let mut call = switchboard.request(&message).await;
    let Some(first) = call.events.recv().await else {
        let response = await_response(&mut call).await?;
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
        if let Ok(response) = await_response(&mut call).await {
            yield response;
        }
    }))
}

/// Waits for the child's response to a request.
async fn await_response(call: &mut Call) -> Result<String, Fault> {
    let lost = |_| {
        Fault(
            StatusCode::BAD_GATEWAY,
            "The server ended, or was told to cancel, before it answered".into(),
        )
    };
    (&mut call.response).await.map_err(lost)
}

/// Starts a child for a new session, and keeps the session if the child accepts `initialize`.
async fn initialize(bridge: &Bridge, message: &Object<'_>) -> Result<Response, Fault> {
    let full = || {
        Fault(
            StatusCode::SERVICE_UNAVAILABLE,
            "Too many sessions (--max-sessions)".into(),
        )
    };
    let id = new_token("session");
    let session = bridge.open_session()?.ok_or_else(full)?;
    let answer = {
        let switchboard = session.switchboard(&bridge.launcher).await?;
        let mut call = switchboard.request(message).await;
        await_response(&mut call).await?
    };
    if error_code(&answer).is_some() {
        return Ok(json_response(StatusCode::OK, answer));
    }

    session
        .initialize_request
        .get_or_init(|| message.edited(&[]));
    let entry = SessionEntry {
        session,
        ended: CancellationToken::new(),
    };
    bridge.sessions.lock().insert(id.clone(), entry);
    let headers = [(SESSION_HEADER, id)];
    Ok((headers, json_response(StatusCode::OK, answer)).into_response())
}

/// Passes `server/discover` to the shared child.
///
/// An older server may answer it in any way, or die of it. The client then gets a plain error, on
/// which clients fall back to `initialize`.
async fn discover(bridge: &Bridge, message: &Object<'_>) -> Result<Response, Fault> {
    let switchboard = bridge.shared.switchboard(&bridge.launcher).await?;
    let mut call = switchboard.request(message).await;
    if let Ok(Ok(answer)) = timeout(DISCOVERY_TIMEOUT, &mut call.response).await
        && matches!(error_code(&answer), None | Some(-32022))
    {
        return Ok(json_response(stateless_status(&answer), answer));
    }

    let error = json!({ "code": -32000, "message": "This server needs `initialize`" });
    let refusal = json!({ "jsonrpc": "2.0", "id": message.member("id"), "error": error });
    Ok(json_response(StatusCode::BAD_REQUEST, refusal.to_string()))
}

/// The code of a JSON-RPC response that is an error.
fn error_code(response: &str) -> Option<i64> {
    let response = Object::parse(response).ok()?;
    let error: Value = serde_json::from_str(response.member("error")?.get()).ok()?;
    error["code"].as_i64()
}

/// The HTTP status that a stateless client expects with this JSON-RPC response.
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
