//! An MCP server, a model provider or an A2A agent, as a fleet file gives it.

use std::collections::BTreeMap;

use http::{HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::address::Reach;
use crate::call::Plane;
use crate::fleet::{check_id, or_empty, repeated};
use crate::prices::Price;
use crate::settings::value::{choice, list};
use crate::text::{check_expanded, check_pasted};
use crate::upstream_auth::{AuthSpec, read_auth};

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
    "x-delegation-chain",
    "x-session-id",
];

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct UpstreamSpec {
    pub id: String,
    pub url: String,
    /// Left out, these two stay as they are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub headers: Option<BTreeMap<String, String>>,
    #[serde(default, alias = "apiKey", skip_serializing_if = "Option::is_none")]
    pub api_key: Option<String>,
    /// How Flightdeck gets and renews its access token. Left out, it stays as it is.
    #[serde(
        default,
        deserialize_with = "read_auth",
        skip_serializing_if = "Option::is_none"
    )]
    pub auth: Option<AuthSpec>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api: Option<Api>,
    #[serde(
        default,
        deserialize_with = "list",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub models: Vec<String>,
    #[serde(
        default,
        deserialize_with = "or_empty",
        skip_serializing_if = "BTreeMap::is_empty"
    )]
    pub prices: BTreeMap<String, Price>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    OpenAi,
    Anthropic,
    Gemini,
}

impl Api {
    pub const ALL: [Self; 3] = [Self::OpenAi, Self::Anthropic, Self::Gemini];

    pub fn name(self) -> &'static str {
        match self {
            Self::OpenAi => "openai",
            Self::Anthropic => "anthropic",
            Self::Gemini => "gemini",
        }
    }
}

impl<'de> Deserialize<'de> for Api {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        choice(
            &mut Value::deserialize(input)?,
            &Self::ALL.map(|api| (api.name(), api)),
        )
        .map_err(|why| serde::de::Error::custom(format!("`api` {why}")))
    }
}

/// What a provider serves, and at what price.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Offer {
    pub api: Api,
    pub models: Vec<String>,
    pub prices: BTreeMap<String, Price>,
}

impl UpstreamSpec {
    pub fn offer(&self) -> Option<Offer> {
        Some(Offer {
            api: self.api?,
            models: self.models.clone(),
            prices: self.prices.clone(),
        })
    }

    pub(crate) fn check(&self, plane: Plane) -> Result<(), String> {
        check_id(&self.id)?;
        upstream_uri(&self.url)?;

        let has_api_and_models = self.api.is_some() && !self.models.is_empty();
        let has_no_provider_fields = self.api.is_none()
            && self.api_key.is_none()
            && self.models.is_empty()
            && self.prices.is_empty();
        match plane {
            Plane::Llm if !has_api_and_models => {
                return Err("it needs an `api` and its `models`; `\"*\"` is every model".into());
            }
            Plane::Mcp | Plane::A2a if !has_no_provider_fields => {
                return Err("only a provider takes `api`, `api-key`, `models` and `prices`".into());
            }
            _ => {}
        }

        if let Some(auth) = &self.auth {
            auth.check(plane)?;
        }
        if let Some(key) = &self.api_key {
            upstream_header("api-key", key)?;
            check_expanded("`api-key`", key)?;
        }
        for (model, price) in &self.prices {
            if model.contains(',') || model.contains("${") || model.trim() != model {
                return Err(format!(
                    "`prices` has {model:?}: give each model or glob an entry of its own"
                ));
            }
            check_pasted(model).map_err(|why| format!("`prices` {why}"))?;
            price
                .check()
                .map_err(|why| format!("the price of `{model}` {why}"))?;
        }

        let headers = self.headers.iter().flatten();
        let names: Vec<_> = headers
            .clone()
            .map(|(name, _)| name.to_lowercase())
            .collect();
        if let Some(problem) = repeated("header", names.iter()) {
            return Err(problem);
        }
        for (name, value) in headers {
            upstream_header(name, value)?;
        }
        Ok(())
    }
}

/// Checks a URL that requests will be sent to, and returns it without its fragment.
pub fn upstream_uri(url: &str) -> Result<http::Uri, String> {
    let mut url = url::Url::parse(url).map_err(|error| format!("the url is invalid: {error}"))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err("the url must start with http:// or https://".into());
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err("the url holds credentials; put them in `headers`".into());
    }
    Reach::Platform
        .check_literal(url.host_str().unwrap_or_default())
        .map_err(|why| why.to_string())?;
    url.set_fragment(None);
    url.as_str()
        .parse()
        .map_err(|error| format!("the url is invalid: {error}"))
}

/// Stands for a URL's query wherever the URL is shown, because some servers take a token there.
pub const HIDDEN_QUERY: &str = "***";

/// Returns the URL with its query hidden.
pub fn shown_url(url: &str) -> String {
    match url.split_once('?') {
        Some((base, _)) => format!("{base}?{HIDDEN_QUERY}"),
        None => url.into(),
    }
}

/// Whether two URLs have the same scheme, host and port.
///
/// No stored secret follows a URL to another origin. Otherwise whoever may edit the URL could have
/// the secret sent to themselves.
pub fn is_same_origin(one: &str, other: &str) -> bool {
    match (url::Url::parse(one), url::Url::parse(other)) {
        (Ok(one), Ok(other)) => one.origin() == other.origin(),
        _ => false,
    }
}

/// Checks a header that will be sent to an upstream, and marks its value as sensitive.
pub fn upstream_header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), String> {
    let name: HeaderName = name
        .parse()
        .map_err(|_| format!("{name:?} is not a header name"))?;
    if RESERVED_HEADERS.contains(&name.as_str()) {
        return Err(format!("the gateway sets the header `{name}` itself"));
    }
    let mut value: HeaderValue = value.trim().parse().map_err(|_| {
        format!(
            "the header `{name}` holds a line break, or another character outside visible ASCII"
        )
    })?;
    value.set_sensitive(true);
    Ok((name, value))
}
