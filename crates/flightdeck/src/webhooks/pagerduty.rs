//! An event for PagerDuty's Events API v2.

use arrestor_rules::webhook::TEST;
use serde_json::{Map, Value, json};

use super::incident;
use super::notice::{Notice, without_links};

/// Builds the event that triggers or resolves the notice's incident.
pub fn event(notice: &Notice, routing_key: &str) -> Value {
    let mut event = json!({
        "routing_key": routing_key,
        "dedup_key": incident::key(notice),
        "event_action": "resolve",
    });
    if incident::is_resolved_by(notice) {
        return event;
    }

    event["event_action"] = "trigger".into();
    event["client"] = "Arrestor".into();
    let links = notice.links();
    if !links.is_empty() {
        let link = |(text, url)| json!({ "href": url, "text": text });
        event["links"] = links.into_iter().map(link).collect();
    }

    let mut details = Map::new();
    for (label, text) in notice.facts() {
        details.insert(label, without_links(&text).into());
    }
    event["payload"] = json!({
        "summary": notice.headline(),
        "source": "arrestor",
        "severity": if notice.kind == TEST { "info" } else { "error" },
        "timestamp": notice.timestamp,
        "group": notice.workspace_id,
        "class": notice.kind,
        "custom_details": details,
    });
    event
}
