//! What Flightdeck tells gateways to serve, as one signed document.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Time;
use crate::digest::Digest;
use crate::settings::Overrides;
use crate::signing::Document;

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
}

impl Document for Configuration {
    const PURPOSE: &'static str = "arrestor.configuration.v1";
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Workspace {
    pub id: String,
    pub settings: Overrides,
    pub keys: Vec<Key>,
    pub mcp_servers: Vec<Server>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Key {
    pub name: String,
    pub digest: Digest,
    pub expires_at: Option<Time>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Server {
    pub id: String,
    pub url: String,
    pub headers: BTreeMap<String, String>,
    /// A workspace role set the URL, so it may not lead to a private address.
    pub confined: bool,
}
