//! Says in a sentence what an audit event records.

use arrestor_rules::audit::{CallData, Event, kind};
use arrestor_rules::policy::PolicySpec;
use arrestor_rules::text::{capitalised, excerpt};
use serde::Deserialize;
use serde_json::Value;

use crate::store::edit::marked_ids;
use crate::store::ledger::events::Fields;
use crate::store::projections::call_notes::Note;

pub fn summarise(event: &Fields) -> String {
    let what = about_call(event)
        .or_else(|| about_stop(event))
        .or_else(|| about_evidence(event))
        .or_else(|| about_change(event))
        .unwrap_or_else(|| in_words(&event.kind));
    match event.data["reason"].as_str() {
        Some(reason) => format!("{what}: {}", excerpt(reason)),
        None => what,
    }
}

/// A member of `data` as text, which is empty if there is none.
fn text(event: &Fields, member: &str) -> String {
    match &event.data[member] {
        Value::Null => String::new(),
        Value::String(text) => excerpt(text),
        Value::Array(items) => {
            let item = |item: &Value| item.as_str().map_or_else(|| item.to_string(), Into::into);
            excerpt(&Vec::from_iter(items.iter().map(item)).join(", "))
        }
        other => excerpt(&other.to_string()),
    }
}

/// Turns `AUDIT_GAP` into `Audit gap`.
fn in_words(kind: &str) -> String {
    capitalised(&kind.to_lowercase().replace('_', " "))
}

fn about_call(event: &Fields) -> Option<String> {
    let server = text(event, "serverId");
    let call = match text(event, "toolName").as_str() {
        "" => format!("a call to {server}"),
        tool => format!("{tool} on {server}"),
    };
    let is_observed = event.data["observed"] == true;
    let is_voided = !event.data["voidedBy"].is_null();

    let sentence = match event.kind.as_str() {
        it if kind::INTENT.is(it) => format!("Admitted {call}"),
        it if kind::RESULT.is(it) => {
            format!("Finished {call}, with outcome {}", text(event, "outcome"))
        }
        _ if is_observed => format!("Observed {call}"),
        it if kind::DENIED.is(it) || kind::LOOP.is(it) => format!("Refused {call}"),
        it if kind::APPROVAL_REQUESTED.is(it) => format!("Held {call}, by {}", text(event, "rule")),
        it if kind::APPROVAL_VOTED.is(it) && event.data["missing"] == 0 => {
            format!("Agreed to {call}, with the last vote that it needed")
        }
        it if kind::APPROVAL_VOTED.is(it) => {
            format!(
                "Agreed to {call}, with {} more to go",
                text(event, "missing")
            )
        }
        it if kind::APPROVAL_GRANTED.is(it) => format!("Approved {call}"),
        it if kind::APPROVAL_DENIED.is(it) && is_voided => format!("Voided the approval of {call}"),
        it if kind::APPROVAL_DENIED.is(it) => format!("Denied {call}"),
        it if kind::APPROVAL_TIMEOUT.is(it) => {
            format!(
                "Took the default action, {}, for {call}",
                text(event, "defaultAction")
            )
        }
        it if kind::APPROVAL_UNAVAILABLE.is(it) => format!("Could not ask for approval of {call}"),
        kind::SESSION_KILL_ENFORCED => format!("Stopped {call}"),
        kind::REFUSALS_COUNTED => {
            format!(
                "Refused {} more with {}",
                text(event, "count"),
                text(event, "code")
            )
        }
        kind::PII_DETECTED | kind::GUARDRAIL_TRIGGERED => {
            let data = CallData::deserialize(&event.data).ok()?;
            let typed = Event::new(&event.kind, event.timestamp, &event.workspace_id, data);
            format!("{call}: {}", Note::of(&typed)?.text)
        }
        _ => return None,
    };
    Some(sentence)
}

