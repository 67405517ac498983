//! Asks an authorization server's token endpoint for tokens.

use std::io;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use arrestor_rules::settings::number;
use arrestor_rules::text::{excerpt, visible};
use arrestor_rules::upstream_auth::AuthSpec;
use oauth2::basic::{
    BasicErrorResponse, BasicErrorResponseType, BasicRevocationErrorResponse,
    BasicTokenIntrospectionResponse, BasicTokenType,
};
use oauth2::{
    AccessToken, AuthType, AuthorizationCode, ClientId, ClientSecret, HttpRequest,
    PkceCodeVerifier, RedirectUrl, RefreshToken, RequestTokenError, Scope, StandardRevocableToken,
    TokenResponse, TokenUrl,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::OAuthHttp;

/// How long a token is taken to last if its server does not say.
const ASSUMED_LIFETIME: Duration = Duration::from_hours(1);
/// Each renewal reconfigures the gateways, so none follows another at once.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

/// Flightdeck as one authorization server knows it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Client {
    pub token_url: TokenUrl,
    pub id: String,
    pub secret: Option<String>,
    /// Whether the secret goes in the body, rather than in a Basic header.
    pub posts_secret: bool,
    /// What its tokens are for, as RFC 8707 names that.
    pub resource: Option<String>,
}

