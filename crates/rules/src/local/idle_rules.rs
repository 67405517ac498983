//! Finds the rules that cannot match any call, above all while local calls are not enforced.

use std::sync::LazyLock;

use regex::Regex;
use wildmatch::WildMatch;

use super::{LocalMode, clients};
use crate::Time;
use crate::call::{Call, Plane};
use crate::digest::Digest;
use crate::policy::{Facts, Mode, Policy, PolicySpec, variables_in};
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

/// A pattern in plain quotes that has `\b`, which CEL reads as a backspace there.
static BACKSPACE_IN_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let source = r#"matches\(\s*(?:'(?:[^'\\]|\\[^b])*|"(?:[^"\\]|\\[^b])*)\\b"#;
    Regex::new(source).expect("the pattern is valid")
});

/// A comparison by size with a number in quotes. That fails for an argument that is a number.
static QUOTED_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let source = r#"[\w\])]\s*[<>]=?\s*['"]-?\d+(\.\d+)?['"]|['"]-?\d+(\.\d+)?['"]\s*[<>]"#;
    Regex::new(source).expect("the pattern is valid")
});

/// One note for each rule that cannot match as it seems to be meant.
pub fn idle_rules(
    settings: &WorkspaceSettings,
    policies: &[PolicySpec],
    listed: &ListedTools,
) -> Vec<String> {
    let mut notes = awaiting_enforcement(settings, policies, listed);
    for policy in policies {
        notes.extend(mistake_in(policy).map(|mistake| format!("policy `{}` {mistake}", policy.id)));
    }
    notes
}

/// What keeps a rule from doing what it seems to say, in any mode.
pub(crate) fn mistake_in(policy: &PolicySpec) -> Option<&'static str> {
    let when = policy.when.as_deref()?;
    if BACKSPACE_IN_PATTERN.is_match(when) {
        return Some(
            "looks for a backspace, which is what `\\b` means in plain quotes. \
             For a word boundary, write the pattern as r'…'",
        );
    }
    if QUOTED_NUMBER.is_match(when) {
        return Some(
            "compares with a number in quotes, which is text. It cannot judge a call that sends \
             a number, and denies it. Leave the quotes out",
        );
    }
    if variables_in(when).ok()? != ["command"] || names_plane(policy, "local") {
        return None;
    }
    if !policy.planes.is_empty() {
        return Some(
            "reads `command`, which only local calls have, but its `planes` lacks `local`",
        );
    }
    stops_model_calls(policy).then_some(
        "also stops every call that has no `command`, model calls too. \
         Begin its `when` with `command != '' &&`",
    )
}

fn stops_model_calls(policy: &PolicySpec) -> bool {
    let Ok(compiled) = Policy::compile(std::slice::from_ref(policy)) else {
        return false;
    };
    let ruling = compiled.judge(Facts {
        call: &Call::new(Plane::Llm, "".into(), String::new(), Digest::default()),
        key_name: "",
        claims: None,
        caller: "",
        arguments: "{}",
        now: Time::default(),
    });
    ruling.denial.is_some() || ruling.hold.is_some()
}

fn names_plane(policy: &PolicySpec, name: &str) -> bool {
    policy
        .planes
        .iter()
        .any(|plane| plane.eq_ignore_ascii_case(name))
}

fn awaiting_enforcement(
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
        let variables = policy.when.as_deref().map(variables_in);
        let variables = variables.and_then(Result::ok).unwrap_or_default();
        let is_listed = |tool: &str| listed.names.iter().any(|name| name == tool);
        let quoted_tool =
            clients::known_tools().find(|tool| policy.quotes(tool) && !is_listed(tool));
        if names_plane(policy, "local") {
            findings.push(format!("{rule} names the plane `local`"));
        } else if variables.contains(&"command") {
            findings.push(format!("{rule} reads `command`"));
        } else if policy.planes.is_empty()
            || (policy.planes.len() == 1 && names_plane(policy, "mcp"))
        {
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
