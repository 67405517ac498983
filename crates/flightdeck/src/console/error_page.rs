//! The page that is shown for an error.

use askama::Template;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::SECURITY_HEADERS;
use super::page_request::render;
use super::text::TextForPeople as _;
use crate::error::Error;

#[derive(Template)]
#[template(path = "error.html")]
pub struct ErrorPage {
    pub status: StatusCode,
    pub message: String,
}

impl From<Error> for ErrorPage {
    fn from(error: Error) -> Self {
        Self {
            status: error.status(),
            message: error.to_string(),
        }
    }
}

impl IntoResponse for ErrorPage {
    fn into_response(self) -> Response {
        (self.status, render(&self)).into_response()
    }
}

/// Shows a page to a browser that has asked for an address with nothing behind it. Programs, and
/// everyone under `/v1/`, get the admin API's JSON.
pub async fn errors_as_pages(request: Request, next: Next) -> Response {
    let headers = request.headers();
    let accepted = headers.get(ACCEPT).and_then(|types| types.to_str().ok());
    let wants_page = accepted.is_some_and(|types| types.contains("text/html"))
        && !headers.contains_key(AUTHORIZATION)
        && !request.uri().path().starts_with("/v1/");

    let response = next.run(request).await;
    let status = response.status();
    let is_missing = matches!(
        status,
        StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED
    );
    let media_type = response.headers().get(CONTENT_TYPE);
    let is_page = media_type.is_some_and(|it| it.as_bytes().starts_with(b"text/html"));
    if !wants_page || !is_missing || is_page {
        return response;
    }
    let message = "There is no page at this address.".into();
    (SECURITY_HEADERS, ErrorPage { status, message }).into_response()
}
