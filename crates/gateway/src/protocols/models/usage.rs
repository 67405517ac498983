//! Counts a model call's tokens: as the provider reports them, and by estimate until it has.

use arrestor_rules::json;
use arrestor_rules::usage::{Price, Usage, Usd};

const BYTES_PER_TOKEN: usize = 4;
/// About what a large image costs, which has little to do with its size in base64.
const TOKENS_PER_FILE: usize = 1600;

/// What a route's calls are charged for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Billing {
    Free,
    Input,
    InputAndOutput,
}

/// What a provider has said of a call's tokens. These are running totals, and a later report may
/// leave out what has not changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UsageReport {
    pub input: Option<u64>,
    pub output: Option<u64>,
    pub cache_read: Option<u64>,
    pub cache_write: Option<u64>,
    /// Whether the cached tokens come on top of `input`, and are not a part of it.
    pub input_excludes_cache: bool,
    /// Whether the answer was complete when this was counted.
    pub is_final: bool,
}

pub struct UsageMeter {
    billing: Billing,
    pub price: Option<Price>,
    estimated_input: u64,
    output_bytes: usize,
    /// All reports so far, as one.
    reported: UsageReport,
}

impl UsageMeter {
    pub fn new(billing: Billing, request: &str, price: Option<Price>) -> Self {
        Self {
            billing,
            price,
            estimated_input: estimate_tokens(request),
            output_bytes: 0,
            reported: UsageReport::default(),
        }
    }

    /// What to reserve for the call. `None` if the model has no price.
    pub fn most_cost(&self, output_tokens: u64) -> Option<Usd> {
        match self.usage() {
            Some(usage) => {
                Usage {
                    output_tokens,
                    ..usage
                }
                .priced(self.price)
                .cost_usd
            }
            None => Some(Usd(0)),
        }
    }

    pub fn add_output(&mut self, bytes: usize) {
        self.output_bytes += bytes;
    }

    pub fn add_report(&mut self, report: UsageReport) {
        let earlier = self.reported;
        let counts_output = report.output.is_some() || self.billing == Billing::Input;
        self.reported = UsageReport {
            input: report.input.or(earlier.input),
            output: report.output.or(earlier.output),
            cache_read: report.cache_read.or(earlier.cache_read),
            cache_write: report.cache_write.or(earlier.cache_write),
            input_excludes_cache: report.input_excludes_cache,
            is_final: earlier.is_final || (report.is_final && counts_output),
        };
    }

    /// `None` for a call that is free by its nature.
    pub fn usage(&self) -> Option<Usage> {
        if self.billing == Billing::Free {
            return None;
        }
        let reported_input = self.reported_input();
        let is_estimated = !self.reported.is_final || reported_input.is_none();
        let mut output_tokens = self.reported.output.unwrap_or(0);
        if is_estimated && self.billing == Billing::InputAndOutput {
            output_tokens = output_tokens.max(self.output_bytes.div_ceil(BYTES_PER_TOKEN) as u64);
        }
        let usage = Usage {
            input_tokens: reported_input.unwrap_or(self.estimated_input),
            output_tokens,
            cache_read_tokens: self.reported.cache_read.unwrap_or(0),
            cache_write_tokens: self.reported.cache_write.unwrap_or(0),
            estimated: is_estimated,
            ..Usage::default()
        };
        Some(usage.priced(self.price))
    }

    /// All the input tokens, cached or not.
    fn reported_input(&self) -> Option<u64> {
        let report = &self.reported;
        if !report.input_excludes_cache {
            return report.input;
        }
        let counts = [report.input, report.cache_read, report.cache_write];
        let total = counts.into_iter().flatten().fold(0, u64::saturating_add);
        // Some compatible providers report zeros in place of counts.
        (total > 0).then_some(total)
    }
}

fn estimate_tokens(json: &str) -> u64 {
    let mut text_bytes = json.len();
    let mut files = 0;
    for literal in json::literals(json) {
        let may_be_file = literal.len() >= json::MIN_BLOB_BYTES;
        if may_be_file && json::is_blob(json[literal.clone()].trim_matches('"')) {
            text_bytes -= literal.len();
            files += 1;
        }
    }
    (text_bytes.div_ceil(BYTES_PER_TOKEN) + files * TOKENS_PER_FILE) as u64
}
