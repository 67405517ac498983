//! Who may do what in Flightdeck.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fleet::check_id;
use crate::settings::value::choice;

/// Strongest first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Owner,
    PolicyAdmin,
    Admin,
    Developer,
    Reviewer,
    Viewer,
}

/// The permission that an action needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Read,
    Kill,
    Decide,
    Configure,
    /// An action that reaches beyond one workspace, or undoes the platform's containment of one.
    Platform,
    ManageAccess,
}

impl Need {
    pub const ALL: [Self; 6] = [
        Self::Read,
        Self::Kill,
        Self::Decide,
        Self::Configure,
        Self::Platform,
        Self::ManageAccess,
    ];
}

impl Role {
    pub const ALL: [Self; 6] = [
        Self::Owner,
        Self::PolicyAdmin,
        Self::Admin,
        Self::Developer,
        Self::Reviewer,
        Self::Viewer,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Owner => "owner",
            Self::PolicyAdmin => "policy-admin",
            Self::Admin => "admin",
            Self::Developer => "developer",
            Self::Reviewer => "reviewer",
            Self::Viewer => "viewer",
        }
    }

    /// Whether the role has this permission. A stronger role compares as less than a weaker one.
    pub fn may(self, need: Need) -> bool {
        match need {
            Need::Read => true,
            Need::Kill => self <= Self::Developer,
            Need::Decide => self <= Self::Admin || self == Self::Reviewer,
            Need::Configure => self <= Self::Admin,
            Need::Platform => self <= Self::PolicyAdmin,
            Need::ManageAccess => self == Self::Owner,
        }
    }
}

impl TryFrom<String> for Role {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        choice(&mut name.into(), &Self::ALL.map(|role| (role.name(), role)))
            .map_err(|why| format!("the role {why}"))
    }
}

/// A role, with the workspace that it holds in unless it is a platform role.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    pub role: Role,
    pub workspace_id: Option<String>,
}

impl Grant {
    pub fn new(role: Role, workspace_id: Option<String>) -> Result<Self, String> {
        if let Some(id) = &workspace_id {
            check_id(id)?;
        }
        match (role.may(Need::Platform), &workspace_id) {
            (true, Some(_)) => Err(format!(
                "the role `{}` spans all workspaces, so it takes none",
                role.name()
            )),
            (false, None) => Err(format!("the role `{}` needs its workspace", role.name())),
            _ => Ok(Self { role, workspace_id }),
        }
    }

    /// Reads `ROLE` or `ROLE:WORKSPACE`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (role, workspace_id) = match text.split_once(':') {
            Some((role, id)) => (role, Some(id.trim().to_owned())),
            None => (text, None),
        };
        Self::new(role.to_owned().try_into()?, workspace_id)
    }
}
