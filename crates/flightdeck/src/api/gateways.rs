//! The gateways, and the revocation list that they are given.

use arrestor_rules::abilities::Abilities;
use axum::Json;
use axum::extract::State;
use base64::prelude::*;
use serde_json::{Value, json};

use super::confirm::{Changed, Wait};
use super::input::Params;
use super::{App, Caller};
use crate::error::Result;
use crate::store::gateways::Gateway;
use crate::store::listing::List;
use crate::store::restore::NewEpoch;

pub async fn revocations(State(app): App, mut params: Params) -> Result<Json<Value>> {
    let nonce = params.text("nonce").unwrap_or_default();
    params.finish()?;
    let (whole_list, _) = app
        .store
        .revocations(0, i64::MAX, nonce, Abilities::own())
        .await?;
    let signed = app.signing_keys.sign(&whole_list);
    let payload = BASE64_STANDARD.encode(signed.payload);
    let signature = BASE64_STANDARD.encode(signed.signature);
    Ok(Json(json!({ "payload": payload, "signature": signature })))
}

/// Begins a new epoch after the database has been restored.
pub async fn restored(
    State(app): App,
    caller: Caller,
    params: Params,
) -> Result<Json<Changed<NewEpoch>>> {
    let wait = Wait::read(params, true)?;
    let (epoch, versions) = app.store.start_epoch(&caller.name).await?;
    wait.respond(&app.store, versions, epoch).await
}

/// Lists all gateways, since every gateway serves every workspace.
pub async fn fleet(State(app): App, mut params: Params) -> Result<Json<List<Gateway>>> {
    let workspace_id = params.workspace(&app.store).await?;
    let paging = params.only_paging()?;
    app.store
        .gateways(workspace_id.as_deref(), &paging)
        .await
        .map(Json)
}
