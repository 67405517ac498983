//! A signed-in request for a page, with what every page shows.

use std::collections::HashMap;
use std::sync::Arc;

use arrestor_rules::roles::Need;
use askama::Template;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::response::{Html, IntoResponse, Redirect, Response};
use chrono::NaiveDateTime;
use serde::de::DeserializeOwned;

use super::error_page::ErrorPage;
use super::navigation::{self, Entry};
use super::text::TextForPeople as _;
use crate::Shared;
use crate::error::{Error, Result};
use crate::parameters::Parameters;
use crate::service::Service;
use crate::store::listing::Paging;
use crate::store::workspaces::Workspace;

/// The pages that show someone with roles in several workspaces all of those at once.
const SPANNING_PAGES: [&str; 2] = ["/approvals", "/approvals/history"];

pub struct PageRequest {
    pub service: Service,
    pub path: String,
    /// The workspaces that the actor may see.
    pub workspaces: Vec<Workspace>,
    /// The number of pending approvals in each of those that has any.
    pending: HashMap<String, i64>,
    /// Whether the page can only be about one workspace.
    pub needs_workspace: bool,
    parameters: Parameters,
}

pub fn render(page: &impl Template) -> Html<String> {
    Html(page.render().expect("text can always be written"))
}

/// Builds a URL from a path and the parameters whose value is not empty.
pub fn url<'a>(path: &str, parameters: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let given = parameters
        .into_iter()
        .filter(|(_, value)| !value.is_empty());
    let query = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs(given)
        .finish();
    if query.is_empty() {
        return path.into();
    }
    format!("{path}?{query}")
}

impl FromRequestParts<Arc<Shared>> for PageRequest {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        app: &Arc<Shared>,
    ) -> std::result::Result<Self, Response> {
        match Self::read(parts, app).await {
            Ok(Some(request)) => Ok(request),
            Ok(None) => {
                let this_page = parts.uri.to_string();
                let sign_in = url("/sign-in", [("next", this_page.as_str())]);
                Err(Redirect::to(&sign_in).into_response())
            }
            Err(error) => Err(ErrorPage::from(error).into_response()),
        }
    }
}

impl PageRequest {
    /// Reads what every page needs. Returns `None` if nobody is signed in.
    async fn read(parts: &Parts, app: &Arc<Shared>) -> Result<Option<Self>> {
        let Some(mut actor) = app.signed_in(&parts.headers).await? else {
            return Ok(None);
        };
        // A form sends its empty fields too.
        let mut parameters = Parameters::parse(parts.uri.query());
        for values in parameters.0.values_mut() {
            values.retain(|value| !value.is_empty());
        }
        parameters.0.retain(|_, values| !values.is_empty());

        let path = parts.uri.path();
        match (parameters.get("workspace_id"), parameters.get("id")) {
            (Some(workspace_id), _) => {
                actor.act_in(workspace_id)?;
                app.store.check_known(workspace_id).await?;
            }
            (None, Some(id)) => app.act_in_workspace_of(&mut actor, id).await?,
            (None, None) if SPANNING_PAGES.contains(&path) => {}
            (None, None) => actor.act_in_first_workspace(),
        }

        let service = Service::new(app.clone(), actor);
        Ok(Some(Self {
            path: path.into(),
            workspaces: service.workspaces(None, &Paging::ALL).await?.items,
            pending: service.count_pending_approvals().await?,
            needs_workspace: false,
            service,
            parameters,
        }))
    }

    /// Returns a parameter of the page, or an empty string if it is missing.
    pub fn parameter(&self, name: &str) -> &str {
        self.parameters.get(name).unwrap_or_default()
    }

    pub fn optional(&self, name: &str) -> Option<&str> {
        self.parameters.get(name)
    }

    pub fn required(&self, name: &str) -> Result<&str> {
        let missing = || Error::Invalid(format!("this page's address needs `{name}`"));
        self.optional(name).ok_or_else(missing)
    }

    /// Gives a parameter a value, unless it has one.
    pub fn set_default(&mut self, name: &str, value: &str) {
        let entry = self.parameters.0.entry(name.into());
        entry.or_insert_with(|| vec![value.into()]);
    }

    /// Reads the page's parameters as one of the service's filters.
    pub fn filter<T: DeserializeOwned>(&self) -> Result<T> {
        let mut parameters = self.parameters.clone();
        for (name, values) in &mut parameters.0 {
            for value in values {
                *value = as_filter_value(name, value);
            }
        }
        parameters.read()
    }

    pub fn paging(&self, limit: usize) -> Paging {
        Paging {
            limit,
            cursor: self.optional("cursor").map(Into::into),
        }
    }

    /// The workspace that the page is limited to, if it is.
    pub fn chosen_id(&self) -> Option<String> {
        let own = self.service.actor.own_workspace().unwrap_or_default();
        self.optional("workspace_id").or(own).map(Into::into)
    }

