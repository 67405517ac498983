//! The routes of policies.

use arrestor_rules::policy::PolicySpec;
use arrestor_rules::policy::trial::Trial;
use arrestor_rules::roles::Need::{Configure, Read};
use axum::Json;
use axum::extract::Path;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::input::{self, Body, IdPath, NamePath, Query, Update};
use super::output::{Created, Tagged};
use super::route::{Route, route};
use crate::error::Result;
use crate::service::Service;
use crate::service::change::{Changed, Options, Saving};
use crate::service::policies::{Example, Placement};
use crate::store::listing::{List, Paging};

pub fn routes() -> Vec<Route> {
    vec![
        route(
            "GET /workspaces/{id}/policies",
            Read,
            "listPolicies",
            "List rules in order",
            list,
        ),
        route(
            "PUT /workspaces/{id}/policies",
            Configure,
            "replacePolicies",
            "Replace all rules",
            replace,
        ),
        route(
            "POST /workspaces/{id}/policies",
            Configure,
            "createPolicy",
            "Add a rule",
            create,
        ),
        route(
            "GET /workspaces/{id}/policies/{name}",
            Read,
            "getPolicy",
            "Show a rule",
            show,
        ),
        route(
            "PUT /workspaces/{id}/policies/{name}",
            Configure,
            "updatePolicy",
            "Update a rule",
            update,
        ),
        route(
            "DELETE /workspaces/{id}/policies/{name}",
            Configure,
            "deletePolicy",
            "Delete a rule",
            delete,
        ),
        route(
            "POST /workspaces/{id}/policy-trial",
            Read,
            "tryPolicy",
            "Try a rule on recent calls",
            trial,
        ),
        route(
            "GET /workspaces/{id}/idle-rules",
            Read,
            "listIdleRules",
            "List the rules that cannot match",
            list_idle,
        ),
    ]
}

#[derive(Serialize, JsonSchema)]
struct IdleRule {
    /// Which rule it is, and why it cannot match.
    note: String,
}

/// The rules are always on one page, but the route takes the parameters of every list.
async fn list(
    service: Service,
    Path(path): Path<IdPath>,
    _: Query<Paging>,
) -> Result<Tagged<List<PolicySpec>>> {
    service.policies(&path.id).await.map(Tagged::new)
}

async fn list_idle(
    service: Service,
    Path(path): Path<IdPath>,
    _: Query<Paging>,
) -> Result<Json<List<IdleRule>>> {
    let notes = service.idle_rules(&path.id).await?;
    let rules = Vec::from_iter(notes.into_iter().map(|note| IdleRule { note }));
    Ok(Json(rules.into()))
}

async fn show(service: Service, Path(path): Path<NamePath>) -> Result<Tagged<PolicySpec>> {
    service.policy(&path.id, &path.name).await.map(Tagged::new)
}

/// Takes the rules as an array, or in the form that `list` gives them.
async fn replace(
    service: Service,
    Path(path): Path<IdPath>,
    options: Options,
    body: Body<Vec<PolicySpec>>,
) -> Result<Tagged<Changed<List<PolicySpec>>>> {
    let mut body: Value = input::json(&body.bytes)?;
    let items = body.get_mut("items").map(Value::take);
    let rules = input::typed(items.unwrap_or(body))?;
    service
        .replace_policies(&path.id, rules, &options)
        .await
        .map(Tagged::after)
}

async fn create(
    service: Service,
    Path(path): Path<IdPath>,
    Query(placement): Query<Placement>,
    options: Options,
    body: Body<PolicySpec>,
) -> Result<Created<Changed<PolicySpec>>> {
    service
        .save_policy(
            &path.id,
            body.read()?,
            &placement,
            Saving::OnlyIfNew,
            &options,
        )
        .await
        .map(Created)
}

async fn update(
    service: Service,
    Path(path): Path<NamePath>,
    Query(placement): Query<Placement>,
    options: Options,
    body: Update<PolicySpec>,
) -> Result<Tagged<Changed<PolicySpec>>> {
    let rule = body.read_named("id", &path.name)?;
    service
        .save_policy(&path.id, rule, &placement, Saving::InAnyCase, &options)
        .await
        .map(Tagged::after)
}

async fn delete(
    service: Service,
    Path(path): Path<NamePath>,
    options: Options,
) -> Result<Tagged<Changed<List<PolicySpec>>>> {
    service
        .delete_policy(&path.id, &path.name, &options)
        .await
        .map(Tagged::after)
}

async fn trial(
    service: Service,
    Path(path): Path<IdPath>,
    Query(placement): Query<Placement>,
    Query(example): Query<Example>,
    body: Body<PolicySpec>,
) -> Result<Json<Trial>> {
    service
        .try_policy(&path.id, body.read()?, &placement, example)
        .await
        .map(Json)
}
