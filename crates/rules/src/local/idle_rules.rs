//! Finds the rules that cannot match any call while local calls are not enforced.

use wildmatch::WildMatch;

use super::{LocalMode, clients};
use crate::policy::{Mode, PolicySpec, variables_in};
use crate::settings::WorkspaceSettings;

/// The tools that a workspace's MCP servers are known to list.
pub struct ListedTools {
    pub names: Vec<String>,
    /// Whether the list of every server is known.
    pub is_complete: bool,
}

impl ListedTools {
    /// Without every list, only a known client's tool is taken to be on none.
    fn lack(&self, glob: &WildMatch) -> bool {
        if self.names.iter().any(|name| glob.matches(name)) {
            return false;
        }
        let is_pattern = glob.to_string().contains(['*', '?']);
        self.is_complete || (!is_pattern && clients::known_tools().any(|tool| glob.matches(tool)))
    }
}

/// One sentence for each such rule.
pub fn idle_rules(
    settings: &WorkspaceSettings,
    policies: &[PolicySpec],
    listed: &ListedTools,
) -> Vec<String> {
    if settings.local_mode == LocalMode::Enforce {
        return Vec::new();
    }
    let unlisted =
        |glob: &WildMatch| format!("names the tool `{glob}`, which no server is known to list");
    let mut findings = Vec::new();
    for glob in settings
        .approval
        .tools
        .iter()
        .filter(|glob| listed.lack(glob))
    {
        findings.push(format!("`approval.required-tools` {}", unlisted(glob)));
    }

    for policy in policies
        .iter()
        .filter(|policy| policy.mode == Mode::Enforce)
    {
        let rule = format!("policy `{}`", policy.id);
        let names_plane = |name: &str| {
            policy
                .planes
                .iter()
                .any(|plane| plane.eq_ignore_ascii_case(name))
        };
        let variables = policy.when.as_deref().map(variables_in);
        let variables = variables.and_then(Result::ok).unwrap_or_default();
        let is_listed = |tool: &str| listed.names.iter().any(|name| name == tool);
        let quoted_tool =
            clients::known_tools().find(|tool| policy.quotes(tool) && !is_listed(tool));
        if names_plane("local") {
            findings.push(format!("{rule} names the plane `local`"));
        } else if variables.contains(&"command") {
            findings.push(format!("{rule} reads `command`"));
        } else if policy.planes.is_empty() || (policy.planes.len() == 1 && names_plane("mcp")) {
            let mut globs = Vec::from_iter(policy.tools.iter().map(|glob| WildMatch::new(glob)));
            if variables.contains(&"tool") {
                globs.extend(quoted_tool.map(WildMatch::new));
            }
            let advice = if policy.planes.is_empty() {
                ""
            } else {
                ", and its `planes` lacks `local`"
            };
            for glob in globs.iter().filter(|glob| listed.lack(glob)) {
                findings.push(format!("{rule} {}{advice}", unlisted(glob)));
            }
        }
    }

    let consequence =
        "It applies to an agent's own tools only once `local-tools.mode` is `enforce`";
    findings
        .iter()
        .map(|finding| format!("{finding}. {consequence}"))
        .collect()
}
