//! A rule as a fleet file gives it.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::quorum::{MAX_QUORUM, Requirement, read_approvers};
use crate::settings::value::{choice, list, number};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicySpec {
    pub id: String,
    #[serde(
        default,
        deserialize_with = "list",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub planes: Vec<String>,
    #[serde(
        default,
        deserialize_with = "list",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub tools: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub when: Option<String>,
    pub action: Action,
    /// Who may decide on the calls that it holds: `user:EMAIL`, `token:NAME` or `group:NAME`.
    #[serde(
        default,
        deserialize_with = "read_approvers",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub approvers: Vec<String>,
    /// How many different people must agree, from 1 to 10.
    #[serde(
        default,
        deserialize_with = "read_quorum",
        skip_serializing_if = "Option::is_none"
    )]
    #[schemars(with = "u32")]
    pub quorum: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(default)]
    pub mode: Mode,
}

/// A blank is refused, because it would silently ask for one vote.
fn read_quorum<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    let quorum = number(&mut Value::deserialize(input)?, 1..=MAX_QUORUM);
    let quorum = quorum.map_err(|why| serde::de::Error::custom(format!("`quorum` {why}")))?;
    Ok(Some(quorum))
}

impl PolicySpec {
    /// Who must agree to the calls that it holds, if it is enforced and names any.
    pub fn requirement(&self) -> Option<Requirement> {
        if self.mode != Mode::Enforce {
            return None;
        }
        Requirement::of(&self.approvers, self.quorum).ok()?
    }

    pub fn needs_votes(&self) -> bool {
        self.quorum.is_some() || !self.approvers.is_empty()
    }

    /// Whether `when` has this text as a whole string.
    pub(crate) fn quotes(&self, text: &str) -> bool {
        let when = self.when.as_deref().unwrap_or_default();
        when.contains(&format!("'{text}'")) || when.contains(&format!("\"{text}\""))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Allow,
    Deny,
    RequireApproval,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    Observe,
}

impl<'de> Deserialize<'de> for Action {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let actions = [
            ("allow", Self::Allow),
            ("deny", Self::Deny),
            ("require-approval", Self::RequireApproval),
        ];
        choice(&mut Value::deserialize(input)?, &actions)
            .map_err(|why| serde::de::Error::custom(format!("`action` {why}")))
    }
}

impl<'de> Deserialize<'de> for Mode {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        choice(
            &mut Value::deserialize(input)?,
            &[("enforce", Self::Enforce), ("observe", Self::Observe)],
        )
        .map_err(|why| serde::de::Error::custom(format!("`mode` {why}")))
    }
}
