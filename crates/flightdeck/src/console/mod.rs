//! The console. Its pages read through the service, and its script writes through the admin API.

mod assets;
mod charts;
mod error_page;
mod folding;
mod identity;
pub mod marks;
mod navigation;
mod oidc;
mod page_request;
mod pages;
mod setting_fields;
mod sign_in;
mod states;
pub mod text;

use std::sync::Arc;

use axum::Router;
use axum::http::HeaderName;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::{get, post};
pub use error_page::errors_as_pages;

use crate::Shared;

const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; \
    frame-ancestors 'none'";

const SECURITY_HEADERS: [(HeaderName, &str); 4] = [
    (CONTENT_SECURITY_POLICY, SECURITY_POLICY),
    (CACHE_CONTROL, "no-store"),
    (REFERRER_POLICY, "same-origin"),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
];

pub fn router() -> Router<Arc<Shared>> {
    let add_security_headers = async |response: Response| (SECURITY_HEADERS, response);
    pages::router()
        .merge(assets::router())
        .route("/sign-in", get(sign_in::form).post(sign_in::with_token))
        .route("/sign-in/link/{secret}", get(sign_in::with_link))
        .route("/sign-in/start", get(oidc::start))
        .route("/sign-in/callback", get(oidc::finish))
        .route("/sign-out", post(sign_in::sign_out))
        .layer(map_response(add_security_headers))
}
