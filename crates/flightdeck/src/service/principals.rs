//! Admin tokens, users and their sign-ins.

use arrestor_rules::Time;
use arrestor_rules::person::is_email_address;
use arrestor_rules::roles::{Grant, Need, Role};
use chrono::Utc;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::keys::check_typed_name;
use super::{Service, remarks};
use crate::error::{Error, Result};
use crate::store::listing::{List, Paging};
use crate::store::principals::{Kind, Principal};
use crate::store::sign_ins::{Ending, SignIn};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PrincipalSpec {
    /// For a user, the email with which it signs in.
    name: String,
    role: Role,
    #[serde(alias = "tenantId")]
    workspace_id: Option<String>,
    expires_at: Option<Time>,
}

#[derive(Serialize, JsonSchema)]
pub struct NewPrincipal {
    #[serde(flatten)]
    principal: Principal,
    /// Shown this once.
    token: String,
}

impl Service {
    pub async fn principals(
        &self,
        kind: Kind,
        workspace_id: Option<String>,
        paging: &Paging,
    ) -> Result<List<Principal>> {
        self.actor.require(Need::ManageAccess)?;
        let workspace_id = self.scope(workspace_id).await?;
        self.store().principals(kind, workspace_id, paging).await
    }

    pub async fn create_principal(
        &self,
        kind: Kind,
        spec: PrincipalSpec,
        reason: Option<&str>,
    ) -> Result<NewPrincipal> {
        self.actor.require(Need::ManageAccess)?;
        let name = spec.name.trim();
        self.check_principal_name(kind, name)?;
        let grant = Grant::new(spec.role, spec.workspace_id)
            .map_err(|why| Error::Invalid(format!("{why} (`workspaceId`)")))?;
        if spec.expires_at.is_some_and(|end| end <= Utc::now()) {
            return Err(Error::Invalid("`expiresAt` has passed".into()));
        }
        if let Some(id) = &grant.workspace_id {
            self.workspace(id).await?;
        }

        let reason = remarks::reason(reason)?;
        let (principal, token) = self
            .store()
            .create_principal(&self.actor.name, kind, name, grant, spec.expires_at, reason)
            .await?;
        Ok(NewPrincipal { principal, token })
    }

    fn check_principal_name(&self, kind: Kind, name: &str) -> Result<()> {
        if !(1..=256).contains(&name.len()) || name.contains(char::is_control) {
            return Err(Error::Invalid(
                "`name` is 1 to 256 bytes without control characters".into(),
            ));
        }
        if !self.is_in_console() {
            return Ok(());
        }
        if kind == Kind::User && !is_email_address(name) {
            return Err(Error::Invalid(
                "`name` must be the email address with which the user signs in".into(),
            ));
        }
        check_typed_name(name)
    }

    pub async fn delete_principal(
        &self,
        kind: Kind,
        id: &str,
        reason: Option<&str>,
    ) -> Result<Principal> {
        self.actor.require(Need::ManageAccess)?;
        let reason = remarks::reason(reason)?;
        self.store()
            .delete_principal(&self.actor.name, kind, id, reason)
            .await
    }

    /// Sets a user's role in one workspace, or with `None` takes it away.
    pub async fn set_user_role(
        &self,
        user_id: &str,
        workspace_id: &str,
        role: Option<Role>,
        reason: Option<&str>,
    ) -> Result<Principal> {
        self.actor.require(Need::ManageAccess)?;
        self.workspace(workspace_id).await?;
        let reason = remarks::reason(reason)?;
        self.store()
            .set_user_role(&self.actor.name, user_id, workspace_id, role, reason)
            .await
    }

    pub async fn sign_ins(&self, paging: &Paging) -> Result<List<SignIn>> {
        self.actor.require(Need::ManageAccess)?;
        self.store().sign_ins(paging).await
    }

    pub async fn end_sign_ins(
        &self,
        ending: Ending<'_>,
        reason: Option<&str>,
    ) -> Result<List<SignIn>> {
        self.actor.require(Need::ManageAccess)?;
        let reason = remarks::reason(reason)?;
        let ended = self.store().end_sign_ins(&self.actor.name, ending, reason);
        Ok(ended.await?.into())
    }
}
