//! Which requests go through a proxy, as `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` say.

use anyhow::{Context, ensure};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Response, StatusCode, Uri};
use hyper_util::client::proxy::matcher::Matcher;

use super::SendError;
use crate::is_loopback;

/// One proxy, which speaks HTTP or HTTPS.
#[derive(Clone, PartialEq)]
pub struct Proxy {
    /// Its scheme, host and port, without the password.
    pub uri: Uri,
    /// The value for `Proxy-Authorization`.
    pub authorization: Option<HeaderValue>,
}

/// The default has no proxy.
#[derive(Default)]
pub struct Proxies {
    for_http: Option<Proxy>,
    for_https: Option<Proxy>,
    exceptions: Vec<Exception>,
}

/// One entry of `NO_PROXY`.
struct Exception {
    entry: String,
    /// It intercepts every host but those of the entry.
    other_hosts: Matcher,
    /// `None` stands for every port.
    port: Option<u16>,
}

impl Proxies {
    pub fn from_environment() -> anyhow::Result<Self> {
        Self::read(|name| std::env::var(name).ok())
    }

    fn read(environment: impl Fn(&str) -> Option<String>) -> anyhow::Result<Self> {
        // Returns the spelling that is set, and its value. An empty variable counts as unset.
        let variable = |upper_case: &str| {
            let spellings = [upper_case.to_owned(), upper_case.to_lowercase()];
            spellings.into_iter().find_map(|name| {
                let value = environment(&name)?.trim().to_owned();
                (!value.is_empty()).then_some((name, value))
            })
        };
        let proxy = |upper_case| match variable(upper_case) {
            Some((name, url)) => Proxy::parse(&url)
                .map(Some)
                .with_context(|| format!("cannot use the proxy in {name}")),
            None => Ok(None),
        };

        let (_, no_proxy) = variable("NO_PROXY").unwrap_or_default();
        let entries = no_proxy.split(',').flat_map(str::split_whitespace);
        Ok(Self {
            for_http: proxy("HTTP_PROXY")?,
            for_https: proxy("HTTPS_PROXY")?,
            exceptions: entries.map(Exception::parse).collect(),
        })
    }

    /// Returns the proxy that a request to `target` goes through, if any.
    pub fn for_target(&self, target: &Uri) -> Option<&Proxy> {
        let is_https = target.scheme() == Some(&Scheme::HTTPS);
        let (proxy, default_port) = if is_https {
            (self.for_https.as_ref()?, 443)
        } else {
            (self.for_http.as_ref()?, 80)
        };
        let host = target.host()?;
        let port = target.port_u16().unwrap_or(default_port);
        let is_local = is_loopback(host) || host.ends_with(".localhost");
        if is_local || self.exceptions.iter().any(|it| it.covers(target, port)) {
            return None;
        }
        Some(proxy)
    }

    /// Says in the log which proxies are used, if any are.
    pub fn log(&self) {
        if self.for_http.is_none() && self.for_https.is_none() {
            return;
        }
        let shown = |proxy: &Option<Proxy>| match proxy {
            Some(proxy) => proxy.uri.to_string(),
            None => "none".into(),
        };
        let entries = Vec::from_iter(self.exceptions.iter().map(|it| it.entry.as_str()));
        tracing::info!(
            for_http = shown(&self.for_http),
            for_https = shown(&self.for_https),
            except = entries.join(","),
            "outbound requests go through a proxy"
        );
    }
}