/// What a client shows to get tokens.
pub enum TokenGrant<'a> {
    ClientCredentials(&'a AuthSpec),
    Code {
        code: &'a str,
        verifier: &'a str,
        redirect_url: &'a RedirectUrl,
    },
    Refresh(&'a str),
}

/// An upstream's tokens, with all that renewing them takes. They are stored sealed.
#[derive(Serialize, Deserialize)]
pub struct Tokens {
    /// The upstream's URL without its query. They are sent nowhere else.
    pub upstream_url: String,
    pub client: Client,
    pub access_token: String,
    pub refresh_token: Option<String>,
    pub lifetime: Option<Duration>,
    /// Whether more can be had without a person.
    is_renewable: bool,
}

impl Tokens {
    /// Half of a token's life is left for retries, and for an outage of Flightdeck. One that cannot
    /// be renewed comes up when it has expired, so that someone is told.
    pub fn renew_after(&self) -> Option<Duration> {
        if !self.is_renewable {
            return self.lifetime;
        }
        Some(SHORTEST_PAUSE.max(self.lifetime.unwrap_or(ASSUMED_LIFETIME) / 2))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The same request would be refused again.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Passing(String),
}

impl Failure {
    /// Adds what came of sending the secret in the other place, if that says something else.
    fn followed_by(mut self, other: &Self) -> Self {
        let (Self::Refused(message) | Self::Passing(message)) = &mut self;
        if *message != other.to_string() {
            *message += &format!("; with the secret sent the other way, {other}");
        }
        self
    }
}

/// A token endpoint's answer. The library's own type refuses `expires_in` as a text, which Azure's
/// older endpoint and others send.
#[derive(Debug, Serialize, Deserialize)]
struct Answer {
    access_token: AccessToken,
    refresh_token: Option<RefreshToken>,
    expires_in: Option<Value>,
}

impl TokenResponse for Answer {
    type TokenType = BasicTokenType;

    fn access_token(&self) -> &AccessToken {
        &self.access_token
    }

    fn token_type(&self) -> &BasicTokenType {
        &BasicTokenType::Bearer
    }

    fn expires_in(&self) -> Option<Duration> {
        let seconds = number(&mut self.expires_in.clone()?, 1..=u32::MAX).ok()?;
        Some(Duration::from_secs(seconds.into()))
    }

    fn refresh_token(&self) -> Option<&RefreshToken> {
        self.refresh_token.as_ref()
    }

    fn scopes(&self) -> Option<&Vec<Scope>> {
        None
    }
}

type LibraryClient = oauth2::Client<
    BasicErrorResponse,
    Answer,
    BasicTokenIntrospectionResponse,
    StandardRevocableToken,
    BasicRevocationErrorResponse,
>;

/// A request that has brought no tokens.
struct Rejection {
    /// It is 0 if there was no answer.
    status: u16,
    error: RequestTokenError<io::Error, BasicErrorResponse>,
}

impl Rejection {
    /// Whether the server may only want the client's secret in the other place.
    fn may_be_about_the_method(&self) -> bool {
        let is_about_the_client = match &self.error {
            RequestTokenError::ServerResponse(answer) => matches!(
                answer.error(),
                BasicErrorResponseType::InvalidClient
                    | BasicErrorResponseType::UnauthorizedClient
                    | BasicErrorResponseType::InvalidRequest
            ),
            _ => true,
        };
        self.status == 401 || (self.status == 400 && is_about_the_client)
    }

    /// Explains it without any of the `secrets`, which a server may repeat.
    fn explain(self, secrets: &[&str]) -> Failure {
        let status = self.status;
        let answer = match self.error {
            RequestTokenError::ServerResponse(answer) => answer,
            RequestTokenError::Request(why) => {
                return Failure::Passing(format!("the token endpoint is unreachable: {why}"));
            }
            RequestTokenError::Parse(..) | RequestTokenError::Other(_) => {
                return Failure::Passing(format!(
                    "the token endpoint answered HTTP {status} without a token"
                ));
            }
        };

        let mut words = answer.to_string();
        for secret in secrets {
            words = words.replace(secret, "***");
        }
        let message = format!("the token endpoint answered {}", excerpt(&visible(&words)));
        let is_passing =
            ["server_error", "temporarily_unavailable"].contains(&answer.error().as_ref());
        if matches!(status, 400..=403) && !is_passing {
            Failure::Refused(message)
        } else {
            Failure::Passing(message)
        }
    }
}

impl Client {
    /// Asks for tokens. No metadata says where a server wants this client's secret, so if one place
    /// is refused the other is tried, and remembered.
    pub async fn request(
        mut self,
        http: &OAuthHttp,
        upstream_url: &str,
        grant: TokenGrant<'_>,
    ) -> Result<Tokens, Failure> {
        let mut outcome = self.send(http, &grant).await;
        let mut first_rejection = None;
        if self.secret.is_some()
            && outcome
                .as_ref()
                .is_err_and(Rejection::may_be_about_the_method)
        {
            self.posts_secret = !self.posts_secret;
            first_rejection = outcome.err();
            outcome = self.send(http, &grant).await;
        }

        let shown_token = match grant {
            TokenGrant::Refresh(token) => Some(token),
            TokenGrant::ClientCredentials(_) | TokenGrant::Code { .. } => None,
        };
        let secrets = Vec::from_iter(self.secret.as_deref().into_iter().chain(shown_token));
        let answer = outcome.map_err(|last| match first_rejection {
            // Either answer may only say that the secret was in the wrong place.
            Some(first) if last.may_be_about_the_method() => {
                first.explain(&secrets).followed_by(&last.explain(&secrets))
            }
            _ => last.explain(&secrets),
        })?;
        let access_token = answer.access_token.secret().clone();
        if access_token.is_empty() || !access_token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Failure::Refused(
                "the token endpoint gave a token that no header can carry".into(),
            ));
        }

        // A server that does not rotate its refresh tokens sends no new one.
        let new_token = answer.refresh_token().map(|token| token.secret().as_str());
        let refresh_token = new_token.filter(|token| !token.is_empty()).or(shown_token);
        Ok(Tokens {
            upstream_url: upstream_url.into(),
            is_renewable: refresh_token.is_some()
                || matches!(grant, TokenGrant::ClientCredentials(_)),
            refresh_token: refresh_token.map(Into::into),
            lifetime: answer.expires_in(),
            access_token,
            client: self,
        })
    }

    async fn send(&self, http: &OAuthHttp, grant: &TokenGrant<'_>) -> Result<Answer, Rejection> {
        let mut client = LibraryClient::new(ClientId::new(self.id.clone()))
            .set_token_uri(self.token_url.clone());
        if let Some(secret) = &self.secret {
            client = client.set_client_secret(ClientSecret::new(secret.clone()));
        }
        if self.posts_secret {
            client = client.set_auth_type(AuthType::RequestBody);
        }

        // The library does not tell the status, which says whether a failure will pass.
        let status = &AtomicU16::new(0);
        let http = &StatusKeeper { http, status };
        // The library has a type of request for each grant, and they share no trait.
        macro_rules! send {
            ($request:expr) => {
                match &self.resource {
                    Some(resource) => $request.add_extra_param("resource", resource),
                    None => $request,
                }
                .request_async(http)
                .await
            };
        }
        let answer = match *grant {
            TokenGrant::ClientCredentials(auth) => {
                let scopes = auth.scopes.iter().cloned().map(Scope::new);
                let mut request = client.exchange_client_credentials().add_scopes(scopes);
                if let Some(audience) = &auth.audience {
                    request = request.add_extra_param("audience", audience);
                }
                send!(request)
            }
            TokenGrant::Code {
                code,
                verifier,
                redirect_url,
            } => {
                let request = client
                    .exchange_code(AuthorizationCode::new(code.into()))
                    .set_pkce_verifier(PkceCodeVerifier::new(verifier.into()))
                    .set_redirect_uri(std::borrow::Cow::Borrowed(redirect_url));
                send!(request)
            }
            TokenGrant::Refresh(token) => {
                let token = RefreshToken::new(token.into());
                let request = client.exchange_refresh_token(&token);
                send!(request)
            }
        };
        answer.map_err(|error| Rejection {
            status: status.load(Ordering::Relaxed),
            error,
        })
    }
}

/// Sends a request, and keeps its answer's status.
struct StatusKeeper<'a> {
    http: &'a OAuthHttp,
    status: &'a AtomicU16,
}

impl<'c> oauth2::AsyncHttpClient<'c> for StatusKeeper<'_> {
    type Error = io::Error;
    type Future = <OAuthHttp as oauth2::AsyncHttpClient<'c>>::Future;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        Box::pin(async move {
            let response = self.http.send(request).await?;
            self.status
                .store(response.status().as_u16(), Ordering::Relaxed);
            Ok(response)
        })
    }
}
