//! The admin API.

mod approvals;
mod audit;
mod config;
mod confirm;
pub mod input;
mod insight;
mod keys;
mod policies;
mod sessions;
mod upstreams;
mod webhooks;
mod workspaces;

use std::sync::Arc;

use arrestor_rules::call::Plane;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::json;

use crate::error::Error;
use crate::{Shared, links};

const MAX_BODY_BYTES: usize = 4 << 20;

pub type App = State<Arc<Shared>>;

/// Who asks. Every change is recorded under this name.
#[derive(Clone)]
struct Actor(&'static str);
type By = Extension<Actor>;
type On = Extension<Plane>;

pub fn router(shared: &Arc<Shared>) -> Router {
    let admin = Router::new()
        .route("/config/import", post(config::import))
        .route("/config/export", get(config::export))
        .route("/workspaces", get(workspaces::list).post(workspaces::create))
        .route(
            "/workspaces/{id}",
            get(workspaces::show)
                .put(workspaces::update)
                .patch(workspaces::update)
                .delete(workspaces::delete),
        )
        .route("/workspaces/{id}/disable", post(workspaces::disable))
        .route("/workspaces/{id}/enable", post(workspaces::enable))
        .route(
            "/workspaces/{id}/settings",
            get(workspaces::settings).put(workspaces::merge_settings).patch(workspaces::merge_settings),
        )
        .route("/workspaces/{id}/settings/{key}", axum::routing::delete(workspaces::unset_setting))
        .route("/workspaces/{id}/keys", get(keys::list).post(keys::create))
        .route("/workspaces/{id}/keys/{name}", get(keys::show).put(keys::update).delete(keys::revoke))
        .merge(plane_routes(Plane::Mcp, "mcp-servers", "/mcp/tool-calls"))
        .merge(plane_routes(Plane::Llm, "providers", "/llm/calls"))
        .merge(plane_routes(Plane::A2a, "agents", "/a2a/hops"))
        .route("/workspaces/{id}/policies", get(policies::list).post(policies::create).put(policies::replace))
        .route(
            "/workspaces/{id}/policies/{name}",
            get(policies::show).put(policies::update).delete(policies::delete),
        )
        .route("/workspaces/{id}/webhooks", get(webhooks::list).post(webhooks::create))
        .route(
            "/workspaces/{id}/webhooks/{webhook}",
            get(webhooks::show).put(webhooks::update).delete(webhooks::delete),
        )
        .route("/workspaces/{id}/webhooks/{webhook}/test", post(webhooks::test))
        .route("/workspaces/{id}/webhooks/{webhook}/deliveries", get(webhooks::deliveries))
        .route(
            "/workspaces/{id}/webhooks/{webhook}/deliveries/{delivery}/redeliver",
            post(webhooks::redeliver),
        )
        .route("/sessions", get(sessions::list))
        .route("/sessions/{id}", get(sessions::show))
        .route("/sessions/{id}/export", get(sessions::export))
        .route("/sessions/{id}/kill", post(sessions::kill))
        .route("/sessions/{id}/revive", post(sessions::revive))
        .route("/usage", get(insight::usage))
        .route("/replay", post(insight::replay))
        .route("/approvals", get(approvals::list))
        .route("/approvals/{id}", get(approvals::show))
        .route("/approvals/{id}/resolve", post(approvals::resolve))
        .route("/audit/events", get(audit::events))
        .route("/audit/export", get(audit::export))
        .route("/audit/checkpoint", get(audit::checkpoint))
        .route("/revocations", get(config::revocations))
        .route("/restored", post(config::restored))
        .route("/fleet", get(config::fleet))
        .layer(from_fn_with_state(shared.clone(), authenticate));
    Router::new()
        .nest("/v1/admin", admin)
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(async |State(app): App| app.store.versions().await.map(|_| "ready\n")))
        .route("/metrics", get(async |State(app): App, headers: HeaderMap| app.scrape.answer(&headers)))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(map_response(explain))
        .route("/links/{token}", get(links::show).post(links::decide))
        .with_state(shared.clone())
}

fn plane_routes(plane: Plane, upstreams: &str, calls: &str) -> Router<Arc<Shared>> {
    Router::new()
        .route(&format!("/workspaces/{{id}}/{upstreams}"), get(upstreams::list).post(upstreams::create))
        .route(
            &format!("/workspaces/{{id}}/{upstreams}/{{name}}"),
            get(upstreams::show).put(upstreams::update).delete(upstreams::delete),
        )
        .route(calls, get(sessions::calls))
        .layer(Extension(plane))
}

async fn authenticate(State(app): App, mut request: Request, next: Next) -> Response {
    if !app.owner_tokens.accept(request.headers().get(AUTHORIZATION).map(HeaderValue::as_bytes)) {
        let refusal = failure(StatusCode::UNAUTHORIZED, "the admin token is missing or wrong");
        return ([(WWW_AUTHENTICATE, "Bearer")], refusal).into_response();
    }
    request.extensions_mut().insert(Actor("owner"));
    next.run(request).await
}

fn failure(status: StatusCode, message: &str) -> Response {
    let code = match status.as_u16() {
        401 => "invalid_token",
        404 => "not_found",
        405 => "method_not_allowed",
        409 => "conflict",
        413 => "request_too_large",
        503 => "database_unavailable",
        500.. => "internal_error",
        _ => "invalid_request",
    };
    (status, Json(json!({ "error": { "message": message, "type": "admin_error", "code": code } })))
        .into_response()
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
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
        || response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "application/json")
    {
        return response;
    }
    let said = axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default();
    let message = match status {
        StatusCode::PAYLOAD_TOO_LARGE => {
            format!("the request is larger than {} MiB", MAX_BODY_BYTES >> 20).into()
        }
        StatusCode::NOT_FOUND if said.is_empty() => "no such route; the admin API is under /v1/admin".into(),
        StatusCode::METHOD_NOT_ALLOWED => "this route does not take that method".into(),
        _ => String::from_utf8_lossy(said.trim_ascii()),
    };
    failure(status, &message)
}
