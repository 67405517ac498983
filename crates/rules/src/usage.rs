//! What a model call used, and what that costs.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use wildmatch::WildMatch;

const NANOS_PER_USD: f64 = 1e9;
/// The cap on each token count. It keeps every sum far from overflowing, whatever a provider
/// reports.
const MAX_TOKENS: u64 = 1 << 32;
const MAX_USD: f64 = 1e9;

/// An amount in billionths of a dollar, so that sums are exact. In JSON it is written in dollars.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Usd(pub u64);

impl Usd {
    fn from_dollars(dollars: f64) -> Option<Self> {
        if !(0.0..=MAX_USD).contains(&dollars) {
            return None;
        }
        Some(Self((dollars * NANOS_PER_USD).round() as u64))
    }

    pub fn dollars(self) -> f64 {
        self.0 as f64 / NANOS_PER_USD
    }

    /// Reads an amount in dollars, written as a number or as text.
    pub fn read(value: &Value) -> Result<Self, String> {
        let dollars = value
            .as_f64()
            .or_else(|| value.as_str()?.trim().parse().ok());
        dollars
            .and_then(Self::from_dollars)
            .ok_or_else(|| format!("must be an amount in dollars, such as 2.5, not {value}"))
    }
}

impl From<i64> for Usd {
    fn from(nanos: i64) -> Self {
        Self(nanos.max(0) as u64)
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "${}", self.dollars())
    }
}

impl Serialize for Usd {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_f64(self.dollars())
    }
}

impl<'de> Deserialize<'de> for Usd {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::read(&Value::deserialize(input)?)
            .map_err(|why| serde::de::Error::custom(format!("a price {why}")))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Usage {
    /// All input, the cached part included.
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    /// `None` if the model has no price.
    pub cost_usd: Option<Usd>,
    /// The provider did not report all of it.
    pub estimated: bool,
}

/// Per million tokens. Cached input without a price of its own costs what other input does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Price {
    pub input: Usd,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Usd>,
    #[serde(alias = "cacheRead", skip_serializing_if = "Option::is_none")]
    pub cache_read: Option<Usd>,
    #[serde(alias = "cacheWrite", skip_serializing_if = "Option::is_none")]
    pub cache_write: Option<Usd>,
}

impl Price {
    /// Finds a model's price. A mapping has no order, so the glob that spells out most of the name
    /// wins.
    pub fn find(prices: &BTreeMap<String, Self>, model: &str) -> Option<Self> {
        if let Some(exact) = prices.get(model) {
            return Some(*exact);
        }
        let matching = prices
            .iter()
            .filter(|(glob, _)| WildMatch::new(glob).matches(model));
        let literal_characters = |glob: &str| glob.chars().filter(|c| !"*?".contains(*c)).count();
        matching
            .max_by_key(|(glob, _)| literal_characters(glob))
            .map(|(_, price)| *price)
    }
}

impl Usage {
    /// Caps the token counts, and sets the cost at this price.
    pub fn priced(mut self, price: Option<Price>) -> Self {
        self.input_tokens = self.input_tokens.min(MAX_TOKENS);
        self.output_tokens = self.output_tokens.min(MAX_TOKENS);
        self.cache_read_tokens = self.cache_read_tokens.min(MAX_TOKENS);
        self.cache_write_tokens = self.cache_write_tokens.min(MAX_TOKENS);
        Self {
            cost_usd: price.and_then(|price| self.cost(price)),
            ..self
        }
    }

    /// The cost, or `None` if there is output and no price for it.
    fn cost(&self, price: Price) -> Option<Usd> {
        let cached_tokens = self.cache_read_tokens + self.cache_write_tokens;
        let uncached_tokens = self.input_tokens.saturating_sub(cached_tokens);
        let cache_read_price = price.cache_read.unwrap_or(price.input);
        let cache_write_price = price.cache_write.unwrap_or(price.input);
        let output_price = match price.output {
            Some(output_price) => output_price,
            None if self.output_tokens == 0 => Usd(0),
            None => return None,
        };

        let items = [
            (uncached_tokens, price.input),
            (self.cache_read_tokens, cache_read_price),
            (self.cache_write_tokens, cache_write_price),
            (self.output_tokens, output_price),
        ];
        let total: u128 = items
            .iter()
            .map(|(tokens, price)| u128::from(*tokens) * u128::from(price.0))
            .sum();

        // Prices are per million tokens, and one call costs at most a million dollars.
        let nanos = total.div_ceil(1_000_000);
        let max_nanos = 1_000_000 * NANOS_PER_USD as u128;
        Some(Usd(nanos.min(max_nanos) as u64))
    }
}

impl schemars::JsonSchema for Usd {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Usd".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "number", "minimum": 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_precise_price_applies_and_a_missing_one_is_never_free() {
        let prices = r#"{"gpt-*": {"input": 2.5, "output": "10", "cache-read": 0.25}, "gpt-mini*": {"input": 0.1}}"#;
        let prices = serde_json::from_str(prices).unwrap();
        let usage = Usage {
            input_tokens: 1000,
            output_tokens: 500,
            cache_read_tokens: 200,
            ..Usage::default()
        };
        let cost = |usage: Usage, model| {
            usage
                .priced(Price::find(&prices, model))
                .cost_usd
                .map(Usd::dollars)
        };
        assert_eq!(cost(usage, "gpt-9"), Some(0.00705));
        assert_eq!(
            cost(
                Usage {
                    output_tokens: 0,
                    ..usage
                },
                "gpt-mini"
            ),
            Some(0.0001)
        );
        assert_eq!(
            (cost(usage, "gpt-mini"), cost(usage, "other")),
            (None, None)
        );
    }
}
