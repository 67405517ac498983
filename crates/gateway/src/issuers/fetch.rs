//! Fetches what an issuer publishes: its discovery document, and then its keys.

use std::time::Duration;

use anyhow::{Context, Error, anyhow, bail, ensure};
use arrestor_net::outbound::Egress;
use arrestor_rules::issuer::{is_same, secure_uri};
use arrestor_rules::text::excerpt;
use bytes::Bytes;
use http::header::{ACCEPT, USER_AGENT};
use http::{Request, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::timeout;

use super::Issuer;

/// The limit for both requests together. A token with an unknown key waits for them.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

#[expect(
    clippy::disallowed_types,
    reason = "it fetches public documents, and sends nothing of a caller's"
)]
type Outbound = arrestor_net::outbound::Outbound;

/// What an issuer has published.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Published {
    /// Its keys, as JWKs.
    pub keys: Vec<Value>,
    /// Whether it is known to have no page at which people sign in, as Kubernetes has none.
    pub lacks_sign_in: bool,
}

/// As much of a discovery document as is needed. Issuers for machines publish little more.
#[derive(Deserialize)]
struct Discovery {
    issuer: String,
    jwks_uri: String,
    authorization_endpoint: Option<String>,
}

#[derive(Deserialize)]
struct KeyList {
    keys: Vec<Value>,
}

pub struct Fetcher(Outbound);

impl Fetcher {
    pub fn new(egress: &Egress) -> Self {
        Self(Outbound::new(egress.clone()))
    }

    pub async fn fetch(&self, issuer: &Issuer) -> anyhow::Result<Published> {
        let fetching = async {
            let (url, lacks_sign_in) = match &issuer.spec.jwks_url {
                Some(url) => (url.clone(), false),
                None => {
                    let discovery = self.discover(issuer).await?;
                    (
                        discovery.jwks_uri,
                        discovery.authorization_endpoint.is_none(),
                    )
                }
            };
            let list: Option<KeyList> = self.get(issuer, &url).await?;
            let KeyList { keys } =
                list.with_context(|| format!("{} was not found", excerpt(&url)))?;
            Ok(Published {
                keys,
                lacks_sign_in,
            })
        };
        let too_slow = |_| anyhow!("it gave no answer within {TIMEOUT:?}");
        timeout(TIMEOUT, fetching).await.map_err(too_slow)?
    }

    /// Reads the document of OpenID Connect or, if there is none, that of OAuth (RFC 8414).
    async fn discover(&self, issuer: &Issuer) -> anyhow::Result<Discovery> {
        let url = issuer.spec.issuer.trim_end_matches('/');
        let uri: Uri = url.parse()?;
        let path = uri.path().trim_end_matches('/');
        let origin = url.strip_suffix(path).unwrap_or(url);

        for document_url in [
            format!("{url}/.well-known/openid-configuration"),
            format!("{origin}/.well-known/oauth-authorization-server{path}"),
        ] {
            let Some(discovery) = self.get::<Discovery>(issuer, &document_url).await? else {
                continue;
            };
            ensure!(
                is_same(&discovery.issuer, url),
                "its discovery document is that of the issuer {:?}",
                excerpt(&discovery.issuer)
            );
            return Ok(discovery);
        }
        bail!("it has no discovery document; check `issuer`, or give `jwks-url`")
    }

    /// Reads a JSON document. Returns `None` if there is none at this URL.
    async fn get<T: DeserializeOwned>(
        &self,
        issuer: &Issuer,
        url: &str,
    ) -> anyhow::Result<Option<T>> {
        let read = async {
            let request = Request::get(secure_uri(url).map_err(Error::msg)?)
                .header(ACCEPT, "application/json, application/jwk-set+json")
                .header(USER_AGENT, "arrestor")
                .body(Bytes::new())?;
            // No connection is kept, since the next fetch may run on another worker.
            let sending = self
                .0
                .send_with_idle_timeout(request, &issuer.reach, Duration::ZERO);
            let response = sending.await?;
            match response.status() {
                StatusCode::OK => {}
                StatusCode::NOT_FOUND => return Ok(None),
                other => bail!("it answered HTTP {other}"),
            }
            let body = Limited::new(response.into_body(), MAX_DOCUMENT_BYTES)
                .collect()
                .await;
            let body = body.map_err(Error::from_boxed)?.to_bytes();
            Ok(Some(
                serde_json::from_slice(&body).context("its answer is not the document")?,
            ))
        };
        read.await.with_context(|| excerpt(url))
    }
}
