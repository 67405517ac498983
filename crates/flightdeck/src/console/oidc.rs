//! Signing in by OpenID Connect: the code flow with PKCE. What it must remember travels in a sealed cookie.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use arrestor_rules::address::Reach;
use arrestor_rules::roles::Grant;
use arrestor_rules::text::excerpt;
use axum::body::{Body, to_bytes};
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Redirect, Response};
use base64::prelude::*;
use openidconnect::core::{CoreAuthenticationFlow, CoreClient, CoreProviderMetadata};
use openidconnect::{
    AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointMaybeSet, EndpointNotSet,
    EndpointSet, HttpRequest, HttpResponse, IssuerUrl, Nonce, PkceCodeChallenge, PkceCodeVerifier,
    RedirectUrl, Scope, TokenResponse,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::sign_in::{Fields, admit, next, set_cookie, turn_away};
use super::visit::Problem;
use crate::Shared;
use crate::access::{Actor, cookie};
use crate::api::App;

const COOKIE: &str = "arrestor_sign_in";
const TIMEOUT: Duration = Duration::from_secs(10);

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

#[derive(Serialize, Deserialize)]
struct Attempt {
    state: CsrfToken,
    nonce: Nonce,
    verifier: PkceCodeVerifier,
    next: String,
}

async fn fetch(app: Arc<Shared>, request: HttpRequest) -> io::Result<HttpResponse> {
    let exchange = async {
        let (head, body) = app
            .outbound
            .send(request.map(Into::into), &Reach::Platform)
            .await
            .map_err(io::Error::other)?
            .into_parts();
        Ok(HttpResponse::from_parts(
            head,
            to_bytes(Body::new(body), 1 << 20)
                .await
                .map_err(io::Error::other)?
                .into(),
        ))
    };
    tokio::time::timeout(TIMEOUT, exchange).await?
}

/// Discovered at each sign-in, so that new keys need no restart and a provider that is down stops nothing else.
async fn discover(app: &Arc<Shared>) -> anyhow::Result<(Client, bool)> {
    let (issuer, id) = app
        .oidc
        .oidc_issuer
        .clone()
        .zip(app.oidc.oidc_client_id.clone())
        .context("no --oidc-issuer is set")?;
    let provider = CoreProviderMetadata::discover_async(IssuerUrl::new(issuer)?, &|request| {
        fetch(app.clone(), request)
    })
    .await?;
    // Some providers refuse a scope that they do not know.
    let has_groups = provider
        .scopes_supported()
        .is_some_and(|scopes| scopes.iter().any(|scope| scope.as_str() == "groups"));
    let client = CoreClient::from_provider_metadata(
        provider,
        ClientId::new(id),
        app.oidc.oidc_client_secret.clone().map(ClientSecret::new),
    );
    Ok((
        client.set_redirect_uri(RedirectUrl::new(format!(
            "{}/sign-in/callback",
            app.public_url
        ))?),
        has_groups,
    ))
}

fn failed(app: &Shared, error: &anyhow::Error) -> Response {
    tracing::warn!("a sign-in failed: {error:#}");
    turn_away(
        app,
        "/",
        &format!("Single sign-on failed: {}.", excerpt(&format!("{error:#}"))),
    )
}

pub async fn start(State(app): App, Query(fields): Query<Fields>) -> Response {
    let (client, has_groups) = match discover(&app).await {
        Ok(discovered) => discovered,
        Err(error) => return failed(&app, &error),
    };
    let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
    let scopes = ["email", "profile"]
        .into_iter()
        .chain(has_groups.then_some("groups"))
        .map(|scope| Scope::new(scope.into()));
    let request = client.authorize_url(
        CoreAuthenticationFlow::AuthorizationCode,
        CsrfToken::new_random,
        Nonce::new_random,
    );
    let (url, state, nonce) = request
        .add_scopes(scopes)
        .set_pkce_challenge(challenge)
        .url();
    let attempt = serde_json::to_vec(&Attempt {
        state,
        nonce,
        verifier,
        next: next(&fields).into(),
    })
    .expect("it is text");
    (
        set_cookie(
            &app,
            COOKIE,
            &app.link_keys.seal_text(COOKIE.as_bytes(), &attempt),
            600,
        ),
        Redirect::to(url.as_str()),
    )
        .into_response()
}

pub async fn finish(
    State(app): App,
    Query(fields): Query<Fields>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    match identify(&app, &fields, &headers).await {
        Ok((actor, next)) => admit(&app, &actor, &next).await,
        Err(error) => Ok(failed(&app, &error)),
    }
}

async fn identify(
    app: &Arc<Shared>,
    fields: &Fields,
    headers: &HeaderMap,
) -> anyhow::Result<(Actor, String)> {
    let opened = cookie(headers, COOKIE).and_then(|sealed| {
        app.link_keys
            .open_text(COOKIE.as_bytes(), sealed.as_bytes())
            .ok()
    });
    let attempt: Attempt = serde_json::from_slice(
        &opened.context("it was not begun in this browser, or took too long")?,
    )?;
    ensure!(
        fields.get("state") == Some(attempt.state.secret()),
        "it was not begun in this browser"
    );
    let Some(code) = fields.get("code") else {
        bail!(
            "the provider answered {}",
            fields.get("error").map_or("nothing", String::as_str)
        )
    };

    let (client, _) = discover(app).await?;
    let request = client
        .exchange_code(AuthorizationCode::new(code.clone()))?
        .set_pkce_verifier(attempt.verifier);
    let tokens = request
        .request_async(&|request| fetch(app.clone(), request))
        .await?;
    let token = tokens.id_token().context("the provider sent no ID token")?;
    let claims = token.claims(&client.id_token_verifier(), &attempt.nonce)?;
    let email = claims
        .email()
        .filter(|_| claims.email_verified() == Some(true))
        .map(|email| email.as_str());
    if let Some(user) = app.store.user(email.unwrap_or_default()).await? {
        return Ok((user, attempt.next));
    }

    // The token has been verified, and `groups` is no standard claim.
    let payload =
        BASE64_URL_SAFE_NO_PAD.decode(token.to_string().split('.').nth(1).unwrap_or_default())?;
    let groups = serde_json::from_slice::<Value>(&payload)?["groups"].take();
    let is_member = |group: &str| {
        groups == group
            || groups
                .as_array()
                .is_some_and(|all| all.iter().any(|it| it == group))
    };
    let (name, roles) = (
        email.unwrap_or(claims.subject().as_str()),
        app.store.install_settings().await?.oidc_roles,
    );
    let strongest = roles
        .iter()
        .filter(|(group, _)| is_member(group))
        .map(|(_, grant)| grant.clone())
        .min();
    let Grant { role, workspace_id } = strongest
        .with_context(|| format!("{name} is no user here, and in no group of `oidc.roles`"))?;
    if let Some(id) = &workspace_id {
        app.store.workspace(id).await?;
    }
    // A subject may be chosen by its holder, and so look like someone's email.
    let name = format!(
        "{}:{name}",
        if email.is_some() { "user" } else { "subject" }
    );
    Ok((
        Actor {
            name,
            role,
            workspace_id,
            ..Actor::owner()
        },
        attempt.next,
    ))
}
