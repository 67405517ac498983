//! The `_meta` of a held tool call: what a reviewer approves, and what each try brings of its own.

use arrestor_rules::json::{self, Object};
use serde_json::value::RawValue;

use crate::pipeline::Extras;

/// Ids that a client must make anew for each try. Claude Code and Codex name the model's request for the call.
const IDS_OF_ONE_TRY: [&str; 5] =
    ["progressToken", "traceparent", "tracestate", "claudecode/toolUseId", "callId"];
/// These describe the connection. Earlier revisions send them once, outside any call.
const ABOUT_THE_CLIENT: [&str; 4] = ["protocolVersion", "clientCapabilities", "clientInfo", "logLevel"];

fn belongs_to_one_try(key: &str, value: &RawValue) -> bool {
    match key.strip_prefix("io.modelcontextprotocol/") {
        Some(name) => ABOUT_THE_CLIENT.contains(&name),
        None => IDS_OF_ONE_TRY.contains(&key) && !value.get().starts_with(['{', '[']),
    }
}

/// Extras with the part of `meta` that needs approval.
pub fn for_review(meta: &Object) -> Extras {
    let reviewed = meta.members().filter(|(key, value)| !belongs_to_one_try(key, value));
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
    Some(json::object(own.chain(approved.members()).map(|(key, value)| (key, value.get()))))
}
