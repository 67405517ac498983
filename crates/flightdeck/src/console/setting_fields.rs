//! Describes the form of a workspace's settings. Its labels and help are in `settings.yaml`.

use std::sync::LazyLock;

use arrestor_rules::settings::{InstallSettings, Overrides, RECOMMENDED};
use arrestor_rules::yaml;
use serde::Deserialize;
use serde_json::Value;

pub static GROUPS: LazyLock<Vec<Group>> =
    LazyLock::new(|| yaml::parse(include_bytes!("settings.yaml")).expect("a test reads this file"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub id: String,
    pub title: String,
    pub fields: Vec<Field>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Field {
    pub key: String,
    pub label: String,
    pub help: String,
    pub control: Control,
    /// For a choice, its values.
    #[serde(default)]
    choices: Vec<String>,
    /// The value that holds while the workspace sets none, if there is such a value.
    default: Option<Value>,
    /// Otherwise, what holds then, in words.
    unset: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Control {
    Switch,
    Choice,
    Number,
    Dollars,
    /// A duration or a size, with its unit.
    Amount,
    /// A list, with commas.
    Names,
    /// A list, with one entry to a line.
    Patterns,
}

pub fn field(key: &str) -> Option<&'static Field> {
    let mut fields = GROUPS.iter().flat_map(|group| &group.fields);
    fields.find(|field| field.key == key)
}

impl Field {
    /// The values of a switch or a choice, each with its label.
    pub fn options(&self) -> Vec<(&str, &str)> {
        if self.control == Control::Switch {
            return vec![("true", "on"), ("false", "off")];
        }
        self.choices.iter().map(|it| (&**it, &**it)).collect()
    }

    /// What its control holds, which is nothing if the workspace sets no value.
    pub fn text_in(&self, own: &Overrides) -> String {
        own.get(&self.key)
            .map(|it| self.text(it))
            .unwrap_or_default()
    }

    fn text(&self, value: &Value) -> String {
        let separator = if self.control == Control::Patterns {
            "\n"
        } else {
            ", "
        };
        match value {
            Value::String(text) => text.clone(),
            Value::Array(items) => {
                Vec::from_iter(items.iter().map(|item| self.text(item))).join(separator)
            }
            other => other.to_string(),
        }
    }

    fn in_words(&self, value: &Value) -> String {
        match value {
            Value::Bool(true) => "on".into(),
            Value::Bool(false) => "off".into(),
            Value::Array(items) if items.is_empty() => "none".into(),
            _ if self.control == Control::Dollars => format!("${value}"),
            _ => self.text(value),
        }
    }

    /// What holds while the workspace sets no value.
    pub fn default_in_words(&self, install: &InstallSettings) -> String {
        match self.default_value(install) {
            Some(value) => self.in_words(&value),
            None => self.unset.clone().unwrap_or_default(),
        }
    }

    pub fn in_force(&self, own: &Overrides, install: &InstallSettings) -> String {
        match own.get(&self.key) {
            None | Some(Value::Null) => self.default_in_words(install),
            Some(value) => self.in_words(value),
        }
    }

    fn default_value(&self, install: &InstallSettings) -> Option<Value> {
        let loops = &install.loops;
        match self.key.strip_prefix("agentic.loop-detection.") {
            Some("enabled") => Some(loops.enabled.into()),
            Some("auto-kill") => Some(loops.auto_kill.into()),
            Some("repetition-threshold") => Some(loops.thresholds.repetitions.into()),
            Some("max-calls-per-minute") => Some(loops.thresholds.calls_per_minute.into()),
            _ => self.default.clone(),
        }
    }

    pub fn is_recommended(&self, value: &str) -> bool {
        RECOMMENDED.contains(&(&self.key, value))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use arrestor_rules::settings::WorkspaceSettings;

    use super::*;

    fn fields() -> impl Iterator<Item = &'static Field> {
        GROUPS.iter().flat_map(|group| &group.fields)
    }

    fn resolved(key: &str, value: Value) -> String {
        let own = Overrides::from([(key.to_owned(), value)]);
        let settings = WorkspaceSettings::resolve(&InstallSettings::default(), &own);
        format!("{:?}", settings.unwrap())
    }

    #[test]
    fn every_setting_has_a_field() {
        let described = BTreeSet::from_iter(fields().map(|field| field.key.as_str()));
        assert_eq!(described, BTreeSet::from_iter(WorkspaceSettings::keys()));
    }

    #[test]
    fn the_defaults_that_are_shown_are_the_true_ones() {
        for field in fields() {
            let key = &field.key;
            match field.default_value(&InstallSettings::default()) {
                Some(value) => {
                    assert_eq!(resolved(key, value), resolved(key, Value::Null), "{key}")
                }
                None => assert!(field.unset.is_some(), "{key}"),
            }
        }
    }

    #[test]
    fn the_options_of_a_field_are_valid_and_differ_in_effect() {
        for field in fields() {
            let options = field.options();
            let effects = options
                .iter()
                .map(|(value, _)| resolved(&field.key, (*value).into()));
            assert_eq!(
                BTreeSet::from_iter(effects).len(),
                options.len(),
                "{}",
                field.key
            );
        }
    }
}
