//! The `/metrics` route of both servers.

use std::net::SocketAddr;

use arrestor_rules::digest::Digest;
use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body_util::Full;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::{Metric, Registry};

use crate::secret::bearer;

/// A family of counters. Its label values are static, so that no caller can choose one.
pub type Counters<const LABELS: usize> = Family<[(&'static str, &'static str); LABELS], Counter>;

/// Adds a new metric to `registry`, and returns a handle to it.
pub fn register<M: Metric + Default + Clone>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// Creates a series at 0 for every combination of label values. A series that appears only with its
/// first count hides that count from `rate()`.
pub fn start_at_zero<const N: usize>(
    counters: &Counters<N>,
    labels: [(&'static str, &[&'static str]); N],
) {
    let combinations: usize = labels.iter().map(|(_, values)| values.len()).product();
    for mut number in 0..combinations {
        // Each label takes one digit of `number`, in the base of its own count of values.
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

/// The handler of `/metrics`.
pub struct Scrape {
    pub registry: Registry,
    pub options: MetricsOptions,
    pub listener: SocketAddr,
}

impl Scrape {
    /// Serves the metrics to a caller with the token or, if no token is set, on loopback.
    pub fn answer(&self, headers: &HeaderMap) -> Response<Full<Bytes>> {
        let presented = headers
            .get(AUTHORIZATION)
            .and_then(|value| bearer(value.as_bytes()))
            .map(Digest::of);
        let tokens = self.options.metrics_token.as_deref().unwrap_or_default();

        if tokens.is_empty() {
            if !self.listener.ip().is_loopback() {
                return refusal(
                    StatusCode::NOT_FOUND,
                    "Off loopback, metrics are served only when ARRESTOR_METRICS_TOKEN is set\n",
                );
            }
        } else {
            let is_accepted = tokens
                .split(',')
                .any(|token| Some(Digest::of(token.trim())) == presented);
            if !is_accepted {
                return refusal(
                    StatusCode::UNAUTHORIZED,
                    "Metrics need the bearer token in ARRESTOR_METRICS_TOKEN\n",
                );
            }
        }
        self.exposition(headers)
    }

    /// Encodes the metrics in the format that the caller accepts.
    fn exposition(&self, headers: &HeaderMap) -> Response<Full<Bytes>> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a String takes any text");

        let accepts_open_metrics = headers
            .get(ACCEPT)
            .and_then(|accept| accept.to_str().ok())
            .is_some_and(|accept| accept.contains("openmetrics"));
        let format = if accepts_open_metrics {
            "application/openmetrics-text; version=1.0.0; charset=utf-8"
        } else {
            text = in_prometheus_format(&text);
            "text/plain; version=0.0.4; charset=utf-8"
        };

        let mut response = Response::new(text.into());
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(format));
        response
    }
}

fn refusal(status: StatusCode, text: &'static str) -> Response<Full<Bytes>> {
    let mut response = Response::new(text.into());
    *response.status_mut() = status;
    response
}

/// Converts OpenMetrics to the older format, which declares a counter under the name of its
/// samples.
fn in_prometheus_format(open_metrics: &str) -> String {
    let counters = open_metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
    let mut text = open_metrics.replace("# EOF\n", "");
    for name in counters {
        for keyword in ["HELP", "TYPE"] {
            text = text.replace(
                &format!("# {keyword} {name} "),
                &format!("# {keyword} {name}_total "),
            );
        }
    }
    text
}
