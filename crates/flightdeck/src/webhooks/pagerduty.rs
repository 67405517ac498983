//! An event for PagerDuty's Events API v2.

use arrestor_rules::audit::kind;
use arrestor_rules::digest::Digest;
use arrestor_rules::webhook::TEST;
use serde_json::{Map, Value, json};

use super::notice::Notice;

const DECIDED: [kind::Step; 3] = [
    kind::APPROVAL_GRANTED,
    kind::APPROVAL_DENIED,
    kind::APPROVAL_TIMEOUT,
];

/// Events with the same key are one incident: those of an approval, or else all of a session.
fn dedup_key(notice: &Notice) -> String {
    let approval = notice
        .text("approvalId")
        .filter(|_| notice.text("code").is_none());
    let (what, name) = match (approval, &notice.session_id, &notice.key_name) {
        (Some(approval_id), ..) => ("approval", approval_id),
        (_, Some(session_id), _) => ("session", session_id.as_str()),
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

pub fn event(notice: &Notice, routing_key: &str) -> Value {
    let mut event = json!({ "routing_key": routing_key, "dedup_key": dedup_key(notice), "event_action": "resolve" });
    if notice.is_moot
        || notice.kind == kind::AGENT_SESSION_REVIVED
        || DECIDED.iter().any(|step| step.is(&notice.kind))
    {
        return event;
    }
    // PagerDuty makes a link of any URL in the details.
    let details = notice
        .facts()
        .into_iter()
        .map(|(label, text)| (label.into(), text.replace("://", "[:]//").into()));
    let links = [
        ("approveUrl", "Review and approve"),
        ("denyUrl", "Review and deny"),
    ];
    let links = links
        .iter()
        .filter_map(|(member, text)| Some(json!({ "href": notice.text(member)?, "text": text })));
    event["event_action"] = "trigger".into();
    event["client"] = "Arrestor".into();
    if notice.text("approveUrl").is_some() {
        event["links"] = links.collect();
    }
    event["payload"] = json!({
        "summary": notice.headline(),
        "source": "arrestor",
        "severity": if notice.kind == TEST { "info" } else { "error" },
        "timestamp": notice.timestamp,
        "group": notice.workspace_id,
        "class": notice.kind,
        "custom_details": Map::from_iter(details),
    });
    event
}
