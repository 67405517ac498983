//! A workspace's webhooks, and their delivery logs.

use arrestor_rules::fleet::WorkspaceSpec;
use arrestor_rules::webhook::WebhookSpec;
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;

use super::confirm::Wait;
use super::input::{self, Params};
use super::workspaces::{ChangeResult, CreateResult, begin_edit, read_update};
use super::{App, Caller};
use crate::error::{Error, Result};
use crate::store::Store;
use crate::store::deliveries::{Delivery, WebhookId};
use crate::store::edit::Report;
use crate::store::listing::List;
use crate::store::workspaces::Webhook;

type WebhookPath = Path<(String, String)>;

/// Checks that a webhook exists, and returns its full id.
async fn existing(store: &Store, workspace_id: String, id: String) -> Result<WebhookId> {
    store.webhook(&workspace_id, &id).await?;
    Ok(WebhookId { workspace_id, id })
}

pub async fn list(
    State(app): App,
    Path(id): Path<String>,
    params: Params,
) -> Result<Json<List<Webhook>>> {
    app.store.workspace(&id).await?;
    let paging = params.only_paging()?;
    app.store.webhooks(Some(&id), &paging).await.map(Json)
}

pub async fn show(State(app): App, Path((id, webhook)): WebhookPath) -> Result<Json<Webhook>> {
    app.store.webhook(&id, &webhook).await.map(Json)
}

pub async fn create(
    State(app): App,
    caller: Caller,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> CreateResult<Webhook> {
    let wait = Wait::read(params, false)?;
    let webhook: WebhookSpec = input::json(&body)?;
    let spec = WorkspaceSpec {
        webhooks: vec![webhook],
        ..WorkspaceSpec::named(id)
    };
    let id = &spec.id;
    let webhook = &spec.webhooks[0].id;

    let mut edit = begin_edit(&app, &caller, &spec).await?;
    if edit.webhook_ids(id).await?.contains(webhook) {
        return Err(Error::Conflict(format!(
            "workspace `{id}` already has a webhook `{webhook}`"
        )));
    }
    edit.apply(&spec, false).await?;

    let read_back = app.store.webhook(id, webhook);
    let created = wait.commit(&app.store, edit, read_back).await?;
    Ok((StatusCode::CREATED, created))
}

pub async fn update(
    State(app): App,
    caller: Caller,
    Path((id, webhook)): WebhookPath,
    params: Params,
    body: Bytes,
) -> ChangeResult<Webhook> {
    let wait = Wait::read(params, false)?;
    let spec = WorkspaceSpec {
        webhooks: vec![read_update(&body, "id", &webhook)?],
        ..WorkspaceSpec::named(id)
    };
    let mut edit = begin_edit(&app, &caller, &spec).await?;
    edit.apply(&spec, false).await?;
    wait.commit(&app.store, edit, app.store.webhook(&spec.id, &webhook))
        .await
}

pub async fn delete(
    State(app): App,
    caller: Caller,
    Path((id, webhook)): WebhookPath,
    params: Params,
) -> ChangeResult<Report> {
    let wait = Wait::read(params, false)?;
    let mut edit = app.store.edit_workspace(&caller, &id).await?;
    edit.delete_webhook(&id, &webhook).await?;
    let (report, versions) = edit.commit().await?;
    wait.respond(&app.store, versions, report).await
}

pub async fn test(
    State(app): App,
    caller: Caller,
    Path((id, webhook)): WebhookPath,
    params: Params,
) -> Result<Json<Delivery>> {
    params.finish()?;
    let webhook = existing(&app.store, id, webhook).await?;
    crate::webhooks::test(&app, &webhook, &caller.name)
        .await
        .map(Json)
}

pub async fn deliveries(
    State(app): App,
    Path((id, webhook)): WebhookPath,
    mut params: Params,
) -> Result<Json<List<Delivery>>> {
    let status = params.choice(
        "status",
        &["pending", "delivered", "failed"].map(|status| (status, status)),
    )?;
    let paging = params.only_paging()?;
    let webhook = existing(&app.store, id, webhook).await?;
    app.store
        .deliveries(&webhook, status, &paging)
        .await
        .map(Json)
}

pub async fn redeliver(
    State(app): App,
    Path((id, webhook, delivery)): Path<(String, String, String)>,
    params: Params,
) -> Result<Json<Delivery>> {
    params.finish()?;
    let webhook = existing(&app.store, id, webhook).await?;
    app.store.redeliver(&webhook, &delivery).await.map(Json)
}
