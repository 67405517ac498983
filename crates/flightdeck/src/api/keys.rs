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
use super::workspaces::{Answer, Created, edit, named};
use super::{App, By};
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
    by: By,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> Created<NewKey> {
    let (wait, mut key): (_, KeySpec) = (Wait::read(params, true)?, input::json(&body)?);
    let secret = key
        .secret
        .is_none()
        .then(|| key.secret.insert(new_token("ark")).clone());
    let spec = WorkspaceSpec {
        keys: vec![key],
        ..WorkspaceSpec::named(id)
    };
    let (id, name) = (&spec.id, &spec.keys[0].name);

    let mut edit = edit(&app, &by, &spec).await?;
    if edit.key_names(id).await?.contains(name) {
        return Err(Error::Conflict(format!(
            "workspace `{id}` already has a key `{name}`"
        )));
    }
    edit.put_key(id, &spec.keys[0]).await?;
    let created = async {
        Ok(NewKey {
            key: app.store.key(id, name).await?,
            secret,
        })
    };
    Ok((
        StatusCode::CREATED,
        wait.commit(&app.store, edit, created).await?,
    ))
}

pub async fn update(
    State(app): App,
    by: By,
    Path((id, name)): KeyPath,
    params: Params,
    body: Bytes,
) -> Answer<Key> {
    let wait = Wait::read(params, true)?;
    let spec = WorkspaceSpec {
        keys: vec![named(&body, "name", &name)?],
        ..WorkspaceSpec::named(id)
    };
    app.store.key(&spec.id, &name).await?;
    let mut edit = edit(&app, &by, &spec).await?;
    edit.put_key(&spec.id, &spec.keys[0]).await?;
    wait.commit(&app.store, edit, app.store.key(&spec.id, &name))
        .await
}

pub async fn revoke(
    State(app): App,
    by: By,
    Path((id, name)): KeyPath,
    params: Params,
) -> Answer<Key> {
    let wait = Wait::read(params, true)?;
    let mut edit = app.store.edit_workspace(&by, &id).await?;
    edit.revoke_key(&id, &name).await?;
    wait.commit(&app.store, edit, app.store.key(&id, &name))
        .await
}
