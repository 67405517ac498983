//! The types of audit event.

use crate::call::Plane;

/// Defines a constant for each type of event, and `ALL` as the list of them.
macro_rules! kinds {
    ($($name:ident)*) => {
        $(pub const $name: &str = stringify!($name);)*
        pub const ALL: &[&str] = &[$($name),*];
    };
}

kinds! {
    MCP_TOOL_INTENT MCP_TOOL_RESULT MCP_TOOL_DENIED AGENT_LOOP_DETECTED REFUSALS_COUNTED
    MCP_SESSION_KILLED AGENT_SESSION_KILLED SESSION_KILL_ENFORCED AGENT_SESSION_REVIVED
    MCP_APPROVAL_REQUESTED MCP_APPROVAL_GRANTED MCP_APPROVAL_DENIED
    MCP_APPROVAL_TIMEOUT MCP_APPROVAL_UNAVAILABLE
    A2A_HOP_INTENT A2A_HOP_RESULT A2A_HOP_DENIED A2A_LOOP_DETECTED
    A2A_APPROVAL_REQUESTED A2A_APPROVAL_GRANTED A2A_APPROVAL_DENIED
    A2A_APPROVAL_TIMEOUT A2A_APPROVAL_UNAVAILABLE
    LLM_CALL_INTENT LLM_CALL_RESULT LLM_CALL_DENIED
    LLM_APPROVAL_REQUESTED LLM_APPROVAL_GRANTED LLM_APPROVAL_DENIED
    LLM_APPROVAL_TIMEOUT LLM_APPROVAL_UNAVAILABLE
    LOCAL_TOOL_INTENT LOCAL_TOOL_RESULT LOCAL_TOOL_DENIED
    LOCAL_APPROVAL_REQUESTED LOCAL_APPROVAL_GRANTED LOCAL_APPROVAL_DENIED
    LOCAL_APPROVAL_TIMEOUT LOCAL_APPROVAL_UNAVAILABLE
    MCP_APPROVAL_VOTED LLM_APPROVAL_VOTED A2A_APPROVAL_VOTED LOCAL_APPROVAL_VOTED
    POLICY_OBSERVED PII_DETECTED GUARDRAIL_TRIGGERED BUDGET_WARNING BUDGET_EXCEEDED POLICIES_CHANGED
    AGENT_CREATED AGENT_UPDATED AGENT_DELETED PROVIDER_CREATED PROVIDER_UPDATED PROVIDER_DELETED
    WORKSPACE_CREATED WORKSPACE_DELETED WORKSPACE_DISABLED WORKSPACE_ENABLED
    WORKSPACE_SETTING_CHANGED
    API_KEY_CREATED API_KEY_UPDATED API_KEY_REVOKED API_KEY_PAUSED API_KEY_RESUMED
    ISSUER_CREATED ISSUER_UPDATED ISSUER_DELETED
    MCP_SERVER_CREATED MCP_SERVER_UPDATED MCP_SERVER_DELETED
    UPSTREAM_CONNECTED UPSTREAM_DISCONNECTED UPSTREAM_NEEDS_ATTENTION
    WEBHOOK_CREATED WEBHOOK_UPDATED WEBHOOK_DELETED
    TOKEN_CREATED TOKEN_DELETED USER_CREATED USER_UPDATED USER_DELETED SIGNED_IN SIGN_IN_ENDED
    INSTALL_SETTINGS_CHANGED PRICES_IMPORTED
    AUDIT_RECORD_UNREADABLE AUDIT_GAP REVOCATION_RECOVERED
    AUDIT_CUT A2A_AUDIT_CUT CONTENT_READ CONTENT_ERASED PROJECTIONS_REBUILT
}

