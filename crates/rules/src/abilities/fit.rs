//! Cuts a configuration down to what one gateway understands.
//!
//! It works on plain JSON, since a later release may have written what this one has no types for.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Abilities;
use crate::Time;
use crate::policy::variables_in;
use crate::text::excerpt;

type Object = Map<String, Value>;

const LOCAL_MODE: &str = "local-tools.mode";
const DENIAL: &str = "this gateway cannot enforce a rule of this workspace until it is upgraded";

/// Something in the configuration that a gateway does not enforce as it was written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gap {
    /// The workspace that it is about, or `None` if it is about the whole installation.
    pub workspace_id: Option<String>,
    /// What is missing, and what happens in its place.
    pub text: String,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.workspace_id {
            Some(id) => write!(f, "workspace `{id}`: {}", self.text),
            None => f.write_str(&self.text),
        }
    }
}

/// An entry of the revocation list that is in force, and of a kind that the gateway is not sent.
#[derive(Clone)]
pub struct Stop {
    pub kind: String,
    pub workspace_id: String,
    /// The caller that it stops. Without one, it may stop anyone in the workspace.
    pub key_name: Option<String>,
    pub ends_at: Option<Time>,
}

/// Removes from `configuration` all that the gateway would misread, and returns what was removed.
///
/// Where that would lift a stop, a denial or a required approval, a rule that denies takes its
/// place.
pub fn fit(configuration: &mut Object, abilities: &Abilities, stops: &[Stop]) -> Vec<Gap> {
    let mut fitter = Fitter {
        abilities,
        workspace_id: None,
        gaps: Vec::new(),
    };
    fitter.strip_fields(configuration, "configuration", "the configuration");
    // Only Flightdeck signs people in, and an older gateway would refuse a list of roles.
    if let Some(Value::Object(settings)) = configuration.get_mut("settings") {
        settings.remove("oidc.roles");
    }
    fitter.strip_settings(configuration);
    fitter.fit_price_list(configuration);
    for workspace in objects_in(configuration, "workspaces") {
        fitter.workspace_id = Some(text_of(workspace, "id"));
        fitter.fit_workspace(workspace, stops);
    }
    fitter.gaps
}

/// Walks through a configuration for one gateway, and collects the gaps.
struct Fitter<'a> {
    abilities: &'a Abilities,
    /// The workspace that is being fitted.
    workspace_id: Option<String>,
    gaps: Vec<Gap>,
}

