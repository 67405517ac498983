//! Codex's code mode, in which the model has one tool, `exec`. Its input is JavaScript that calls the
//! real tools, as in `await tools.exec_command({cmd: "ls"})`.
//!
//! The script is searched, not run. So this finds what a model plainly writes, and nothing that the
//! script would compute.

use std::sync::LazyLock;

use regex::Regex;

pub(super) const TOOL: &str = "exec";
const MAX_TOOLS: usize = 32;

static TOOL_USE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\btools\.([A-Za-z_]\w{0,63})\b"));
/// A command whose whole value is one string, in any of the three kinds of quotes.
static LITERAL_COMMAND: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?s)\b(?:cmd|chars|command)["']?\s*:\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`(?:[^`\\$]|\\.)*`)\s*[,}]"#,
    )
});
/// A shell tool, and the bracket after it if its arguments are written out in the call.
static SHELL_USE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\b(?:exec_command|shell_command|write_stdin)\b(\(\s*\{)?"));
/// A member that is a command, or members that are spread from elsewhere.
static COMMAND_MEMBER: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"[{,]\s*(?:["']?(?:cmd|chars|command)["']?\s*[:,}]|\.\.\.)"#));
static ESCAPE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?s)\\(.)"));

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("the pattern is valid")
}

fn tool_uses(script: &str) -> impl Iterator<Item = &str> {
    let uses = TOOL_USE.captures_iter(script);
    uses.map(|found| found.extract::<1>().1[0])
}

/// The client's own tools that the script calls. Its MCP calls are judged when they are made.
pub(super) fn tools(script: &str) -> Vec<String> {
    let mut tools: Vec<String> = Vec::new();
    for tool in tool_uses(script) {
        let is_new = !tools.iter().any(|known| known == tool);
        if is_new && !tool.starts_with("mcp__") && tools.len() < MAX_TOOLS {
            tools.push(tool.to_owned());
        }
    }
    tools
}

/// The script's shell commands, one a line. If it builds any from parts, the whole script follows.
pub(super) fn commands(script: &str) -> String {
    if !SHELL_USE.is_match(script) {
        return String::new();
    }
    let literals = LITERAL_COMMAND.captures_iter(script);
    let mut commands: Vec<String> = literals.map(|found| unquote(&found[1])).collect();
    let takes_variable = SHELL_USE
        .captures_iter(script)
        .any(|found| found.get(1).is_none());
    let without_literals = LITERAL_COMMAND.replace_all(script, "");
    if takes_variable || COMMAND_MEMBER.is_match(&without_literals) {
        commands.push(unescape(script));
    }
    commands.retain(|command| !command.is_empty());
    commands.join("\n")
}

/// Whether all that the script does is to look at a running command.
pub(super) fn only_waits(script: &str) -> bool {
    let mut uses = tool_uses(script).peekable();
    uses.peek().is_some() && uses.all(|tool| tool == "write_stdin") && commands(script).is_empty()
}

fn unquote(literal: &str) -> String {
    if let Ok(text) = serde_json::from_str(literal) {
        return text;
    }
    unescape(&literal[1..literal.len() - 1])
}

/// In `"ls\nrm x"`, a rule must find `rm` at the start of a word.
fn unescape(text: &str) -> String {
    let meaning = |escape: &regex::Captures| match &escape[1] {
        "n" => "\n".to_owned(),
        "t" => "\t".to_owned(),
        other => other.to_owned(),
    };
    ESCAPE.replace_all(text, meaning).into_owned()
}
