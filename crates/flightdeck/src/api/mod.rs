//! The admin API.

mod approvals;
mod audit;
mod config;
mod confirm;
mod gateways;
pub mod input;
mod insight;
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

use arrestor_net::unread_body;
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
use crate::tasks::within;
use crate::{Shared, console, links};

const MAX_BODY_BYTES: usize = 4 << 20;
const QUICK_ANSWER: Duration = Duration::from_millis(500);
const CHANGE_TIMEOUT: Duration = Duration::from_mins(5);

pub type App = State<Arc<Shared>>;

type By = Extension<Actor>;
type On = Extension<Plane>;

pub fn router(shared: &Arc<Shared>) -> Router {
    let admin = routes::all().fold(Router::new(), |router, route| {
        router.route(&route.path, route.handler)
    });
    let admin = admin
        .layer(from_fn_with_state(shared.clone(), authenticate))
        .layer(from_fn(limit_changes));
    Router::new()
        .nest("/v1/admin", admin.clone())
        .route(
            "/openapi.json",
            get((
                [(CONTENT_TYPE, "application/json")],
                format!("{:#}\n", route::openapi(routes::all())),
            )),
        )
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route(
            "/metrics",
            get(async |State(app): App, headers: HeaderMap| app.scrape.answer(&headers)),
        )
        // Stated, or the merge below would put a bare one in its place.
        .fallback(StatusCode::NOT_FOUND)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(map_response(explain))
        .route("/links/{token}", get(links::show).post(links::decide))
        .merge(console::router(admin.with_state(shared.clone())))
        .layer(from_fn(unread_body::middleware))
        .with_state(shared.clone())
}

/// With `?tolerant`, a database that is busy or read-only passes. Kubernetes takes an unready replica out of the
/// gateways' reach, and they would take that for an outage.
async fn readiness(State(app): App, RawQuery(query): RawQuery) -> Result<&'static str, Error> {
    if query.as_deref() != Some("tolerant") {
        app.store.versions().await?;
    } else if within(QUICK_ANSWER, app.store.versions()).await.is_err()
        && !app.reaches_database().await
    {
        return Err(Error::Unavailable("it cannot be reached".into()));
    }
    Ok("ready\n")
}

/// A change whose server has vanished would otherwise keep its connection for as long as its client waits.
async fn limit_changes(request: Request, next: Next) -> Result<Response, Error> {
    let only_reads = request.method().is_safe() || request.uri().path() == "/replay";
    if only_reads {
        return Ok(next.run(request).await);
    }
    within(CHANGE_TIMEOUT, async { Ok(next.run(request).await) }).await
}

/// The console's pages come with their actor. Its script sends the cookie, and a program a token.
async fn authenticate(
    State(app): App,
    mut request: Request,
    next: Next,
) -> Result<Response, Error> {
    let headers = request.headers();
    let actor = match (
        request.extensions().get::<Actor>(),
        headers.get(AUTHORIZATION),
    ) {
        (Some(known), _) => Some(known.clone()),
        (_, Some(authorization)) => app.bearer_holder(authorization.as_bytes()).await?,
        _ => app.signed_in(headers).await?,
    };
    let Some(actor) = actor else {
        let refusal = failure(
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

fn failure(status: StatusCode, message: &str) -> Response {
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
    (
        status,
        Json(json!({ "error": { "message": message, "type": "admin_error", "code": code } })),
    )
        .into_response()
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
        failure(status, &self.to_string())
    }
}

/// Gives the framework's own refusals the form of all others.
async fn explain(response: Response) -> Response {
    let status = response.status();
    if !status.is_client_error()
        || response
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind == "application/json")
    {
        return response;
    }
    let said = axum::body::to_bytes(response.into_body(), 4096)
        .await
        .unwrap_or_default();
    let message = match status {
        StatusCode::PAYLOAD_TOO_LARGE => {
            format!("the request is larger than {} MiB", MAX_BODY_BYTES >> 20).into()
        }
        StatusCode::NOT_FOUND if said.is_empty() => {
            "no such route; the admin API is under /v1/admin".into()
        }
        StatusCode::METHOD_NOT_ALLOWED => "this route does not take that method".into(),
        _ => String::from_utf8_lossy(said.trim_ascii()),
    };
    failure(status, &message)
}
