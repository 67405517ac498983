//! An answer of the admin API, as templates read it. Members are named by paths such as `kill/reason`.

use arrestor_rules::text::visible;
use serde_json::Value;

#[derive(Clone)]
pub struct Item(pub Value);

fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain)).join(", "),
        other => other.to_string(),
    }
}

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

    pub fn has(&self, path: &str) -> bool {
        !matches!(self.get(path), Value::Null | Value::Bool(false))
            && self.get(path) != 0
            && !self.raw(path).is_empty()
    }

    pub fn is(&self, path: &str, text: &str) -> bool {
        self.get(path) == text
    }

    /// For a field's value. What people read goes through `text`.
    pub fn raw(&self, path: &str) -> String {
        plain(self.get(path))
    }

    pub fn text(&self, path: &str) -> String {
        visible(&self.raw(path))
    }

    /// For an item that is no object, as in a list of sentences.
    pub fn own_text(&self) -> String {
        visible(&plain(&self.0))
    }

    pub fn json(&self, path: &str) -> String {
        format!("{:#}", self.get(path))
    }

    pub fn list(&self, path: &str) -> Vec<Self> {
        self.get(path)
            .as_array()
            .into_iter()
            .flatten()
            .cloned()
            .map(Self)
            .collect()
    }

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

    pub fn session_query(&self) -> String {
        query([
            ("workspace_id", &*self.raw("workspaceId")),
            ("session_id", &*self.raw("sessionId")),
        ])
    }

    /// A call's outcome or an approval's status, with the colour that goes with it.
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
