//! Connects an MCP server in an admin's browser: registration, then the code flow with PKCE.

use anyhow::{Context, bail, ensure};
use arrestor_net::is_loopback;
use arrestor_rules::text::{excerpt, visible};
use axum::http::Request;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use oauth2::basic::BasicClient;
use oauth2::{ClientId, CsrfToken, PkceCodeChallenge, RedirectUrl, Scope};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::discovery::{AuthorizationServer, discover};
use super::token_endpoint::{Client, TokenGrant};
use super::{OAuthHttp, Tokens};
use crate::store::upstream_auth::{Connectable, UpstreamId, without_query};

/// Many servers give a refresh token only for this scope.
const OFFLINE_ACCESS: &str = "offline_access";
/// The ways of showing a client's identity that Flightdeck knows, the best first.
const AUTH_METHODS: [&str; 3] = ["client_secret_basic", "client_secret_post", "none"];

/// An authorization that has begun. It is stored sealed, until the browser comes back.
#[derive(Serialize, Deserialize)]
pub struct ConnectAttempt {
    pub upstream: UpstreamId,
    /// Who began it. Nobody else may end it.
    pub actor: String,
    pub issuer: String,
    /// Whether the authorization server names itself in its callbacks, as RFC 9207 has it.
    expects_issuer: bool,
    upstream_url: String,
    client: Client,
    verifier: String,
    redirect_url: RedirectUrl,
}

pub struct Begun {
    /// Where the admin's browser goes.
    pub authorization_url: String,
    /// What the browser brings back to name the attempt.
    pub state: String,
    pub attempt: ConnectAttempt,
}

/// The query with which the browser comes back.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Callback {
    pub state: String,
    code: Option<String>,
    iss: Option<String>,
    error: Option<String>,
    error_description: Option<String>,
}

pub async fn begin_authorization(
    http: &OAuthHttp,
    upstream: UpstreamId,
    stored: Connectable,
    actor: &str,
) -> anyhow::Result<Begun> {
    let discovered = discover(http, &stored.url).await?;
    let server = &discovered.server;
    if let Some(first_issuer) = &stored.issuer
        && stored.auth.client_secret.is_some()
    {
        ensure!(
            *first_issuer == server.issuer,
            "it now names the issuer {}, but its `client-secret` is of {first_issuer}, so give a new one",
            excerpt(&server.issuer)
        );
    }
    let redirect_url = RedirectUrl::new(format!("{}/oauth/callback", http.shared.public_url))?;

    let mut scopes = stored.auth.scopes;
    if scopes.is_empty() {
        scopes = discovered.scopes;
    }
    let mut offered = server.scopes_supported.iter().flatten();
    let has_offline_access = offered.any(|scope| scope == OFFLINE_ACCESS);
    if has_offline_access && !scopes.iter().any(|scope| scope == OFFLINE_ACCESS) {
        scopes.push(OFFLINE_ACCESS.into());
    }

    let mut client = match stored.auth.client_id {
        None => register(http, server, &redirect_url, &scopes).await?,
        Some(id) => Client {
            token_url: server.token_endpoint.clone(),
            id,
            secret: stored.auth.client_secret,
            posts_secret: false,
            resource: None,
        },
    };
    client.resource = Some(discovered.resource.clone());

    let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
    let library_client = BasicClient::new(ClientId::new(client.id.clone()))
        .set_auth_uri(server.authorization_endpoint.clone())
        .set_redirect_uri(redirect_url.clone());
    let mut request = library_client
        .authorize_url(CsrfToken::new_random)
        .add_scopes(scopes.into_iter().map(Scope::new))
        .set_pkce_challenge(challenge)
        .add_extra_param("resource", &discovered.resource);
    if has_offline_access {
        // OpenID Connect ignores that scope without this.
        request = request.add_extra_param("prompt", "consent");
    }
    let (url, state) = request.url();

    Ok(Begun {
        authorization_url: url.into(),
        state: state.into_secret(),
        attempt: ConnectAttempt {
            upstream,
            actor: actor.into(),
            issuer: server.issuer.clone(),
            expects_issuer: server.authorization_response_iss_parameter_supported == Some(true),
            upstream_url: without_query(&stored.url).into(),
            client,
            verifier: verifier.into_secret(),
            redirect_url,
        },
    })
}

/// Registers Flightdeck as a new client, by RFC 7591. It does so at each connection, since a server
/// may have forgotten the last.
async fn register(
    http: &OAuthHttp,
    server: &AuthorizationServer,
    redirect_url: &RedirectUrl,
    scopes: &[String],
) -> anyhow::Result<Client> {
    let Some(endpoint) = &server.registration_endpoint else {
        bail!(
            "its authorization server offers no registration, so register a client there with the \
             redirect URI {}, and give its `client-id` in `auth`",
            redirect_url.as_str()
        );
    };
    let offered = server.token_endpoint_auth_methods_supported.clone();
    let is_offered = |method: &&str| offered.iter().flatten().any(|it| it == method);
    let method = AUTH_METHODS.into_iter().find(is_offered);
    let is_local = redirect_url.url().host_str().is_some_and(is_loopback);
    let mut metadata = json!({
        "client_name": "Arrestor",
        "application_type": if is_local { "native" } else { "web" },
        "redirect_uris": [redirect_url],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": method.unwrap_or(AUTH_METHODS[0]),
    });
    if !scopes.is_empty() {
        metadata["scope"] = scopes.join(" ").into();
    }

    let request = Request::post(endpoint)
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "application/json")
        .body(metadata.to_string().into())?;
    let response = http
        .send(request)
        .await
        .context("registration has failed")?;
    let answer: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    let text = |member: &str| answer[member].as_str().filter(|text| !text.is_empty());
    let is_registered = response.status().is_success();
    let Some(id) = text("client_id").filter(|_| is_registered) else {
        let why = text("error_description").or(text("error"));
        let why = excerpt(&visible(why.unwrap_or("it gave no reason")));
        bail!(
            "registration was refused with HTTP {}: {why}",
            response.status()
        );
    };

    // The server may have chosen another method than the one that was asked for.
    let method = text("token_endpoint_auth_method").or(method);
    let mut secret = text("client_secret");
    if method == Some("none") {
        secret = None;
    }
    Ok(Client {
        token_url: server.token_endpoint.clone(),
        id: id.into(),
        secret: secret.map(Into::into),
        posts_secret: method == Some("client_secret_post"),
        resource: None,
    })
}

impl ConnectAttempt {
    /// Exchanges the callback's code for tokens.
    pub async fn finish(&self, http: &OAuthHttp, callback: &Callback) -> anyhow::Result<Tokens> {
        // Nothing else of a callback is used or shown, unless it comes from the right server.
        let is_from_issuer = match &callback.iss {
            Some(issuer) => *issuer == self.issuer,
            None => !self.expects_issuer,
        };
        ensure!(
            is_from_issuer,
            "the answer's `iss` does not name the issuer {}",
            self.issuer
        );
        let Some(code) = &callback.code else {
            let words = [&callback.error, &callback.error_description];
            let words = Vec::from_iter(words.into_iter().flatten().map(String::as_str));
            bail!(
                "the authorization server gave no code: {}",
                excerpt(&visible(&words.join(", ")))
            );
        };

        let grant = TokenGrant::Code {
            code,
            verifier: &self.verifier,
            redirect_url: &self.redirect_url,
        };
        let client = self.client.clone();
        Ok(client.request(http, &self.upstream_url, grant).await?)
    }
}
