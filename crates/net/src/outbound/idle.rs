//! For how long a connection to a host may be used again.
//!
//! A request that meets the server's close has an unknown outcome, and is never sent again. So a
//! connection is given up before the time that the server names in `Keep-Alive`.

use std::collections::HashMap;
use std::time::Duration;

use http::HeaderMap;
use http::uri::Authority;
use parking_lot::Mutex;

/// How much sooner than the server this side gives up, since its clock started earlier.
const MARGIN: Duration = Duration::from_secs(1);
/// Hosts come from the configuration, so this is reached only after very many changes.
const MAX_HOSTS: usize = 10_000;

/// The limits of the hosts that have named one.
#[derive(Default)]
pub struct IdleLimits(Mutex<HashMap<Authority, Duration>>);

impl IdleLimits {
    /// The `configured` time, or less if the host has asked for that.
    pub fn limit(&self, host: &Authority, configured: Duration) -> Duration {
        match self.0.lock().get(host) {
            Some(stated) => configured.min(*stated),
            None => configured,
        }
    }

    /// A response without the header changes nothing, since a host may have several servers.
    pub fn learn(&self, host: Authority, response_headers: &HeaderMap) {
        let Some(timeout) = stated_timeout(response_headers) else {
            return;
        };
        let mut limits = self.0.lock();
        if limits.len() >= MAX_HOSTS {
            limits.clear();
        }
        limits.insert(host, timeout.saturating_sub(MARGIN).max(timeout / 2));
    }
}

/// Reads `Keep-Alive: timeout=5, max=100`.
fn stated_timeout(headers: &HeaderMap) -> Option<Duration> {
    let parameters = headers.get("keep-alive")?.to_str().ok()?.split(',');
    let mut parameters = parameters.filter_map(|parameter| parameter.split_once('='));
    let (_, seconds) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))?;
    seconds
        .trim()
        .trim_matches('"')
        .parse()
        .ok()
        .map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_can_shorten_the_idle_time_but_not_lengthen_it() {
        let host = Authority::from_static("tools.example");
        for (header, expected_ms) in [
            ("timeout=1", 500),
            ("max=100, Timeout=2", 1000),
            ("timeout=4,max=5", 3000),
            ("timeout=0", 0),
            ("timeout=75", 4000),
            ("timeout=soon", 4000),
        ] {
            let limits = IdleLimits::default();
            let mut headers = HeaderMap::new();
            headers.insert("keep-alive", header.parse().unwrap());
            limits.learn(host.clone(), &headers);
            let limit = limits.limit(&host, Duration::from_secs(4));
            assert_eq!(limit.as_millis(), expected_ms, "{header}");
        }
    }
}
