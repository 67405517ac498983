//! What a link opens. GET only shows the call, because chat and mail scanners open every link.

use arrestor_rules::approval::Links;
use arrestor_rules::call::Plane;
use arrestor_rules::json::legible;
use arrestor_rules::roles::Need;
use arrestor_rules::text::visible;
use askama::Template;
use axum::body::Bytes;
use axum::extract::{Path, State};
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
use crate::error::Error;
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
    arguments: Option<String>,
    extras: Option<String>,
    /// The button, if there is still something to decide.
    action: Option<&'static str>,
    /// The link's token, to come back with.
    sign_in_for: Option<String>,
    csrf_token: Option<String>,
}

impl Page {
    fn plain(status: StatusCode, title: &'static str, text: impl Into<String>) -> Self {
        Self {
            status,
            title,
            text: text.into(),
            facts: Vec::new(),
            arguments: None,
            extras: None,
            action: None,
            sign_in_for: None,
            csrf_token: None,
        }
    }

    fn about(approval: &Approval, link: &Link) -> Self {
        let call = &approval.subject;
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
        let is_pending = approval.status == Status::Pending;
        let minutes = (call.expires_at - Utc::now()).num_minutes();
        let left = if minutes == 0 {
            "under a minute".into()
        } else {
            format!("{minutes} min")
        };
        let (operation, target) = match call.plane {
            Plane::Mcp => ("Tool", "Server"),
            Plane::Llm => ("Model", "Provider"),
            Plane::A2a => ("Skill", "Agent"),
        };
        let facts = [
            (
                operation,
                Some(call.tool.clone()).filter(|name| !name.is_empty()),
            ),
            (target, Some(call.server_id.clone())),
            ("Workspace", Some(call.workspace_id.clone())),
            ("Key", Some(call.key_name.clone())),
            ("Session", call.session_id.clone()),
            ("Held by", Some(call.rule.clone())),
            (
                "Expires",
                is_pending
                    .then(|| format!("in {left}, at {}", call.expires_at.format("%F %T UTC"))),
            ),
            (
                "If nobody decides",
                is_pending.then(|| call.default_action.clone()),
            ),
            ("Decided by", approval.decided_by.clone()),
            (
                "Reason",
                approval
                    .reason
                    .as_ref()
                    .map(|text| Vec::from_iter(text.lines()).join(" ")),
            ),
            (
                "Voided by",
                approval
                    .voiding
                    .as_ref()
                    .map(|voiding| format!("{}: {}", voiding.by, voiding.reason)),
            ),
        ];
        Self {
            facts: facts
                .into_iter()
                .filter_map(|(label, text)| Some((label, visible(&text?))))
                .collect(),
            arguments: Some(legible(approval.arguments.0.get())),
            extras: approval.legible_extras(),
            action: is_pending.then_some(if link.approve { "Approve" } else { "Deny" }),
            ..Self::plain(StatusCode::OK, title, text)
        }
    }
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
        (
            self.status,
            HEADERS,
            Html(self.render().expect("text can always be written")),
        )
            .into_response()
    }
}

struct Opened {
    link: Link,
    approval: Approval,
    /// The name under which a decision is recorded.
    actor: String,
    /// Set where a cookie is what proves that name.
    csrf_token: Option<String>,
}

async fn open(shared: &Shared, token: &str, headers: &HeaderMap) -> Result<Opened, Page> {
    let link = Link::open(shared, token).ok_or(Error::NotFound(String::new()))?;
    if link.expires_at <= Utc::now() {
        return Err(Page::plain(
            StatusCode::GONE,
            "This link has expired",
            "If nobody decided in time, the workspace's default action was taken, which may be to send the call.",
        ));
    }
    let approval = shared
        .store
        .approval(None, &link.approval_id.to_string())
        .await?;
    // Deleting a webhook is the remedy for a channel that leaks.
    shared
        .store
        .webhook(&approval.subject.workspace_id, &link.webhook_id)
        .await?;
    let workspace_id = &approval.subject.workspace_id;
    let (actor, csrf_token) = match shared
        .store
        .workspace_settings(workspace_id)
        .await?
        .approval
        .links
    {
        Links::Anonymous => (format!("link:{}", link.webhook_id), None),
        Links::Off => {
            return Err(
                Error::Forbidden("This workspace takes no decisions by link.".into()).into(),
            );
        }
        Links::SignIn => {
            let sign_in = || Page {
                sign_in_for: Some(token.into()),
                ..Page::plain(
                    StatusCode::UNAUTHORIZED,
                    "Sign in to decide",
                    "This workspace records who decides.",
                )
            };
            let actor = shared.signed_in(headers).await?.ok_or_else(sign_in)?;
            actor.require(Need::Decide).and(actor.enter(workspace_id))?;
            (actor.name, actor.csrf_token)
        }
    };
    Ok(Opened {
        link,
        approval,
        actor,
        csrf_token,
    })
}

pub async fn show(State(shared): App, Path(token): Path<String>, headers: HeaderMap) -> Response {
    let opened = open(&shared, &token, &headers).await;
    // Megabytes of arguments must not hold up the threads that answer gateways.
    let render = move || {
        opened
            .map(
                |Opened {
                     link,
                     approval,
                     csrf_token,
                     ..
                 }| Page {
                    csrf_token,
                    ..Page::about(&approval, &link)
                },
            )
            .into_response()
    };
    tokio::task::spawn_blocking(render)
        .await
        .expect("rendering does not panic")
}

/// Takes the page's form, `{"reason"}` from a program, or no body.
pub async fn decide(
    State(shared): App,
    Path(token): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let decided = async {
        let Opened {
            link,
            actor,
            csrf_token,
            ..
        } = open(&shared, &token, &headers).await?;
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
        let reason = match body.trim_ascii().starts_with(b"{") {
            true => input::json::<input::Reasoned>(&body)?.reason,
            false => field("reason"),
        };
        let id = link.approval_id.to_string();
        let reason = input::reason(reason.as_deref())?;
        let decision = Decision {
            approve: link.approve,
            actor: &actor,
            channel: Channel::Link,
            reason,
        };
        match shared.store.decide(None, &id, decision).await {
            Err(Error::Conflict(_)) => {
                let earlier = Page::about(&shared.store.approval(None, &id).await?, &link);
                let text = "That was settled already, so nothing has changed.".into();
                Err(Page {
                    status: StatusCode::CONFLICT,
                    text,
                    action: None,
                    ..earlier
                })
            }
            decided => Ok(Page::about(&decided?, &link)),
        }
    };
    decided.await.into_response()
}
