//! Settings as people write them, checked against a catalogue and stored in one canonical form.

mod evidence;
mod install;
pub(crate) mod value;
mod workspace;

use std::collections::BTreeMap;

pub use evidence::{Capture, CaptureMode, Retention};
pub use install::{InstallSettings, LoopSettings};
use serde_json::{Map, Value};
pub use value::{as_list, number, number_flag, optional_number, size_in_bytes};
pub use workspace::{
    DEFAULT_UPSTREAM_IDLE_TIMEOUT, McpRefusals, RECOMMENDED, WhenMissing, WorkspaceSettings,
};

use crate::text::{excerpt, visible};

/// Settings by dotted key. In a change, null removes the key.
pub type Overrides = BTreeMap<String, Value>;

/// A key, and how to put its value into `T`. Reading a value also rewrites it in canonical form.
type Setting<T> = (&'static str, fn(&mut T, &mut Value) -> Result<(), String>);

#[derive(Debug, thiserror::Error)]
pub enum SettingError {
    #[error("`{key}` is not a setting of this release; the nearest known one is `{nearest}`")]
    Unknown { key: String, nearest: &'static str },
    #[error("`{0}` is set twice")]
    Twice(String),
    #[error("`{key}` {problem}")]
    Invalid { key: String, problem: String },
}

/// Turns nested keys into dotted ones, which `respell` may then rename.
fn flatten(
    document: &Map<String, Value>,
    respell: fn(String) -> String,
) -> Result<Overrides, SettingError> {
    let mut flat = Overrides::new();
    let mut pending: Vec<_> = document
        .iter()
        .map(|(key, value)| (key.trim().to_owned(), value))
        .collect();
    while let Some((key, value)) = pending.pop() {
        if let Value::Object(members) = value {
            for (name, member) in members {
                pending.push((format!("{key}.{}", name.trim()), member));
            }
            continue;
        }
        let key = respell(key);
        if flat.insert(key.clone(), value.clone()).is_some() {
            return Err(SettingError::Twice(key));
        }
    }
    Ok(flat)
}

/// Puts each value into `target`, and rewrites it in canonical form. A null sets nothing.
fn apply<T>(
    catalogue: &[Setting<T>],
    target: &mut T,
    overrides: &mut Overrides,
) -> Result<(), SettingError> {
    for (key, value) in overrides {
        let Some((_, set)) = catalogue.iter().find(|(known, _)| known == key) else {
            return Err(unknown_key_error(catalogue, key, value));
        };
        if !value.is_null() {
            set(target, value).map_err(|problem| SettingError::Invalid {
                key: key.clone(),
                problem,
            })?;
        }
    }
    Ok(())
}

/// Explains a key that is not in the catalogue. It is either an empty heading or a misspelling.
fn unknown_key_error<T>(catalogue: &[Setting<T>], key: &str, value: &Value) -> SettingError {
    let prefix = format!("{key}.");
    let is_heading = catalogue
        .iter()
        .any(|(known, _)| known.starts_with(&prefix));
    if value.is_null() && is_heading {
        return SettingError::Invalid {
            key: key.to_owned(),
            problem: "is a heading with no setting under it".into(),
        };
    }

    // A known key that starts with what was typed is nearer than any other.
    let typed = excerpt(key).to_lowercase();
    let distance = |known: &&str| {
        (
            !known.starts_with(&typed),
            strsim::levenshtein(known, &typed),
        )
    };
    let nearest = catalogue
        .iter()
        .map(|setting| setting.0)
        .min_by_key(distance)
        .unwrap_or_default();
    SettingError::Unknown {
        key: visible(key),
        nearest,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn document(yaml: &str) -> Map<String, Value> {
        crate::yaml::parse(yaml.as_bytes()).unwrap()
    }

    #[test]
    fn every_way_of_writing_a_setting_is_stored_alike() {
        let spellings = [
            r#"{"approval.required-tools": " delete_* , refund,", "approval.timeout-seconds": "300",
                "approval.default-action": "DENY", "agentic.loop-detection.auto-kill": "TRUE"}"#,
            "\u{feff}approval:\r\n  required-tools: [delete_*, refund]\r\n  timeout-seconds: 300\r\n  \
             default-action: deny\r\nagentic.loop-detection: {auto-kill: true}\r\n",
        ];
        for spelling in spellings {
            let expected = json!({
                "approval.required-tools": ["delete_*", "refund"],
                "approval.timeout-seconds": 300,
                "approval.default-action": "deny",
                "agentic.loop-detection.auto-kill": true,
            });
            assert_eq!(
                json!(WorkspaceSettings::read(&document(spelling)).unwrap()),
                expected
            );
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (yaml, message) in [
            (
                "approval.timeout-second: 5",
                "the nearest known one is `approval.timeout-seconds`",
            ),
            (
                "approval.timeout-seconds: 5m",
                "must be a whole number from 1 to 604800, not \"5m\"",
            ),
            (
                "approval.default-action: allow",
                "must be one of deny, approve",
            ),
            ("approval.required-tools: a;b", "separate names with commas"),
            ("approval.required-tools: a b", "separate names with commas"),
            ("approval.required-tools: crm::refund", "without its server"),
            ("approval.required-tools: «delete_*»", "use plain quotes"),
            ("approval.required-tools: delete_*\u{ad}", "delete_*\\u00ad"),
            (
                "session:\n  # when-missing: key",
                "`session` is a heading with no setting",
            ),
            ("pii.patterns: [‘EMP-1’]", "use plain quotes"),
            ("approval.required-servers: prod-*", "takes exact ids"),
            (
                "approval: {timeout-seconds: 1}\napproval.timeout-seconds: 2",
                "is set twice",
            ),
        ] {
            let error = WorkspaceSettings::read(&document(yaml))
                .unwrap_err()
                .to_string();
            assert!(error.contains(message), "{error}");
        }
    }

    #[test]
    fn all_three_spellings_of_install_settings_mean_the_same() {
        for prefix in [
            "gateway.agentic",
            "dvara.mcp-gateway.agentic",
            "dvara.agentic",
        ] {
            let yaml = format!("{prefix}:\n  loop-detection:\n    repetition-threshold: 7");
            let stored = InstallSettings::read(&document(&yaml)).unwrap();
            let settings = InstallSettings::resolve(&stored).unwrap();
            assert_eq!(settings.loops.thresholds.repetitions, 7);
        }
    }

    #[test]
    fn a_threshold_that_the_history_could_never_show_is_refused() {
        let stored = WorkspaceSettings::read(&document(
            "agentic.loop-detection.repetition-threshold: 101",
        ))
        .unwrap();
        let error = WorkspaceSettings::resolve(&InstallSettings::default(), &stored).unwrap_err();
        assert!(error.to_string().contains("history-size"), "{error}");
    }
}
