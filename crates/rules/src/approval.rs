//! Which calls wait for a person.

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::call::Call;

/// What happens to a call that nobody decided on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DefaultAction {
    Deny,
    Approve,
}

#[derive(Clone, Debug)]
pub struct ApprovalRules {
    pub tools: Vec<WildMatch>,
    pub servers: Vec<String>,
    pub timeout_seconds: u32,
    pub default_action: DefaultAction,
}

impl Default for ApprovalRules {
    fn default() -> Self {
        Self {
            tools: Vec::new(),
            servers: Vec::new(),
            timeout_seconds: 300,
            default_action: DefaultAction::Deny,
        }
    }
}

impl ApprovalRules {
    /// The rule that holds this call, in the words that a reviewer sees.
    pub fn matching(&self, call: &Call) -> Option<String> {
        if let Some(glob) = self.tools.iter().find(|glob| glob.matches(&call.operation)) {
            return Some(format!("approval.required-tools: {glob}"));
        }
        let server = self.servers.iter().find(|server| **server == *call.target)?;
        Some(format!("approval.required-servers: {server}"))
    }
}