fn about_stop(event: &Fields) -> Option<String> {
    let session = event.session_id.as_deref().unwrap_or_default();
    let caller = event.key_name.as_deref().unwrap_or_default();
    let sentence = match event.kind.as_str() {
        kind::MCP_SESSION_KILLED | kind::AGENT_SESSION_KILLED => {
            format!("Killed session {session}")
        }
        kind::AGENT_SESSION_REVIVED => format!("Revived session {session}"),
        kind::API_KEY_PAUSED => format!("Paused caller {caller}"),
        kind::API_KEY_RESUMED => format!("Resumed caller {caller}"),
        kind::BUDGET_WARNING => "A budget is 80% used".into(),
        kind::BUDGET_EXCEEDED => "A budget began to refuse calls".into(),
        _ => return None,
    };
    Some(sentence)
}

fn about_evidence(event: &Fields) -> Option<String> {
    let whose = match &event.session_id {
        Some(id) => format!("session {id}"),
        None => format!("workspace {}", event.workspace_id),
    };
    let sentence = match event.kind.as_str() {
        kind::CONTENT_READ if !event.data["callId"].is_null() => {
            format!("Read the content of call {}", text(event, "callId"))
        }
        kind::CONTENT_READ => format!(
            "Read the content of {} calls of {whose}",
            text(event, "calls")
        ),
        kind::CONTENT_ERASED => format!("Erased the content of {whose}"),
        kind::AUDIT_CUT | kind::A2A_AUDIT_CUT => format!(
            "Removed records {} to {}, which had expired",
            text(event, "first"),
            text(event, "position")
        ),
        kind::PROJECTIONS_REBUILT => format!(
            "Rebuilt the calls, sessions and totals from {} events",
            text(event, "events")
        ),
        _ => return None,
    };
    Some(sentence)
}

fn about_change(event: &Fields) -> Option<String> {
    match event.kind.as_str() {
        kind::WORKSPACE_SETTING_CHANGED => return Some(about_setting(event)),
        kind::POLICIES_CHANGED => {
            let before = Vec::<PolicySpec>::deserialize(&event.data["from"]).ok()?;
            let after = Vec::<PolicySpec>::deserialize(&event.data["to"]).ok()?;
            let ids = marked_ids(&before, &after).join(", ");
            return Some(format!("Changed the policies ({})", excerpt(&ids)));
        }
        kind::SIGNED_IN => return Some(format!("Signed in as {}", text(event, "role"))),
        kind::SIGN_IN_ENDED => return Some(format!("Ended a sign-in of {}", text(event, "name"))),
        kind::UPSTREAM_NEEDS_ATTENTION => {
            return Some(format!(
                "Lost the connection to {}",
                text(event, "serverId")
            ));
        }
        _ => {}
    }

    // The other types are a noun and a verb, such as `MCP_SERVER_CREATED`.
    let (noun, verb) = event.kind.rsplit_once('_')?;
    let (noun, name) = match noun {
        "WORKSPACE" => ("workspace", event.workspace_id.clone()),
        "API_KEY" => ("key", text(event, "name")),
        "USER" => ("user", text(event, "name")),
        "TOKEN" => ("token", text(event, "name")),
        "MCP_SERVER" => ("MCP server", text(event, "id")),
        "PROVIDER" => ("provider", text(event, "id") + &text(event, "order")),
        "AGENT" => ("agent", text(event, "id")),
        "UPSTREAM" => ("upstream", text(event, "serverId")),
        "ISSUER" => ("issuer", text(event, "id")),
        "WEBHOOK" => ("webhook", text(event, "id")),
        _ => return None,
    };
    Some(format!("{} {noun} {name}", in_words(verb)))
}

fn about_setting(event: &Fields) -> String {
    let setting = text(event, "setting");
    let from = text(event, "from");
    let to = text(event, "to");
    if event.data["to"].is_null() {
        format!("Reset {setting} from {from} to its default")
    } else if event.data["from"].is_null() {
        format!("Set {setting} to {to}")
    } else {
        format!("Changed {setting} from {from} to {to}")
    }
}
