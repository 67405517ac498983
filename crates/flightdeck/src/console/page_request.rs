//! A signed-in request for a page, through which the page reads the admin API.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrestor_rules::roles::Need;
use askama::Template;
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{Request, StatusCode};
use axum::response::{Html, IntoResponse, Redirect, Response};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tower::ServiceExt;

use super::item::{Item, query};
use crate::Shared;
use crate::access::Actor;
use crate::error::Error;

/// A signed-in request for a page. Templates know it as `visit`.
pub struct PageRequest {
    pub app: Arc<Shared>,
    pub actor: Actor,
    pub path: String,
    pub workspaces: Vec<Item>,
    /// The number of pending approvals that the actor may see.
    pub pending: i64,
    params: BTreeMap<String, String>,
    api: Router,
}

/// The page that is shown for an error.
#[derive(Template)]
#[template(path = "problem.html")]
pub struct Problem {
    pub status: StatusCode,
    pub message: String,
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self {
            message: error.to_string(),
            status: error.into_response().status(),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, render(&self)).into_response()
    }
}

pub fn render(page: &impl Template) -> Html<String> {
    Html(page.render().expect("text can always be written"))
}

impl FromRequestParts<Arc<Shared>> for PageRequest {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<Shared>) -> Result<Self, Response> {
        match Self::read(parts, app).await {
            Ok(Some(request)) => Ok(request),
            Ok(None) => {
                let this_page = parts.uri.to_string();
                let sign_in = format!("/sign-in?{}", query([("next", this_page.as_str())]));
                Err(Redirect::to(&sign_in).into_response())
            }
            Err(problem) => Err(problem.into_response()),
        }
    }
}

/// Parses a response of the admin API, and leaves out the JSON that a caller wrote. That may be
/// JSON which no `Value` can hold, such as `1e999`.
fn without_callers_json(response: &RawValue) -> serde_json::Result<Value> {
    let Ok(members) = serde_json::from_str::<BTreeMap<String, &RawValue>>(response.get()) else {
        return serde_json::from_str(response.get());
    };
    let mut object = Map::new();
    for (name, json) in members {
        let value = match name.as_str() {
            "arguments" | "extras" => continue,
            "items" => {
                let items: Vec<&RawValue> = serde_json::from_str(json.get())?;
                items
                    .into_iter()
                    .map(without_callers_json)
                    .collect::<Result<_, _>>()?
            }
            _ => serde_json::from_str(json.get())?,
        };
        object.insert(name, value);
    }
    Ok(object.into())
}

impl PageRequest {
    /// Reads what every page needs. Returns `None` if nobody is signed in.
    async fn read(parts: &Parts, app: &Arc<Shared>) -> Result<Option<Self>, Problem> {
        let Some(actor) = app.signed_in(&parts.headers).await? else {
            return Ok(None);
        };
        let query_string = parts.uri.query().unwrap_or_default();
        let params = url::form_urlencoded::parse(query_string.as_bytes())
            .into_owned()
            .collect();
        let api = parts
            .extensions
            .get::<Router>()
            .expect("the console has the API")
            .clone();
        let pending = app
            .store
            .count_pending_approvals(actor.workspace_id.as_deref())
            .await?;

        let mut request = Self {
            app: app.clone(),
            actor,
            path: parts.uri.path().into(),
            workspaces: Vec::new(),
            pending,
            params,
            api,
        };
        let workspaces = request.get("workspaces?limit=1000").await?;
        request.workspaces = Item(workspaces).list("items");
        Ok(Some(request))
    }

    /// Calls a route of the admin API as the signed-in actor.
    pub async fn get(&self, route: &str) -> Result<Value, Problem> {
        let request = Request::get(format!("/{route}"))
            .extension(self.actor.clone())
            .body(Body::empty())
            .map_err(|why| Error::Invalid(why.to_string()))?;
        let Ok(response) = self.api.clone().oneshot(request).await;

        let status = response.status();
        let body = to_bytes(response.into_body(), usize::MAX)
            .await
            .unwrap_or_default();
        let json = serde_json::from_slice(&body)
            .and_then(without_callers_json)
            .map_err(|why| Error::Internal(format!("cannot read {route}: {why}")))?;
        if !status.is_success() {
            let message = Item(json).raw("error/message");
            return Err(Problem { status, message });
        }
        Ok(json)
    }

    /// Calls a route with the chosen workspace and the page's parameters in `names` added to it.
    /// `route` must end in a query.
    pub async fn get_with(&self, route: &str, names: &[&str]) -> Result<Value, Problem> {
        let passed = names
            .iter()
            .chain(&["workspace_id"])
            .map(|name| (*name, self.param(name)));
        self.get(&format!("{route}&{}", query(passed))).await
    }

    /// Returns a query parameter of the page, or an empty string if it is missing.
    pub fn param(&self, name: &str) -> &str {
        self.params.get(name).map_or("", |value| value.trim())
    }

    pub fn has_param(&self, name: &str, value: &str) -> bool {
        self.param(name) == value
    }

    /// Returns the chosen workspace, or else the first, for a page that is about exactly one.
    pub fn workspace(&self) -> String {
        let chosen = self.param("workspace_id");
        match self.workspaces.first() {
            Some(first) if chosen.is_empty() => first.raw("id"),
            _ => chosen.into(),
        }
    }

    /// Returns the URL of another page in the same workspace.
    pub fn link(&self, path: &str) -> String {
        let separator = if path.contains('?') { '&' } else { '?' };
        let workspace = query([("workspace_id", self.param("workspace_id"))]);
        let url = format!("{path}{separator}{workspace}");
        url.trim_end_matches(separator).into()
    }

    /// Returns the URL of this page with one parameter changed. The old cursor is left out.
    pub fn with(&self, name: &str, value: &str) -> String {
        let kept = self
            .params
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()))
            .filter(|(key, _)| ![name, "cursor"].contains(key));
        format!("{}?{}", self.path, query(kept.chain([(name, value)])))
    }

    /// Returns whether this is a request for `page`. Each plane has its own page of calls.
    pub fn is_at(&self, page: &str) -> bool {
        let (path, plane) = page.split_once("?plane=").unwrap_or((page, ""));
        self.path == path && (path != "/calls" || self.param("plane") == plane)
    }

    pub fn may(&self, need: Need) -> bool {
        self.actor.role.may(need)
    }
}
