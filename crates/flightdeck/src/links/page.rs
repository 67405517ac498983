//! The page that a link opens. A GET only shows the call, because chat and mail scanners open every
//! link.

use arrestor_rules::approval::Links;
use arrestor_rules::call::Plane;
use arrestor_rules::json::Outline;
use arrestor_rules::roles::Need;
use arrestor_rules::text::visible;
use askama::Template;
use axum::body::Bytes;
use axum::extract::{Path, RawQuery, State};
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::{Html, IntoResponse, Response};
use chrono::Utc;

use super::Link;
use crate::Shared;
use crate::access::is_forged;
use crate::api::{App, input};
use crate::console::text::{CountForPeople as _, TextForPeople as _};
use crate::error::Error;
use crate::service::approvals::Outlines;
use crate::service::remarks::{self, Reasoned};
use crate::store::approvals::{Approval, Channel, Decision, Status};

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
struct Page {
    status: StatusCode,
    title: &'static str,
    text: String,
    facts: Vec<(&'static str, String)>,
    outlines: Option<Outlines>,
    /// The label of the button, if there is still something to decide.
    action: Option<&'static str>,
    /// The link's token, if the reader must sign in first and then come back to the link.
    sign_in_for: Option<String>,
    csrf_token: Option<String>,
}

impl Page {
    /// Builds a page that has only a title and a text.
    fn plain(status: StatusCode, title: &'static str, text: impl Into<String>) -> Self {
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
    async fn about(approval: &Approval, link: &Link, lay_out: fn(&str) -> Outline) -> Self {
        let (title, text) = match approval.status {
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

    if approval.status == Status::Pending {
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
            Error::Forbidden(why) => Self::plain(StatusCode::FORBIDDEN, "Nothing was decided", why),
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

/// A link that has passed every check, with its approval.
struct CheckedLink {
    link: Link,
    approval: Approval,
    /// The name under which a decision is recorded.
    actor: String,
    /// The browser's CSRF token, if a cookie is what proves that name.
    csrf_token: Option<String>,
}

/// Checks a link and its reader. The error is the page that says why the link cannot be used.
async fn check_link(
    shared: &Shared,
    token: &str,
    headers: &HeaderMap,
) -> Result<CheckedLink, Page> {
    let link = Link::open(shared, token).ok_or(Error::NotFound(String::new()))?;
    if link.expires_at <= Utc::now() {
        return Err(Page::plain(
            StatusCode::GONE,
            "This link has expired",
            "If nobody decided in time, the workspace's default action was taken, \
             which may be to send the call.",
        ));
    }

    let store = &shared.store;
    let approval = store.approval(None, &link.approval_id.to_string()).await?;
    let workspace_id = &approval.subject.workspace_id;
    // The webhook must still exist, because deleting it is the remedy for a channel that leaks.
    store.webhook(workspace_id, &link.webhook_id).await?;

    let settings = store.workspace_settings(workspace_id).await?;
    let (actor, csrf_token) = match settings.approval.links {
        Links::Anonymous => (format!("link:{}", link.webhook_id), None),
        Links::Off => {
            return Err(
                Error::Forbidden("This workspace takes no decisions by link.".into()).into(),
            );
        }
        Links::SignIn => {
            let Some(actor) = shared.signed_in(headers).await? else {
                return Err(Page {
                    sign_in_for: Some(token.into()),
                    ..Page::plain(
                        StatusCode::UNAUTHORIZED,
                        "Sign in to decide",
                        "This workspace records who decides.",
                    )
                });
            };
            actor.require(Need::Decide)?;
            actor.enter(workspace_id)?;
            (actor.name, actor.csrf_token)
        }
    };
    Ok(CheckedLink {
        link,
        approval,
        actor,
        csrf_token,
    })
}

/// Shows the call that a link is about, and decides nothing. With `?whole`, no argument is cut.
pub async fn show(
    State(shared): App,
    Path(token): Path<String>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> Response {
    let lay_out = match query.as_deref() {
        Some("whole") => Outline::whole,
        _ => Outline::brief,
    };
    let page = match check_link(&shared, &token, &headers).await {
        Ok(checked) => Page {
            csrf_token: checked.csrf_token,
            ..Page::about(&checked.approval, &checked.link, lay_out).await
        },
        Err(refusal) => refusal,
    };
    // Megabytes of arguments must not hold up the threads that answer gateways.
    tokio::task::spawn_blocking(|| page.into_response())
        .await
        .expect("rendering does not panic")
}

/// Makes the link's decision. The body is the page's form, `{"reason"}` from a program, or empty.
pub async fn decide(
    State(shared): App,
    Path(token): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let decided = async {
        let CheckedLink {
            link,
            actor,
            csrf_token,
            ..
        } = check_link(&shared, &token, &headers).await?;
        let field = |wanted| {
            url::form_urlencoded::parse(&body)
                .find(|(name, _)| name == wanted)
                .map(|(_, text)| text.into_owned())
        };
        if is_forged(csrf_token.as_deref(), field("csrf_token")) {
            return Err(
                Error::Forbidden("Open the link again, and decide on its page.".into()).into(),
            );
        }

        let is_json = body.trim_ascii().starts_with(b"{");
        let reason = if is_json {
            input::json::<Reasoned>(&body)?.reason
        } else {
            field("reason")
        };
        let id = link.approval_id.to_string();
        let reason = remarks::reason(reason.as_deref())?;
        let decision = Decision {
            approve: link.approve,
            actor: &actor,
            channel: Channel::Link,
            reason,
        };

        match shared.store.decide(None, &id, decision).await {
            Err(Error::Conflict(_)) => {
                let approval = shared.store.approval(None, &id).await?;
                let earlier = Page::about(&approval, &link, Outline::brief).await;
                let text = "That was settled already, so nothing has changed.".into();
                Err(Page {
                    status: StatusCode::CONFLICT,
                    text,
                    action: None,
                    ..earlier
                })
            }
            decided => Ok(Page::about(&decided?, &link, Outline::brief).await),
        }
    };
    decided.await.into_response()
}
