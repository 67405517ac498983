//! Signing in by token or by one-time link, and signing out.

use std::collections::HashMap;

use askama::Template;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::header::{HOST, ORIGIN, SET_COOKIE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};

use super::error_page::ErrorPage;
use super::page_request::render;
use crate::Shared;
use crate::access::{SESSION_COOKIE, cookie};
use crate::actor::Actor;
use crate::api::App;
use crate::error::Error;

/// The fields of a form or a query.
pub type Fields = HashMap<String, String>;

#[derive(Template)]
#[template(path = "sign_in.html")]
struct Form<'a> {
    has_oidc: bool,
    next: &'a str,
    problem: &'a str,
}

/// Returns the page to go to once signed in. Only this site's own pages are accepted.
pub fn next(fields: &Fields) -> &str {
    let Some(path) = fields.get("next") else {
        return "/";
    };
    let is_own = path.starts_with('/')
        && !path.starts_with("//")
        && path
            .bytes()
            .all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    if is_own { path.as_str() } else { "/" }
}

/// Builds a `Set-Cookie` header. The cookie is `Lax`, so that someone who follows a link in a page
/// or a chat message arrives signed in.
pub fn set_cookie(
    app: &Shared,
    name: &str,
    value: &str,
    seconds: u32,
) -> [(axum::http::HeaderName, String); 1] {
    let secure = if app.public_url.to_string().starts_with("https:") {
        "; Secure"
    } else {
        ""
    };
    [(
        SET_COOKIE,
        format!("{name}={value}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}"),
    )]
}

/// Signs the browser in as `actor`, and redirects it to `next`.
pub async fn complete_sign_in(
    app: &Shared,
    actor: &Actor,
    next: &str,
) -> Result<Response, ErrorPage> {
    let secret = app.store.sign_in(actor, false).await?;
    let cookie_header = set_cookie(app, SESSION_COOKIE, &secret, 12 * 3600);
    Ok((cookie_header, Redirect::to(next)).into_response())
}

/// Shows the sign-in form again, with the reason why signing in failed.
pub fn refuse_sign_in(app: &Shared, next: &str, problem: &str) -> Response {
    let form = Form {
        has_oidc: app.oidc.oidc_issuer.is_some(),
        next,
        problem,
    };
    (StatusCode::UNAUTHORIZED, render(&form)).into_response()
}

/// Refuses a form that was sent from another site. The forms for signing in and out come without a
/// CSRF token, so this relies on the `Origin` header, in which browsers name a form's site.
fn refuse_other_sites(app: &Shared, headers: &HeaderMap) -> Result<(), Error> {
    let text = |name| {
        headers
            .get(name)
            .map(|value| value.to_str().unwrap_or_default())
    };
    let is_own = |origin: &str| {
        origin == app.public_url.to_string()
            || origin
                .split_once("://")
                .is_some_and(|(_, host)| Some(host) == text(HOST))
    };
    if text(ORIGIN).is_none_or(is_own) {
        Ok(())
    } else {
        Err(Error::Forbidden("that form is on another site".into()))
    }
}

pub async fn form(State(app): App, Query(fields): Query<Fields>) -> impl IntoResponse {
    render(&Form {
        has_oidc: app.oidc.oidc_issuer.is_some(),
        next: next(&fields),
        problem: "",
    })
}

pub async fn with_token(
    State(app): App,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, ErrorPage> {
    refuse_other_sites(&app, &headers)?;
    let fields: Fields = url::form_urlencoded::parse(&body).into_owned().collect();
    let token = fields.get("token").map_or("", |token| token.trim());
    match app.token_holder(token.as_bytes()).await? {
        Some(actor) => complete_sign_in(&app, &actor, next(&fields)).await,
        None => Ok(refuse_sign_in(
            &app,
            next(&fields),
            "That token is wrong, deleted or expired.",
        )),
    }
}

pub async fn with_link(State(app): App, Path(secret): Path<String>) -> Result<Response, ErrorPage> {
    match app.store.take_sign_in(&secret, true).await? {
        Some(actor) => complete_sign_in(&app, &actor, "/").await,
        None => Ok(refuse_sign_in(
            &app,
            "/",
            "That link has been used, or has expired.",
        )),
    }
}

pub async fn sign_out(State(app): App, headers: HeaderMap) -> Result<impl IntoResponse, ErrorPage> {
    refuse_other_sites(&app, &headers)?;
    let secret = cookie(&headers, SESSION_COOKIE).unwrap_or_default();
    app.store.take_sign_in(secret, false).await?;
    Ok((
        set_cookie(&app, SESSION_COOKIE, "", 0),
        Redirect::to("/sign-in"),
    ))
}
