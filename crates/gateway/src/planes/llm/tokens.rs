//! Counts a model call's tokens: as the provider reports them, and by estimate until it has.

use arrestor_rules::json;
use arrestor_rules::upstream::Api;
use arrestor_rules::usage::{Price, Usage, Usd};
use serde_json::Value;

use super::dialect::Dialect;

const BYTES_PER_TOKEN: usize = 4;
/// About what a large image costs, which has little to do with its size in base64.
const TOKENS_PER_FILE: usize = 1600;

pub fn estimate(json: &str) -> u64 {
    let files =
        json::literals(json).filter(|place| json::is_blob(json[place.clone()].trim_matches('"')));
    let (count, bytes) = files.fold((0, 0), |(count, bytes), place| {
        (count + 1, bytes + place.len())
    });
    ((json.len() - bytes).div_ceil(BYTES_PER_TOKEN) + count * TOKENS_PER_FILE) as u64
}

pub struct Tally {
    dialect: Dialect,
    price: Option<Price>,
    usage: Usage,
    /// Anthropic's, which leaves out what is cached.
    uncached_input: u64,
    streamed_bytes: usize,
}

impl Tally {
    pub fn new(dialect: Dialect, request: &str, price: Option<Price>) -> Self {
        let usage = Usage {
            input_tokens: estimate(request),
            estimated: true,
            ..Usage::default()
        };
        Self {
            dialect,
            price,
            usage,
            uncached_input: 0,
            streamed_bytes: 0,
        }
    }

    /// What to reserve. `None` if the model has no price.
    pub fn most(&self, output_tokens: u64) -> Option<Usd> {
        self.usage().map_or(Some(Usd(0)), |usage| {
            Usage {
                output_tokens,
                ..usage
            }
            .priced(self.price)
            .cost_usd
        })
    }

    /// `None` for a call that is free by its nature.
    pub fn usage(&self) -> Option<Usage> {
        let mut usage = self.usage;
        if usage.estimated && self.dialect != Dialect::Embeddings {
            usage.output_tokens = usage
                .output_tokens
                .max(self.streamed_bytes.div_ceil(BYTES_PER_TOKEN) as u64);
        }
        (self.dialect != Dialect::CountTokens).then(|| usage.priced(self.price))
    }

    pub fn add_output(&mut self, bytes: usize) {
        self.streamed_bytes += bytes;
    }

    /// Reports are running totals, and a later one may leave out what has not changed.
    pub fn report(&mut self, report: &Value, is_final: bool) {
        let usage = &mut self.usage;
        let take = |count: &mut u64, paths: &[&str]| {
            let found = paths
                .iter()
                .find_map(|path| path.split('.').fold(report, |it, key| &it[key]).as_u64());
            found.map(|found| *count = found).is_some()
        };
        let has_output = take(
            &mut usage.output_tokens,
            &["output_tokens", "completion_tokens"],
        );
        let has_input = if self.dialect.api() == Api::Anthropic {
            take(&mut self.uncached_input, &["input_tokens"]);
            take(&mut usage.cache_read_tokens, &["cache_read_input_tokens"]);
            take(
                &mut usage.cache_write_tokens,
                &["cache_creation_input_tokens"],
            );
            let input = self
                .uncached_input
                .saturating_add(usage.cache_read_tokens)
                .saturating_add(usage.cache_write_tokens);
            (input > 0).then(|| usage.input_tokens = input).is_some()
        } else {
            take(
                &mut usage.cache_read_tokens,
                &[
                    "prompt_tokens_details.cached_tokens",
                    "input_tokens_details.cached_tokens",
                ],
            );
            take(
                &mut usage.cache_write_tokens,
                &[
                    "prompt_tokens_details.cache_write_tokens",
                    "input_tokens_details.cache_write_tokens",
                ],
            );
            take(&mut usage.input_tokens, &["prompt_tokens", "input_tokens"])
        };
        usage.estimated &=
            !(is_final && has_input && (has_output || self.dialect == Dialect::Embeddings));
    }
}
