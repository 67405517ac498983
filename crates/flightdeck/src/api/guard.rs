//! Stands before every admin route. It finds the actor, and refuses what the route does not take.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::roles::Need;
use arrestor_rules::text::excerpt;
use axum::extract::{MatchedPath, RawPathParams, Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use uuid::Uuid;

use super::output::error_response;
use super::route::PREFIX;
use crate::Shared;
use crate::access::is_forged;
use crate::actor::Actor;
use crate::error::{Error, Result};
use crate::parameters::Parameters;
use crate::service::Service;
use crate::store::receipts::with_action_id;
use crate::tasks::with_timeout;

pub const ACTION_ID: &str = "X-Action-Id";

/// A change whose database server has vanished would otherwise keep its connection for as long as
/// its client waits.
const CHANGE_TIMEOUT: Duration = Duration::from_mins(5);

/// The guard of each method and path.
pub type Guards = HashMap<(Method, String), RouteGuard>;

pub struct RouteGuard {
    need: Need,
    parameters: Vec<KnownParameter>,
}

struct KnownParameter {
    name: String,
    is_list: bool,
}

impl RouteGuard {
    /// Takes the route's parameters from its description, so the two cannot disagree.
    pub fn new(need: Need, operation: &Value) -> Self {
        let described = operation["parameters"].as_array().into_iter().flatten();
        let known = |parameter: &Value| KnownParameter {
            name: parameter["name"].as_str().unwrap_or_default().into(),
            is_list: parameter["schema"]["type"] == "array",
        };
        let in_query = described.filter(|parameter| parameter["in"] == "query");
        Self {
            need,
            parameters: in_query.map(known).collect(),
        }
    }

    /// Refuses a parameter that the route does not know, because ignoring a misspelt one such as
    /// `dryrun` would do harm.
    fn check_parameters(&self, given: &Parameters) -> Result<()> {
        for (name, values) in &given.0 {
            let Some(known) = self.parameters.iter().find(|known| known.name == *name) else {
                return Err(self.unknown_parameter(name));
            };
            if values.len() > 1 && !known.is_list {
                return Err(Error::Invalid(format!(
                    "`{name}` is given twice, with different values"
                )));
            }
        }
        Ok(())
    }

    fn unknown_parameter(&self, name: &str) -> Error {
        let names = Vec::from_iter(self.parameters.iter().map(|known| known.name.as_str()));
        let known = if names.is_empty() {
            "none".into()
        } else {
            names.join(", ")
        };
        Error::Invalid(format!(
            "`{}` is not a parameter of this route, which takes: {known}",
            excerpt(name)
        ))
    }
}

pub async fn guard(
    State((app, guards)): State<(Arc<Shared>, Arc<Guards>)>,
    matched: MatchedPath,
    path: RawPathParams,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let method = match request.method() {
        &Method::HEAD => Method::GET,
        other => other.clone(),
    };
    let Some(mut actor) = authenticate(&app, &method, request.headers()).await? else {
        let message = "the admin token is missing or wrong";
        let refusal = error_response(StatusCode::UNAUTHORIZED, message);
        return Ok(([(WWW_AUTHENTICATE, "Bearer")], refusal).into_response());
    };
    let Some(route) = guards.get(&(method.clone(), matched.as_str().into())) else {
        return Ok(StatusCode::METHOD_NOT_ALLOWED.into_response());
    };

    // The service checks these too. Here they come before any complaint about the input.
    let parameters = Parameters::parse(request.uri().query());
    let in_query = parameters.0.get("workspace_id").into_iter().flatten();
    let mut workspace_ids = Vec::from_iter(in_query.map(String::as_str));
    let collection = matched.as_str()[PREFIX.len()..].split('/').nth(1);
    match (collection, path.iter().next()) {
        (Some("workspaces"), Some((_, id))) => workspace_ids.insert(0, id),
        (Some("approvals" | "calls"), Some((_, id))) if workspace_ids.is_empty() => {
            app.act_in_workspace_of(&mut actor, id).await?;
        }
        _ => {}
    }
    if let Some(id) = workspace_ids.first() {
        // A workspace in which the actor has no role is refused below.
        actor.act_in(id).ok();
    }
    actor.require(route.need)?;
    for id in workspace_ids {
        actor.enter(id)?;
    }

    let is_plain_read = method == Method::GET && route.parameters.is_empty();
    if !is_plain_read {
        route.check_parameters(&parameters)?;
    }

    request.extensions_mut().insert(Service::new(app, actor));
    if method == Method::GET || route.need == Need::Read {
        return Ok(next.run(request).await);
    }
    let action_id = action_id(request.headers())?;
    let change = with_timeout(CHANGE_TIMEOUT, async { Ok(next.run(request).await) });
    match action_id {
        Some(id) => with_action_id(id, change).await,
        None => change.await,
    }
}

/// Finds the request's actor. A program sends a token, and the console's script the cookie.
async fn authenticate(app: &Shared, method: &Method, headers: &HeaderMap) -> Result<Option<Actor>> {
    let actor = match headers.get(AUTHORIZATION) {
        Some(authorization) => app.bearer_holder(authorization.as_bytes()).await?,
        None => app.signed_in(headers).await?,
    };
    if let Some(actor) = &actor
        && !method.is_safe()
        && is_forged(actor.csrf_token.as_deref(), headers.get("x-csrf-token"))
    {
        return Err(Error::Forbidden(
            "this page is out of date, or not the console's; reload it".into(),
        ));
    }
    Ok(actor)
}

fn action_id(headers: &HeaderMap) -> Result<Option<Uuid>> {
    let Some(text) = headers.get(ACTION_ID) else {
        return Ok(None);
    };
    match Uuid::try_parse_ascii(text.as_bytes()) {
        Ok(id) => Ok(Some(id)),
        Err(_) => Err(Error::Invalid(format!("`{ACTION_ID}` must be a UUID"))),
    }
}
