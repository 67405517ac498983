//! Every admin route, with the role that it needs. The router and the OpenAPI file are both made
//! from this list.

use arrestor_rules::audit::SignedCheckpoint;
use arrestor_rules::call::Plane;
use arrestor_rules::fleet::{Fleet, KeySpec, WorkspaceSpec};
use arrestor_rules::issuer::IssuerSpec;
use arrestor_rules::policy::PolicySpec;
use arrestor_rules::replay;
use arrestor_rules::roles::Need::*;
use arrestor_rules::upstream::UpstreamSpec;
use arrestor_rules::webhook::WebhookSpec;
use serde_json::{Map, Value};

use super::confirm::Changed;
use super::input::Reasoned;
use super::route::{Route, route};
use super::{
    approvals, audit, config, gateways, insight, issuers, keys, policies, principals, sessions,
    upstreams, webhooks, workspaces,
};
use crate::store::activity::Minute;
use crate::store::approvals::Approval;
use crate::store::calls::Call;
use crate::store::deliveries::Delivery;
use crate::store::edit::Report;
use crate::store::events::StoredEvent;
use crate::store::gateways::Gateway;
use crate::store::issuers::Issuer;
use crate::store::keys::Key;
use crate::store::listing::List;
use crate::store::principals::{Kind, Principal};
use crate::store::restore::NewEpoch;
use crate::store::sessions::Session;
use crate::store::usage::Sum;
use crate::store::workspaces::{Upstream, Webhook, Workspace};

pub fn all() -> impl Iterator<Item = Route> {
    let mut routes = operation_routes();
    routes.extend(deployment_routes());
    routes.extend(workspace_routes());
    routes.extend(caller_routes());
    routes.extend(rule_and_webhook_routes());

    let planes = [
        (Plane::Mcp, "mcp/tool-calls", Some("mcp-servers")),
        (Plane::Llm, "llm/calls", Some("providers")),
        (Plane::A2a, "a2a/hops", Some("agents")),
        (Plane::Local, "local/tool-calls", None),
    ];
    for (plane, calls, collection) in planes {
        routes.push(call_route(calls).about(plane));
        for route in collection.into_iter().flat_map(upstream_routes) {
            routes.push(route.about(plane));
        }
    }

    for (kind, collection) in [(Kind::Token, "tokens"), (Kind::User, "users")] {
        for route in principal_routes(collection) {
            routes.push(route.about(kind));
        }
    }
    routes.into_iter()
}

fn operation_routes() -> Vec<Route> {
    vec![
        route(
            "GET /sessions?workspace_id&active&plane&since&sort&limit&cursor",
            Read,
            "List sessions",
            sessions::list,
        )
        .gives::<List<Session>>(),
        route(
            "GET /sessions/{id}?workspace_id&session_id",
            Read,
            "Show a session",
            sessions::show,
        )
        .gives::<Session>(),
        route(
            "GET /sessions/{id}/export?workspace_id&session_id&cursor",
            Read,
            "Show it with its timeline",
            sessions::export,
        )
        .gives::<sessions::Export>(),
        route(
            "POST /sessions/{id}/kill?workspace_id&session_id&by_id&interrupt&wait",
            Kill,
            "Kill a session",
            sessions::kill,
        )
        .takes::<sessions::KillRequest>()
        .gives::<Changed<Session>>(),
        route(
            "POST /sessions/{id}/revive?workspace_id&session_id&wait",
            Kill,
            "Lift a kill",
            sessions::revive,
        )
        .takes::<Reasoned>()
        .gives::<Changed<Session>>(),
        route(
            "GET /approvals?workspace_id&session_id&status&limit&cursor",
            Read,
            "List approvals",
            approvals::list,
        )
        .gives::<List<Approval>>(),
        route(
            "GET /approvals/export?workspace_id&status",
            Read,
            "Export approvals as JSON Lines",
            approvals::export,
        ),
        route(
            "GET /approvals/{id}?workspace_id",
            Read,
            "Show an approval",
            approvals::show,
        )
        .gives::<Approval>(),
        route(
            "POST /approvals/{id}/resolve?workspace_id&action",
            Decide,
            "Approve or deny",
            approvals::resolve,
        )
        .takes::<Reasoned>()
        .gives::<Approval>(),
        route(
            "GET /usage?workspace_id&session_id&from&to&group_by&limit&cursor",
            Read,
            "Sum tokens and cost",
            insight::usage,
        )
        .gives::<List<Sum>>(),
        route(
            "GET /activity?workspace_id",
            Read,
            "Count the last hour by the minute",
            insight::activity,
        )
        .gives::<List<Minute>>(),
        route(
            "POST /replay?workspace_id&since",
            Read,
            "Try settings on recorded calls",
            insight::replay,
        )
        .takes::<insight::Proposal>()
        .gives::<replay::Report>(),
        route(
            "GET /audit/events?workspace_id&session_id&type&limit&cursor",
            Read,
            "List audit events",
            audit::events,
        )
        .gives::<List<StoredEvent>>(),
        route(
            "GET /audit/export?workspace_id&from&to",
            Read,
            "Export evidence as JSON Lines",
            audit::export,
        ),
        route(
            "GET /audit/checkpoint?workspace_id",
            Read,
            "Sign the head of each chain",
            audit::checkpoint,
        )
        .gives::<List<SignedCheckpoint>>(),
    ]
}

