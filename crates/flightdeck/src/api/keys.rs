//! A workspace's keys, and the pauses of its callers.

use arrestor_net::secret::new_token;
use arrestor_rules::fleet::{KeySpec, WorkspaceSpec};
use arrestor_rules::text::excerpt;
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

use super::confirm::Wait;
use super::input::{self, Params, Reasoned};
use super::sessions::KillRequest;
use super::workspaces::{ChangeResult, CreateResult, begin_edit, read_update};
use super::{App, Caller};
use crate::error::{Error, Result};
use crate::store::keys::Key;
use crate::store::listing::List;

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
    if edit.is_token_caller(id, name).await? {
        return Err(Error::Invalid(format!(
            "`{name}` names a caller with tokens, who needs no key; to give it a budget, update it"
        )));
    }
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
    if edit.is_token_caller(&id, &name).await? {
        return Err(Error::Conflict(format!(
            "`{}` calls with tokens, so it has no secret to revoke; pause it instead",
            excerpt(&name)
        )));
    }
    edit.revoke_key(&id, &name).await?;
    wait.commit(&app.store, edit, app.store.key(&id, &name))
        .await
}

pub async fn pause(
    State(app): App,
    caller: Caller,
    Path((id, name)): KeyPath,
    mut params: Params,
    body: Bytes,
) -> ChangeResult<Key> {
    let request: KillRequest = input::json(&body)?;
    // Unlike a session, a caller is still there tomorrow, so its pause does not end by itself.
    let order = request.order(&caller, &mut params, None)?;
    let wait = Wait::read(params, true)?;
    app.store.workspace(&id).await?;
    app.store.key(&id, &name).await?;

    let versions = app.store.pause(&id, &name, order).await?;
    let key = app.store.key(&id, &name).await?;
    // Any name that an issuer could give can be paused, and so can a misspelt one.
    let is_unknown = key.issuer.is_some() && !app.store.has_called(&id, &name).await?;
    let mut changed = wait.respond_to_pause(&app.store, versions, key).await?;
    if is_unknown {
        changed.add_note(format!(
            "no call of `{name}` is on record, so check its spelling"
        ));
    }
    Ok(changed)
}

pub async fn resume(
    State(app): App,
    caller: Caller,
    Path((id, name)): KeyPath,
    params: Params,
    body: Bytes,
) -> ChangeResult<Key> {
    let Reasoned { reason } = input::json(&body)?;
    let reason = input::reason(reason.as_deref())?;
    let wait = Wait::read(params, true)?;
    app.store.key(&id, &name).await?;

    let versions = app.store.resume(&id, &name, &caller.name, reason).await?;
    let key = match app.store.key(&id, &name).await {
        // Its issuer was removed during the pause, so nothing is left of it now.
        Err(Error::NotFound(_)) => Key::of_token_caller(&id, &name),
        found => found?,
    };
    wait.respond_to_pause(&app.store, versions, key).await
}
