//! What a gateway understands, so that servers of two releases can work together.
//!
//! An ability is a name. `policy.action` says that a gateway reads that field, and
//! `policy.action=deny` that it knows that value. A field for which no value is listed takes any
//! value.

mod fit;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::LazyLock;

pub use fit::{Gap, Stop, fit};
use serde_json::Value;

use crate::settings::Overrides;
use crate::settings::value::as_list;

/// The abilities of the first release, whose gateways do not state theirs. This file never changes.
const FIRST_RELEASE: &str = include_str!("first_release.txt");

/// What has been added since. A test fails until each new setting, field, value and variable is
/// here.
const ADDED: &[&str] = &[
    "configuration.prices",
    "key.budget",
    "offer.api=gemini",
    "policy.approvers",
    "policy.planes=local",
    "policy.quorum",
    "price.cache-write-1h",
    "price.tiers",
    "setting.agentic.loop-detection.ignore-arguments",
    "setting.agentic.loop-detection.pause-key-after",
    "setting.agentic.loop-detection.pause-key-after-failures",
    "setting.agentic.loop-detection.stall-threshold",
    "setting.budget.key-calls-per-minute",
    "setting.budget.key-daily-calls",
    "setting.budget.key-daily-usd",
    "setting.budget.key-monthly-usd",
    "setting.budget.limit-output",
    "setting.capture.content",
    "setting.capture.content=all",
    "setting.capture.content=errors",
    "setting.capture.content=off",
    "setting.capture.max-bytes",
    "setting.guardrail.patterns-scope",
    "setting.guardrail.patterns-scope=answers",
    "setting.guardrail.patterns-scope=prompts",
    "setting.guardrail.patterns-scope=tool-results",
    "setting.guardrail.scope",
    "setting.guardrail.scope=answers",
    "setting.guardrail.scope=prompts",
    "setting.guardrail.scope=tool-results",
    "setting.kill.interrupts-streams",
    "setting.local-tools.mode",
    "setting.local-tools.mode=enforce",
    "setting.local-tools.mode=observe",
    "setting.local-tools.mode=off",
    "setting.mcp.refusals",
    "setting.mcp.refusals=error",
    "setting.mcp.refusals=result",
    "setting.pii.action=mask",
    "setting.pii.allow",
    "setting.retention.audit",
    "setting.retention.calls",
    "setting.retention.content",
    "setting.session.when-missing=conversation",
    "setting.upstream.idle-timeout-ms",
    "setting.upstream.session-idle-seconds",
    "setting.upstream.tell-caller",
    PAUSES,
    "upstream.accessToken",
    "variable=claims",
    "variable=command",
    "workspace.issuers",
    "workspace.startedAt",
    "workspace.tokenCallers",
];

/// The ability to enforce a pause. A gateway without it gets a rule that denies the caller.
pub const PAUSES: &str = "stop=pause";

/// The names of all that one gateway understands.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Abilities(BTreeSet<String>);

impl Abilities {
    /// The abilities of this build.
    pub fn own() -> &'static Self {
        static OWN: LazyLock<Abilities> = LazyLock::new(|| {
            let names = FIRST_RELEASE.lines().chain(ADDED.iter().copied());
            Abilities(names.map(String::from).collect())
        });
        &OWN
    }

    /// The abilities that a gateway has stated. One that states none is of the first release.
    pub fn stated(names: &[String]) -> Self {
        if names.is_empty() {
            return Self(FIRST_RELEASE.lines().map(String::from).collect());
        }
        Self(names.iter().cloned().collect())
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().cloned().collect()
    }

    /// The kinds of entry in the revocation list that this gateway can read.
    pub fn kinds_of_stop(&self) -> Vec<&str> {
        self.names_under("stop=")
    }

    /// What follows this prefix in the names that have it.
    fn names_under(&self, prefix: &str) -> Vec<&str> {
        self.0
            .iter()
            .filter_map(|name| name.strip_prefix(prefix))
            .collect()
    }

    /// Whether a field with this value would be read as it is meant.
    fn reads(&self, field: &str, value: &Value) -> bool {
        if !self.0.contains(field) {
            return false;
        }

        let prefix = format!("{field}=");
        let has_choices = self
            .0
            .range(prefix.clone()..)
            .next()
            .is_some_and(|name| name.starts_with(&prefix));
        if !has_choices {
            return true;
        }

        let mut choices = as_list(value).iter().filter_map(Value::as_str);
        choices.all(|choice| {
            self.0
                .contains(&format!("{prefix}{}", choice.to_lowercase()))
        })
    }
}

/// The stored settings, without those of a later release that shares the database.
///
/// Settings about approvals all stay, so that reading them fails and nothing is decided under
/// weaker rules.
pub fn known_settings(stored: &Overrides) -> Overrides {
    let mut known = stored.clone();
    known.retain(|key, value| {
        key.starts_with("approval.") || Abilities::own().reads(&format!("setting.{key}"), value)
    });
    known
}
