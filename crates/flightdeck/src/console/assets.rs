//! The console's script, style sheet and icon.
//!
//! Each is served as one file. While replicas of two releases serve, each request may reach either,
//! and a part that only one of them has would break the whole.

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

use crate::Shared;

/// The script's modules. They share one scope here, so no two may declare the same name. The one
/// that starts the rest comes last.
const MODULES: &[&str] = &[
    include_str!("../../assets/actions.js"),
    include_str!("../../assets/conflicts.js"),
    include_str!("../../assets/dialog.js"),
    include_str!("../../assets/drafts.js"),
    include_str!("../../assets/fields.js"),
    include_str!("../../assets/lists.js"),
    include_str!("../../assets/live.js"),
    include_str!("../../assets/notice.js"),
    include_str!("../../assets/patch.js"),
    include_str!("../../assets/presses.js"),
    include_str!("../../assets/requests.js"),
    include_str!("../../assets/small_controls.js"),
    include_str!("../../assets/times.js"),
    include_str!("../../assets/console.js"),
];

/// The modules joined together, without their `import` lines.
static SCRIPT: LazyLock<String> = LazyLock::new(|| {
    let lines = MODULES
        .iter()
        .flat_map(|module| module.split_inclusive('\n'));
    lines.filter(|line| !line.starts_with("import ")).collect()
});

const STYLES: &str = concat!(
    include_str!("../../assets/styles/base.css"),
    include_str!("../../assets/styles/layout.css"),
    include_str!("../../assets/styles/controls.css"),
    include_str!("../../assets/styles/lists.css"),
    include_str!("../../assets/styles/approvals.css"),
    include_str!("../../assets/styles/timeline.css"),
    include_str!("../../assets/styles/forms.css"),
);

const ICON: &str = include_str!("../../assets/icon.svg");

pub fn router() -> Router<Arc<Shared>> {
    let asset =
        |media_type: &'static str, text: &'static str| get(([(CONTENT_TYPE, media_type)], text));
    Router::new()
        .route("/console.js", asset("text/javascript", &SCRIPT))
        .route("/console.css", asset("text/css", STYLES))
        .route("/icon.svg", asset("image/svg+xml", ICON))
}
