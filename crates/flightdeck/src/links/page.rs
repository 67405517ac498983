//! The page that a link opens.

use arrestor_rules::call::Plane;
use arrestor_rules::json::Outline;
use arrestor_rules::text::visible;
use askama::Template;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderName, StatusCode};
use axum::response::{Html, IntoResponse, Response};
use chrono::Utc;

use super::Link;
use crate::console::text::{CountForPeople as _, TextForPeople as _, as_sentence};
use crate::error::Error;
use crate::service::approvals::Outlines;
use crate::store::approvals::{Approval, Status, VoidedBy};

const HEADERS: [(HeaderName, &str); 5] = [
    (CACHE_CONTROL, "no-store"),
    (
        CONTENT_SECURITY_POLICY,
        "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'",
    ),
    (REFERRER_POLICY, "no-referrer"),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (HeaderName::from_static("x-robots-tag"), "noindex"),
];

#[derive(Template)]
#[template(path = "link.html")]
pub struct Page {
    pub status: StatusCode,
    pub title: &'static str,
    pub text: String,
    pub facts: Vec<(&'static str, String)>,
    pub outlines: Option<Outlines>,
    /// The label of the button, if there is still something to decide.
    pub action: Option<&'static str>,
    /// The link's token, if the reader must sign in first and then come back to the link.
    pub sign_in_for: Option<String>,
    pub csrf_token: Option<String>,
}

impl Page {
    /// Builds a page that has only a title and a text.
    pub fn plain(status: StatusCode, title: &'static str, text: impl Into<String>) -> Self {
        Self {
            status,
            title,
            text: text.into(),
            facts: Vec::new(),
            outlines: None,
            action: None,
            sign_in_for: None,
            csrf_token: None,
        }
    }

    /// Builds the page that shows an approval, with its arguments as `lay_out` has them.
    pub async fn about(approval: &Approval, link: &Link, lay_out: fn(&str) -> Outline) -> Self {
        let (title, text) = match approval.status {
            Status::Pending if link.approve && !approval.requirements.is_empty() => (
                "Approve this call?",
                "It will be sent once, with exactly these arguments, when enough people have agreed.",
            ),
            Status::Pending if link.approve => (
                "Approve this call?",
                "It will be sent once, with exactly these arguments.",
            ),
            Status::Pending => (
                "Deny this call?",
                "It will not be sent. The agent is told your reason.",
            ),
            Status::Approved if approval.claimed_at.is_some() => {
                ("Approved", "The call has been released.")
            }
            Status::Approved => (
                "Approved",
                "The call runs once, if the agent is waiting or asks again.",
            ),
            Status::Denied => ("Denied", "The call will not be sent."),
            Status::TimedOut => ("Timed out", "Nobody decided in time."),
            Status::Voided if approval.voided_by == Some(VoidedBy::RuleChanged) => (
                "No longer needed",
                "Its rule has changed, so the call needs a new approval.",
            ),
            Status::Voided => (
                "No longer needed",
                "The agent was stopped, so the call will not be sent.",
            ),
        };
        let action = match approval.status {
            Status::Pending if link.approve => Some("Approve"),
            Status::Pending => Some("Deny"),
            _ => None,
        };
        Self {
            facts: facts_about(approval),
            outlines: Some(Outlines::of(approval, lay_out).await),
            action,
            ..Self::plain(StatusCode::OK, title, text)
        }
    }
}

/// Lists the labelled facts that the page shows about an approval.
fn facts_about(approval: &Approval) -> Vec<(&'static str, String)> {
    let call = &approval.subject;
    let (operation_label, target_label) = match call.plane {
        Plane::Mcp => ("Tool", "Server"),
        Plane::Llm => ("Model", "Provider"),
        Plane::A2a => ("Skill", "Agent"),
        Plane::Local => ("Tool", "Runs on"),
    };
    let mut facts = Vec::new();
    let mut add = |label: &'static str, text: &str| facts.push((label, visible(text)));

    if !call.tool.is_empty() {
        add(operation_label, &call.tool);
    }
    add(target_label, &call.server_id);
    add("Workspace", &call.workspace_id);
    add("Key", &call.key_name);
    if let Some(session_id) = &call.session_id {
        add("Session", session_id);
    }
    add("Held by", &call.rule);

    for vote in &approval.votes {
        add("Agreed", &vote.by);
    }

    if approval.status == Status::Pending {
        for progress in approval.requirements.iter().filter(|it| it.missing > 0) {
            add("Waits for", &progress.in_words());
        }
        let minutes = (call.expires_at - Utc::now()).num_minutes();
        let time_left = if minutes == 0 {
            "under a minute".into()
        } else {
            format!("{minutes} min")
        };
        let expiry = call.expires_at.format("%F %T UTC");
        add("Expires", &format!("in {time_left}, at {expiry}"));
        add("If nobody decides", &call.default_action);
    }

    if let Some(decided_by) = &approval.decided_by {
        add("Decided by", decided_by);
    }
    if let Some(reason) = &approval.reason {
        let lines: Vec<_> = reason.lines().collect();
        add("Reason", &lines.join(" "));
    }
    if let Some(voiding) = &approval.voiding {
        add("Voided by", &format!("{}: {}", voiding.by, voiding.reason));
    }
    facts
}

impl From<Error> for Page {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(why) => Self::plain(StatusCode::BAD_REQUEST, "Nothing was decided", why),
            Error::Forbidden(why) => Self::plain(
                StatusCode::FORBIDDEN,
                "Nothing was decided",
                as_sentence(&why),
            ),
            Error::NotFound(_) => Self::plain(
                StatusCode::NOT_FOUND,
                "This link is not valid",
                "Check that all of it was copied.",
            ),
            _ => Self::plain(
                StatusCode::SERVICE_UNAVAILABLE,
                "Something went wrong",
                "Open the link again in a moment.",
            ),
        }
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        let html = self.render().expect("text can always be written");
        (self.status, HEADERS, Html(html)).into_response()
    }
}
