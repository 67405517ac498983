//! Makes one attempt at one delivery.

use std::time::Duration;

use arrestor_rules::audit::kind;
use arrestor_rules::text::excerpt;
use arrestor_rules::upstream::upstream_uri;
use arrestor_rules::webhook::{Destination, Format, signing_keys};
use axum::body::{Body, Bytes, to_bytes};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use axum::http::{HeaderMap, Request};
use base64::prelude::*;
use chrono::{DateTime, Utc};
use ring::hmac;
use serde_json::json;
use tokio::time::timeout;

use super::notice::Notice;
use super::{opsgenie, pagerduty, slack, splunk, teams};
use crate::Shared;
use crate::error::{Error, Result};
use crate::store::deliveries::{Attempt, Due, WebhookId};
use crate::store::upstream_auth::{Connection, State};

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_BACKOFF_SECONDS: u64 = 3600;

/// Sends a delivery, and returns the outcome with the time after which to retry, if at all.
pub async fn attempt(shared: &Shared, webhook: &WebhookId, due: &Due) -> Attempt {
    let doublings = (due.attempts - 1).clamp(0, 16);
    let backoff = Duration::from_secs((1 << doublings).min(MAX_BACKOFF_SECONDS));
    let error = match timeout(TIMEOUT, send(shared, webhook, due, backoff)).await {
        Ok(Ok(answered)) => return answered,
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer within {TIMEOUT:?}"),
    };
    Attempt {
        status: None,
        error: Some(error),
        retry_in: Some(backoff),
    }
}

async fn send(
    shared: &Shared,
    webhook: &WebhookId,
    due: &Due,
    backoff: Duration,
) -> Result<Attempt> {
    let (destination, reach) = shared.store.destination(webhook, due)?;
    let cargo = shared.store.cargo(webhook, due).await?;
    let mut notices = cargo
        .iter()
        .map(|cargo| Notice::read(shared, due, cargo))
        .collect::<Result<Vec<_>>>()?;
    // A gateway may ship the events of a deleted workspace after another has taken its id.
    let start = shared.store.workspace_start(&webhook.workspace_id).await?;
    notices.retain(|notice| {
        notice
            .shipped_call_time()
            .is_none_or(|time| start.precedes(time))
    });
    if notices.is_empty() {
        return Ok(Attempt::default());
    }
    for notice in &mut notices {
        if due.format != Format::Splunk || !due.show_arguments.is_empty() {
            notice.add_approval(shared, &webhook.id, due).await?;
        }
        if due.format != Format::Splunk && due.attempts > 1 {
            notice.is_outdated |= is_remedied(shared, notice).await?;
        }
    }

    let request =
        build_request(due.format, webhook, &destination, &notices).map_err(Error::Internal)?;
    let response = shared
        .outbound
        .send(request, &reach)
        .await
        .map_err(|why| Error::Internal(why.to_string()))?;

    let (head, body) = response.into_parts();
    let status = head.status.as_u16();
    // The status alone says whether it has arrived. Reading the body lets the connection be used again.
    let body_read = timeout(Duration::from_secs(1), to_bytes(Body::new(body), 4096)).await;
    if head.status.is_success() {
        return Ok(Attempt {
            status: Some(status),
            ..Attempt::default()
        });
    }

    let body = match body_read {
        Ok(Ok(body)) if due.format != Format::Json => body,
        _ => Bytes::new(),
    };
    let explanation = without_secrets(&String::from_utf8_lossy(&body), shared, &destination);
    let error = format!("HTTP {} {explanation}", head.status);
    let wait = retry_after(&head.headers).unwrap_or(backoff);
    let retry_in = if is_final(due.format, status, &body) {
        None
    } else {
        Some(wait)
    };
    Ok(Attempt {
        status: Some(status),
        error: Some(error.trim().into()),
        retry_in,
    })
}

/// Whether what an event reports has been put right since, so that a retry must not reopen its incident.
async fn is_remedied(shared: &Shared, notice: &Notice) -> Result<bool> {
    let store = &shared.store;
    let workspace_id = &notice.workspace_id;
    if notice.kind == kind::UPSTREAM_NEEDS_ATTENTION {
        let connections = store.connections(workspace_id).await?;
        let still_needs_it = |it: &Connection| {
            it.state == State::NeedsAttention
                && notice.text("serverId") == Some(&it.upstream.id)
                && notice.text("plane") == Some(it.upstream.plane.name())
        };
        return Ok(!connections.iter().any(still_needs_it));
    }
    if notice.kind == kind::API_KEY_PAUSED
        && let Some(name) = &notice.key_name
    {
        return Ok(!store.is_paused(workspace_id, name).await?);
    }
    match &notice.session_id {
        Some(id) if notice.text("approvalId").is_none() => {
            store
                .was_revived_since(workspace_id, id, notice.timestamp)
                .await
        }
        _ => Ok(false),
    }
}

