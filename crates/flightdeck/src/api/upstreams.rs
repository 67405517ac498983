//! The routes of MCP servers, providers and agents.

use arrestor_rules::call::Plane;
use arrestor_rules::roles::Need::{Configure, Read};
use arrestor_rules::upstream::UpstreamSpec;
use axum::extract::Path;
use axum::{Extension, Json};

use super::input::{Body, IdPath, NamePath, Query, Reason, Update, Wait};
use super::output::{Created, Tagged};
use super::route::{Route, route};
use crate::error::Result;
use crate::service::Service;
use crate::service::change::{Changed, Options, Saving};
use crate::service::upstream_auth::Authorization;
use crate::store::edit::Report;
use crate::store::listing::{List, Paging};
use crate::store::upstream_auth::Connection;
use crate::store::workspaces::Upstream;

pub fn routes() -> Vec<Route> {
    let planes = [
        (Plane::Mcp, "mcp-servers", "McpServer"),
        (Plane::Llm, "providers", "Provider"),
        (Plane::A2a, "agents", "Agent"),
    ];
    let mut routes = Vec::new();
    for (plane, collection, noun) in planes {
        let all = format!("/workspaces/{{id}}/{collection}");
        let one = format!("{all}/{{name}}");
        let of_plane = [
            route(
                &format!("GET {all}"),
                Read,
                &format!("list{noun}s"),
                "List upstreams",
                list,
            ),
            route(
                &format!("POST {all}"),
                Configure,
                &format!("create{noun}"),
                "Register an upstream",
                create,
            ),
            route(
                &format!("GET {one}"),
                Read,
                &format!("get{noun}"),
                "Show an upstream",
                show,
            ),
            route(
                &format!("PUT {one}"),
                Configure,
                &format!("update{noun}"),
                "Update an upstream",
                update,
            ),
            route(
                &format!("DELETE {one}"),
                Configure,
                &format!("delete{noun}"),
                "Delete an upstream",
                delete,
            ),
            route(
                &format!("GET {one}/connection"),
                Read,
                &format!("get{noun}Connection"),
                "Show whether an upstream has a token",
                show_connection,
            ),
        ];
        routes.extend(of_plane.map(|route| route.about(plane)));
    }
    routes.extend([
        route(
            "POST /workspaces/{id}/mcp-servers/{name}/connect",
            Configure,
            "connectMcpServer",
            "Begin to connect a server in a browser",
            connect,
        ),
        route(
            "DELETE /workspaces/{id}/mcp-servers/{name}/connection",
            Configure,
            "disconnectMcpServer",
            "Forget a server's tokens",
            disconnect,
        ),
    ]);
    routes
}

async fn list(
    service: Service,
    Extension(plane): Extension<Plane>,
    Path(path): Path<IdPath>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Upstream>>> {
    service.upstreams(&path.id, plane, &paging).await.map(Json)
}

async fn show(
    service: Service,
    Extension(plane): Extension<Plane>,
    Path(path): Path<NamePath>,
) -> Result<Tagged<Upstream>> {
    service
        .upstream(&path.id, plane, &path.name)
        .await
        .map(Tagged::new)
}

async fn create(
    service: Service,
    Extension(plane): Extension<Plane>,
    Path(path): Path<IdPath>,
    options: Options,
    body: Body<UpstreamSpec>,
) -> Result<Created<Changed<Upstream>>> {
    service
        .save_upstream(&path.id, plane, body.read()?, Saving::OnlyIfNew, &options)
        .await
        .map(Created)
}

async fn update(
    service: Service,
    Extension(plane): Extension<Plane>,
    Path(path): Path<NamePath>,
    options: Options,
    body: Update<UpstreamSpec>,
) -> Result<Tagged<Changed<Upstream>>> {
    let spec = body.read_named("id", &path.name)?;
    service
        .save_upstream(&path.id, plane, spec, Saving::InAnyCase, &options)
        .await
        .map(Tagged::after)
}

async fn delete(
    service: Service,
    Extension(plane): Extension<Plane>,
    Path(path): Path<NamePath>,
    options: Options,
) -> Result<Json<Changed<Report>>> {
    service
        .delete_upstream(&path.id, plane, &path.name, &options)
        .await
        .map(Json)
}

async fn show_connection(
    service: Service,
    Extension(plane): Extension<Plane>,
    Path(path): Path<NamePath>,
) -> Result<Json<Connection>> {
    service
        .connection(&path.id, plane, &path.name)
        .await
        .map(Json)
}

async fn connect(service: Service, Path(path): Path<NamePath>) -> Result<Json<Authorization>> {
    service
        .begin_connecting(&path.id, &path.name)
        .await
        .map(Json)
}

async fn disconnect(
    service: Service,
    Path(path): Path<NamePath>,
    Query(Reason { reason }): Query<Reason>,
    Query(Wait { wait }): Query<Wait>,
) -> Result<Json<Changed<Connection>>> {
    service
        .disconnect(
            &path.id,
            &path.name,
            reason.as_deref(),
            wait.unwrap_or(true),
        )
        .await
        .map(Json)
}