fn deployment_routes() -> Vec<Route> {
    vec![
        route(
            "POST /config/import?dry_run&prune&wait",
            Configure,
            "Apply a fleet file",
            config::import,
        )
        .takes::<Fleet>()
        .gives::<Changed<Report>>(),
        route(
            "GET /config/export?workspace_id",
            Read,
            "Export a fleet file without secrets",
            config::export,
        )
        .gives::<Fleet>(),
        route(
            "GET /fleet?workspace_id&limit&cursor",
            Read,
            "List gateways",
            gateways::fleet,
        )
        .gives::<List<Gateway>>(),
        route(
            "GET /revocations?nonce",
            Platform,
            "Show the signed revocation list",
            gateways::revocations,
        )
        .gives::<Map<String, Value>>(),
        route(
            "POST /restored?wait",
            Platform,
            "Begin an epoch after a restore",
            gateways::restored,
        )
        .gives::<Changed<NewEpoch>>(),
    ]
}

fn workspace_routes() -> Vec<Route> {
    vec![
        route(
            "GET /workspaces?workspace_id&limit&cursor",
            Read,
            "List workspaces",
            workspaces::list,
        )
        .gives::<List<Workspace>>(),
        route(
            "POST /workspaces?wait",
            Platform,
            "Create a workspace",
            workspaces::create,
        )
        .takes::<WorkspaceSpec>()
        .gives::<Changed<Workspace>>(),
        route(
            "GET /workspaces/{id}",
            Read,
            "Show a workspace",
            workspaces::show,
        )
        .gives::<Workspace>(),
        route(
            "PUT /workspaces/{id}?wait",
            Configure,
            "Update a workspace",
            workspaces::update,
        )
        .takes::<WorkspaceSpec>()
        .gives::<Changed<Workspace>>(),
        route(
            "PATCH /workspaces/{id}?wait",
            Configure,
            "Update a workspace",
            workspaces::update,
        )
        .takes::<WorkspaceSpec>()
        .gives::<Changed<Workspace>>(),
        route(
            "DELETE /workspaces/{id}?wait",
            Platform,
            "Delete a workspace",
            workspaces::delete,
        )
        .gives::<Changed<Report>>(),
        route(
            "POST /workspaces/{id}/disable?wait",
            Configure,
            "Stop all its keys",
            workspaces::disable,
        )
        .gives::<Changed<Workspace>>(),
        route(
            "POST /workspaces/{id}/enable?wait",
            Platform,
            "Lift its disabling",
            workspaces::enable,
        )
        .gives::<Changed<Workspace>>(),
        route(
            "GET /workspaces/{id}/settings",
            Read,
            "Show its settings",
            workspaces::settings,
        )
        .gives::<Map<String, Value>>(),
        route(
            "PUT /workspaces/{id}/settings?wait",
            Configure,
            "Merge settings",
            workspaces::merge_settings,
        )
        .takes::<Map<String, Value>>()
        .gives::<Changed<Workspace>>(),
        route(
            "PATCH /workspaces/{id}/settings?wait",
            Configure,
            "Merge settings",
            workspaces::merge_settings,
        )
        .takes::<Map<String, Value>>()
        .gives::<Changed<Workspace>>(),
        route(
            "DELETE /workspaces/{id}/settings/{name}?wait",
            Configure,
            "Unset a setting",
            workspaces::unset_setting,
        )
        .gives::<Changed<Workspace>>(),
    ]
}

