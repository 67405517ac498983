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
        let text = text.trim().trim_end_matches('/');
        let uri = text
            .parse::<Uri>()
            .ok()
            .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let host = uri
            .filter(|_| !text.contains(['?', '#', '@']))
            .and_then(|uri| Some(uri.host()?.to_lowercase()));
        Ok(Self {
            text: text.into(),
            host: host.ok_or("expected a URL such as https://arrestor.example.com")?,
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

pub struct Site {
    url: PublicUrl,
    is_named: bool,
    /// Off loopback a server goes by many names, and callers can reach it without rebinding.
    checks_host: bool,
}

impl Site {
    pub fn new(listener: SocketAddr, public_url: Option<PublicUrl>) -> Self {
        Self {
            is_named: public_url.is_some(),
            url: public_url.unwrap_or_else(|| listener.into()),
            checks_host: listener.ip().is_loopback(),
        }
    }

    /// The public URL or, without one, the address under which this request came.
    pub fn url_for(&self, headers: &HeaderMap) -> String {
        let is_secure = headers
            .get("x-forwarded-proto")
            .is_some_and(|scheme| scheme == "https");
        let host = headers
            .get(HOST)
            .and_then(|host| host.to_str().ok())
            .filter(|_| !self.is_named);
        host.map_or_else(
            || self.url.to_string(),
            |host| format!("{}://{host}", if is_secure { "https" } else { "http" }),
        )
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), String> {
        let host = headers
            .get(HOST)
            .filter(|_| self.checks_host)
            .map(|host| ("Host", host));
        let mut named = host
            .into_iter()
            .chain(headers.get(ORIGIN).map(|origin| ("Origin", origin)));
        named
            .find(|(_, value)| !self.is_own(value))
            .map_or(Ok(()), |(header, value)| {
                let value = excerpt(&String::from_utf8_lossy(value.as_bytes()));
                Err(format!(
                    "The {header} `{value}` is neither loopback nor this server's --public-url"
                ))
            })
    }

    fn is_own(&self, host_or_origin: &HeaderValue) -> bool {
        let is_own = |host: &str| is_loopback(host) || host.eq_ignore_ascii_case(&self.url.host);
        Uri::try_from(host_or_origin.as_bytes()).is_ok_and(|uri| uri.host().is_some_and(is_own))
    }
}
