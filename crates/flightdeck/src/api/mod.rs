//! The admin API.

mod approvals;
mod audit;
mod config;
mod confirm;
mod gateways;
pub mod input;
mod insight;
mod issuers;
mod keys;
mod policies;
mod principals;
mod route;
mod routes;
mod sessions;
mod upstreams;
mod webhooks;
mod workspaces;

use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::call::Plane;
use axum::extract::{DefaultBodyLimit, RawQuery, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{Next, from_fn, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use serde_json::json;

use crate::access::{Actor, is_forged};
use crate::error::Error;
use crate::tasks::with_timeout;
use crate::{Shared, console, links};

const MAX_BODY_BYTES: usize = 4 << 20;
/// How long a tolerant readiness check waits for a query before it probes the database instead.
const READINESS_QUERY_TIMEOUT: Duration = Duration::from_millis(500);
const CHANGE_TIMEOUT: Duration = Duration::from_mins(5);

/// Extracts the state that all requests share.
pub type App = State<Arc<Shared>>;

/// Extracts the authenticated actor who makes the request.
type Caller = Extension<Actor>;
/// Extracts the plane of the route, for a handler that serves all planes.
type RoutePlane = Extension<Plane>;

/// Builds the router for the admin listener, which also serves the console, links and probes.
pub fn router(shared: &Arc<Shared>) -> Router {
    let mut admin = Router::new();
    for route in routes::all() {
        admin = admin.route(&route.path, route.handler);
    }
    let admin = admin
        .layer(from_fn_with_state(shared.clone(), authenticate))
        .layer(from_fn(limit_changes));
    let openapi = format!("{:#}\n", route::openapi(routes::all()));

    Router::new()
        .nest("/v1/admin", admin.clone())
        .route(
            "/openapi.json",
            get(([(CONTENT_TYPE, "application/json")], openapi)),
        )
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route(
            "/metrics",
            get(async |State(app): App, headers: HeaderMap| app.scrape.answer(&headers)),
        )
        // The fallback is set explicitly, or the merge below would put a bare one in its place.
        .fallback(StatusCode::NOT_FOUND)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(map_response(refusals_as_json))
        .route("/links/{token}", get(links::show).post(links::decide))
        .merge(console::router(admin.with_state(shared.clone())))
        .with_state(shared.clone())
}

/// Answers `/readyz`. With `?tolerant`, a database that is busy or read-only passes, because
/// Kubernetes takes an unready replica out of the gateways' reach, which they take for an outage.
async fn readiness(State(app): App, RawQuery(query): RawQuery) -> Result<&'static str, Error> {
    if query.as_deref() != Some("tolerant") {
        app.store.versions().await?;
    } else if with_timeout(READINESS_QUERY_TIMEOUT, app.store.versions())
        .await
        .is_err()
        && !app.reaches_database().await
    {
        return Err(Error::Unavailable("it cannot be reached".into()));
    }
    Ok("ready\n")
}

/// Limits how long a change may take. A change whose database server has vanished would otherwise
/// keep its connection for as long as its client waits.
async fn limit_changes(request: Request, next: Next) -> Result<Response, Error> {
    let only_reads = request.method().is_safe() || request.uri().path() == "/replay";
    if only_reads {
        return Ok(next.run(request).await);
    }
    with_timeout(CHANGE_TIMEOUT, async { Ok(next.run(request).await) }).await
}

/// Finds the request's actor. A request from one of the console's pages already has it, the
/// console's script sends the cookie, and a program sends a token.
async fn authenticate(
    State(app): App,
    mut request: Request,
    next: Next,
) -> Result<Response, Error> {
    let headers = request.headers();
    let actor = if let Some(known) = request.extensions().get::<Actor>() {
        Some(known.clone())
    } else if let Some(authorization) = headers.get(AUTHORIZATION) {
        app.bearer_holder(authorization.as_bytes()).await?
    } else {
        app.signed_in(headers).await?
    };
    let Some(actor) = actor else {
        let refusal = error_response(
            StatusCode::UNAUTHORIZED,
            "the admin token is missing or wrong",
        );
        return Ok(([(WWW_AUTHENTICATE, "Bearer")], refusal).into_response());
    };

    if !request.method().is_safe()
        && is_forged(actor.csrf_token.as_deref(), headers.get("x-csrf-token"))
    {
        return Err(Error::Forbidden(
            "this page is out of date, or not the console's; reload it".into(),
        ));
    }

    request.extensions_mut().insert(actor);
    Ok(next.run(request).await)
}

/// Builds the JSON response that the admin API gives for every error.
fn error_response(status: StatusCode, message: &str) -> Response {
    let code = match status.as_u16() {
        401 => "invalid_token",
        403 => "forbidden",
        404 => "not_found",
        405 => "method_not_allowed",
        409 => "conflict",
        413 => "request_too_large",
        503 => "database_unavailable",
        500.. => "internal_error",
        _ => "invalid_request",
    };
    let body = json!({ "error": { "message": message, "type": "admin_error", "code": code } });
    (status, Json(body)).into_response()
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Conflict(_) => StatusCode::CONFLICT,
            Self::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::Internal(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        error_response(status, &self.to_string())
    }
}

/// Rewrites the framework's own refusals into the JSON form that all other errors have.
async fn refusals_as_json(response: Response) -> Response {
    let status = response.status();
    let is_json = response
        .headers()
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind == "application/json");
    if !status.is_client_error() || is_json {
        return response;
    }

    let body = axum::body::to_bytes(response.into_body(), 4096)
        .await
        .unwrap_or_default();
    let message = match status {
        StatusCode::PAYLOAD_TOO_LARGE => {
            format!("the request is larger than {} MiB", MAX_BODY_BYTES >> 20).into()
        }
        StatusCode::NOT_FOUND if body.is_empty() => {
            "no such route; the admin API is under /v1/admin".into()
        }
        StatusCode::METHOD_NOT_ALLOWED => "this route does not take that method".into(),
        _ => String::from_utf8_lossy(body.trim_ascii()),
    };
    error_response(status, &message)
}
