//! Admin tokens and users. The route says which of them is meant.

use arrestor_rules::Time;
use arrestor_rules::roles::{Grant, Role};
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use chrono::Utc;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::input::{self, Params};
use super::{App, Caller};
use crate::error::{Error, Result};
use crate::store::listing::List;
use crate::store::principals::{Kind, Principal};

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

pub async fn list(
    State(app): App,
    Extension(kind): Extension<Kind>,
    mut params: Params,
) -> Result<Json<List<Principal>>> {
    let workspace_id = params.workspace(&app.store).await?;
    let paging = params.only_paging()?;
    app.store
        .principals(kind, workspace_id, &paging)
        .await
        .map(Json)
}

pub async fn create(
    State(app): App,
    caller: Caller,
    Extension(kind): Extension<Kind>,
    params: Params,
    body: Bytes,
) -> Result<(StatusCode, Json<NewPrincipal>)> {
    params.finish()?;
    let PrincipalSpec {
        name,
        role,
        workspace_id,
        expires_at,
    } = input::json(&body)?;

    let name = name.trim();
    let grant = Grant::new(role, workspace_id)
        .map_err(|why| Error::Invalid(format!("{why} (`workspaceId`)")))?;
    if !(1..=256).contains(&name.len()) || name.contains(char::is_control) {
        return Err(Error::Invalid(
            "`name` is 1 to 256 bytes without control characters".into(),
        ));
    }
    if expires_at.is_some_and(|end| end <= Utc::now()) {
        return Err(Error::Invalid("`expiresAt` has passed".into()));
    }
    if let Some(id) = &grant.workspace_id {
        app.store.workspace(id).await?;
    }

    let (principal, token) = app
        .store
        .create_principal(&caller.name, kind, name, grant, expires_at)
        .await?;
    Ok((StatusCode::CREATED, Json(NewPrincipal { principal, token })))
}

pub async fn delete(
    State(app): App,
    caller: Caller,
    Extension(kind): Extension<Kind>,
    Path(id): Path<String>,
    mut params: Params,
) -> Result<Json<Principal>> {
    // Scripts send these parameters with every change, so they are accepted and ignored here.
    for name in ["wait", "workspace_id", "tenant_id"] {
        params.text(name);
    }
    params.finish()?;
    app.store
        .delete_principal(&caller.name, kind, &id)
        .await
        .map(Json)
}
