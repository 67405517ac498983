//! The console. Its pages read through the admin API, and its script writes through it, so the same
//! access checks serve both.

mod item;
mod oidc;
mod page_request;
mod pages;
mod script;
mod sign_in;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Router};

use crate::Shared;

const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; \
    frame-ancestors 'none'";

pub fn router(admin_api: Router) -> Router<Arc<Shared>> {
    let asset =
        |media_type: &'static str, text: &'static str| get(([(CONTENT_TYPE, media_type)], text));
    let add_security_headers = async |response: Response| {
        let headers = [
            (CONTENT_SECURITY_POLICY, SECURITY_POLICY),
            (CACHE_CONTROL, "no-store"),
            (REFERRER_POLICY, "same-origin"),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        (headers, response)
    };
    Router::new()
        .route("/", get(pages::overview))
        .route("/sessions", get(pages::sessions))
        .route(
            "/sessions/row",
            get(pages::session_row).layer(map_response(missing_as_gone)),
        )
        .route("/session", get(pages::session))
        .route("/approvals", get(pages::approvals))
        .route(
            "/approvals/card",
            get(pages::approval_card).layer(map_response(missing_as_gone)),
        )
        .route("/approvals/history", get(pages::history))
        .route("/calls", get(pages::calls))
        .route("/audit", get(pages::audit))
        .route("/settings", get(pages::settings))
        .route("/connections", get(pages::connections))
        .route("/users", get(pages::users))
        .route("/sign-in", get(sign_in::form).post(sign_in::with_token))
        .route("/sign-in/link/{secret}", get(sign_in::with_link))
        .route("/sign-in/start", get(oidc::start))
        .route("/sign-in/callback", get(oidc::finish))
        .route("/sign-out", post(sign_in::sign_out))
        .route(
            "/console.css",
            asset("text/css", include_str!("../../assets/console.css")),
        )
        .route("/console.js", asset("text/javascript", &script::SCRIPT))
        .route(
            "/icon.svg",
            asset("image/svg+xml", include_str!("../../assets/icon.svg")),
        )
        .layer(Extension(admin_api))
        .layer(map_response(add_security_headers))
}

/// Turns a 404 into a 410. The script cannot rely on a 404, because a replica of the first release
/// answers that for every row.
async fn missing_as_gone(mut response: Response) -> Response {
    if response.status() == StatusCode::NOT_FOUND {
        *response.status_mut() = StatusCode::GONE;
    }
    response
}