fn caller_routes() -> Vec<Route> {
    vec![
        route(
            "GET /workspaces/{id}/keys?limit&cursor",
            Read,
            "List keys",
            keys::list,
        )
        .gives::<List<Key>>(),
        route(
            "POST /workspaces/{id}/keys?wait",
            Configure,
            "Create a key",
            keys::create,
        )
        .takes::<KeySpec>()
        .gives::<Changed<keys::NewKey>>(),
        route(
            "GET /workspaces/{id}/keys/{name}",
            Read,
            "Show a key",
            keys::show,
        )
        .gives::<Key>(),
        route(
            "PUT /workspaces/{id}/keys/{name}?wait",
            Configure,
            "Update a key",
            keys::update,
        )
        .takes::<KeySpec>()
        .gives::<Changed<Key>>(),
        route(
            "DELETE /workspaces/{id}/keys/{name}?wait",
            Configure,
            "Revoke a key",
            keys::revoke,
        )
        .gives::<Changed<Key>>(),
        route(
            "POST /workspaces/{id}/keys/{name}/pause?interrupt&wait",
            Kill,
            "Pause a caller",
            keys::pause,
        )
        .takes::<sessions::KillRequest>()
        .gives::<Changed<Key>>(),
        route(
            "POST /workspaces/{id}/keys/{name}/resume?wait",
            Kill,
            "Lift a pause",
            keys::resume,
        )
        .takes::<Reasoned>()
        .gives::<Changed<Key>>(),
        route(
            "GET /workspaces/{id}/issuers?limit&cursor",
            Read,
            "List issuers",
            issuers::list,
        )
        .gives::<List<Issuer>>(),
        route(
            "POST /workspaces/{id}/issuers?wait",
            Configure,
            "Add an issuer",
            issuers::create,
        )
        .takes::<IssuerSpec>()
        .gives::<Changed<Issuer>>(),
        route(
            "GET /workspaces/{id}/issuers/{name}",
            Read,
            "Show an issuer",
            issuers::show,
        )
        .gives::<Issuer>(),
        route(
            "PUT /workspaces/{id}/issuers/{name}?wait",
            Configure,
            "Update an issuer",
            issuers::update,
        )
        .takes::<IssuerSpec>()
        .gives::<Changed<Issuer>>(),
        route(
            "DELETE /workspaces/{id}/issuers/{name}?wait",
            Configure,
            "Delete an issuer",
            issuers::delete,
        )
        .gives::<Changed<Report>>(),
    ]
}

