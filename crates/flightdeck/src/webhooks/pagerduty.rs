//! An event for PagerDuty's Events API v2.

use arrestor_rules::audit::kind;
use arrestor_rules::budget::Meter;
use arrestor_rules::digest::Digest;
use arrestor_rules::webhook::TEST;
use serde_json::{Map, Value, json};

use super::notice::Notice;

/// The events that decide an approval, and so resolve its incident.
const DECIDED: [kind::Step; 3] = [
    kind::APPROVAL_GRANTED,
    kind::APPROVAL_DENIED,
    kind::APPROVAL_TIMEOUT,
];

/// Returns the key by which PagerDuty groups events into one incident. The events of an approval
/// share a key, as do those of a pause, and otherwise all the events of a session do.
fn dedup_key(notice: &Notice) -> String {
    let has_code = notice.text("code").is_some();
    let is_about_pause = [kind::API_KEY_PAUSED, kind::API_KEY_RESUMED].contains(&&*notice.kind);
    let is_about_rate = notice.text("budget") == Some(Meter::KeyCallsPerMinute.setting());
    let approval_id = notice.text("approvalId");
    let (what, name) = match (approval_id, &notice.session_id, &notice.key_name) {
        (Some(approval_id), ..) if !has_code => ("approval", approval_id),
        (_, Some(session_id), _) => ("session", session_id.as_str()),
        (_, _, Some(key_name)) if is_about_pause => ("pause", key_name.as_str()),
        // A caller that is over its rate is news every hour, and one incident is enough.
        (_, _, Some(key_name)) if is_about_rate => ("rate", key_name.as_str()),
        // A budget's news comes once, and no later event resolves it.
        _ if notice.kind.starts_with("BUDGET_") => return notice.id.to_string(),
        (_, _, Some(key_name)) => ("key", key_name.as_str()),
        _ => return notice.id.to_string(),
    };
    Digest::of_parts(&[
        notice.workspace_id.as_bytes(),
        what.as_bytes(),
        name.as_bytes(),
    ])
    .to_string()
}

/// Builds the event that triggers or resolves the notice's incident.
pub fn event(notice: &Notice, routing_key: &str) -> Value {
    let mut event = json!({
        "routing_key": routing_key,
        "dedup_key": dedup_key(notice),
        "event_action": "resolve",
    });
    let resolves = notice.is_outdated
        || notice.kind == kind::AGENT_SESSION_REVIVED
        || notice.kind == kind::API_KEY_RESUMED
        || DECIDED.iter().any(|step| step.is(&notice.kind));
    if resolves {
        return event;
    }

    event["event_action"] = "trigger".into();
    event["client"] = "Arrestor".into();
    if notice.text("approveUrl").is_some() {
        let mut links = Vec::new();
        for (member, text) in [
            ("approveUrl", "Review and approve"),
            ("denyUrl", "Review and deny"),
        ] {
            if let Some(url) = notice.text(member) {
                links.push(json!({ "href": url, "text": text }));
            }
        }
        event["links"] = Value::Array(links);
    }

    // URLs in the details are broken up, because PagerDuty would make links of them.
    let mut details = Map::new();
    for (label, text) in notice.facts() {
        details.insert(label.into(), text.replace("://", "[:]//").into());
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
