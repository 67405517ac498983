//! Finds the authorization server of an MCP server, as MCP's specification lays down.

use anyhow::{Context, bail, ensure};
use arrestor_net::is_loopback;
use arrestor_rules::text::excerpt;
use arrestor_rules::upstream::upstream_uri;
use axum::http::header::{ACCEPT, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, Request};
use oauth2::{AuthUrl, TokenUrl};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::OAuthHttp;
use crate::store::upstream_auth::without_query;

/// A request that does nothing, to which a protected server answers with its challenge.
const PING: &str = r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#;

pub struct Discovered {
    /// The MCP server, as its tokens name it.
    pub resource: String,
    /// The scopes that the MCP server asks for.
    pub scopes: Vec<String>,
    pub server: AuthorizationServer,
}

/// The metadata of RFC 8414.
#[derive(Deserialize)]
pub struct AuthorizationServer {
    pub issuer: String,
    pub authorization_endpoint: AuthUrl,
    pub token_endpoint: TokenUrl,
    pub registration_endpoint: Option<String>,
    pub scopes_supported: Option<Vec<String>>,
    pub token_endpoint_auth_methods_supported: Option<Vec<String>>,
    pub authorization_response_iss_parameter_supported: Option<bool>,
    code_challenge_methods_supported: Option<Vec<String>>,
}

/// The metadata of RFC 9728.
#[derive(Deserialize)]
struct ProtectedResource {
    resource: String,
    authorization_servers: Vec<String>,
    scopes_supported: Option<Vec<String>>,
}

/// One search, for the MCP server at `url`.
struct Discovery<'a> {
    http: &'a OAuthHttp,
    url: Url,
}

pub async fn discover(http: &OAuthHttp, server_url: &str) -> anyhow::Result<Discovered> {
    let discovery = Discovery {
        http,
        url: without_query(server_url).parse()?,
    };
    let ping = Request::post(upstream_uri(server_url).map_err(anyhow::Error::msg)?)
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "application/json, text/event-stream")
        .body(PING.into())?;
    let answer = http
        .begin(ping)
        .await
        .context("the server is unreachable")?;
    let metadata_url = challenge_parameter(answer.headers(), "resource_metadata");
    let asked_scopes = challenge_parameter(answer.headers(), "scope");
    drop(answer);

    let protected = discovery.protected_resource(metadata_url).await?;
    let issuer = protected.authorization_servers.first();
    let issuer = issuer.context("its metadata names no authorization server")?;
    Ok(Discovered {
        server: discovery.authorization_server(issuer).await?,
        scopes: match asked_scopes {
            Some(scopes) => scopes.split_whitespace().map(Into::into).collect(),
            None => protected.scopes_supported.unwrap_or_default(),
        },
        resource: protected.resource,
    })
}

/// Reads a parameter of the Bearer challenge among these headers.
fn challenge_parameter(headers: &HeaderMap, name: &str) -> Option<String> {
    let lines = headers.get_all(WWW_AUTHENTICATE).iter();
    lines
        .filter_map(|line| http_auth::parse_challenges(line.to_str().ok()?).ok())
        .flatten()
        .filter(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        .flat_map(|challenge| challenge.params)
        .find(|(key, _)| key.eq_ignore_ascii_case(name))
        .map(|(_, value)| value.to_unescaped())
}

/// Splits a URL into its origin, and its path without a last slash.
fn origin_and_path(url: &Url) -> (String, &str) {
    let origin = url.origin().ascii_serialization();
    (origin, url.path().trim_end_matches('/'))
}

impl Discovery<'_> {
    async fn protected_resource(&self, named: Option<String>) -> anyhow::Result<ProtectedResource> {
        let (origin, path) = origin_and_path(&self.url);
        let mut places = Vec::from_iter(named);
        places.push(format!(
            "{origin}/.well-known/oauth-protected-resource{path}"
        ));
        places.push(format!("{origin}/.well-known/oauth-protected-resource"));
        let Some(found): Option<ProtectedResource> = self.first_document(places).await? else {
            // Under MCP's revision of March 2025, a server is its own authorization server.
            return Ok(ProtectedResource {
                resource: self.url.to_string(),
                authorization_servers: vec![origin],
                scopes_supported: None,
            });
        };

        // Otherwise a server could have Flightdeck fetch it a token that is meant for another.
        let is_about_this_server = found.resource.parse().is_ok_and(|resource: Url| {
            let (its_origin, its_path) = origin_and_path(&resource);
            its_origin == origin && format!("{path}/").starts_with(&format!("{its_path}/"))
        });
        ensure!(
            is_about_this_server,
            "its metadata is for another resource, {}",
            excerpt(&found.resource)
        );
        Ok(found)
    }

    async fn authorization_server(&self, issuer: &str) -> anyhow::Result<AuthorizationServer> {
        let issuer_url = self.check_url(issuer)?;
        let (origin, path) = origin_and_path(&issuer_url);
        let places = vec![
            format!("{origin}/.well-known/oauth-authorization-server{path}"),
            format!("{origin}/.well-known/openid-configuration{path}"),
            format!("{origin}{path}/.well-known/openid-configuration"),
        ];
        let found = self.first_document(places).await?;
        let server: AuthorizationServer =
            found.with_context(|| format!("{} publishes no OAuth metadata", excerpt(issuer)))?;

        ensure!(
            server.issuer.trim_end_matches('/') == issuer.trim_end_matches('/'),
            "the metadata of {} is for another issuer, {}",
            excerpt(issuer),
            excerpt(&server.issuer)
        );
        let mut methods = server.code_challenge_methods_supported.iter().flatten();
        ensure!(
            methods.any(|method| method == "S256"),
            "its authorization server does not offer PKCE with S256"
        );
        self.check_url(&server.authorization_endpoint)?;
        self.check_url(&server.token_endpoint)?;
        if let Some(url) = &server.registration_endpoint {
            self.check_url(url)?;
        }
        Ok(server)
    }

    /// Returns the first document that one of these places has.
    async fn first_document<T: DeserializeOwned>(
        &self,
        mut places: Vec<String>,
    ) -> anyhow::Result<Option<T>> {
        places.dedup();
        for place in places {
            let url = self.check_url(&place)?;
            let request = Request::get(url.as_str())
                .header(ACCEPT, "application/json")
                .body(Vec::new())?;
            let answer = self.http.send(request).await;
            let answer = answer.with_context(|| format!("{} is unreachable", excerpt(&place)))?;
            if answer.status().is_server_error() {
                bail!("{} answered HTTP {}", excerpt(&place), answer.status());
            }
            // Many sites answer every path with a page.
            if answer.status().is_success()
                && let Ok(document) = serde_json::from_slice(answer.body())
            {
                return Ok(Some(document));
            }
        }
        Ok(None)
    }

    /// Checks a URL that a server has named. Plain HTTP is only for the origin that the admin has
    /// typed, and for servers that are all on loopback.
    fn check_url(&self, text: &str) -> anyhow::Result<Url> {
        let shown = excerpt(text);
        upstream_uri(text).map_err(|why| anyhow::anyhow!("it names {shown}, but {why}"))?;
        let url: Url = text.parse()?;
        let is_local = |url: &Url| url.host_str().is_some_and(is_loopback);
        ensure!(
            url.scheme() == "https"
                || url.origin() == self.url.origin()
                || (is_local(&url) && is_local(&self.url)),
            "it names {shown}, which is not https"
        );
        Ok(url)
    }
}
