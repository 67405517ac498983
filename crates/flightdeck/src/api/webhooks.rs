//! A workspace's webhooks, and their delivery logs.

use arrestor_rules::fleet::WorkspaceSpec;
use arrestor_rules::webhook::WebhookSpec;
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;

use super::confirm::Wait;
use super::input::{self, Params};
use super::workspaces::{Answer, Created, edit, named};
use super::{App, By};
use crate::error::{Error, Result};
use crate::store::Store;
use crate::store::deliveries::{Delivery, WebhookId};
use crate::store::edit::Report;
use crate::store::listing::List;
use crate::store::workspaces::Webhook;

type WebhookPath = Path<(String, String)>;

async fn existing(store: &Store, workspace_id: String, id: String) -> Result<WebhookId> {
    store
        .webhook(&workspace_id, &id)
        .await
        .map(|_| WebhookId { workspace_id, id })
}

pub async fn list(
    State(app): App,
    Path(id): Path<String>,
    params: Params,
) -> Result<Json<List<Webhook>>> {
    app.store.workspace(&id).await?;
    app.store
        .webhooks(Some(&id), &params.only_paging()?)
        .await
        .map(Json)
}

pub async fn show(State(app): App, Path((id, webhook)): WebhookPath) -> Result<Json<Webhook>> {
    app.store.webhook(&id, &webhook).await.map(Json)
}

pub async fn create(
    State(app): App,
    by: By,
    Path(id): Path<String>,
    params: Params,
    body: Bytes,
) -> Created<Webhook> {
    let (wait, webhook): (_, WebhookSpec) = (Wait::read(params, false)?, input::json(&body)?);
    let spec = WorkspaceSpec {
        webhooks: vec![webhook],
        ..WorkspaceSpec::named(id)
    };
    let (id, webhook) = (&spec.id, &spec.webhooks[0].id);
    let mut edit = edit(&app, &by, &spec).await?;
    if edit.webhook_ids(id).await?.contains(webhook) {
        return Err(Error::Conflict(format!(
            "workspace `{id}` already has a webhook `{webhook}`"
        )));
    }
    edit.apply(&spec, false).await?;
    Ok((
        StatusCode::CREATED,
        wait.commit(&app.store, edit, app.store.webhook(id, webhook))
            .await?,
    ))
}

pub async fn update(
    State(app): App,
    by: By,
    Path((id, webhook)): WebhookPath,
    params: Params,
    body: Bytes,
) -> Answer<Webhook> {
    let wait = Wait::read(params, false)?;
    let spec = WorkspaceSpec {
        webhooks: vec![named(&body, "id", &webhook)?],
        ..WorkspaceSpec::named(id)
    };
    let mut edit = edit(&app, &by, &spec).await?;
    edit.apply(&spec, false).await?;
    wait.commit(&app.store, edit, app.store.webhook(&spec.id, &webhook))
        .await
}

pub async fn delete(
    State(app): App,
    by: By,
    Path((id, webhook)): WebhookPath,
    params: Params,
) -> Answer<Report> {
    let wait = Wait::read(params, false)?;
    let mut edit = app.store.edit_workspace(&by, &id).await?;
    edit.delete_webhook(&id, &webhook).await?;
    let (report, versions) = edit.commit().await?;
    wait.answer(&app.store, versions, report).await
}

pub async fn test(
    State(app): App,
    by: By,
    Path((id, webhook)): WebhookPath,
    params: Params,
) -> Result<Json<Delivery>> {
    params.finish()?;
    crate::webhooks::test(&app, &existing(&app.store, id, webhook).await?, &by.name)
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
    let (paging, webhook) = (
        params.only_paging()?,
        existing(&app.store, id, webhook).await?,
    );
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
    app.store
        .redeliver(&existing(&app.store, id, webhook).await?, &delivery)
        .await
        .map(Json)
}
