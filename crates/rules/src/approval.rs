//! Which calls wait for a person.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::call::{Call, Plane};

/// The shortest time that a decision lasts. An unused grant, or a denial that the caller has not
/// heard yet, lasts one more timeout and at least this long, so that it can reach the caller.
pub const MIN_DECISION_LIFETIME: Duration = Duration::from_secs(10);

/// What happens to a call that nobody decided on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DefaultAction {
    Deny,
    Approve,
}

/// How a reviewer may use the link in a request for approval.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Links {
    /// The link is the credential.
    Anonymous,
    SignIn,
    Off,
}

/// A workspace's approval settings.
#[derive(Clone, Debug)]
pub struct ApprovalRules {
    pub tools: Vec<WildMatch>,
    pub servers: Vec<String>,
    pub skills: Vec<WildMatch>,
    pub agents: Vec<String>,
    pub timeout_seconds: u32,
    pub default_action: DefaultAction,
    /// How long one request waits before it is answered "pending".
    pub max_hold: Option<Duration>,
    pub max_open_per_key: u32,
    pub links: Links,
}

impl Default for ApprovalRules {
    fn default() -> Self {
        Self {
            tools: Vec::new(),
            servers: Vec::new(),
            skills: Vec::new(),
            agents: Vec::new(),
            timeout_seconds: 300,
            default_action: DefaultAction::Deny,
            max_hold: None,
            max_open_per_key: 1000,
            links: Links::Anonymous,
        }
    }
}

impl ApprovalRules {
    pub fn holds_tools(&self) -> bool {
        !self.tools.is_empty() || !self.servers.is_empty()
    }

    /// The rule that holds this call, in the words that a reviewer sees.
    pub fn matching(&self, call: &Call) -> Option<String> {
        match call.plane {
            Plane::Mcp => self.for_tool(&call.target, &call.operation),
            Plane::A2a => self.for_hop(&call.target, call.operations()),
            Plane::Local => self.for_names(call.server(), call.tool_names()),
            Plane::Llm => None,
        }
    }

    fn for_hop(&self, agent: &str, skills: &[String]) -> Option<String> {
        let matches_a_skill = |glob: &&WildMatch| skills.iter().any(|skill| glob.matches(skill));
        if let Some(glob) = self.skills.iter().find(matches_a_skill) {
            return Some(format!("approval.required-skills: {glob}"));
        }
        let agent = self.agents.iter().find(|id| *id == agent)?;
        Some(format!("approval.required-agents: {agent}"))
    }

    pub fn for_tool(&self, server: &str, tool: &str) -> Option<String> {
        self.for_names(Some(server), std::iter::once(tool))
    }

    fn for_names<'a>(
        &self,
        server: Option<&str>,
        names: impl Iterator<Item = &'a str> + Clone,
    ) -> Option<String> {
        let matches_a_name = |glob: &&WildMatch| names.clone().any(|name| glob.matches(name));
        if let Some(glob) = self.tools.iter().find(matches_a_name) {
            return Some(format!("approval.required-tools: {glob}"));
        }
        let server = server?;
        let server = self.servers.iter().find(|id| *id == server)?;
        Some(format!("approval.required-servers: {server}"))
    }
}