/// Cuts a response's body off at the first secret. A response may repeat the request, with its
/// links, URL and token, and vendors say what is wrong before they do that.
fn without_secrets(body: &str, shared: &Shared, destination: &Destination) -> String {
    let link_prefix = shared.public_url.to_string();
    let url = upstream_uri(&destination.url).unwrap_or_default();

    let mut secrets: Vec<&str> = vec![url.path(), &link_prefix, &destination.credential];
    if let Some(path_and_query) = url.path_and_query() {
        let parts = path_and_query.as_str().split(['/', '?', '&', '=']);
        secrets.extend(parts.filter(|part| part.len() >= 8));
    }

    let first_secret_at = secrets
        .into_iter()
        .filter(|secret| secret.len() > 1)
        .filter_map(|secret| body.find(secret))
        .min();
    excerpt(&body[..first_secret_at.unwrap_or(body.len())])
}

/// Reads the `Retry-After` header, which holds either a number of seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let asked = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let seconds: i64 = match asked.parse() {
        Ok(seconds) => seconds,
        Err(_) => {
            let date = DateTime::parse_from_rfc2822(asked).ok()?.to_utc();
            (date - Utc::now()).num_seconds()
        }
    };
    let seconds = seconds.clamp(1, MAX_BACKOFF_SECONDS as i64);
    Some(Duration::from_secs(seconds as u64))
}

/// Returns whether the status means that the same request will never succeed.
fn is_final(format: Format, status: u16, body: &[u8]) -> bool {
    match format {
        Format::Json => status == 410,
        Format::Slack | Format::PagerDuty => {
            matches!(status, 400..500) && !matches!(status, 408 | 429)
        }
        // A token, an index or a size limit can be put right, and a SIEM should then get what it missed.
        Format::Splunk => status == 400 && splunk::refuses_data(body),
        // Teams answers before it reads the card, and with 400 while its workflow is switched off.
        Format::Teams => status == 413,
        // Opsgenie answers a mistyped key with 422.
        Format::OpsGenie => matches!(status, 400 | 413),
    }
}

fn build_request(
    format: Format,
    webhook: &WebhookId,
    destination: &Destination,
    notices: &[Notice],
) -> std::result::Result<Request<Bytes>, String> {
    let first = notices.first().ok_or("its audit records are gone")?;
    let mut request = Request::post(upstream_uri(&destination.url)?)
        .header(CONTENT_TYPE, "application/json")
        .header(USER_AGENT, concat!("arrestor/", env!("CARGO_PKG_VERSION")));
    let body = match format {
        Format::Slack => slack::message(first).to_string(),
        Format::PagerDuty => pagerduty::event(first, &destination.credential).to_string(),
        Format::Splunk => {
            request = request.header(AUTHORIZATION, format!("Splunk {}", destination.credential));
            request = request.header(
                "x-splunk-request-channel",
                splunk::channel(webhook).to_string(),
            );
            notices.iter().map(splunk::line).collect()
        }
        Format::Teams => teams::message(first).to_string(),
        Format::OpsGenie => {
            let (url, body) = opsgenie::request(first, &destination.url);
            request = request.uri(upstream_uri(&url)?).header(
                AUTHORIZATION,
                format!("GenieKey {}", destination.credential),
            );
            body.to_string()
        }
        Format::Json => {
            let id = first.id.to_string();
            let now = Utc::now().timestamp();
            let body = json!(first).to_string();
            let signatures = signatures(&destination.credential, &format!("{id}.{now}.{body}"));
            request = request
                .header("webhook-id", id)
                .header("webhook-timestamp", now)
                .header("webhook-signature", signatures);
            body
        }
    };
    request.body(body.into()).map_err(|why| why.to_string())
}

/// Signs `content` with each key of the secret, in the format of Standard Webhooks.
fn signatures(secret: &str, content: &str) -> String {
    let mut signatures = Vec::new();
    for key in signing_keys(secret).unwrap_or_default() {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &key);
        let tag = hmac::sign(&key, content.as_bytes());
        signatures.push(format!("v1,{}", BASE64_STANDARD.encode(tag)));
    }
    signatures.join(" ")
}
