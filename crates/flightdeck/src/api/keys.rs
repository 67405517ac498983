//! A workspace's keys.

use arrestor_net::secret::new_token;
use arrestor_rules::fleet::{KeySpec, WorkspaceSpec};
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

use super::confirm::Wait;
use super::input::{self, Params};
use super::workspaces::{ChangeResult, CreateResult, begin_edit, read_update};
use super::{App, Caller};
use crate::error::{Error, Result};
use crate::store::listing::List;
use crate::store::workspaces::Key;

type KeyPath = Path<(String, String)>;

#[derive(Serialize, JsonSchema)]
pub struct NewKey {
    #[serde(flatten)]
    key: Key,
    /// Shown this once, if Flightdeck chose it.
    #[serde(skip_serializing_if = "Option::is_none")]
    secret: Option<String>,
}

pub async fn list(
    State(app): App,
    Path(id): Path<String>,
    params: Params,
) -> Result<Json<List<Key>>> {
    app.store.workspace(&id).await?;
    app.store.keys(&id, &params.only_paging()?).await.map(Json)
}

pub async fn show(State(app): App, Path((id, name)): KeyPath) -> Result<Json<Key>> {
    app.store.key(&id, &name).await.map(Json)
}

pub async fn create(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> CreateResult<NewKey> {
    let wait = Wait::read(params, true)?;
    let mut key: KeySpec = input::json(&body)?;
    let mut generated_secret = None;
    if key.secret.is_none() {
        let secret = new_token("ark");
        key.secret = Some(secret.clone());
        generated_secret = Some(secret);
    }
    let spec = WorkspaceSpec {
        keys: vec![key],
        ..WorkspaceSpec::named(id)
    };
    let id = &spec.id;
    let name = &spec.keys[0].name;

    let mut edit = begin_edit(&app, &caller, &spec).await?;
    if edit.key_names(id).await?.contains(name) {
        return Err(Error::Conflict(format!(
            "workspace `{id}` already has a key `{name}`"
        )));
    }
    edit.put_key(id, &spec.keys[0]).await?;

    let read_back = async {
        Ok(NewKey {
            key: app.store.key(id, name).await?,
            secret: generated_secret,
        })
    };
    let created = wait.commit(&app.store, edit, read_back).await?;
    Ok((StatusCode::CREATED, created))
}

pub async fn update(
    State(app): App,
    caller: Caller,
    Path((id, name)): KeyPath,
    params: Params,
    body: Bytes,
) -> ChangeResult<Key> {
    let wait = Wait::read(params, true)?;
    let spec = WorkspaceSpec {
        keys: vec![read_update(&body, "name", &name)?],
        ..WorkspaceSpec::named(id)
    };
    app.store.key(&spec.id, &name).await?;
    let mut edit = begin_edit(&app, &caller, &spec).await?;
    edit.put_key(&spec.id, &spec.keys[0]).await?;
    wait.commit(&app.store, edit, app.store.key(&spec.id, &name))
        .await
}

pub async fn revoke(
    State(app): App,
    caller: Caller,
    Path((id, name)): KeyPath,
    params: Params,
) -> ChangeResult<Key> {
    let wait = Wait::read(params, true)?;
    let mut edit = app.store.edit_workspace(&caller, &id).await?;
    edit.revoke_key(&id, &name).await?;
    wait.commit(&app.store, edit, app.store.key(&id, &name))
        .await
}
