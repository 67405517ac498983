//! Signing in by OpenID Connect, with the code flow and PKCE. The state of a sign-in travels in a
//! sealed cookie.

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

use super::error_page::ErrorPage;
use super::sign_in::{Fields, complete_sign_in, next, refuse_sign_in, set_cookie};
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

/// The state of a sign-in that has begun, which the browser keeps until it comes back.
#[derive(Serialize, Deserialize)]
struct PendingSignIn {
    state: CsrfToken,
    nonce: Nonce,
    verifier: PkceCodeVerifier,
    next: String,
}

/// Sends an HTTP request to the provider.
async fn fetch(app: Arc<Shared>, request: HttpRequest) -> io::Result<HttpResponse> {
    let exchange = async {
        let response = app
            .outbound
            .send(request.map(Into::into), &Reach::Platform)
            .await
            .map_err(io::Error::other)?;
        let (head, body) = response.into_parts();
        let body = to_bytes(Body::new(body), 1 << 20)
            .await
            .map_err(io::Error::other)?;
        Ok(HttpResponse::from_parts(head, body.into()))
    };
    tokio::time::timeout(TIMEOUT, exchange).await?
}

/// Returns a client for the provider, and whether the provider has the scope `groups`.
///
/// This runs at each sign-in, so that new keys need no restart and a provider that is down stops
/// nothing else.
async fn discover(app: &Arc<Shared>) -> anyhow::Result<(Client, bool)> {
    let not_set = "no --oidc-issuer is set";
    let issuer = app.oidc.oidc_issuer.clone().context(not_set)?;
    let client_id = app.oidc.oidc_client_id.clone().context(not_set)?;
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
        ClientId::new(client_id),
        app.oidc.oidc_client_secret.clone().map(ClientSecret::new),
    );
    let callback = RedirectUrl::new(format!("{}/sign-in/callback", app.public_url))?;
    Ok((client.set_redirect_uri(callback), has_groups))
}

/// Logs why a sign-in failed, and shows the form again with that reason.
fn report_failure(app: &Shared, error: &anyhow::Error) -> Response {
    tracing::warn!("a sign-in failed: {error:#}");
    let cause = excerpt(&format!("{error:#}"));
    refuse_sign_in(app, "/", &format!("Single sign-on failed: {cause}."))
}

/// Begins a sign-in by sending the browser to the provider.
pub async fn start(State(app): App, Query(fields): Query<Fields>) -> Response {
    let (client, has_groups) = match discover(&app).await {
        Ok(discovered) => discovered,
        Err(error) => return report_failure(&app, &error),
    };

    let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
    let mut scopes = vec![Scope::new("email".into()), Scope::new("profile".into())];
    if has_groups {
        scopes.push(Scope::new("groups".into()));
    }
    let request = client.authorize_url(
        CoreAuthenticationFlow::AuthorizationCode,
        CsrfToken::new_random,
        Nonce::new_random,
    );
    let (url, state, nonce) = request
        .add_scopes(scopes)
        .set_pkce_challenge(challenge)
        .url();

    let pending = PendingSignIn {
        state,
        nonce,
        verifier,
        next: next(&fields).into(),
    };
    let json = serde_json::to_vec(&pending).expect("it is text");
    let sealed = app.link_keys.seal_text(COOKIE.as_bytes(), &json);
    let cookie_header = set_cookie(&app, COOKIE, &sealed, 600);
    (cookie_header, Redirect::to(url.as_str())).into_response()
}

/// Ends a sign-in when the provider sends the browser back.
pub async fn finish(
    State(app): App,
    Query(fields): Query<Fields>,
    headers: HeaderMap,
) -> Result<Response, ErrorPage> {
    match identify(&app, &fields, &headers).await {
        Ok((actor, next)) => complete_sign_in(&app, &actor, &next).await,
        Err(error) => Ok(report_failure(&app, &error)),
    }
}

/// Verifies the provider's callback, and returns who has signed in and the page to go to.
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
    let json = opened.context("it was not begun in this browser, or took too long")?;
    let pending: PendingSignIn = serde_json::from_slice(&json)?;
    ensure!(
        fields.get("state") == Some(pending.state.secret()),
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
        .set_pkce_verifier(pending.verifier);
    let tokens = request
        .request_async(&|request| fetch(app.clone(), request))
        .await?;
    let token = tokens.id_token().context("the provider sent no ID token")?;
    let claims = token.claims(&client.id_token_verifier(), &pending.nonce)?;

    let email = match claims.email() {
        Some(email) if claims.email_verified() == Some(true) => Some(email.as_str()),
        _ => None,
    };
    if let Some(user) = app.store.user(email.unwrap_or_default()).await? {
        return Ok((user, pending.next));
    }

    // `groups` is not a standard claim, so it is read from the token, which has been verified.
    let jwt = token.to_string();
    let encoded_payload = jwt.split('.').nth(1).unwrap_or_default();
    let payload = BASE64_URL_SAFE_NO_PAD.decode(encoded_payload)?;
    let groups = serde_json::from_slice::<Value>(&payload)?["groups"].take();
    let is_member = |group: &str| match groups.as_array() {
        Some(names) => names.iter().any(|name| name == group),
        None => groups == group,
    };

    let name = email.unwrap_or(claims.subject().as_str());
    let roles = app.store.install_settings().await?.oidc_roles;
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

    // The prefixes differ because a holder may choose a subject that looks like someone's email.
    let prefix = if email.is_some() { "user" } else { "subject" };
    let actor = Actor {
        name: format!("{prefix}:{name}"),
        role,
        workspace_id,
        ..Actor::owner()
    };
    Ok((actor, pending.next))
}
