//! The routes of calls.

use arrestor_rules::call::Plane;
use arrestor_rules::roles::Need::Read;
use axum::extract::Path;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Deserialize;

use super::input::{IdPath, InWorkspace, Query, WithContent};
use super::route::{Route, route};
use crate::error::Result;
use crate::parameters::optional;
use crate::service::Service;
use crate::service::calls::CallDetail;
use crate::store::calls::{Call, Filter};
use crate::store::listing::{List, Paging};
use crate::store::projections::activity::Minute;

pub fn routes() -> Vec<Route> {
    let mut routes = vec![
        route(
            "GET /calls",
            Read,
            "listCalls",
            "List the calls of all planes",
            list,
        ),
        route("GET /calls/{id}", Read, "getCall", "Explain a call", show),
        route(
            "GET /activity",
            Read,
            "getActivity",
            "Count the last hour by the minute",
            activity,
        ),
    ];
    let planes = [
        (Plane::Mcp, "GET /mcp/tool-calls", "listToolCalls"),
        (Plane::Llm, "GET /llm/calls", "listModelCalls"),
        (Plane::A2a, "GET /a2a/hops", "listHops"),
        (Plane::Local, "GET /local/tool-calls", "listLocalToolCalls"),
    ];
    for (plane, line, id) in planes {
        routes.push(route(line, Read, id, "List one plane's calls", list_on_plane).about(plane));
    }
    routes
}

#[derive(Deserialize, JsonSchema)]
struct OnPlane {
    #[serde(default, deserialize_with = "optional")]
    plane: Option<Plane>,
}

async fn list(
    service: Service,
    Query(OnPlane { plane }): Query<OnPlane>,
    Query(mut filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Call>>> {
    filter.plane = plane;
    service.calls(filter, &paging).await.map(Json)
}

async fn list_on_plane(
    service: Service,
    Extension(plane): Extension<Plane>,
    Query(mut filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Call>>> {
    filter.plane = Some(plane);
    // Programs expect only allowed and denied calls here, unless they ask for others.
    filter.without_held = filter.outcome.is_none();
    service.calls(filter, &paging).await.map(Json)
}

async fn show(
    service: Service,
    Path(path): Path<IdPath>,
    Query(scope): Query<InWorkspace>,
    Query(content): Query<WithContent>,
) -> Result<Json<CallDetail>> {
    service
        .call(scope.workspace_id, &path.id, content.is_wanted())
        .await
        .map(Json)
}

async fn activity(
    service: Service,
    Query(scope): Query<InWorkspace>,
) -> Result<Json<List<Minute>>> {
    Ok(Json(service.activity(scope.workspace_id).await?.into()))
}
