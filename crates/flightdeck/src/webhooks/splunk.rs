//! Events for Splunk's HTTP Event Collector.

use arrestor_rules::digest::Digest;
use serde_json::{Value, json};
use uuid::Uuid;

use super::notice::Notice;
use crate::store::deliveries::WebhookId;

/// The codes with which the collector says that the events themselves are at fault.
const BAD_DATA_CODES: [u64; 5] = [5, 6, 12, 13, 15];

pub fn line(notice: &Notice) -> String {
    let time = notice.timestamp.timestamp_millis() as f64 / 1000.0;
    let event = json!({
        "time": time,
        "source": "arrestor",
        "sourcetype": "_json",
        "event": notice,
    });
    format!("{event}\n")
}

/// A collector with indexer acknowledgement needs a channel. It keeps state for each, so a webhook
/// always uses the same one.
pub fn channel(webhook: &WebhookId) -> Uuid {
    let digest = Digest::of_parts(&[webhook.workspace_id.as_bytes(), webhook.id.as_bytes()]);
    let bytes = digest.0.first_chunk().expect("a digest has 32 bytes");
    uuid::Builder::from_random_bytes(*bytes).into_uuid()
}

/// Whether an answer's body refuses the events, rather than a token, an index or another setting.
pub fn refuses_data(body: &[u8]) -> bool {
    let answer: Value = serde_json::from_slice(body).unwrap_or_default();
    BAD_DATA_CODES.iter().any(|code| answer["code"] == *code)
}
