//! A list of globs holds a tool exactly if one of them, read as a regular expression, matches its whole name.

use arrestor_rules::settings::{InstallSettings, WorkspaceSettings};
use regex::Regex;
use serde_json::Map;

fn as_regex(glob: &str) -> Regex {
    let pattern = regex::escape(glob).replace(r"\*", ".*").replace(r"\?", ".");
    Regex::new(&format!(r"(?s)\A{pattern}\z")).unwrap()
}

/// The input is the list, a NUL, and a tool's name.
pub fn check(input: &[u8]) -> Option<()> {
    let (list, tool) = str::from_utf8(input).ok()?.split_once('\0')?;
    let values = Map::from_iter([("approval.required-tools".into(), list.into())]);
    let stored = WorkspaceSettings::read(&values).ok()?;
    let settings = WorkspaceSettings::resolve(&InstallSettings::default(), &stored).unwrap();

    let mut globs = list
        .split([',', '\n'])
        .map(str::trim)
        .filter(|glob| !glob.is_empty());
    assert_eq!(
        settings.approval.for_tool("any", tool).is_some(),
        globs.any(|glob| as_regex(glob).is_match(tool))
    );
    Some(())
}
