//! The console's pages. Each handler reads from the service, and fills in a template.

mod approvals;
mod audit;
mod callers;
mod calls;
mod connections;
mod overview;
mod platform;
mod policies;
mod prices;
mod sessions;
mod settings;
mod settings_trial;
mod spend;

use std::sync::Arc;

use arrestor_rules::prices::MAX_FILE_BYTES;
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::middleware::map_response;
use axum::response::{Html, Response};
use axum::routing::{get, post};

use super::error_page::ErrorPage;
use crate::Shared;

type Page = Result<Html<String>, ErrorPage>;

/// How many rows a page of a list has.
const PAGE_SIZE: usize = 50;

/// What the handlers and their templates all use.
mod prelude {
    pub use arrestor_rules::roles::Need;
    pub use askama::Template;

    pub(super) use super::{PAGE_SIZE, Page};
    pub use crate::console::page_request::{PageRequest, WorkspaceRequest, render};
    pub use crate::console::text::{
        CostForPeople as _, CountForPeople as _, TextForPeople as _, TimeForPeople as _,
    };
    pub use crate::store::listing::{List, Paging};
}

pub fn router() -> Router<Arc<Shared>> {
    let single_rows = Router::new()
        .route("/sessions/row", get(sessions::row))
        .route("/approvals/card", get(approvals::card))
        .layer(map_response(missing_as_gone));
    Router::new()
        .route("/", get(overview::page))
        .route("/sessions", get(sessions::list))
        .route("/session", get(sessions::one))
        .route("/approvals", get(approvals::queue))
        .route("/approvals/history", get(approvals::history))
        .route("/approval", get(approvals::one))
        .route("/approval/arguments", get(approvals::whole_arguments))
        .route("/calls", get(calls::list))
        .route("/call", get(calls::one))
        .route("/spend", get(spend::page))
        .route("/audit", get(audit::page))
        .route("/connect", get(callers::connect))
        .route("/callers", get(callers::list))
        .route("/caller", get(callers::one))
        .route("/issuer", get(callers::issuer))
        .route("/connections", get(connections::list))
        .route("/upstream", get(connections::upstream))
        .route("/oauth/callback", get(connections::callback))
        .route("/webhook", get(connections::webhook))
        .route("/webhook/deliveries", get(connections::deliveries))
        .route("/policies", get(policies::list))
        .route("/policy", get(policies::form))
        .route("/policy/trial", post(policies::trial))
        .route("/settings", get(settings::form))
        .route("/settings/trial", post(settings_trial::report))
        .route("/workspaces", get(platform::workspaces))
        .route("/prices", get(prices::page))
        .route(
            "/prices/trial",
            post(prices::trial).layer(DefaultBodyLimit::max(MAX_FILE_BYTES)),
        )
        .route("/users", get(platform::users))
        .merge(single_rows)
}

/// Turns a 404 into a 410. The script cannot rely on a 404, because a replica of the first release
/// answers that for every row.
async fn missing_as_gone(mut response: Response) -> Response {
    if response.status() == StatusCode::NOT_FOUND {
        *response.status_mut() = StatusCode::GONE;
    }
    response
}
