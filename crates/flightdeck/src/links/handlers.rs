//! Opens a link, and makes its decision. A GET only shows the call, because chat and mail scanners
//! open every link.

use arrestor_rules::approval::Links;
use arrestor_rules::json::Outline;
use arrestor_rules::quorum::Voter;
use arrestor_rules::roles::Need;
use axum::body::Bytes;
use axum::extract::{Path, RawQuery, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use chrono::Utc;

use super::Link;
use super::page::Page;
use crate::Shared;
use crate::access::is_forged;
use crate::api::{App, input};
use crate::console::text::as_sentence;
use crate::error::Error;
use crate::service::approvals::Choices;
use crate::service::remarks::{self, Reasoned};
use crate::store::approvals::{Approval, Channel, Status};
use crate::store::decisions::Decision;

/// A link that has passed every check, with its approval.
struct CheckedLink {
    link: Link,
    approval: Approval,
    /// The name under which a decision is recorded.
    actor: String,
    /// `None` if the link alone is the credential.
    voter: Option<Voter>,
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
    if approval.is_of_predecessor {
        return Err(Error::NotFound(String::new()).into());
    }
    let workspace_id = &approval.subject.workspace_id;
    // The webhook must still exist, because deleting it is the remedy for a channel that leaks.
    store.webhook(workspace_id, &link.webhook_id).await?;

    let settings = store.workspace_settings(workspace_id).await?;
    let needs_votes = !approval.requirements.is_empty();
    let (actor, voter, csrf_token) = match settings.approval.links {
        Links::Anonymous if !needs_votes => (format!("link:{}", link.webhook_id), None, None),
        Links::Off => {
            return Err(
                Error::Forbidden("This workspace takes no decisions by link.".into()).into(),
            );
        }
        Links::SignIn | Links::Anonymous => {
            let Some(mut actor) = shared.signed_in(headers).await? else {
                return Err(Page {
                    sign_in_for: Some(token.into()),
                    ..Page::plain(
                        StatusCode::UNAUTHORIZED,
                        "Sign in to decide",
                        "The decision on this call is recorded under your name.",
                    )
                });
            };
            actor.act_in(workspace_id)?;
            actor.require(Need::Decide)?;
            let voter = actor.as_voter();
            (actor.name, Some(voter), actor.csrf_token)
        }
    };
    Ok(CheckedLink {
        link,
        approval,
        actor,
        voter,
        csrf_token,
    })
}

/// Builds the page of a link, with its button only if the reader's press would count.
async fn page_for_reader(
    shared: &Shared,
    checked: CheckedLink,
    lay_out: fn(&str) -> Outline,
) -> Page {
    let mut page = Page::about(&checked.approval, &checked.link, lay_out).await;
    page.csrf_token = checked.csrf_token;
    let ballot = match shared.store.ballot(&checked.approval).await {
        Ok(ballot) => ballot,
        Err(error) => return error.into(),
    };
    if let Some(voter) = &checked.voter
        && page.action.is_some()
    {
        let choices = Choices::of(ballot.as_ref(), voter);
        let may_press = choices.may_approve || (choices.may_deny && !checked.link.approve);
        if !may_press {
            page.title = "This call waits for others";
            page.text = as_sentence(&choices.refusal.unwrap_or_default());
            page.action = None;
        }
    }
    page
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
        Ok(checked) => page_for_reader(&shared, checked, lay_out).await,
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
            voter,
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
            voter,
            channel: Channel::Link,
            reason,
        };

        match shared.store.decide(None, &id, decision).await {
            Err(Error::Conflict(why)) => {
                let approval = shared.store.approval(None, &id).await?;
                let earlier = Page::about(&approval, &link, Outline::brief).await;
                let mut text = "That was settled already, so nothing has changed.".into();
                let mut title = earlier.title;
                if approval.status == Status::Pending {
                    title = "Nothing has changed";
                    text = as_sentence(&why);
                }
                Err(Page {
                    title,
                    status: StatusCode::CONFLICT,
                    text,
                    action: None,
                    ..earlier
                })
            }
            Ok(approval) if approval.status == Status::Pending => Ok(Page {
                title: "Your vote is counted",
                text: "The call waits until enough people have agreed.".into(),
                action: None,
                ..Page::about(&approval, &link, Outline::brief).await
            }),
            decided => Ok(Page::about(&decided?, &link, Outline::brief).await),
        }
    };
    decided.await.into_response()
}
