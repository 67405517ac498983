//! Gives and takes a user's roles. One of them is in the user's own row, where every release reads
//! it, and the others are in `user_roles`.

use arrestor_rules::audit::{PLATFORM, kind};
use arrestor_rules::roles::{Grant, Role};
use arrestor_rules::text::excerpt;
use serde_json::json;

use super::Store;
use super::change::{Change, event, with_reason};
use super::principals::{Principal, with_principal_columns};
use crate::error::{Error, Result};

impl Store {
    /// Sets a user's role in one workspace, or with `None` takes it away.
    pub async fn set_user_role(
        &self,
        by: &str,
        user_id: &str,
        workspace_id: &str,
        role: Option<Role>,
        reason: Option<&str>,
    ) -> Result<Principal> {
        let mut change = self.begin_in(&[PLATFORM]).await?;
        let query = sqlx::query_as(with_principal_columns!(
            "SELECT",
            "FROM principals WHERE is_user AND id::text = $1"
        ));
        let user: Option<Principal> = query.bind(user_id).fetch_optional(&mut *change.sql).await?;
        let missing = || Error::NotFound(format!("no user has the id `{}`", excerpt(user_id)));
        let mut user = user.ok_or_else(missing)?;

        let roles = changed_roles(&user, workspace_id, role)?;
        if roles != user.roles {
            change.replace_roles(&mut user, roles, by, reason).await?;
        }
        change.commit().await?;
        Ok(user)
    }
}

fn changed_roles(user: &Principal, workspace_id: &str, role: Option<Role>) -> Result<Vec<Grant>> {
    let name = &user.name;
    if user.workspace_id.is_none() {
        return Err(Error::Conflict(format!(
            "`{name}` is {} in all workspaces already",
            user.role.name()
        )));
    }

    let mut roles = user.roles.clone();
    let place = roles.iter().position(|it| is_in(it, workspace_id));
    let grant = role.map(|role| Grant::new(role, Some(workspace_id.into())));
    match (place, grant.transpose().map_err(Error::Invalid)?) {
        (Some(index), Some(grant)) => roles[index] = grant,
        (None, Some(grant)) => roles.push(grant),
        (Some(_), None) if roles.len() == 1 => {
            return Err(Error::Conflict(format!(
                "that is the only role of `{name}`, so delete the user instead"
            )));
        }
        (Some(index), None) => drop(roles.remove(index)),
        (None, None) => return Err(Error::not_in(workspace_id, "user", name)),
    }
    Ok(roles)
}

fn is_in(grant: &Grant, workspace_id: &str) -> bool {
    grant.workspace_id.as_deref() == Some(workspace_id)
}

impl Change<'_> {
    /// Takes the roles in a workspace from the users who have one elsewhere too.
    pub async fn take_shared_roles(
        &mut self,
        workspace_id: &str,
        by: &str,
        reason: Option<&str>,
    ) -> Result<()> {
        let query = sqlx::query_as(with_principal_columns!(
            "SELECT",
            "FROM principals WHERE id IN (SELECT principal_id FROM user_roles)"
        ));
        let users: Vec<Principal> = query.fetch_all(&mut *self.sql).await?;
        for mut user in users {
            let mut roles = user.roles.clone();
            roles.retain(|grant| !is_in(grant, workspace_id));
            if roles != user.roles {
                self.replace_roles(&mut user, roles, by, reason).await?;
            }
        }
        Ok(())
    }

    /// Stores the roles, of which there must be at least one. They apply to the user's sign-ins too.
    async fn replace_roles(
        &mut self,
        user: &mut Principal,
        roles: Vec<Grant>,
        by: &str,
        reason: Option<&str>,
    ) -> Result<()> {
        let earlier = std::mem::replace(&mut user.roles, roles);
        user.role = user.roles[0].role;
        user.workspace_id = user.roles[0].workspace_id.clone();
        sqlx::query(
            "WITH others AS (DELETE FROM user_roles WHERE principal_id = $1),
                 signed_in AS (UPDATE sign_ins SET role = $2, workspace_id = $3 WHERE principal_id = $1)
             UPDATE principals SET role = $2, workspace_id = $3 WHERE id = $1",
        )
        .bind(user.id)
        .bind(user.role.name())
        .bind(&user.workspace_id)
        .execute(&mut *self.sql)
        .await?;
        for grant in &user.roles[1..] {
            sqlx::query("INSERT INTO user_roles VALUES ($1, $2, $3)")
                .bind(user.id)
                .bind(&grant.workspace_id)
                .bind(grant.role.name())
                .execute(&mut *self.sql)
                .await?;
        }

        let mut data = with_reason(json!(user), reason);
        data["earlierRoles"] = json!(earlier);
        self.record(&event(kind::USER_UPDATED, PLATFORM, data).by(by));
        Ok(())
    }
}
