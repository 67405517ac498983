//! The fleet file: workspaces with their settings, keys, servers and webhooks.

use std::collections::{BTreeMap, HashSet};

use http::{HeaderName, HeaderValue};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::Time;
use crate::address::Reach;
use crate::settings::WorkspaceSettings;
use crate::webhook::WebhookSpec;

pub const MIN_SECRET_LENGTH: usize = 24;

/// Headers that frame a request, or that the gateway sets itself.
const RESERVED_HEADERS: &[&str] = &[
    "accept",
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "host",
    "mcp-method",
    "mcp-name",
    "mcp-protocol-version",
    "mcp-session-id",
    "transfer-encoding",
    "upgrade",
    "x-session-id",
];

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fleet {
    pub workspaces: Vec<WorkspaceSpec>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct WorkspaceSpec {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub settings: Map<String, Value>,
    #[serde(default, deserialize_with = "or_empty")]
    pub keys: Vec<KeySpec>,
    #[serde(default, alias = "mcpServers", deserialize_with = "or_empty")]
    pub mcp_servers: Vec<ServerSpec>,
    #[serde(default, deserialize_with = "or_empty")]
    pub webhooks: Vec<WebhookSpec>,
}

#[derive(Debug, Serialize, Deserialize)]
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
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerSpec {
    pub id: String,
    pub url: String,
    /// Left out, the server keeps its headers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub headers: Option<BTreeMap<String, String>>,
}

/// A heading whose lines are all commented out reads as null.
fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(input: D) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

fn expiry<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Time>, D::Error> {
    let wrong =
        |_| serde::de::Error::custom("an expiry is a time with its zone, such as 2030-01-01T00:00:00Z");
    Option::<String>::deserialize(input)?.map(|text| text.trim().parse().map_err(wrong)).transpose()
}

impl WorkspaceSpec {
    /// A spec that names nothing inside its workspace.
    pub fn named(id: String) -> Self {
        Self { id, ..Self::default() }
    }

    /// Every mistake in these workspaces, each with its place.
    pub fn problems(workspaces: &[Self]) -> Vec<String> {
        let mut problems =
            Vec::from_iter(repeated("workspace", workspaces.iter().map(|workspace| &workspace.id)));
        for workspace in workspaces {
            let place = |problem| format!("workspace `{}`: {problem}", workspace.id);
            problems.extend(workspace.own_problems().map(place));
        }
        problems
    }

    fn own_problems(&self) -> impl Iterator<Item = String> {
        let own = [
            check_id(&self.id).err(),
            WorkspaceSettings::read(&self.settings).err().map(|error| error.to_string()),
            repeated("key", self.keys.iter().map(|key| &key.name)),
            repeated("MCP server", self.mcp_servers.iter().map(|server| &server.id)),
            repeated("webhook", self.webhooks.iter().map(|webhook| &webhook.id)),
        ];
        let keys =
            self.keys.iter().map(|key| key.check().err().map(|why| format!("key `{}`: {why}", key.name)));
        let servers = self.mcp_servers.iter();
        let servers = servers
            .map(|server| server.check().err().map(|why| format!("MCP server `{}`: {why}", server.id)));
        let webhooks = self
            .webhooks
            .iter()
            .map(|hook| hook.check().err().map(|why| format!("webhook `{}`: {why}", hook.id)));
        own.into_iter().chain(keys).chain(servers).chain(webhooks).flatten()
    }
}

impl KeySpec {
    fn check(&self) -> Result<(), String> {
        if !(1..=128).contains(&self.name.len()) || self.name.contains(char::is_control) {
            return Err("a name is 1 to 128 bytes without control characters".into());
        }
        self.secret.as_deref().map_or(Ok(()), check_secret)
    }
}

pub fn check_secret(secret: &str) -> Result<(), String> {
    if secret.contains("${") {
        Err("the secret holds an unexpanded `${…}`; only `arrestor apply` expands variables".into())
    } else if secret.len() < MIN_SECRET_LENGTH {
        Err(format!("the secret needs {MIN_SECRET_LENGTH} or more characters"))
    } else if !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
        Err("the secret may hold only visible ASCII characters, and no spaces or line breaks".into())
    } else {
        Ok(())
    }
}

impl ServerSpec {
    fn check(&self) -> Result<(), String> {
        check_id(&self.id)?;
        upstream_uri(&self.url)?;
        let headers = self.headers.iter().flatten();
        let names: Vec<_> = headers.clone().map(|(name, _)| name.to_lowercase()).collect();
        repeated("header", names.iter()).map_or(Ok(()), Err)?;
        headers.into_iter().try_for_each(|(name, value)| upstream_header(name, value).map(drop))
    }
}

pub fn upstream_uri(url: &str) -> Result<http::Uri, String> {
    let mut url = url::Url::parse(url).map_err(|error| format!("the url is invalid: {error}"))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err("the url must start with http:// or https://".into());
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err("the url holds credentials; put them in `headers`".into());
    }
    Reach::Platform.check_literal(url.host_str().unwrap_or_default()).map_err(|why| why.to_string())?;
    url.set_fragment(None);
    url.as_str().parse().map_err(|error| format!("the url is invalid: {error}"))
}

pub fn upstream_header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), String> {
    let name: HeaderName = name.parse().map_err(|_| format!("{name:?} is not a header name"))?;
    if RESERVED_HEADERS.contains(&name.as_str()) {
        return Err(format!("the gateway sets the header `{name}` itself"));
    }
    let mut value: HeaderValue = value.trim().parse().map_err(|_| {
        format!("the header `{name}` holds a line break, or another character outside visible ASCII")
    })?;
    value.set_sensitive(true);
    Ok((name, value))
}

pub fn check_id(id: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let valid =
        id.len() <= 64 && id.starts_with(|c: char| c.is_ascii_alphanumeric()) && id.chars().all(allowed);
    let rule = "an id is 1 to 64 letters, digits, `-`, `_` or `.`, and starts with a letter or digit";
    if valid { Ok(()) } else { Err(rule.into()) }
}

fn repeated<'a>(what: &str, mut names: impl Iterator<Item = &'a String>) -> Option<String> {
    let mut seen = HashSet::new();
    names.find(|name| !seen.insert(*name)).map(|name| format!("the {what} `{name}` is listed twice"))
}