fn rule_and_webhook_routes() -> Vec<Route> {
    vec![
        route(
            "GET /workspaces/{id}/idle-rules?limit&cursor",
            Read,
            "List the rules that cannot match",
            policies::list_idle,
        )
        .gives::<List<policies::IdleRule>>(),
        route(
            "GET /workspaces/{id}/policies",
            Read,
            "List rules in order",
            policies::list,
        )
        .gives::<List<PolicySpec>>(),
        route(
            "PUT /workspaces/{id}/policies?wait",
            Configure,
            "Replace all rules",
            policies::replace,
        )
        .takes::<Vec<PolicySpec>>()
        .gives::<Changed<List<PolicySpec>>>(),
        route(
            "POST /workspaces/{id}/policies?wait",
            Configure,
            "Append a rule",
            policies::create,
        )
        .takes::<PolicySpec>()
        .gives::<Changed<PolicySpec>>(),
        route(
            "GET /workspaces/{id}/policies/{name}",
            Read,
            "Show a rule",
            policies::show,
        )
        .gives::<PolicySpec>(),
        route(
            "PUT /workspaces/{id}/policies/{name}?wait",
            Configure,
            "Update a rule",
            policies::update,
        )
        .takes::<PolicySpec>()
        .gives::<Changed<PolicySpec>>(),
        route(
            "DELETE /workspaces/{id}/policies/{name}?wait",
            Configure,
            "Delete a rule",
            policies::delete,
        )
        .gives::<Changed<List<PolicySpec>>>(),
        route(
            "GET /workspaces/{id}/webhooks?limit&cursor",
            Read,
            "List webhooks",
            webhooks::list,
        )
        .gives::<List<Webhook>>(),
        route(
            "POST /workspaces/{id}/webhooks?wait",
            Configure,
            "Create a webhook",
            webhooks::create,
        )
        .takes::<WebhookSpec>()
        .gives::<Changed<Webhook>>(),
        route(
            "GET /workspaces/{id}/webhooks/{name}",
            Read,
            "Show a webhook",
            webhooks::show,
        )
        .gives::<Webhook>(),
        route(
            "PUT /workspaces/{id}/webhooks/{name}?wait",
            Configure,
            "Update a webhook",
            webhooks::update,
        )
        .takes::<WebhookSpec>()
        .gives::<Changed<Webhook>>(),
        route(
            "DELETE /workspaces/{id}/webhooks/{name}?wait",
            Configure,
            "Delete a webhook",
            webhooks::delete,
        )
        .gives::<Changed<Report>>(),
        route(
            "POST /workspaces/{id}/webhooks/{name}/test",
            Configure,
            "Send a test",
            webhooks::test,
        )
        .gives::<Delivery>(),
        route(
            "GET /workspaces/{id}/webhooks/{name}/deliveries?status&limit&cursor",
            Read,
            "List deliveries",
            webhooks::deliveries,
        )
        .gives::<List<Delivery>>(),
        route(
            "POST /workspaces/{id}/webhooks/{name}/deliveries/{delivery}/redeliver",
            Configure,
            "Send again",
            webhooks::redeliver,
        )
        .gives::<Delivery>(),
    ]
}

/// Returns the route that lists one plane's calls, under the path `calls`.
fn call_route(calls: &str) -> Route {
    route(
        &format!("GET /{calls}?workspace_id&session_id&server_id&tool_name&limit&cursor"),
        Read,
        "List calls",
        sessions::calls,
    )
    .gives::<List<Call>>()
}

/// Returns the routes for one plane's upstreams, under the path `collection`.
fn upstream_routes(collection: &str) -> Vec<Route> {
    vec![
        route(
            &format!("GET /workspaces/{{id}}/{collection}?limit&cursor"),
            Read,
            "List upstreams",
            upstreams::list,
        )
        .gives::<List<Upstream>>(),
        route(
            &format!("POST /workspaces/{{id}}/{collection}?wait"),
            Configure,
            "Register an upstream",
            upstreams::create,
        )
        .takes::<UpstreamSpec>()
        .gives::<Changed<Upstream>>(),
        route(
            &format!("GET /workspaces/{{id}}/{collection}/{{name}}"),
            Read,
            "Show an upstream",
            upstreams::show,
        )
        .gives::<Upstream>(),
        route(
            &format!("PUT /workspaces/{{id}}/{collection}/{{name}}?wait"),
            Configure,
            "Update an upstream",
            upstreams::update,
        )
        .takes::<UpstreamSpec>()
        .gives::<Changed<Upstream>>(),
        route(
            &format!("DELETE /workspaces/{{id}}/{collection}/{{name}}?wait"),
            Configure,
            "Delete an upstream",
            upstreams::delete,
        )
        .gives::<Changed<Report>>(),
    ]
}

/// Returns the routes for tokens or for users, under the path `collection`.
fn principal_routes(collection: &str) -> Vec<Route> {
    vec![
        route(
            &format!("GET /{collection}?workspace_id&limit&cursor"),
            ManageAccess,
            "List",
            principals::list,
        )
        .gives::<List<Principal>>(),
        route(
            &format!("POST /{collection}"),
            ManageAccess,
            "Create",
            principals::create,
        )
        .takes::<principals::PrincipalSpec>()
        .gives::<principals::NewPrincipal>(),
        route(
            &format!("DELETE /{collection}/{{id}}"),
            ManageAccess,
            "Delete",
            principals::delete,
        )
        .gives::<Principal>(),
    ]
}