/// Something that can happen to a call on any plane. It holds the type of event for each plane, in
/// the order of `Plane::ALL`.
#[derive(Clone, Copy)]
pub struct Step([&'static str; Plane::ALL.len()]);

pub const INTENT: Step = Step([
    MCP_TOOL_INTENT,
    LLM_CALL_INTENT,
    A2A_HOP_INTENT,
    LOCAL_TOOL_INTENT,
]);
pub const RESULT: Step = Step([
    MCP_TOOL_RESULT,
    LLM_CALL_RESULT,
    A2A_HOP_RESULT,
    LOCAL_TOOL_RESULT,
]);
pub const DENIED: Step = Step([
    MCP_TOOL_DENIED,
    LLM_CALL_DENIED,
    A2A_HOP_DENIED,
    LOCAL_TOOL_DENIED,
]);
pub const LOOP: Step = Step([
    AGENT_LOOP_DETECTED,
    AGENT_LOOP_DETECTED,
    A2A_LOOP_DETECTED,
    AGENT_LOOP_DETECTED,
]);
pub const APPROVAL_REQUESTED: Step = Step([
    MCP_APPROVAL_REQUESTED,
    LLM_APPROVAL_REQUESTED,
    A2A_APPROVAL_REQUESTED,
    LOCAL_APPROVAL_REQUESTED,
]);
pub const APPROVAL_VOTED: Step = Step([
    MCP_APPROVAL_VOTED,
    LLM_APPROVAL_VOTED,
    A2A_APPROVAL_VOTED,
    LOCAL_APPROVAL_VOTED,
]);
pub const APPROVAL_GRANTED: Step = Step([
    MCP_APPROVAL_GRANTED,
    LLM_APPROVAL_GRANTED,
    A2A_APPROVAL_GRANTED,
    LOCAL_APPROVAL_GRANTED,
]);
pub const APPROVAL_DENIED: Step = Step([
    MCP_APPROVAL_DENIED,
    LLM_APPROVAL_DENIED,
    A2A_APPROVAL_DENIED,
    LOCAL_APPROVAL_DENIED,
]);
pub const APPROVAL_TIMEOUT: Step = Step([
    MCP_APPROVAL_TIMEOUT,
    LLM_APPROVAL_TIMEOUT,
    A2A_APPROVAL_TIMEOUT,
    LOCAL_APPROVAL_TIMEOUT,
]);
pub const APPROVAL_UNAVAILABLE: Step = Step([
    MCP_APPROVAL_UNAVAILABLE,
    LLM_APPROVAL_UNAVAILABLE,
    A2A_APPROVAL_UNAVAILABLE,
    LOCAL_APPROVAL_UNAVAILABLE,
]);

impl Step {
    pub fn on(self, plane: Plane) -> &'static str {
        self.0[plane as usize]
    }

    pub fn is(self, kind: &str) -> bool {
        self.0.contains(&kind)
    }
}

/// Types of event that people look for together. A type may be in several groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, schemars::JsonSchema)]
#[schemars(rename = "EventKind", rename_all = "lowercase")]
pub enum Group {
    Kills,
    Approvals,
    Changes,
    Access,
    Loops,
    Refusals,
    Budgets,
    Content,
    Calls,
    Integrity,
}

impl Group {
    pub const ALL: [(&str, Self); 10] = [
        ("kills", Self::Kills),
        ("approvals", Self::Approvals),
        ("changes", Self::Changes),
        ("access", Self::Access),
        ("loops", Self::Loops),
        ("refusals", Self::Refusals),
        ("budgets", Self::Budgets),
        ("content", Self::Content),
        ("calls", Self::Calls),
        ("integrity", Self::Integrity),
    ];

    pub fn holds(self, kind: &str) -> bool {
        let ends_with_any = |endings: &[&str]| endings.iter().any(|ending| kind.ends_with(ending));
        match self {
            Self::Kills => ends_with_any(&["_KILLED", "_REVIVED", "_PAUSED", "_RESUMED"]),
            Self::Approvals => kind.contains("_APPROVAL_"),
            Self::Changes => ends_with_any(&[
                "_CREATED",
                "_UPDATED",
                "_DELETED",
                "_CHANGED",
                "_IMPORTED",
                "_REVOKED",
                "_DISABLED",
                "_ENABLED",
                "CONNECTED",
                "_NEEDS_ATTENTION",
            ]),
            Self::Access => {
                [SIGNED_IN, SIGN_IN_ENDED, CONTENT_READ].contains(&kind)
                    || kind.starts_with("USER_")
                    || kind.starts_with("TOKEN_")
            }
            Self::Loops => LOOP.is(kind),
            Self::Refusals => {
                let others = [REFUSALS_COUNTED, SESSION_KILL_ENFORCED, POLICY_OBSERVED];
                DENIED.is(kind) || LOOP.is(kind) || others.contains(&kind)
            }
            Self::Budgets => kind.starts_with("BUDGET_"),
            Self::Content => {
                [PII_DETECTED, GUARDRAIL_TRIGGERED].contains(&kind) || kind.starts_with("CONTENT_")
            }
            Self::Calls => INTENT.is(kind) || RESULT.is(kind),
            Self::Integrity => {
                let others = [REVOCATION_RECOVERED, CONTENT_ERASED, PROJECTIONS_REBUILT];
                kind.contains("AUDIT_") || others.contains(&kind)
            }
        }
    }
}

pub const MAIN: &str = "main";
pub const A2A: &str = "a2a";

/// The name of the audit chain that holds events of this type.
pub fn chain(kind: &str) -> &'static str {
    if kind.starts_with("A2A_") { A2A } else { MAIN }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_is_in_a_group() {
        for kind in ALL {
            assert!(
                Group::ALL.iter().any(|(_, group)| group.holds(kind)),
                "{kind}"
            );
        }
    }
}
