//! The `_meta` of a held tool call: what a reviewer approves, and what each try brings of its own.

use arrestor_rules::json::{self, Object};
use serde_json::value::RawValue;

use crate::pipeline::{Extras, is_id};

const PROTOCOL_PREFIX: &str = "io.modelcontextprotocol/";
const VERSION: &str = "io.modelcontextprotocol/protocolVersion";
const CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";

/// Ids that a client must make anew for each try, and the version, which must agree with that try's header.
/// Claude Code and Codex name the model's request for the call.
const OF_ONE_TRY: [&str; 6] = [
    "progressToken",
    "traceparent",
    "tracestate",
    "claudecode/toolUseId",
    "callId",
    VERSION,
];

fn belongs_to_one_try(key: &str, value: &RawValue) -> bool {
    OF_ONE_TRY.contains(&key) && is_id(value)
}

/// Extras with the part of `meta` that needs approval.
pub fn for_review(meta: &Object) -> Extras {
    extras_with(meta.members())
}

/// As `for_review`, where the gateway's own client calls the server. That has protocol keys of its own.
pub fn for_review_without_protocol(meta: &Object) -> Extras {
    extras_with(
        meta.members()
            .filter(|(key, _)| !key.starts_with(PROTOCOL_PREFIX)),
    )
}

fn extras_with<'a>(members: impl Iterator<Item = (&'a str, &'a RawValue)>) -> Extras {
    let reviewed = members.filter(|(key, value)| !belongs_to_one_try(key, value));
    let reviewed = Vec::from_iter(reviewed.map(|(key, value)| (key, value.get())));
    let mut extras = Extras::default();
    if !reviewed.is_empty() {
        extras.set_meta(&json::object(reviewed));
    }
    extras
}

/// The `_meta` to send in place of the caller's, if that is not the one that was approved.
pub fn as_approved(meta: &Object, approved: Option<&Extras>) -> Option<String> {
    let approved = approved?.meta();
    if approved == for_review(meta).meta() {
        return None;
    }
    let approved = Object::parse(approved.unwrap_or("{}")).unwrap_or_default();
    let own = meta
        .members()
        .filter(|(key, value)| belongs_to_one_try(key, value) && approved.member(key).is_none());
    let mut members = Vec::from_iter(
        own.chain(approved.members())
            .map(|(key, value)| (key, value.get())),
    );
    // The stateless revision requires this key, and the approved call may have been of an earlier one.
    if meta.member(CAPABILITIES).is_some() && approved.member(CAPABILITIES).is_none() {
        members.push((CAPABILITIES, "{}"));
    }
    Some(json::object(members))
}
