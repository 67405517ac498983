//! The routes of webhooks and their deliveries.

use arrestor_rules::roles::Need::{Configure, Read};
use arrestor_rules::webhook::WebhookSpec;
use axum::Json;
use axum::extract::Path;
use schemars::JsonSchema;
use serde::Deserialize;

use super::input::{Body, IdPath, NamePath, Query, Update};
use super::output::{Created, Tagged};
use super::route::{Route, route};
use crate::error::Result;
use crate::service::Service;
use crate::service::change::{Changed, Options, Saving};
use crate::store::deliveries::{self, Delivery};
use crate::store::edit::Report;
use crate::store::listing::{List, Paging};
use crate::store::workspaces::Webhook;

pub fn routes() -> Vec<Route> {
    vec![
        route(
            "GET /workspaces/{id}/webhooks",
            Read,
            "listWebhooks",
            "List webhooks",
            list,
        ),
        route(
            "POST /workspaces/{id}/webhooks",
            Configure,
            "createWebhook",
            "Create a webhook",
            create,
        ),
        route(
            "GET /workspaces/{id}/webhooks/{name}",
            Read,
            "getWebhook",
            "Show a webhook",
            show,
        ),
        route(
            "PUT /workspaces/{id}/webhooks/{name}",
            Configure,
            "updateWebhook",
            "Update a webhook",
            update,
        ),
        route(
            "DELETE /workspaces/{id}/webhooks/{name}",
            Configure,
            "deleteWebhook",
            "Delete a webhook",
            delete,
        ),
        route(
            "POST /workspaces/{id}/webhooks/{name}/test",
            Configure,
            "testWebhook",
            "Send a test",
            test,
        ),
        route(
            "GET /workspaces/{id}/webhooks/{name}/deliveries",
            Read,
            "listDeliveries",
            "List deliveries",
            list_deliveries,
        ),
        route(
            "POST /workspaces/{id}/webhooks/{name}/deliveries/{delivery}/redeliver",
            Configure,
            "redeliver",
            "Send a delivery again",
            redeliver,
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct DeliveryPath {
    /// The workspace's id.
    id: String,
    name: String,
    delivery: String,
}

async fn list(
    service: Service,
    Path(path): Path<IdPath>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Webhook>>> {
    service.webhooks(&path.id, &paging).await.map(Json)
}

async fn show(service: Service, Path(path): Path<NamePath>) -> Result<Tagged<Webhook>> {
    service.webhook(&path.id, &path.name).await.map(Tagged::new)
}

async fn create(
    service: Service,
    Path(path): Path<IdPath>,
    options: Options,
    body: Body<WebhookSpec>,
) -> Result<Created<Changed<Webhook>>> {
    service
        .save_webhook(&path.id, body.read()?, Saving::OnlyIfNew, &options)
        .await
        .map(Created)
}

async fn update(
    service: Service,
    Path(path): Path<NamePath>,
    options: Options,
    body: Update<WebhookSpec>,
) -> Result<Tagged<Changed<Webhook>>> {
    let spec = body.read_named("id", &path.name)?;
    service
        .save_webhook(&path.id, spec, Saving::InAnyCase, &options)
        .await
        .map(Tagged::after)
}

async fn delete(
    service: Service,
    Path(path): Path<NamePath>,
    options: Options,
) -> Result<Json<Changed<Report>>> {
    service
        .delete_webhook(&path.id, &path.name, &options)
        .await
        .map(Json)
}

async fn test(service: Service, Path(path): Path<NamePath>) -> Result<Json<Delivery>> {
    service.test_webhook(&path.id, &path.name).await.map(Json)
}

async fn list_deliveries(
    service: Service,
    Path(path): Path<NamePath>,
    Query(filter): Query<deliveries::Filter>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Delivery>>> {
    service
        .deliveries(&path.id, &path.name, filter.status, &paging)
        .await
        .map(Json)
}

async fn redeliver(service: Service, Path(path): Path<DeliveryPath>) -> Result<Json<Delivery>> {
    service
        .redeliver(&path.id, &path.name, &path.delivery)
        .await
        .map(Json)
}
