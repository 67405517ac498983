//! Keeps web pages of other sites away from a server, also when they rebind a DNS name to it.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use arrestor_rules::text::excerpt;
use http::header::{HOST, ORIGIN};
use http::{HeaderMap, HeaderValue, Uri};

use crate::is_loopback;

/// The address under which users reach a server, without a slash at its end.
#[derive(Clone, Debug)]
pub struct PublicUrl {
    text: String,
    host: String,
}

impl FromStr for PublicUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a URL such as https://arrestor.example.com";

        let text = text.trim().trim_end_matches('/');
        let uri = text.parse::<Uri>().map_err(|_| EXPECTED)?;
        let is_http = matches!(uri.scheme_str(), Some("http" | "https"));
        if !is_http || text.contains(['?', '#', '@']) {
            return Err(EXPECTED);
        }
        let host = uri.host().ok_or(EXPECTED)?;
        Ok(Self {
            text: text.into(),
            host: host.to_lowercase(),
        })
    }
}

impl From<SocketAddr> for PublicUrl {
    fn from(listener: SocketAddr) -> Self {
        Self {
            text: format!("http://{listener}"),
            host: listener.ip().to_string(),
        }
    }
}

impl fmt::Display for PublicUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The names under which a server accepts requests.
pub struct Site {
    url: PublicUrl,
    has_public_url: bool,
    /// Whether the `Host` header is checked, which it is only on loopback. Elsewhere a server goes
    /// by many names, and callers can reach it without rebinding.
    checks_host: bool,
}

impl Site {
    pub fn new(listener: SocketAddr, public_url: Option<PublicUrl>) -> Self {
        Self {
            has_public_url: public_url.is_some(),
            url: public_url.unwrap_or_else(|| listener.into()),
            checks_host: listener.ip().is_loopback(),
        }
    }

    /// Returns the public URL or, without one, the address under which this request came.
    pub fn url_for(&self, headers: &HeaderMap) -> String {
        if self.has_public_url {
            return self.url.to_string();
        }
        let Some(host) = headers.get(HOST).and_then(|host| host.to_str().ok()) else {
            return self.url.to_string();
        };
        let is_secure = headers
            .get("x-forwarded-proto")
            .is_some_and(|scheme| scheme == "https");
        let scheme = if is_secure { "https" } else { "http" };
        format!("{scheme}://{host}")
    }

    /// Refuses a request whose `Host` or `Origin` names another site.
    pub fn check(&self, headers: &HeaderMap) -> Result<(), String> {
        if self.checks_host
            && let Some(host) = headers.get(HOST)
        {
            self.check_header("Host", host)?;
        }
        if let Some(origin) = headers.get(ORIGIN) {
            self.check_header("Origin", origin)?;
        }
        Ok(())
    }

    fn check_header(&self, header: &str, value: &HeaderValue) -> Result<(), String> {
        if self.is_own(value) {
            return Ok(());
        }
        let value = excerpt(&String::from_utf8_lossy(value.as_bytes()));
        Err(format!(
            "The {header} `{value}` is neither loopback nor this server's --public-url"
        ))
    }

    fn is_own(&self, host_or_origin: &HeaderValue) -> bool {
        let Ok(uri) = Uri::try_from(host_or_origin.as_bytes()) else {
            return false;
        };
        uri.host()
            .is_some_and(|host| is_loopback(host) || host.eq_ignore_ascii_case(&self.url.host))
    }
}
