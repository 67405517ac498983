//! An issuer of tokens as a fleet file gives it, and which of its tokens are callers.

mod claims;
#[cfg(test)]
mod tests;

pub use claims::{Claims, check_times};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, json};
use url::{Host, Url};

use crate::fleet::{check_id, or_empty};
use crate::settings::value::{as_list, list, text};
use crate::text::check_pasted;
use crate::upstream::upstream_uri;

/// The limit for `ID:NAME`. With `key:` before it, it is still a session's id.
pub const MAX_CALLER_BYTES: usize = 252;

/// Issuers that give a token with any audience to anyone who asks.
const PUBLIC_ISSUERS: [&str; 3] = [
    "https://token.actions.githubusercontent.com",
    "https://gitlab.com",
    "https://accounts.google.com",
];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct IssuerSpec {
    /// Its callers are named `ID:NAME`.
    pub id: String,
    /// The tokens' `iss`.
    #[serde(deserialize_with = "trimmed")]
    pub issuer: String,
    /// A token's `aud` must hold this text, or one of this list.
    #[serde(
        deserialize_with = "list_with_variables",
        serialize_with = "one_or_many"
    )]
    #[schemars(with = "Value")]
    pub audience: Vec<String>,
    /// Where its keys are. Left out, the issuer's discovery document says.
    #[serde(
        default,
        alias = "jwksUrl",
        deserialize_with = "unless_blank",
        skip_serializing_if = "Option::is_none"
    )]
    pub jwks_url: Option<String>,
    /// The claim that holds a caller's NAME. Left out, it is `sub`.
    #[serde(
        default,
        alias = "nameClaim",
        deserialize_with = "unless_blank",
        skip_serializing_if = "Option::is_none"
    )]
    pub name_claim: Option<String>,
    /// The value that each of these claims must hold. Of a list, any one will do.
    #[serde(
        default,
        deserialize_with = "requirements",
        skip_serializing_if = "Map::is_empty"
    )]
    pub require: Map<String, Value>,
    /// The scopes that an MCP client should ask for when it signs in.
    #[serde(
        default,
        deserialize_with = "list_with_variables",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub scopes: Vec<String>,
}

fn trimmed<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    Ok(String::deserialize(input)?.trim().to_owned())
}

fn unless_blank<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let written: String = or_empty(input)?;
    let written = written.trim();
    Ok((!written.is_empty()).then(|| written.to_owned()))
}

/// Reads a list. One with variables is left as it is, since `apply` has yet to expand those.
fn list_with_variables<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let written = Value::deserialize(input)?;
    if written.to_string().contains("${") {
        return Ok(as_list(&written).iter().map(text).collect());
    }
    list(written).map_err(serde::de::Error::custom)
}

/// Refuses a blank `require`. That is what one slip of indentation leaves, and it would let
/// everyone in.
fn requirements<'de, D: Deserializer<'de>>(input: D) -> Result<Map<String, Value>, D::Error> {
    Option::deserialize(input)?.ok_or_else(|| {
        serde::de::Error::custom("`require` is blank; to accept every token, leave it out")
    })
}

fn one_or_many<S: Serializer>(texts: &[String], output: S) -> Result<S::Ok, S::Error> {
    match texts {
        [only] => only.serialize(output),
        _ => texts.serialize(output),
    }
}

/// The id of the issuer whose caller this name would be.
pub fn id_in(caller_name: &str) -> Option<&str> {
    let (id, name) = caller_name.split_once(':')?;
    (!name.is_empty()).then_some(id)
}

/// Whether a caller could have this name, as far as its length and its characters go.
pub fn can_name_caller(name: &str) -> bool {
    name.len() <= MAX_CALLER_BYTES && !name.contains(char::is_control)
}

/// Whether two issuers, or two audiences, are the same. Providers and clients disagree on the slash
/// at the end of a URL, so that does not count.
pub fn is_same(first: &str, second: &str) -> bool {
    let is_url = first.contains("://");
    first == second || (is_url && first.trim_end_matches('/') == second.trim_end_matches('/'))
}

/// Checks a URL that keys will be fetched from. Whoever could change them on their way could call
/// as anyone.
pub fn secure_uri(text: &str) -> Result<http::Uri, String> {
    let uri = upstream_uri(text)?;
    let url = Url::parse(text).map_err(|why| why.to_string())?;
    let is_loopback = match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    };
    if url.scheme() != "https" && !is_loopback {
        return Err("the url must start with https://, unless it is on loopback".into());
    }
    Ok(uri)
}

impl IssuerSpec {
    pub(crate) fn check(&self) -> Result<(), String> {
        check_id(&self.id)?;
        let mut texts = vec![&self.issuer];
        texts.extend(&self.audience);
        texts.extend(&self.jwks_url);
        texts.extend(&self.name_claim);
        texts.extend(&self.scopes);
        for written in texts {
            check_value(written).map_err(|why| format!("it {why}"))?;
        }

        secure_uri(&self.issuer).map_err(|why| format!("`issuer`: {why}"))?;
        if self.issuer.contains(['?', '#']) || self.issuer.contains("/.well-known/") {
            return Err(
                "`issuer` is the `iss` of its tokens, with no query and no /.well-known".into(),
            );
        }
        if let Some(url) = &self.jwks_url {
            secure_uri(url).map_err(|why| format!("`jwks-url`: {why}"))?;
        }
        if self.audience.is_empty() {
            return Err("`audience` is empty, so tokens for any other service would pass".into());
        }
        check_requirements(&self.require)
    }

    pub fn has_audience(&self, audience: &str) -> bool {
        self.audience.iter().any(|own| is_same(own, audience))
    }

    /// Whether one token could be of both, as far as its issuer and audience go.
    pub fn overlaps(&self, other: &Self) -> bool {
        is_same(&self.issuer, &other.issuer)
            && other
                .audience
                .iter()
                .any(|audience| self.has_audience(audience))
    }

    /// Whether anyone on the internet can get a token that this accepts.
    pub fn is_open_to_all(&self) -> bool {
        let is_public = PUBLIC_ISSUERS
            .iter()
            .any(|public| is_same(public, &self.issuer));
        is_public && self.require.is_empty()
    }
}

fn check_value(written: &str) -> Result<(), String> {
    if written.contains("${") {
        return Err(format!(
            "has {}, but no variable is expanded here",
            json!(written)
        ));
    }
    check_pasted(written)
}

/// Refuses a requirement that would silently match nothing, or everything.
fn check_requirements(require: &Map<String, Value>) -> Result<(), String> {
    for (claim, wanted) in require {
        check_value(claim).map_err(|why| format!("`require` {why}"))?;
        let values = match wanted {
            Value::Object(members) if !members.is_empty() => {
                check_requirements(members)?;
                continue;
            }
            Value::Array(values) if !values.is_empty() => values.as_slice(),
            single => std::slice::from_ref(single),
        };
        for value in values {
            check_required_value(value).map_err(|why| format!("`require`: `{claim}` {why}"))?;
        }
    }
    Ok(())
}

fn check_required_value(value: &Value) -> Result<(), String> {
    let written = text(value);
    let is_scalar = value.is_string() || value.is_number() || value.is_boolean();
    if !is_scalar || written.is_empty() {
        return Err(format!("needs a value or a list of values, not {value}"));
    }
    if written.contains('*') {
        return Err(format!(
            "takes exact values, not the pattern {value}; a policy can test `claims`"
        ));
    }
    check_value(&written)
}
