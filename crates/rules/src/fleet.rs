//! The fleet file: workspaces with their settings, keys, issuers, upstreams, policies and webhooks.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::Time;
use crate::budget::KeyBudget;
use crate::call::Plane;
use crate::issuer::{self, IssuerSpec};
use crate::policy::{Policy, PolicySpec};
use crate::settings::WorkspaceSettings;
use crate::settings::value::{list, text};
use crate::text::check_expanded;
use crate::upstream::UpstreamSpec;
use crate::webhook::WebhookSpec;

const MIN_SECRET_LENGTH: usize = 24;
const MAX_KEY_NAME_BYTES: usize = 128;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fleet {
    pub workspaces: Vec<WorkspaceSpec>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct WorkspaceSpec {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub settings: Map<String, Value>,
    #[serde(default, deserialize_with = "or_empty")]
    pub keys: Vec<KeySpec>,
    // An export leaves out an empty list, so that the first release can still read it.
    #[serde(
        default,
        deserialize_with = "or_empty",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub issuers: Vec<IssuerSpec>,
    #[serde(default, alias = "mcpServers", deserialize_with = "or_empty")]
    pub mcp_servers: Vec<UpstreamSpec>,
    #[serde(default, deserialize_with = "or_empty")]
    pub agents: Vec<UpstreamSpec>,
    #[serde(default, deserialize_with = "or_empty")]
    pub providers: Vec<UpstreamSpec>,
    /// A list replaces the old one. Left out, that stays.
    #[serde(
        default,
        deserialize_with = "given",
        skip_serializing_if = "Option::is_none"
    )]
    pub policies: Option<Vec<PolicySpec>>,
    #[serde(default, deserialize_with = "or_empty")]
    pub webhooks: Vec<WebhookSpec>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct KeySpec {
    /// A name of the form `ISSUER:NAME` stands for a caller with tokens, and takes no secret.
    pub name: String,
    /// Left out, the key keeps its secret, so that an export can be applied again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    #[serde(
        default,
        alias = "expiresAt",
        deserialize_with = "expiry",
        skip_serializing_if = "Option::is_none"
    )]
    pub expires_at: Option<Time>,
    /// The A2A agent that calls with this key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    #[serde(
        default,
        deserialize_with = "or_empty",
        skip_serializing_if = "KeyBudget::is_empty"
    )]
    pub budget: KeyBudget,
}

/// Returns a warning for each blank field that changes which calls a rule matches. A blank is not
/// an error, because programs send null for "none".
pub fn blank_rule_fields(file: &[u8]) -> Vec<String> {
    let is_blank = |field: &Value| list(field).is_ok_and(|names| names.is_empty());
    let file: Value = crate::yaml::parse(file).unwrap_or_default();

    let mut warnings = Vec::new();
    for workspace in file["workspaces"].as_array().into_iter().flatten() {
        for rule in workspace["policies"].as_array().into_iter().flatten() {
            let workspace_id = text(&workspace["id"]);
            let rule_id = text(&rule["id"]);
            for field in ["planes", "tools", "when"] {
                if rule.get(field).is_some_and(is_blank) {
                    warnings.push(format!(
                        "workspace `{workspace_id}`: policy `{rule_id}`: \
                         `{field}` is blank, so it counts as left out"
                    ));
                }
            }
        }
    }
    warnings
}

/// Reads null as the empty value, because a heading whose lines are all commented out reads as
/// null.
pub(crate) fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

/// Reads a field that is present as `Some`, even if it is null.
fn given<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<Option<T>, D::Error> {
    or_empty(input).map(Some)
}

fn expiry<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Time>, D::Error> {
    let wrong = |_| {
        serde::de::Error::custom("an expiry is a time with its zone, such as 2030-01-01T00:00:00Z")
    };
    Option::<String>::deserialize(input)?
        .map(|text| text.trim().parse().map_err(wrong))
        .transpose()
}

impl WorkspaceSpec {
    /// A spec that names nothing inside its workspace.
    pub fn named(id: String) -> Self {
        Self {
            id,
            ..Self::default()
        }
    }

    pub fn upstreams(&self, plane: Plane) -> &[UpstreamSpec] {
        match plane {
            Plane::Mcp => &self.mcp_servers,
            Plane::Llm => &self.providers,
            Plane::A2a => &self.agents,
            Plane::Local => &[],
        }
    }

    /// `plane` must be one that has upstreams.
    pub fn upstreams_mut(&mut self, plane: Plane) -> &mut Vec<UpstreamSpec> {
        match plane {
            Plane::Mcp => &mut self.mcp_servers,
            Plane::Llm => &mut self.providers,
            Plane::A2a => &mut self.agents,
            Plane::Local => unreachable!("local calls have no upstreams"),
        }
    }

    /// Every mistake in these workspaces, each with its place.
    pub fn problems(workspaces: &[Self]) -> Vec<String> {
        let mut problems = Vec::new();
        let ids = workspaces.iter().map(|workspace| &workspace.id);
        if let Some(problem) = repeated("workspace", ids) {
            problems.push(problem);
        }
        for workspace in workspaces {
            for problem in workspace.own_problems() {
                problems.push(format!("workspace `{}`: {problem}", workspace.id));
            }
        }
        problems
    }

