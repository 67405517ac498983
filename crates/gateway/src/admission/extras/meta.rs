//! The `_meta` of a held tool call: what a reviewer approves, and what each try brings of its own.

use arrestor_rules::json::{self, Object};
use serde_json::value::RawValue;

use super::{Extras, META, is_id};
use crate::upstream::mcp::{CAPABILITIES_KEY, PROTOCOL_KEY_PREFIX, VERSION_KEY};

/// The ids that a client makes anew for each try, and the version, which must agree with that try's
/// header. Claude Code and Codex name the model's request for the call.
const KEYS_OF_ONE_TRY: [&str; 6] = [
    "progressToken",
    "traceparent",
    "tracestate",
    "claudecode/toolUseId",
    "callId",
    VERSION_KEY,
];

fn belongs_to_one_try(key: &str, value: &RawValue) -> bool {
    KEYS_OF_ONE_TRY.contains(&key) && is_id(value)
}

/// Extras with the part of `meta` that needs approval.
pub fn for_review(meta: &Object) -> Extras {
    extras_with(meta.members())
}

/// As `for_review`, where the gateway's own client calls the server, with protocol keys of its own.
pub fn for_review_without_protocol(meta: &Object) -> Extras {
    extras_with(
        meta.members()
            .filter(|(key, _)| !key.starts_with(PROTOCOL_KEY_PREFIX)),
    )
}

fn extras_with<'a>(members: impl Iterator<Item = (&'a str, &'a RawValue)>) -> Extras {
    let reviewed: Vec<_> = members
        .filter(|(key, value)| !belongs_to_one_try(key, value))
        .map(|(key, value)| (key, value.get()))
        .collect();
    let mut extras = Extras::default();
    if !reviewed.is_empty() {
        extras.add(META, &json::object(reviewed));
    }
    extras
}

/// The `_meta` to send in place of the caller's, if that is not the one that was approved.
pub fn as_approved(meta: &Object, approved: &Extras) -> Option<String> {
    if approved.meta() == for_review(meta).meta() {
        return None;
    }
    let approved = Object::parse(approved.meta().unwrap_or("{}")).unwrap_or_default();

    let mut members = Vec::new();
    for (key, value) in meta.members() {
        if belongs_to_one_try(key, value) && approved.member(key).is_none() {
            members.push((key, value.get()));
        }
    }
    members.extend(approved.members().map(|(key, value)| (key, value.get())));
    // The stateless revision requires this key, and the approved call may be of an earlier one.
    let has_capabilities = members.iter().any(|(key, _)| *key == CAPABILITIES_KEY);
    if meta.member(CAPABILITIES_KEY).is_some() && !has_capabilities {
        members.push((CAPABILITIES_KEY, "{}"));
    }
    Some(json::object(members))
}
