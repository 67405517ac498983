//! How an upstream's access token is got, as a fleet file gives it.

use std::fmt;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::call::Plane;
use crate::settings::value::{as_list, choice, names, text};
use crate::text::check_expanded;
use crate::upstream::{HIDDEN_QUERY, is_same_origin, shown_url, upstream_uri};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum AuthType {
    /// Removes the `auth` that is stored.
    None,
    ClientCredentials,
    /// An admin connects the MCP server in a browser.
    #[serde(rename = "oauth")]
    OAuth,
}

impl AuthType {
    pub const ALL: [Self; 3] = [Self::None, Self::ClientCredentials, Self::OAuth];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::ClientCredentials => "client-credentials",
            Self::OAuth => "oauth",
        }
    }
}

impl<'de> Deserialize<'de> for AuthType {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let types = Self::ALL.map(|kind| (kind.name(), kind));
        choice(&mut Value::deserialize(input)?, &types)
            .map_err(|why| serde::de::Error::custom(format!("`auth.type` {why}")))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct AuthSpec {
    #[serde(rename = "type")]
    pub kind: AuthType,
    #[serde(alias = "tokenUrl", skip_serializing_if = "Option::is_none")]
    pub token_url: Option<String>,
    #[serde(alias = "clientId", skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    /// Left out, it stays as it is. It is never shown.
    #[serde(alias = "clientSecret", skip_serializing_if = "Option::is_none")]
    pub client_secret: Option<String>,
    #[serde(
        default,
        deserialize_with = "read_scopes",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub scopes: Vec<String>,
    /// Names the API to a server such as Auth0's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audience: Option<String>,
    /// Names the API as RFC 8707 has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource: Option<String>,
}

/// Reads an upstream's `auth`. A bare word gets an error that shows the form, which YAML's own does
/// not. Use it as `deserialize_with`.
pub(crate) fn read_auth<'de, D: Deserializer<'de>>(input: D) -> Result<Option<AuthSpec>, D::Error> {
    struct AuthVisitor;

    impl<'de> Visitor<'de> for AuthVisitor {
        type Value = Option<AuthSpec>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a mapping such as `{type: oauth}`")
        }

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(None)
        }

        fn visit_none<E>(self) -> Result<Self::Value, E> {
            Ok(None)
        }

        fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<Self::Value, A::Error> {
            AuthSpec::deserialize(MapAccessDeserializer::new(members)).map(Some)
        }
    }

    input.deserialize_any(AuthVisitor)
}

/// OAuth itself parts scopes with spaces, so those count as commas do.
fn read_scopes<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let value = Option::<Value>::deserialize(input)?.unwrap_or_else(|| "".into());
    let with_commas = |item: &Value| match item {
        Value::String(_) => text(item).replace(' ', ",").into(),
        other => other.clone(),
    };
    let mut list = Value::Array(as_list(&value).iter().map(with_commas).collect());
    names(&mut list).map_err(|why| serde::de::Error::custom(format!("`auth.scopes` {why}")))
}

impl AuthSpec {
    /// Each optional text, with its name in a file.
    fn texts(&self) -> [(&'static str, &Option<String>); 5] {
        [
            ("token-url", &self.token_url),
            ("client-id", &self.client_id),
            ("client-secret", &self.client_secret),
            ("audience", &self.audience),
            ("resource", &self.resource),
        ]
    }

    pub(crate) fn check(&self, plane: Plane) -> Result<(), String> {
        let type_name = self.kind.name();
        let (needed, allowed): (&[&str], &[&str]) = match self.kind {
            AuthType::None => (&[], &[]),
            AuthType::OAuth => (&[], &["client-id", "client-secret"]),
            AuthType::ClientCredentials => (
                &["token-url", "client-id"],
                &["client-secret", "audience", "resource"],
            ),
        };
        for (name, value) in self.texts() {
            match value {
                None if needed.contains(&name) => {
                    return Err(format!("`auth` of type {type_name} needs `{name}`"));
                }
                None => {}
                Some(_) if !needed.contains(&name) && !allowed.contains(&name) => {
                    return Err(format!("`auth` of type {type_name} takes no `{name}`"));
                }
                Some(value)
                    if value.trim().is_empty() || value.trim().contains(char::is_control) =>
                {
                    return Err(format!(
                        "`auth.{name}` is empty, or holds a control character"
                    ));
                }
                Some(value) => check_expanded(&format!("`auth.{name}`"), value)?,
            }
        }

        if let Some(url) = &self.token_url {
            upstream_uri(url).map_err(|why| format!("`auth.token-url`: {why}"))?;
        }
        if self.kind == AuthType::None && !self.scopes.is_empty() {
            return Err("`auth` of type none takes no `scopes`".into());
        }
        if self.kind == AuthType::OAuth && plane != Plane::Mcp {
            return Err("only an MCP server takes `auth` of type oauth".into());
        }
        if self.client_secret.is_some() && self.client_id.is_none() {
            return Err("`auth.client-secret` needs its `client-id`".into());
        }
        Ok(())
    }

    /// The same without spaces around its texts, as a paste may leave them.
    pub fn trimmed(&self) -> Self {
        let trim = |text: &Option<String>| text.as_deref().map(|it| it.trim().to_owned());
        Self {
            kind: self.kind,
            token_url: trim(&self.token_url),
            client_id: trim(&self.client_id),
            client_secret: trim(&self.client_secret),
            scopes: self.scopes.clone(),
            audience: trim(&self.audience),
            resource: trim(&self.resource),
        }
    }

    /// As it may be shown. The query of its URL may be a secret too.
    pub fn without_secret(&self) -> Self {
        Self {
            client_secret: None,
            token_url: self.token_url.as_deref().map(|url| shown_url(url.trim())),
            ..self.trimmed()
        }
    }

    /// Combines what a file has `given` with what is `stored`. `has_moved` says that the upstream
    /// has gone to another origin.
    pub fn complete(
        given: Option<&Self>,
        stored: Option<&Self>,
        has_moved: bool,
    ) -> Result<Option<Self>, &'static str> {
        let mut auth = match (given, stored) {
            (Some(given), _) if given.kind == AuthType::None => return Ok(None),
            (Some(given), _) => given.trimmed(),
            (None, Some(stored)) => stored.without_secret(),
            (None, None) => return Ok(None),
        };
        if let Some(url) = &mut auth.token_url
            && url
                .split_once('?')
                .is_some_and(|(_, query)| query == HIDDEN_QUERY)
        {
            match stored.and_then(|stored| stored.token_url.as_ref()) {
                Some(whole) if shown_url(whole) == *url => url.clone_from(whole),
                _ => return Err("has a new `token-url`, so give its query in place of `***`"),
            }
        }
        let same_client =
            stored.filter(|it| it.kind == auth.kind && it.client_id == auth.client_id);
        if auth.client_secret.is_none()
            && let Some(stored) = same_client
            && stored.client_secret.is_some()
        {
            let has_same_token_origin = match (&stored.token_url, &auth.token_url) {
                (Some(old), Some(new)) => is_same_origin(old, new),
                _ => true,
            };
            if has_moved || !has_same_token_origin {
                return Err("moves to another scheme, host or port, \
                    so give its `auth` with the `client-secret` again, or `auth: {type: none}`");
            }
            auth.client_secret = stored.client_secret.clone();
        }
        if auth.kind == AuthType::ClientCredentials && auth.client_secret.is_none() {
            return Err("needs a `client-secret` in its `auth`");
        }
        Ok(Some(auth))
    }
}
