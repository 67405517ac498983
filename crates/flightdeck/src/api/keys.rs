//! The routes of keys and pauses.

use arrestor_rules::fleet::KeySpec;
use arrestor_rules::roles::Need::{Configure, Kill, Read};
use axum::Json;
use axum::extract::Path;
use schemars::JsonSchema;
use serde::Deserialize;

use super::input::{Body, IdPath, NamePath, Query, Update, Wait};
use super::output::{Created, Tagged};
use super::route::{Route, route};
use super::sessions::Interrupt;
use crate::error::Result;
use crate::service::Service;
use crate::service::change::{Changed, Options};
use crate::service::keys::NewKey;
use crate::service::remarks::Reasoned;
use crate::service::sessions::KillRequest;
use crate::store::keys::Key;
use crate::store::listing::{List, Paging};

pub fn routes() -> Vec<Route> {
    vec![
        route(
            "GET /workspaces/{id}/keys",
            Read,
            "listKeys",
            "List keys",
            list,
        ),
        route(
            "POST /workspaces/{id}/keys",
            Configure,
            "createKey",
            "Create a key",
            create,
        ),
        route(
            "GET /workspaces/{id}/keys/{name}",
            Read,
            "getKey",
            "Show a key",
            show,
        ),
        route(
            "PUT /workspaces/{id}/keys/{name}",
            Configure,
            "updateKey",
            "Update a key",
            update,
        ),
        route(
            "DELETE /workspaces/{id}/keys/{name}",
            Configure,
            "revokeKey",
            "Revoke a key",
            revoke,
        ),
        route(
            "POST /workspaces/{id}/keys/{name}/pause",
            Kill,
            "pauseCaller",
            "Pause a caller",
            pause,
        ),
        route(
            "POST /workspaces/{id}/keys/{name}/resume",
            Kill,
            "resumeCaller",
            "Lift a pause",
            resume,
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct Which {
    /// Takes the place of the name in the path, which cannot hold `.` or `..`.
    key_name: Option<String>,
}

impl Which {
    fn or<'a>(&'a self, path: &'a NamePath) -> &'a str {
        self.key_name.as_ref().unwrap_or(&path.name)
    }
}

async fn list(
    service: Service,
    Path(path): Path<IdPath>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Key>>> {
    service.keys(&path.id, &paging).await.map(Json)
}

async fn show(service: Service, Path(path): Path<NamePath>) -> Result<Tagged<Key>> {
    service.key(&path.id, &path.name).await.map(Tagged::new)
}

async fn create(
    service: Service,
    Path(path): Path<IdPath>,
    options: Options,
    body: Body<KeySpec>,
) -> Result<Created<Changed<NewKey>>> {
    service
        .create_key(&path.id, body.read()?, &options)
        .await
        .map(Created)
}

async fn update(
    service: Service,
    Path(path): Path<NamePath>,
    Query(which): Query<Which>,
    options: Options,
    body: Update<KeySpec>,
) -> Result<Tagged<Changed<Key>>> {
    let key = body.read_named("name", which.or(&path))?;
    service
        .update_key(&path.id, key, &options)
        .await
        .map(Tagged::after)
}

async fn revoke(
    service: Service,
    Path(path): Path<NamePath>,
    Query(which): Query<Which>,
    options: Options,
) -> Result<Json<Changed<Key>>> {
    service
        .revoke_key(&path.id, which.or(&path), &options)
        .await
        .map(Json)
}

async fn pause(
    service: Service,
    Path(path): Path<NamePath>,
    Query(which): Query<Which>,
    Query(interrupt): Query<Interrupt>,
    Query(Wait { wait }): Query<Wait>,
    body: Body<KillRequest>,
) -> Result<Json<Changed<Key>>> {
    let request = interrupt.with(&body)?;
    let waits = wait.unwrap_or(true);
    service
        .pause(&path.id, which.or(&path), &request, waits)
        .await
        .map(Json)
}

async fn resume(
    service: Service,
    Path(path): Path<NamePath>,
    Query(which): Query<Which>,
    Query(Wait { wait }): Query<Wait>,
    body: Body<Reasoned>,
) -> Result<Json<Changed<Key>>> {
    let Reasoned { reason } = body.read()?;
    let waits = wait.unwrap_or(true);
    service
        .resume(&path.id, which.or(&path), reason.as_deref(), waits)
        .await
        .map(Json)
}