impl Fitter<'_> {
    fn report(&mut self, text: String) {
        self.gaps.push(Gap {
            workspace_id: self.workspace_id.clone(),
            text,
        });
    }

    /// The list is long, so what a gateway would misread in it is only counted.
    fn fit_price_list(&mut self, configuration: &mut Object) {
        let Some(Value::Object(prices)) = configuration.get_mut("prices") else {
            return;
        };
        let known = self.abilities.names_under("price.");
        let count_before = prices.len();
        prices.retain(|_, price| {
            let mut fields = price.as_object().into_iter().flat_map(Object::keys);
            fields.all(|field| known.contains(&field.as_str()))
        });
        let left_out = count_before - prices.len();
        if left_out > 0 {
            self.report(format!(
                "{left_out} of the install-wide prices are not understood, and are left out"
            ));
        }
    }

    fn fit_workspace(&mut self, workspace: &mut Object, stops: &[Stop]) {
        let stops_local_calls = stops_local_calls(workspace);
        self.strip_fields(workspace, "workspace", "the workspace");
        for key in objects_in(workspace, "keys") {
            let owner = format!("key `{}`", text_of(key, "name"));
            self.strip_fields(key, "key", &owner);
        }
        retain_objects(workspace, "upstreams", |upstream| {
            self.fit_upstream(upstream)
        });
        self.fit_rules(workspace);

        self.redact_unless_it_can_mask(workspace);
        let mut denials = Vec::new();
        let stripped = self.strip_settings(workspace);
        if stops_local_calls && stripped.iter().any(|key| key == LOCAL_MODE) {
            self.report(
                "every model call is denied, since its answer might ask for a tool that a rule stops"
                    .into(),
            );
            denials.push(denial(Some("plane == 'llm'".into())));
        }
        if let Some(key) = stripped
            .iter()
            .find(|key| key.starts_with("approval.required-"))
        {
            self.report(format!(
                "every call is denied, since any might need approval under `{key}`"
            ));
            denials.push(denial(None));
        }
        for stop in stops {
            if Some(&stop.workspace_id) == self.workspace_id.as_ref() {
                denials.push(self.deny_stopped(stop));
            }
        }
        // The first rule that matches decides, so these come first.
        if let Some(Value::Array(rules)) = workspace.get_mut("policies") {
            rules.splice(..0, denials);
        }
    }

    /// Without an action, the gateway would send the values to the provider as they are.
    fn redact_unless_it_can_mask(&mut self, workspace: &mut Object) {
        let settings = workspace.get_mut("settings");
        if let Some(action) = settings.and_then(|settings| settings.get_mut("pii.action"))
            && !self.abilities.reads("setting.pii.action", action)
        {
            self.report(format!(
                "`pii.action: {action}` is not understood, so PII is redacted"
            ));
            *action = "redact".into();
        }
    }

    /// Returns the rule that takes the place of a stop, and reports the gap.
    fn deny_stopped(&mut self, stop: &Stop) -> Value {
        let mut conditions = Vec::new();
        let mut calls = "every call".to_owned();
        if let Some(name) = &stop.key_name {
            // A JSON string is a CEL string too.
            conditions.push(format!("key == {}", json!(name)));
            calls += &format!(" of key `{name}`");
        }
        if let Some(end) = stop.ends_at {
            conditions.push(format!("now < timestamp({})", json!(end)));
        }
        self.report(format!(
            "a stop of the kind `{}` is not understood, so {calls} is denied",
            stop.kind
        ));
        if conditions.is_empty() {
            denial(None)
        } else {
            denial(Some(conditions.join(" && ")))
        }
    }

    /// Fits an upstream, and returns whether it can be served at all.
    fn fit_upstream(&mut self, upstream: &mut Object) -> bool {
        let owner = format!("upstream `{}`", text_of(upstream, "id"));
        // To a gateway that knows of no renewals, a token is a header that changes now and then.
        if !self.abilities.0.contains("upstream.accessToken")
            && let Some(token) = upstream.remove("accessToken")
            && let Some(value) = token["value"].as_str()
            && let Some(Value::Object(headers)) = upstream.get_mut("headers")
        {
            headers.insert("authorization".into(), format!("Bearer {value}").into());
        }
        self.strip_fields(upstream, "upstream", &owner);
        let mut is_served = upstream.contains_key("plane");
        if let Some(Value::Object(offer)) = upstream.get_mut("offer") {
            self.strip_fields(offer, "offer", &owner);
            is_served &= offer.contains_key("api");
            if let Some(Value::Object(prices)) = offer.get_mut("prices") {
                for price in prices.values_mut().filter_map(Value::as_object_mut) {
                    self.strip_fields(price, "price", &owner);
                }
            }
        }
        if !is_served {
            self.report(format!("{owner} is not served"));
        }
        is_served
    }

    /// A rule with approvers also applies to a call that an earlier rule holds, which a denial does
    /// not. So a denial that takes its place moves ahead of every rule that holds.
    fn fit_rules(&mut self, workspace: &mut Object) {
        let Some(Value::Array(rules)) = workspace.get_mut("policies") else {
            return;
        };
        let mut fitted: Vec<Value> = Vec::new();
        for mut rule in std::mem::take(rules) {
            let needs_votes = !is_empty(&rule["approvers"]) || !is_empty(&rule["quorum"]);
            if rule
                .as_object_mut()
                .is_some_and(|rule| !self.fit_rule(rule))
            {
                continue;
            }
            let first_hold = fitted
                .iter()
                .position(|it| it["action"] == "require-approval");
            match first_hold {
                Some(place) if needs_votes && rule["action"] == "deny" => {
                    fitted.insert(place, rule)
                }
                _ => fitted.push(rule),
            }
        }
        *rules = fitted;
    }

    /// Fits a policy rule, and returns whether it stays.
    fn fit_rule(&mut self, rule: &mut Object) -> bool {
        let owner = format!("policy `{}`", text_of(rule, "id"));
        let stops_nothing = stops_nothing(rule);
        let mut stripped = self.strip_fields(rule, "policy", &owner);
        if !self.reads_condition(rule) {
            self.report(format!("the `when` of {owner} is not understood"));
            rule.remove("when");
            stripped.push("when".into());
        }

        if stripped.is_empty() {
            return true;
        }
        if stops_nothing {
            self.report(format!("{owner} is left out"));
            return false;
        }

        // The calls of an unknown plane may travel inside those of any other.
        if stripped.iter().any(|field| field == "planes") {
            rule.remove("tools");
            rule.remove("when");
        }
        rule.remove("mode");
        rule.insert("action".into(), "deny".into());
        rule.insert("message".into(), DENIAL.into());
        self.report(format!("{owner} denies every call that it might match"));
        true
    }

    /// Whether the gateway can compile the rule's `when`, and knows every variable in it.
    fn reads_condition(&self, rule: &Object) -> bool {
        let Some(source) = rule.get("when").and_then(Value::as_str) else {
            return true;
        };
        variables_in(source)
            .is_ok_and(|variables| self.abilities.reads("variable", &json!(variables)))
    }

    /// Removes the settings that are not understood, and returns their keys.
    fn strip_settings(&mut self, holder: &mut Object) -> Vec<String> {
        match holder.get_mut("settings") {
            Some(Value::Object(settings)) => self.strip_fields(settings, "setting", "the settings"),
            _ => Vec::new(),
        }
    }

    /// Removes the fields that are not understood, and returns the names of those that were not
    /// empty.
    fn strip_fields(&mut self, object: &mut Object, kind: &str, owner: &str) -> Vec<String> {
        let mut stripped = Vec::new();
        object.retain(|name, value| {
            let field = format!("{kind}.{name}");
            if self.abilities.reads(&field, value) {
                return true;
            }
            // Flightdeck alone applies retention, so a gateway lacks nothing without it.
            if !is_empty(value) && !field.starts_with("setting.retention.") {
                // Only a choice among names is repeated. Any other value may be a secret.
                let is_choice = self.abilities.0.contains(&field);
                let what = if is_choice {
                    format!("{name}: {value}")
                } else {
                    name.clone()
                };
                self.report(format!("`{}` of {owner} is not understood", excerpt(&what)));
                stripped.push(name.clone());
            }
            false
        });
        stripped
    }
}

