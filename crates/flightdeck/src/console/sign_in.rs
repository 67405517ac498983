//! Signing in by token or by one-time link, and signing out.

use std::collections::HashMap;

use askama::Template;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::header::{HOST, ORIGIN, SET_COOKIE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};

use super::visit::{Problem, render};
use crate::Shared;
use crate::access::{Actor, SESSION_COOKIE, cookie};
use crate::api::App;
use crate::error::Error;

pub type Fields = HashMap<String, String>;

#[derive(Template)]
#[template(path = "sign_in.html")]
struct Form<'a> {
    has_oidc: bool,
    next: &'a str,
    problem: &'a str,
}

/// Where to go once signed in. Only this site's own pages will do.
pub fn next(fields: &Fields) -> &str {
    let is_own = |path: &&str| {
        path.starts_with('/')
            && !path.starts_with("//")
            && path
                .bytes()
                .all(|byte| byte.is_ascii_graphic() && byte != b'\\')
    };
    fields
        .get("next")
        .map(String::as_str)
        .filter(is_own)
        .unwrap_or("/")
}

/// `Lax`, so that a link in a page or a chat message arrives signed in.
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

pub async fn admit(app: &Shared, actor: &Actor, next: &str) -> Result<Response, Problem> {
    let secret = app.store.sign_in(actor, false).await?;
    Ok((
        set_cookie(app, SESSION_COOKIE, &secret, 12 * 3600),
        Redirect::to(next),
    )
        .into_response())
}

pub fn turn_away(app: &Shared, next: &str, problem: &str) -> Response {
    (
        StatusCode::UNAUTHORIZED,
        render(&Form {
            has_oidc: app.oidc.oidc_issuer.is_some(),
            next,
            problem,
        }),
    )
        .into_response()
}

/// These two forms come before or without a CSRF token, and browsers name the site that a form is on.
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
) -> Result<Response, Problem> {
    refuse_other_sites(&app, &headers)?;
    let fields: Fields = url::form_urlencoded::parse(&body).into_owned().collect();
    match app
        .token_holder(
            fields
                .get("token")
                .map_or("", |token| token.trim())
                .as_bytes(),
        )
        .await?
    {
        Some(actor) => admit(&app, &actor, next(&fields)).await,
        None => Ok(turn_away(
            &app,
            next(&fields),
            "That token is wrong, deleted or expired.",
        )),
    }
}

pub async fn with_link(State(app): App, Path(secret): Path<String>) -> Result<Response, Problem> {
    match app.store.take_sign_in(&secret, true).await? {
        Some(actor) => admit(&app, &actor, "/").await,
        None => Ok(turn_away(
            &app,
            "/",
            "That link has been used, or has expired.",
        )),
    }
}

pub async fn sign_out(State(app): App, headers: HeaderMap) -> Result<impl IntoResponse, Problem> {
    refuse_other_sites(&app, &headers)?;
    app.store
        .take_sign_in(cookie(&headers, SESSION_COOKIE).unwrap_or_default(), false)
        .await?;
    Ok((
        set_cookie(&app, SESSION_COOKIE, "", 0),
        Redirect::to("/sign-in"),
    ))
}