    /// Every mistake in this one workspace.
    fn own_problems(&self) -> Vec<String> {
        let policies = self.policies.as_deref().unwrap_or_default();
        let mut problems = Vec::new();

        if let Err(why) = check_id(&self.id) {
            problems.push(why);
        }
        if let Err(error) = WorkspaceSettings::read(&self.settings) {
            problems.push(error.to_string());
        }
        let duplicates = [
            repeated("key", self.keys.iter().map(|key| &key.name)),
            repeated("issuer", self.issuers.iter().map(|issuer| &issuer.id)),
            repeated("policy", policies.iter().map(|policy| &policy.id)),
            repeated("webhook", self.webhooks.iter().map(|webhook| &webhook.id)),
        ];
        problems.extend(duplicates.into_iter().flatten());

        for key in &self.keys {
            if let Err(why) = key.check() {
                problems.push(format!("key `{}`: {why}", key.name));
            }
        }
        for issuer in &self.issuers {
            if let Err(why) = issuer.check() {
                problems.push(format!("issuer `{}`: {why}", issuer.id));
            }
        }
        for plane in Plane::WITH_UPSTREAMS {
            let noun = plane.noun();
            let upstreams = self.upstreams(plane);
            for upstream in upstreams {
                if let Err(why) = upstream.check(plane) {
                    problems.push(format!("{noun} `{}`: {why}", upstream.id));
                }
            }
            if let Some(problem) = repeated(noun, upstreams.iter().map(|upstream| &upstream.id)) {
                problems.push(problem);
            }
        }
        for (index, policy) in policies.iter().enumerate() {
            if let Err(why) = Policy::check(policy) {
                problems.push(format!("policy {}, `{}`: {why}", index + 1, policy.id));
            }
        }
        for webhook in &self.webhooks {
            if let Err(why) = webhook.check() {
                problems.push(format!("webhook `{}`: {why}", webhook.id));
            }
        }
        problems
    }
}

impl KeySpec {
    fn check(&self) -> Result<(), String> {
        let may_be_token_caller = self.secret.is_none() && issuer::id_in(&self.name).is_some();
        let max_bytes = if may_be_token_caller {
            issuer::MAX_CALLER_BYTES
        } else {
            MAX_KEY_NAME_BYTES
        };
        if !(1..=max_bytes).contains(&self.name.len()) || self.name.contains(char::is_control) {
            return Err(format!(
                "a name is 1 to {max_bytes} bytes without control characters"
            ));
        }
        if let Some(agent) = &self.agent {
            check_id(agent).map_err(|why| format!("`agent`: {why}"))?;
        }
        if let Some(secret) = &self.secret {
            check_secret(secret)?;
        }
        Ok(())
    }
}

pub fn check_secret(secret: &str) -> Result<(), String> {
    check_expanded("the secret", secret)?;
    if secret.len() < MIN_SECRET_LENGTH {
        Err(format!(
            "the secret needs {MIN_SECRET_LENGTH} or more characters"
        ))
    } else if !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
        Err(
            "the secret may hold only visible ASCII characters, and no spaces or line breaks"
                .into(),
        )
    } else {
        Ok(())
    }
}

pub fn check_id(id: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let valid = id.len() <= 64
        && id.starts_with(|c: char| c.is_ascii_alphanumeric())
        && id.chars().all(allowed);
    let rule =
        "an id is 1 to 64 letters, digits, `-`, `_` or `.`, and starts with a letter or digit";
    if valid { Ok(()) } else { Err(rule.into()) }
}

/// A message about the first name that is listed twice, if any is.
pub(crate) fn repeated<'a>(
    what: &str,
    mut names: impl Iterator<Item = &'a String>,
) -> Option<String> {
    let mut seen = HashSet::new();
    let name = names.find(|name| !seen.insert(*name))?;
    Some(format!("the {what} `{name}` is listed twice"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_would_be_stored_and_never_work_is_named() {
        let provider = |rest| {
            format!(
                "providers: [{{ id: p, url: 'http://a.example', api: openai, models: m, {rest} }}]"
            )
        };
        for (part, message) in [
            (
                "keys: [{ name: k, secret: $THE_TRIAGE_AGENTS_OWN_KEY }]".into(),
                "write `${NAME}`",
            ),
            (provider("api-key: '%OPENAI_API_KEY%'"), "write `${NAME}`"),
            (
                provider("prices: { 'a*, b*': { input: 1, output: 1 } }"),
                "an entry of its own",
            ),
            (
                provider("prices: { “m”: { input: 1, output: 1 } }"),
                "plain quotes",
            ),
        ] {
            let workspace = crate::yaml::parse(format!("id: acme\n{part}").as_bytes()).unwrap();
            let problems = WorkspaceSpec::problems(&[workspace]).concat();
            assert!(problems.contains(message), "{part}: {problems}");
        }
    }
}
