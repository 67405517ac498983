//! What a held call sends beside its arguments. The reviewer is shown it, and nothing else is sent.
//!
//! A call with other extras is another call, and needs an approval of its own. The exceptions are
//! `_meta` and baggage, which real clients vary from one try to the next. There a retry joins, and
//! is sent with the values that were approved.

pub mod meta;

use std::collections::BTreeMap;

use arrestor_rules::digest::Digest;
use arrestor_rules::json::{self, Object};
use http::{HeaderMap, HeaderValue};
use serde_json::value::RawValue;

const META: &str = "params._meta";
const BAGGAGE: &str = "headers.baggage";
const INPUT_RESPONSES: &str = "params.inputResponses";
const REQUEST_STATE: &str = "params.requestState";
/// As long as the standard lets `tracestate` be, with its quotes.
const MAX_ID_BYTES: usize = 514;

/// Whether a value can pass for an id, which a retry may change. Anything more could carry
/// content that nobody has reviewed.
pub fn is_id(value: &RawValue) -> bool {
    value.get().len() <= MAX_ID_BYTES && !value.get().starts_with(['{', '['])
}

/// Each value's JSON, by a name such as `params._meta`, `headers.anthropic-beta` or `query`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Extras(BTreeMap<String, String>);

impl Extras {
    /// Reads what `to_json` wrote.
    pub(super) fn parse(text: &str) -> Self {
        let object = Object::parse(text).unwrap_or_default();
        let members = object
            .members()
            .map(|(name, value)| (name.into(), value.get().into()));
        Self(members.collect())
    }

    /// Empty if there are none.
    pub(super) fn to_json(&self) -> String {
        if self.0.is_empty() {
            return String::new();
        }
        json::object(
            self.0
                .iter()
                .map(|(name, value)| (name.as_str(), value.as_str())),
        )
    }

    pub fn add(&mut self, name: &str, json: &str) {
        self.0.insert(name.into(), json.into());
    }

    /// Adds the members of an object in the message, but for those `covered` in another way.
    pub fn add_members(&mut self, object_name: &str, object: &Object, covered: &[&str]) {
        for (name, value) in object.members() {
            if !covered.contains(&name) && value.get() != "null" {
                self.add(&format!("{object_name}.{name}"), value.get());
            }
        }
    }

    /// Adds the baggage, and the headers that `is_reviewed` picks.
    pub fn add_headers(&mut self, headers: &HeaderMap, is_reviewed: impl Fn(&str) -> bool) {
        for name in headers.keys() {
            if name == "baggage" || is_reviewed(name.as_str()) {
                let lines = headers.get_all(name).iter();
                let lines: Vec<_> = lines
                    .map(|line| String::from_utf8_lossy(line.as_bytes()))
                    .collect();
                self.add(&format!("headers.{name}"), &json::quoted(&lines.join(",")));
            }
        }
    }

    pub fn add_query(&mut self, query: Option<&str>) {
        if let Some(query) = query {
            self.add("query", &json::quoted(query));
        }
    }

    pub(super) fn set_answers(&mut self, json: &str) {
        self.add(INPUT_RESPONSES, json);
    }

    /// Replaces the baggage of a request by the one that was approved.
    pub fn restore_baggage(&self, headers: &mut HeaderMap) {
        headers.remove("baggage");
        if let Some(approved) = self.0.get(BAGGAGE)
            && let Ok(value) = HeaderValue::from_bytes(json::unquoted(approved).as_bytes())
        {
            headers.insert("baggage", value);
        }
    }

    /// Whether it answers only these questions.
    pub(super) fn answers_only(&self, questions: &[String]) -> bool {
        let answers = match self.0.get(INPUT_RESPONSES) {
            Some(answers) if answers != "null" => answers,
            _ => return true,
        };
        let Ok(answers) = Object::parse(answers) else {
            return false;
        };
        answers
            .members()
            .all(|(name, _)| questions.iter().any(|question| question == name))
    }

    /// What must stay the same from one round of a call to the next.
    pub(super) fn without_answers(mut self) -> Self {
        self.0.remove(INPUT_RESPONSES);
        self.0.remove(REQUEST_STATE);
        self
    }

    /// Extends the binding of a call. Without extras, it stays as the first release made it.
    pub(super) fn bind(&self, mut binding: Digest) -> Digest {
        for (name, json) in &self.0 {
            if name != META && name != BAGGAGE {
                let value = json::canonical_digest(json).unwrap_or_else(|_| Digest::of(json));
                binding = Digest::of_parts(&[&binding.0, name.as_bytes(), &value.0]);
            }
        }
        binding
    }

    /// Whether a call with these extras is another than the same call without any.
    pub(super) fn changes_binding(&self) -> bool {
        self.bind(Digest::default()) != Digest::default()
    }

    fn meta(&self) -> Option<&str> {
        self.0.get(META).map(String::as_str)
    }
}
