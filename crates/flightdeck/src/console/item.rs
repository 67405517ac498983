//! JSON from the admin API, in the form in which templates read it.

use arrestor_rules::text::visible;
use serde_json::Value;

/// A JSON value whose members are named by paths such as `kill/reason`.
#[derive(Clone)]
pub struct Item(pub Value);

/// Writes a value as text without quotes. The items of an array are separated by commas.
fn plain_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => {
            let texts: Vec<_> = items.iter().map(plain_text).collect();
            texts.join(", ")
        }
        other => other.to_string(),
    }
}

/// Builds a query string from the pairs whose value is not empty.
pub fn query<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let given = pairs.into_iter().filter(|(_, value)| !value.is_empty());
    url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs(given)
        .finish()
}

pub fn dollars(amount: f64) -> String {
    if amount > 0.0 && amount < 1.0 {
        format!("${amount:.4}")
    } else {
        format!("${:.2}", amount.abs())
    }
}

impl Item {
    pub fn get(&self, path: &str) -> &Value {
        path.split('/').fold(&self.0, |value, name| &value[name])
    }

    /// Returns whether a member is there and is not null, false, zero or empty.
    pub fn has(&self, path: &str) -> bool {
        !matches!(self.get(path), Value::Null | Value::Bool(false))
            && self.get(path) != 0
            && !self.raw(path).is_empty()
    }

    pub fn is(&self, path: &str, text: &str) -> bool {
        self.get(path) == text
    }

    /// Returns a member's text unchanged, for a field's value. Text that people read goes through
    /// `text` instead.
    pub fn raw(&self, path: &str) -> String {
        plain_text(self.get(path))
    }

    /// Returns a member's text, with hidden characters made visible.
    pub fn text(&self, path: &str) -> String {
        visible(&self.raw(path))
    }

    /// Returns the text of an item that is not an object, as in a list of sentences.
    pub fn own_text(&self) -> String {
        visible(&plain_text(&self.0))
    }

    pub fn json(&self, path: &str) -> String {
        format!("{:#}", self.get(path))
    }

    pub fn list(&self, path: &str) -> Vec<Self> {
        match self.get(path).as_array() {
            Some(items) => items.iter().cloned().map(Self).collect(),
            None => Vec::new(),
        }
    }

    /// Returns a timestamp to the second, as in `2026-03-01 09:00:00`.
    pub fn time(&self, path: &str) -> String {
        self.raw(path)
            .get(..19)
            .unwrap_or_default()
            .replace('T', " ")
    }

    pub fn cost(&self) -> String {
        self.get("costUsd")
            .as_f64()
            .map_or("unpriced".into(), dollars)
    }

    /// Returns the query string that names this item's session.
    pub fn session_query(&self) -> String {
        query([
            ("workspace_id", &*self.raw("workspaceId")),
            ("session_id", &*self.raw("sessionId")),
        ])
    }

    /// Returns the colour and the text for a call's outcome or an approval's status.
    pub fn badge(&self) -> (&'static str, String) {
        let word = if self.has("decision") {
            self.raw("outcome")
        } else {
            self.raw("status")
        };
        match word.as_str() {
            "success" | "approved" => ("good", word),
            "refused" => ("bad", format!("DENY {}", self.raw("status"))),
            "denied" | "error" => ("bad", word),
            "" => ("info", "running".into()),
            _ => ("warn", word.replace('_', " ")),
        }
    }
}
