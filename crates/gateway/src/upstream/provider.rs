//! A model provider.

use std::collections::BTreeMap;

use arrestor_rules::refusal::Refusal;
use arrestor_rules::upstream::{Api, Offer};
use arrestor_rules::usage::Price;
use http::Uri;
use wildmatch::WildMatch;

use super::Upstream;

pub struct Provider {
    pub upstream: Upstream,
    pub api: Api,
    /// The patterns of the models that it serves.
    pub models: Vec<WildMatch>,
    prices: BTreeMap<String, Price>,
}

impl Provider {
    pub fn new(upstream: Upstream, offer: &Offer) -> Self {
        Self {
            upstream,
            api: offer.api,
            models: offer
                .models
                .iter()
                .map(|glob| WildMatch::new(glob))
                .collect(),
            prices: offer.prices.clone(),
        }
    }

    pub fn serves(&self, model: &str) -> bool {
        self.models.iter().any(|glob| glob.matches(model))
    }

    pub fn price(&self, model: &str) -> Option<Price> {
        Price::find(&self.prices, model)
    }

    /// The address of a route under `/v1`.
    pub fn uri(&self, route: &str, query: Option<&str>) -> Result<Uri, Refusal> {
        let base = self.upstream.uri.path().trim_end_matches('/');
        // OpenAI's SDK takes a base URL that ends in `/v1`, and Anthropic's adds that itself.
        let version = match self.api {
            Api::OpenAi => "",
            Api::Anthropic if base.ends_with("/v1") => "",
            Api::Anthropic => "/v1",
        };
        self.upstream
            .uri_with(&format!("{base}{version}/{route}"), query)
    }
}