/// Whether the workspace denies or holds some local calls by a rule that does not name their plane.
///
/// A gateway without that plane understands such a rule, and would pass those calls all the same.
fn stops_local_calls(workspace: &Object) -> bool {
    let Some(Value::Object(settings)) = workspace.get("settings") else {
        return false;
    };
    if text_of(settings, LOCAL_MODE) != "enforce" {
        return false;
    }
    let is_set = |value: Option<&Value>| value.is_some_and(|value| !is_empty(value));
    let rules = workspace.get("policies").and_then(Value::as_array);
    let mut rules = rules.into_iter().flatten().filter_map(Value::as_object);
    is_set(settings.get("approval.required-tools"))
        || rules.any(|rule| !is_set(rule.get("planes")) && !stops_nothing(rule))
}

fn stops_nothing(rule: &Object) -> bool {
    text_of(rule, "action") == "allow" || text_of(rule, "mode") == "observe"
}

/// A rule that denies calls of every plane.
fn denial(condition: Option<String>) -> Value {
    json!({ "id": "upgrade-needed", "when": condition, "action": "deny", "message": DENIAL })
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        _ => false,
    }
}

fn text_of(object: &Object, field: &str) -> String {
    object
        .get(field)
        .and_then(Value::as_str)
        .unwrap_or_default()
        .to_owned()
}

fn objects_in<'a>(
    holder: &'a mut Object,
    list: &str,
) -> impl Iterator<Item = &'a mut Object> + use<'a> {
    let items = holder.get_mut(list).and_then(Value::as_array_mut);
    items.into_iter().flatten().filter_map(Value::as_object_mut)
}

/// Keeps the objects of a list for which `keep` is true. An item that is not an object stays, and
/// makes the gateway refuse that workspace.
fn retain_objects(holder: &mut Object, list: &str, mut keep: impl FnMut(&mut Object) -> bool) {
    if let Some(Value::Array(items)) = holder.get_mut(list) {
        items.retain_mut(|item| item.as_object_mut().is_none_or(&mut keep));
    }
}
