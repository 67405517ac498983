//! Signing in by OpenID Connect, with the code flow and PKCE. The state of a sign-in travels in a
//! sealed cookie.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use arrestor_rules::address::Reach;
use arrestor_rules::text::visible;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Redirect, Response};
use base64::prelude::*;
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreGenderClaim, CoreIdToken, CoreProviderMetadata,
};
use openidconnect::{
    AccessToken, AdditionalClaims, AuthorizationCode, ClientId, ClientSecret, CsrfToken,
    DiscoveryError, EndpointMaybeSet, EndpointNotSet, EndpointSet, IssuerUrl, Nonce,
    OAuth2TokenResponse, PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, Scope, TokenResponse,
    UserInfoClaims,
};
use serde::{Deserialize, Serialize};

use super::error_page::ErrorPage;
use super::identity::{Claims, Identity};
use super::sign_in::{Fields, complete_sign_in, next, refuse_sign_in, set_cookie};
use crate::Shared;
use crate::access::cookie;
use crate::actor::Actor;
use crate::api::App;
use crate::oauth::OAuthHttp;

const COOKIE: &str = "arrestor_sign_in";
const MAX_CAUSE_CHARS: usize = 800;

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

/// The claims of userinfo that are not standard, such as the groups.
#[derive(Debug, Serialize, Deserialize)]
struct OtherClaims(Claims);

impl AdditionalClaims for OtherClaims {}

fn http_client(app: &Arc<Shared>) -> OAuthHttp {
    OAuthHttp {
        shared: app.clone(),
        reach: Reach::Platform,
    }
}

/// Reads the provider's metadata. Auth0's issuer ends with a slash, which people tend to leave out.
async fn read_metadata(http: &OAuthHttp, issuer: &str) -> anyhow::Result<CoreProviderMetadata> {
    let as_typed = IssuerUrl::new(issuer.into())?;
    let discovered = CoreProviderMetadata::discover_async(as_typed, http).await;
    if !matches!(discovered, Err(DiscoveryError::Validation(_))) {
        return Ok(discovered?);
    }
    let respelt = match issuer.strip_suffix('/') {
        Some(without_slash) => without_slash.to_owned(),
        None => format!("{issuer}/"),
    };
    let again = CoreProviderMetadata::discover_async(IssuerUrl::new(respelt)?, http).await;
    Ok(again.or(discovered)?)
}

/// Returns a client for the provider, and whether the provider has the scope `groups`.
///
/// This runs at each sign-in, so that new keys need no restart and a provider that is down stops
/// nothing else.
async fn discover(app: &Arc<Shared>) -> anyhow::Result<(Client, bool)> {
    let not_set = "no --oidc-issuer is set";
    let issuer = app.oidc.oidc_issuer.clone().context(not_set)?;
    let client_id = app.oidc.oidc_client_id.clone().context(not_set)?;
    let provider = read_metadata(&http_client(app), &issuer).await?;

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
    let whole = visible(&format!("{error:#}"));
    let cause = String::from_iter(whole.trim_end_matches('.').chars().take(MAX_CAUSE_CHARS));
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
        let error = fields.get("error").map_or("nothing", String::as_str);
        match fields.get("error_description") {
            Some(description) => bail!("the provider answered {error}: {description}"),
            None => bail!("the provider answered {error}"),
        }
    };

    let (client, _) = discover(app).await?;
    let request = client
        .exchange_code(AuthorizationCode::new(code.clone()))?
        .set_pkce_verifier(pending.verifier);
    let http = http_client(app);
    let tokens = request.request_async(&http).await?;
    let token = tokens.id_token().context("the provider sent no ID token")?;
    let mut identity = Identity {
        id_token: verify(&client, token, &pending.nonce)?,
        userinfo: Claims::new(),
        groups_claims: &app.oidc.oidc_groups_claim,
    };

    if identity.is_incomplete() {
        match ask_userinfo(&client, &http, tokens.access_token()).await {
            Ok(claims) if claims.get("sub") == identity.id_token.get("sub") => {
                identity.userinfo = claims;
            }
            Ok(_) => tracing::debug!("userinfo has said nothing about the person who signs in"),
            // Without their address, a user with a narrow role would get their groups' wider ones.
            Err(error) if identity.trusted_address().is_none() => return Err(error),
            Err(error) => tracing::warn!("a sign-in goes on without its groups: {error:#}"),
        }
    }
    Ok((identity.actor(app).await?, pending.next))
}

/// Verifies an ID token, and returns all its claims.
fn verify(client: &Client, token: &CoreIdToken, nonce: &Nonce) -> anyhow::Result<Claims> {
    // Flightdeck must be one of its audiences. Auth0 and others add more.
    let verifier = client
        .id_token_verifier()
        .set_other_audience_verifier_fn(|_| true);
    let standard_claims = token.claims(&verifier, nonce)?;
    let party = standard_claims.authorized_party();
    ensure!(
        party.is_none_or(|party| party == client.client_id()),
        "the ID token was issued to another client (`azp`)"
    );

    let jwt = token.to_string();
    let encoded_payload = jwt.split('.').nth(1).unwrap_or_default();
    let payload = BASE64_URL_SAFE_NO_PAD.decode(encoded_payload)?;
    Ok(serde_json::from_slice(&payload)?)
}

/// Returns the claims of the provider's userinfo, or none if it has no such endpoint.
async fn ask_userinfo(
    client: &Client,
    http: &OAuthHttp,
    access_token: &AccessToken,
) -> anyhow::Result<Claims> {
    let Ok(request) = client.user_info(access_token.clone(), None) else {
        return Ok(Claims::new());
    };
    let answer: UserInfoClaims<OtherClaims, CoreGenderClaim> = request
        .request_async(http)
        .await
        .map_err(|error| anyhow!(error).context("the provider's userinfo did not answer"))?;
    Ok(serde_json::from_value(serde_json::to_value(answer)?)?)
}
