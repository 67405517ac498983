//! One signed-in request for a page.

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

pub struct Visit {
    pub app: Arc<Shared>,
    pub actor: Actor,
    pub path: String,
    pub workspaces: Vec<Item>,
    pub pending: i64,
    params: BTreeMap<String, String>,
    api: Router,
}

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

impl FromRequestParts<Arc<Shared>> for Visit {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<Shared>) -> Result<Self, Response> {
        let visit = async {
            let Some(actor) = app.signed_in(&parts.headers).await? else {
                return Ok(None);
            };
            let params =
                url::form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes())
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
            let mut visit = Self {
                app: app.clone(),
                actor,
                path: parts.uri.path().into(),
                workspaces: Vec::new(),
                pending,
                params,
                api,
            };
            visit.workspaces = Item(visit.get("workspaces?limit=1000").await?).list("items");
            Ok::<_, Problem>(Some(visit))
        };
        let sign_in = || {
            Redirect::to(&format!(
                "/sign-in?{}",
                query([("next", &*parts.uri.to_string())])
            ))
            .into_response()
        };
        visit
            .await
            .map_err(IntoResponse::into_response)?
            .ok_or_else(sign_in)
    }
}

/// Reads an answer, but not what a caller wrote. That may be JSON which no `Value` can hold, such as `1e999`.
fn without_callers_json(answer: &RawValue) -> serde_json::Result<Value> {
    let Ok(members) = serde_json::from_str::<BTreeMap<String, &RawValue>>(answer.get()) else {
        return serde_json::from_str(answer.get());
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

impl Visit {
    pub async fn get(&self, route: &str) -> Result<Value, Problem> {
        let request = Request::get(format!("/{route}"))
            .extension(self.actor.clone())
            .body(Body::empty());
        let Ok(response) = self
            .api
            .clone()
            .oneshot(request.map_err(|why| Error::Invalid(why.to_string()))?)
            .await;
        let (status, body) = (
            response.status(),
            to_bytes(response.into_body(), usize::MAX)
                .await
                .unwrap_or_default(),
        );
        let answer = serde_json::from_slice(&body).and_then(without_callers_json);
        let answer =
            answer.map_err(|why| Error::Internal(format!("cannot read {route}: {why}")))?;
        if status.is_success() {
            Ok(answer)
        } else {
            Err(Problem {
                status,
                message: Item(answer).raw("error/message"),
            })
        }
    }

    /// `route` ends in a query, to which the chosen workspace and these of the page's parameters are added.
    pub async fn get_with(&self, route: &str, names: &[&str]) -> Result<Value, Problem> {
        let passed = names
            .iter()
            .chain(&["workspace_id"])
            .map(|name| (*name, self.param(name)));
        self.get(&format!("{route}&{}", query(passed))).await
    }

    pub fn param(&self, name: &str) -> &str {
        self.params.get(name).map_or("", |value| value.trim())
    }

    pub fn has_param(&self, name: &str, value: &str) -> bool {
        self.param(name) == value
    }

    /// For a page that is about exactly one: the chosen one, or else the first.
    pub fn workspace(&self) -> String {
        let first = self
            .workspaces
            .first()
            .filter(|_| self.param("workspace_id").is_empty());
        first.map_or(self.param("workspace_id").into(), |first| first.raw("id"))
    }

    /// Another page, in the same workspace.
    pub fn link(&self, path: &str) -> String {
        let joint = if path.contains('?') { '&' } else { '?' };
        format!(
            "{path}{joint}{}",
            query([("workspace_id", self.param("workspace_id"))])
        )
        .trim_end_matches(joint)
        .into()
    }

    /// This page, with one parameter changed.
    pub fn with(&self, name: &str, value: &str) -> String {
        let kept = self
            .params
            .iter()
            .map(|(key, value)| (&**key, &**value))
            .filter(|(key, _)| ![name, "cursor"].contains(key));
        format!("{}?{}", self.path, query(kept.chain([(name, value)])))
    }

    pub fn is_at(&self, page: &str) -> bool {
        let (path, plane) = page.split_once("?plane=").unwrap_or((page, ""));
        self.path == path && (path != "/calls" || self.param("plane") == plane)
    }

    pub fn may(&self, need: Need) -> bool {
        self.actor.role.may(need)
    }
}
