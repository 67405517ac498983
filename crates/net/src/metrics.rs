//! The `/metrics` route of both servers.

use std::net::SocketAddr;

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body_util::Full;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::{Metric, Registry};

use crate::secret::bearer;
use arrestor_rules::digest::Digest;

/// Label values are static, so that no caller can choose one.
pub type Counters<const LABELS: usize> = Family<[(&'static str, &'static str); LABELS], Counter>;

pub fn register<M: Metric + Default + Clone>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// A series that appears with its first count hides that count from `rate()`, so these start at 0.
pub fn start_at_zero<const N: usize>(
    counters: &Counters<N>,
    labels: [(&'static str, &[&'static str]); N],
) {
    for mut number in 0..labels.iter().map(|(_, values)| values.len()).product() {
        let combination = labels.map(|(name, values)| {
            let value = values[number % values.len()];
            number /= values.len();
            (name, value)
        });
        drop(counters.get_or_create(&combination));
    }
}

#[derive(Clone, Default, clap::Args)]
pub struct MetricsOptions {
    /// Bearer token for /metrics. Without one, metrics are served on loopback only
    #[arg(
        long,
        env = "ARRESTOR_METRICS_TOKEN",
        hide_env_values = true,
        value_name = "TOKEN"
    )]
    pub metrics_token: Option<String>,
}

pub struct Scrape {
    pub registry: Registry,
    pub options: MetricsOptions,
    pub listener: SocketAddr,
}

impl Scrape {
    pub fn answer(&self, headers: &HeaderMap) -> Response<Full<Bytes>> {
        let presented = headers
            .get(AUTHORIZATION)
            .and_then(|value| bearer(value.as_bytes()))
            .map(Digest::of);
        let (status, text) = match self
            .options
            .metrics_token
            .as_deref()
            .filter(|token| !token.is_empty())
        {
            Some(tokens)
                if !tokens
                    .split(',')
                    .any(|token| Some(Digest::of(token.trim())) == presented) =>
            {
                (
                    StatusCode::UNAUTHORIZED,
                    "Metrics need the bearer token in ARRESTOR_METRICS_TOKEN\n",
                )
            }
            None if !self.listener.ip().is_loopback() => (
                StatusCode::NOT_FOUND,
                "Off loopback, metrics are served only when ARRESTOR_METRICS_TOKEN is set\n",
            ),
            _ => return self.exposition(headers),
        };
        let mut response = Response::new(text.into());
        *response.status_mut() = status;
        response
    }

    fn exposition(&self, headers: &HeaderMap) -> Response<Full<Bytes>> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a String takes any text");
        let mut format = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        if !headers
            .get(ACCEPT)
            .and_then(|it| it.to_str().ok())
            .is_some_and(|it| it.contains("openmetrics"))
        {
            (text, format) = (
                in_prometheus_format(&text),
                "text/plain; version=0.0.4; charset=utf-8",
            );
        }
        let mut response = Response::new(text.into());
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(format));
        response
    }
}

/// The older format declares a counter under the name of its samples.
fn in_prometheus_format(open_metrics: &str) -> String {
    let counters = open_metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
    counters.fold(open_metrics.replace("# EOF\n", ""), |text, name| {
        ["HELP", "TYPE"].iter().fold(text, |text, word| {
            text.replace(
                &format!("# {word} {name} "),
                &format!("# {word} {name}_total "),
            )
        })
    })
}
