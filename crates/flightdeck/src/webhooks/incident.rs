//! Groups events into incidents, for the services that page people.

use arrestor_rules::audit::kind;
use arrestor_rules::budget::Meter;
use arrestor_rules::digest::Digest;

use super::notice::Notice;

/// The events that decide an approval, and so resolve its incident.
const DECIDED: [kind::Step; 3] = [
    kind::APPROVAL_GRANTED,
    kind::APPROVAL_DENIED,
    kind::APPROVAL_TIMEOUT,
];

/// Returns the key of the incident that an event belongs to. The events of an approval
/// share a key, as do those of a pause or of a connection, and otherwise all the events of a session do.
pub fn key(notice: &Notice) -> String {
    let has_code = notice.text("code").is_some();
    let is_about_pause = [kind::API_KEY_PAUSED, kind::API_KEY_RESUMED].contains(&&*notice.kind);
    let is_about_rate = notice.text("budget") == Some(Meter::KeyCallsPerMinute.setting());
    let approval_id = notice.text("approvalId");
    let upstream = ["plane", "serverId"]
        .map(|member| notice.text(member).unwrap_or_default())
        .join(" ");
    let (what, name) = match (approval_id, &notice.session_id, &notice.key_name) {
        (Some(approval_id), ..) if !has_code => ("approval", approval_id),
        _ if notice.kind.starts_with("UPSTREAM_") => ("connection", upstream.as_str()),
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

/// Whether the event ends its incident, rather than opening it.
pub fn is_resolved_by(notice: &Notice) -> bool {
    let remedies = [
        kind::AGENT_SESSION_REVIVED,
        kind::API_KEY_RESUMED,
        kind::UPSTREAM_CONNECTED,
        kind::UPSTREAM_DISCONNECTED,
    ];
    notice.is_outdated
        || remedies.contains(&&*notice.kind)
        || DECIDED.iter().any(|step| step.is(&notice.kind))
}
