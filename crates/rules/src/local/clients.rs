//! What is known of particular clients: their shells, their tools that only read, and the messages
//! that they write by themselves. Nothing is guessed about any other tool.

use std::borrow::Cow;

use crate::json::{self, Object};

/// Each client's shell tools.
const SHELLS: [&str; 16] = [
    // Claude Code
    "Bash",
    "PowerShell",
    "Monitor",
    // opencode, and the tool that Anthropic defines
    "bash",
    // Codex, and the tools that OpenAI defines
    "shell",
    "shell_command",
    "exec_command",
    "write_stdin",
    "local_shell",
    "container.exec",
    // Gemini CLI, Cline, Cursor and OpenHands
    "run_shell_command",
    "execute_command",
    "run_terminal_cmd",
    "run_terminal_command",
    "execute_bash",
    "terminal",
];

/// The arguments in which those tools take a command. `chars` is typed into a running one.
const COMMAND_ARGUMENTS: [&str; 3] = ["command", "cmd", "chars"];

/// Arguments of those tools that a model words anew each time.
pub(super) const SHELL_REMARKS: [&str; 3] = ["description", "justification", "explanation"];

/// The tools of Claude Code, opencode and Codex that read files, or wait for work that is running.
const READERS: [&str; 12] = [
    "Read",
    "Glob",
    "Grep",
    "BashOutput",
    "TaskOutput",
    "TaskList",
    "read",
    "glob",
    "grep",
    "view_image",
    "wait",
    "wait_agent",
];

/// The tools by which those clients change files or reach the web.
const OTHER_TOOLS: [&str; 9] = [
    "Write",
    "Edit",
    "NotebookEdit",
    "WebFetch",
    "WebSearch",
    "write",
    "edit",
    "webfetch",
    "apply_patch",
];

/// How the messages begin that clients write in the user's role.
const CLIENT_MESSAGES: [&str; 13] = [
    // Claude Code
    "Stop hook feedback:",
    "Output token limit hit.",
    "Your response was cut off because",
    "Continue from where you left off.",
    "[Your previous response had no visible output",
    "The previous response failed to produce",
    "Goal check-in:",
    "This session is being continued from",
    "CRITICAL: Respond with TEXT ONLY",
    // Codex
    "You are performing a CONTEXT CHECKPOINT",
    "Another language model started to solve",
    // opencode
    "Continue if you have next steps",
    "The following tool was executed by the user",
];
/// The tags in which they wrap others.
const CLIENT_TAGS: [&str; 6] = [
    "system-reminder",
    "task-notification",
    "environment_context",
    "turn_aborted",
    "subagent_notification",
    "skill",
];

/// Whether a text in the user's role is one that a known client writes by itself.
pub fn is_written_by_client(text: &str) -> bool {
    let text = text.trim();
    let is_wrapped_in =
        |tag: &&str| text.starts_with(&format!("<{tag}>")) && text.ends_with(&format!("</{tag}>"));
    CLIENT_MESSAGES.iter().any(|start| text.starts_with(start))
        || (text.starts_with('<') && CLIENT_TAGS.iter().any(is_wrapped_in))
}

pub(crate) fn known_tools() -> impl Iterator<Item = &'static str> {
    SHELLS.into_iter().chain(READERS).chain(OTHER_TOOLS)
}

/// Whether a tool is one that a known coding agent brings with it.
pub fn is_known_tool(tool: &str) -> bool {
    tool == super::script::TOOL || known_tools().any(|known| known.eq_ignore_ascii_case(tool))
}

pub(super) fn only_reads(tool: &str) -> bool {
    READERS.contains(&tool)
}

/// Codex waits for a running command by typing nothing into it.
pub(super) fn only_waits(tool: &str, arguments: &Object) -> bool {
    tool == "write_stdin"
        && arguments
            .member("chars")
            .is_none_or(|chars| chars.get() == r#""""#)
}

/// The command of a shell tool, with one line for each if there are several. Empty for any other.
pub(super) fn shell_command(tool: &str, arguments: &Object) -> String {
    if !SHELLS.iter().any(|shell| shell.eq_ignore_ascii_case(tool)) {
        return String::new();
    }
    let mut commands = Vec::new();
    for name in COMMAND_ARGUMENTS {
        if let Some(command) = arguments.member(name) {
            commands.push(command_line(texts_in(command.get())));
        }
    }
    if let Some(list) = arguments.member("commands") {
        commands.extend(texts_in(list.get()).into_iter().map(Cow::into_owned));
    }
    commands.join("\n")
}

/// The string itself, or those in a list.
fn texts_in(json: &str) -> Vec<Cow<'_, str>> {
    let literals = json::literals(json).map(|range| &json[range]);
    literals.map(json::unquoted).collect()
}

/// A program and its arguments as one line. Of `bash -lc SCRIPT`, only the script counts, so that a
/// rule reads the same command in every client.
fn command_line(words: Vec<Cow<str>>) -> String {
    if let [program, flag, script] = &words[..]
        && matches!(program.rsplit('/').next(), Some("sh" | "bash" | "zsh"))
        && matches!(flag.as_ref(), "-c" | "-lc")
    {
        return script.to_string();
    }
    words.join(" ")
}