    /// Whether the menu of workspaces offers all of them at once.
    pub fn offers_all_workspaces(&self) -> bool {
        let spans = self.workspaces.len() > 1 && SPANNING_PAGES.contains(&self.path.as_str());
        !self.needs_workspace && (spans || self.may(Need::Platform))
    }

    /// The number of pending approvals that the menu's link leads to.
    pub fn pending(&self) -> i64 {
        match self.optional("workspace_id") {
            Some(id) => self.pending_in(id),
            None => self.pending.values().sum(),
        }
    }

    pub fn pending_in(&self, workspace_id: &str) -> i64 {
        self.pending.get(workspace_id).copied().unwrap_or(0)
    }

    /// The chosen workspace, or else the only one.
    pub fn workspace(&self) -> Option<&Workspace> {
        match (self.chosen_id(), self.workspaces.as_slice()) {
            (Some(id), all) => all.iter().find(|workspace| workspace.id == id),
            (None, [only]) => Some(only),
            (None, _) => None,
        }
    }

    /// The token that the script repeats with every change.
    pub fn csrf_token(&self) -> &str {
        self.service.actor.csrf_token.as_deref().unwrap_or_default()
    }

    pub fn is_about(&self, workspace: &Workspace) -> bool {
        self.workspace().is_some_and(|own| own.id == workspace.id)
    }

    pub fn may(&self, need: Need) -> bool {
        self.service.actor.may(need)
    }

    /// As `may`, for any of the actor's workspaces.
    pub fn may_in(&self, workspace_id: &str, need: Need) -> bool {
        let there = self.service.in_workspace(workspace_id);
        there.is_ok_and(|service| service.actor.may(need))
    }

    /// The headings of the menu, each with the entries that the actor may open.
    pub fn menu(&self) -> Vec<(&'static str, Vec<&'static Entry>)> {
        let mut menu = Vec::new();
        for (heading, entries) in navigation::MENU {
            let allowed = entries.iter().filter(|entry| self.may(entry.need));
            menu.push((heading, allowed.collect()));
        }
        menu
    }

    /// Returns the URL of another page in the same workspace.
    pub fn link(&self, path: &str) -> String {
        self.link_with(path, &[])
    }

    /// As `link`, and with those of this page's parameters that are in `names`.
    pub fn link_with(&self, path: &str, names: &[&str]) -> String {
        let names = ["workspace_id"].iter().chain(names);
        let pairs =
            Vec::from_iter(names.map(|name| (*name, as_filter_value(name, self.parameter(name)))));
        url(
            path,
            pairs.iter().map(|(name, value)| (*name, value.as_str())),
        )
    }

    /// Returns the URL of this page with one parameter changed. The old cursor is left out.
    pub fn with(&self, name: &str, value: &str) -> String {
        let kept = self
            .pairs()
            .filter(|(key, _)| ![name, "cursor"].contains(key));
        url(&self.path, kept.chain([(name, value)]))
    }

    /// Returns this page's URL, with the defaults that it has taken.
    pub fn address(&self) -> String {
        url(&self.path, self.pairs())
    }

    /// Returns the URL that the menu of workspaces gives for one of them. A page about one thing
    /// has no counterpart in another workspace, so that leads to its list.
    pub fn in_workspace(&self, id: &str) -> String {
        let section = navigation::section_of(&self.path);
        if section == self.path || self.path == "/approvals/history" {
            return self.with("workspace_id", id);
        }
        url(section, [("workspace_id", id)])
    }

    fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        let parameters = self.parameters.0.iter();
        parameters.flat_map(|(name, values)| values.iter().map(|it| (name.as_str(), it.as_str())))
    }
}

/// Trims what was typed. A field for a time gives a minute without a zone, which is in UTC.
fn as_filter_value(name: &str, value: &str) -> String {
    let is_minute = NaiveDateTime::parse_from_str(value, "%Y-%m-%dT%H:%M").is_ok();
    match name {
        "from" if is_minute => format!("{value}:00Z"),
        "to" if is_minute => format!("{value}:59.999999Z"),
        // A key's name may have spaces at its ends.
        "key_name" => value.into(),
        _ => value.trim().into(),
    }
}

/// A request for a page that is about exactly one workspace, with that workspace's id. If it could
/// be any of several, the person is asked to choose.
pub struct WorkspaceRequest(pub PageRequest, pub String);

#[derive(Template)]
#[template(path = "choose_workspace.html")]
struct ChooseWorkspace<'a> {
    request: &'a PageRequest,
}

impl FromRequestParts<Arc<Shared>> for WorkspaceRequest {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        app: &Arc<Shared>,
    ) -> std::result::Result<Self, Response> {
        let mut request = PageRequest::from_request_parts(parts, app).await?;
        request.needs_workspace = true;
        if let Some(workspace) = request.workspace() {
            let id = workspace.id.clone();
            request.set_default("workspace_id", &id);
            return Ok(Self(request, id));
        }
        Err(match request.chosen_id() {
            Some(id) => ErrorPage::from(Error::no_workspace(&id)).into_response(),
            None => render(&ChooseWorkspace { request: &request }).into_response(),
        })
    }
}
