//! The fleet file: workspaces with their settings, keys, upstreams, policies and webhooks.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::Time;
use crate::call::Plane;
use crate::policy::{Policy, PolicySpec};
use crate::settings::WorkspaceSettings;
use crate::settings::value::{list, text};
use crate::text::check_expanded;
use crate::upstream::UpstreamSpec;
use crate::webhook::WebhookSpec;

const MIN_SECRET_LENGTH: usize = 24;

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

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct KeySpec {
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
}

/// A note for each blank field that changes which calls a rule matches. Programs send null for "none", so it is no error.
pub fn blank_rule_fields(file: &[u8]) -> Vec<String> {
    let is_blank = |field: &Value| list(field).is_ok_and(|names| names.is_empty());
    let file: Value = crate::yaml::parse(file).unwrap_or_default();
    let mut notes = Vec::new();
    for workspace in file["workspaces"].as_array().into_iter().flatten() {
        for rule in workspace["policies"].as_array().into_iter().flatten() {
            let blank = ["planes", "tools", "when"]
                .into_iter()
                .filter(|it| rule.get(it).is_some_and(is_blank));
            let (workspace, rule) = (text(&workspace["id"]), text(&rule["id"]));
            notes.extend(blank.map(|field| {
                format!(
                    "workspace `{workspace}`: policy `{rule}`: `{field}` is blank, so it counts as left out"
                )
            }));
        }
    }
    notes
}

/// A heading whose lines are all commented out reads as null.
pub(crate) fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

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
        }
    }

    pub fn upstreams_mut(&mut self, plane: Plane) -> &mut Vec<UpstreamSpec> {
        match plane {
            Plane::Mcp => &mut self.mcp_servers,
            Plane::Llm => &mut self.providers,
            Plane::A2a => &mut self.agents,
        }
    }

    /// Every mistake in these workspaces, each with its place.
    pub fn problems(workspaces: &[Self]) -> Vec<String> {
        let mut problems = Vec::from_iter(repeated(
            "workspace",
            workspaces.iter().map(|workspace| &workspace.id),
        ));
        for workspace in workspaces {
            let place = |problem| format!("workspace `{}`: {problem}", workspace.id);
            problems.extend(workspace.own_problems().map(place));
        }
        problems
    }

    fn own_problems(&self) -> impl Iterator<Item = String> {
        let own = [
            check_id(&self.id).err(),
            WorkspaceSettings::read(&self.settings)
                .err()
                .map(|error| error.to_string()),
            repeated("key", self.keys.iter().map(|key| &key.name)),
            repeated(
                "policy",
                self.policies.iter().flatten().map(|policy| &policy.id),
            ),
            repeated("webhook", self.webhooks.iter().map(|webhook| &webhook.id)),
        ];
        let keys = self.keys.iter().map(|key| {
            key.check()
                .err()
                .map(|why| format!("key `{}`: {why}", key.name))
        });
        let upstreams = Plane::ALL.into_iter().flat_map(|plane| {
            let (noun, specs) = (plane.noun(), self.upstreams(plane).iter());
            let check = move |spec: &UpstreamSpec| {
                spec.check(plane)
                    .err()
                    .map(|why| format!("{noun} `{}`: {why}", spec.id))
            };
            specs
                .clone()
                .map(check)
                .chain([repeated(noun, specs.map(|spec| &spec.id))])
        });
        let policies = self
            .policies
            .iter()
            .flatten()
            .zip(1..)
            .map(|(spec, number)| {
                Policy::check(spec)
                    .err()
                    .map(|why| format!("policy {number}, `{}`: {why}", spec.id))
            });
        let webhooks = self.webhooks.iter().map(|hook| {
            hook.check()
                .err()
                .map(|why| format!("webhook `{}`: {why}", hook.id))
        });
        own.into_iter()
            .chain(keys)
            .chain(upstreams)
            .chain(policies)
            .chain(webhooks)
            .flatten()
    }
}

impl KeySpec {
    fn check(&self) -> Result<(), String> {
        if !(1..=128).contains(&self.name.len()) || self.name.contains(char::is_control) {
            return Err("a name is 1 to 128 bytes without control characters".into());
        }
        self.agent
            .as_deref()
            .map(check_id)
            .transpose()
            .map_err(|why| format!("`agent`: {why}"))?;
        self.secret.as_deref().map_or(Ok(()), check_secret)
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

pub(crate) fn repeated<'a>(
    what: &str,
    mut names: impl Iterator<Item = &'a String>,
) -> Option<String> {
    let mut seen = HashSet::new();
    names
        .find(|name| !seen.insert(*name))
        .map(|name| format!("the {what} `{name}` is listed twice"))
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
