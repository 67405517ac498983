//! The routes of issuers of tokens.

use arrestor_rules::issuer::IssuerSpec;
use arrestor_rules::roles::Need::{Configure, Read};
use axum::Json;
use axum::extract::Path;

use super::input::{Body, IdPath, NamePath, Query, Update};
use super::output::{Created, Tagged};
use super::route::{Route, route};
use crate::error::Result;
use crate::service::Service;
use crate::service::change::{Changed, Options, Saving};
use crate::store::edit::Report;
use crate::store::issuers::Issuer;
use crate::store::listing::{List, Paging};

pub fn routes() -> Vec<Route> {
    vec![
        route(
            "GET /workspaces/{id}/issuers",
            Read,
            "listIssuers",
            "List issuers",
            list,
        ),
        route(
            "POST /workspaces/{id}/issuers",
            Configure,
            "createIssuer",
            "Add an issuer",
            create,
        ),
        route(
            "GET /workspaces/{id}/issuers/{name}",
            Read,
            "getIssuer",
            "Show an issuer",
            show,
        ),
        route(
            "PUT /workspaces/{id}/issuers/{name}",
            Configure,
            "updateIssuer",
            "Update an issuer",
            update,
        ),
        route(
            "DELETE /workspaces/{id}/issuers/{name}",
            Configure,
            "deleteIssuer",
            "Delete an issuer",
            delete,
        ),
    ]
}

async fn list(
    service: Service,
    Path(path): Path<IdPath>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Issuer>>> {
    service.issuers(&path.id, &paging).await.map(Json)
}

async fn show(service: Service, Path(path): Path<NamePath>) -> Result<Tagged<Issuer>> {
    service.issuer(&path.id, &path.name).await.map(Tagged::new)
}

async fn create(
    service: Service,
    Path(path): Path<IdPath>,
    options: Options,
    body: Body<IssuerSpec>,
) -> Result<Created<Changed<Issuer>>> {
    service
        .save_issuer(&path.id, body.read()?, Saving::OnlyIfNew, &options)
        .await
        .map(Created)
}

async fn update(
    service: Service,
    Path(path): Path<NamePath>,
    options: Options,
    body: Update<IssuerSpec>,
) -> Result<Tagged<Changed<Issuer>>> {
    let spec = body.read_named("id", &path.name)?;
    service
        .save_issuer(&path.id, spec, Saving::InAnyCase, &options)
        .await
        .map(Tagged::after)
}

async fn delete(
    service: Service,
    Path(path): Path<NamePath>,
    options: Options,
) -> Result<Json<Changed<Report>>> {
    service
        .delete_issuer(&path.id, &path.name, &options)
        .await
        .map(Json)
}