impl Proxy {
    /// Says what went wrong with a plain request, if the response is this proxy's own.
    ///
    /// A 407 is certain to be, and Squid marks its other pages. Those must reach no caller, since
    /// they may repeat the request's headers.
    pub(super) fn failure_in<B>(&self, response: &Response<B>) -> Option<SendError> {
        let not_sent = |why| SendError::NotSent(format!("the proxy {} {why}", self.uri));
        if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return Some(not_sent("wants another user or password"));
        }
        let mark = response.headers().get("x-squid-error")?.to_str().ok()?;
        Some(match mark.split(' ').next()? {
            "ERR_ACCESS_DENIED" => not_sent("denies the request"),
            "ERR_DNS_FAIL" => not_sent("cannot resolve its name"),
            "ERR_CONNECT_FAIL" => not_sent("cannot connect to it"),
            other => SendError::MayHaveBeenSent(format!("the proxy {} answered {other}", self.uri)),
        })
    }

    /// No error repeats the URL, since it may hold a password.
    fn parse(url: &str) -> anyhow::Result<Self> {
        const FORM: &str = "it must be http://HOST:PORT or https://HOST:PORT, \
            with any USER:PASSWORD@ percent-encoded";

        let matcher = Matcher::builder().http(url).build();
        let any_target = Uri::from_static("http://example.com");
        let parsed = matcher.intercept(&any_target).context(FORM)?;
        let uri = parsed.uri().clone();
        ensure!(matches!(uri.scheme_str(), Some("http" | "https")), FORM);

        // A raw `/`, `#` or `@` in a password would make a part of it pass for the address.
        let address = uri.authority().context(FORM)?;
        let has_only_host_and_port = address.port_u16().is_some() || address == address.host();
        let after_password = url.split_once('@').map(|(_, rest)| rest);
        let follows_password = after_password
            .is_none_or(|rest| rest.starts_with(address.as_str()) && !rest.contains('@'));
        ensure!(
            has_only_host_and_port && follows_password && !address.host().is_empty(),
            FORM
        );
        Ok(Self {
            uri,
            authorization: parsed.basic_auth().cloned(),
        })
    }
}

impl Exception {
    /// The library knows names, suffixes, addresses and ranges. This adds ports and `*.suffix`.
    fn parse(entry: &str) -> Self {
        let (host, port) = match entry.parse::<Authority>() {
            Ok(address) => (address.host().to_owned(), address.port_u16()),
            Err(_) => (entry.to_owned(), None),
        };
        let hosts = match host.as_str() {
            "*" => "*, 0.0.0.0/0, ::/0",
            other => other.trim_start_matches('*').trim_matches(['[', ']']),
        };
        Self {
            entry: entry.into(),
            other_hosts: Matcher::builder().all("proxy").no(hosts).build(),
            port,
        }
    }

    fn covers(&self, target: &Uri, port: u16) -> bool {
        self.port.is_none_or(|own| own == port) && self.other_hosts.intercept(target).is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> anyhow::Result<Proxies> {
        Proxies::read(|name| {
            let found = variables.iter().find(|(known, _)| *known == name);
            found.map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn loopback_and_each_form_of_exception_go_direct() {
        let no_proxy = "corp.test, .svc *.lan,10.0.0.0/8,db.test:8443,fd00::1,[fd00::2]:443";
        let proxies = read(&[
            ("HTTPS_PROXY", ""),
            ("https_proxy", "me:p%40ss@proxy.test:3128"),
            ("no_proxy", no_proxy),
        ])
        .unwrap();
        for (url, is_proxied) in [
            ("https://api.test", true),
            ("http://api.test", false),
            ("https://localhost", false),
            ("https://app.localhost", false),
            ("https://127.0.0.2", false),
            ("https://[::1]", false),
            ("https://crm.corp.test", false),
            ("https://notcorp.test", true),
            ("https://crm.team.svc", false),
            ("https://printer.lan", false),
            ("https://10.1.2.3", false),
            ("https://db.test:8443", false),
            ("https://db.test", true),
            ("https://[fd00::1]", false),
            ("https://[fd00::2]", false),
            ("https://[fd00::3]", true),
        ] {
            let proxy = proxies.for_target(&url.parse().unwrap());
            assert_eq!(proxy.is_some(), is_proxied, "{url}");
        }
        let proxy = proxies.for_https.unwrap();
        assert_eq!(proxy.uri, "http://proxy.test:3128/");
        assert_eq!(proxy.authorization.unwrap(), "Basic bWU6cEBzcw==");
    }

    #[test]
    fn a_star_covers_addresses_as_well_as_names() {
        let proxies = read(&[("HTTP_PROXY", "proxy.test"), ("NO_PROXY", "*")]).unwrap();
        for url in ["http://api.test", "http://203.0.113.7"] {
            assert!(proxies.for_target(&url.parse().unwrap()).is_none());
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_its_password() {
        for url in [
            "socks5://me:hunter2@proxy.test",
            "http://me:hunter2/x@proxy.test",
            "http://me:12#hunter2@proxy.test",
            "http://me:x@hunter2@proxy.test:3128",
            "http://proxy.test:hunter2",
            "http://me:hunter2 @proxy.test",
        ] {
            let error = read(&[("http_proxy", url)]).err().expect(url);
            let message = format!("{error:#}");
            assert!(message.contains("http_proxy"), "{message}");
            assert!(!message.contains("hunter2"), "{message}");
        }
    }
}
