//! What Flightdeck tells gateways to serve, as one signed document.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use crate::Time;
use crate::abilities::Gap;
use crate::budget::KeyBudget;
use crate::call::Plane;
use crate::digest::Digest;
use crate::issuer::IssuerSpec;
use crate::policy::PolicySpec;
use crate::prices::Price;
use crate::settings::Overrides;
use crate::signing::Document;
use crate::upstream::Offer;
use crate::upstream_auth::AuthSpec;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Configuration {
    pub deployment: Uuid,
    pub epoch: i64,
    pub version: i64,
    pub settings: Overrides,
    /// The key ring for sealing, in base64. The first key seals, and all open.
    pub sealing_keys: String,
    pub workspaces: Vec<Workspace>,
    /// The install-wide prices, by `vendor/model`.
    #[serde(default)]
    pub prices: BTreeMap<String, Price>,
}

impl Document for Configuration {
    const PURPOSE: &'static str = "arrestor.configuration.v1";
}

/// A `Configuration` as it is sent. It is untyped, because a server of another release may have put
/// unknown things in it.
#[derive(Serialize, Deserialize)]
pub struct RawConfiguration {
    /// What Flightdeck has left out for the gateway that asked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<Gap>,
    /// The fields of a `Configuration`.
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl Document for RawConfiguration {
    const PURPOSE: &'static str = Configuration::PURPOSE;
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Workspace {
    pub id: String,
    /// When it was created, if a deleted workspace had its id before.
    #[serde(default)]
    pub started_at: Option<Time>,
    pub settings: Overrides,
    pub keys: Vec<Key>,
    /// The servers, agents and providers. Providers are in the order in which they are tried.
    pub upstreams: Vec<Upstream>,
    pub policies: Vec<PolicySpec>,
    /// The issuers of tokens, in the order of their ids.
    #[serde(default)]
    pub issuers: Vec<Issuer>,
    #[serde(default)]
    pub token_callers: Vec<TokenCaller>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Key {
    pub name: String,
    pub digest: Digest,
    pub expires_at: Option<Time>,
    pub agent: Option<String>,
    #[serde(default)]
    pub budget: KeyBudget,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Issuer {
    /// It is one value, so that a gateway which cannot read all of it accepts none of its tokens.
    pub spec: IssuerSpec,
    /// Whether a workspace role set it. If so, its keys may not come from a private address.
    pub confined: bool,
}

/// What is set for one of the callers that come with tokens. Most have no entry.
#[derive(Clone, Serialize, Deserialize)]
pub struct TokenCaller {
    pub name: String,
    pub agent: Option<String>,
    pub budget: KeyBudget,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Upstream {
    pub plane: Plane,
    pub id: String,
    pub url: String,
    pub headers: BTreeMap<String, String>,
    pub api_key: Option<String>,
    /// It is set if Flightdeck renews the upstream's token.
    #[serde(default)]
    pub access_token: Option<AccessToken>,
    /// How it does that. This is read for exports, and never sent.
    #[serde(skip)]
    pub auth: Option<AuthSpec>,
    pub offer: Option<Offer>,
    /// Whether a workspace role set the URL. If so, it may not lead to a private address.
    pub confined: bool,
}

/// An upstream's current token. With neither member, the first one is on its way.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccessToken {
    pub value: Option<String>,
    /// Why no new one will come soon, in words for the caller.
    pub problem: Option<String>,
}
