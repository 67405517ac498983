//! One attempt at one delivery.

use std::time::Duration;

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
use super::{pagerduty, slack};
use crate::Shared;
use crate::error::{Error, Result};
use crate::store::deliveries::{Attempt, Due, WebhookId};

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_BACKOFF_SECONDS: u64 = 3600;

pub async fn attempt(shared: &Shared, webhook: &WebhookId, due: &Due) -> Attempt {
    let backoff =
        Duration::from_secs((1 << (due.attempts - 1).clamp(0, 16)).min(MAX_BACKOFF_SECONDS));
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
    // A SIEM keeps what it gets, and shows it to many.
    for notice in notices.iter_mut().filter(|_| due.format != Format::Splunk) {
        notice.add_links(shared, &webhook.id).await?;
        // A retry must not reopen an incident that a revival has resolved since.
        if let Some(session_id) = notice
            .session_id
            .as_deref()
            .filter(|_| due.attempts > 1 && notice.text("approvalId").is_none())
        {
            notice.is_moot |= shared
                .store
                .was_revived_since(&webhook.workspace_id, session_id, notice.timestamp)
                .await?;
        }
    }
    let request = request(due.format, &destination, &notices).map_err(Error::Internal)?;
    let response = shared
        .outbound
        .send(request, &reach)
        .await
        .map_err(|why| Error::Internal(why.to_string()))?;

    let (head, body) = response.into_parts();
    let status = head.status.as_u16();
    // Reading on lets the connection be used again, but the status has said all that counts.
    let said = timeout(Duration::from_secs(1), to_bytes(Body::new(body), 4096)).await;
    if head.status.is_success() {
        return Ok(Attempt {
            status: Some(status),
            ..Attempt::default()
        });
    }
    let said = said
        .ok()
        .and_then(std::result::Result::ok)
        .filter(|_| due.format != Format::Json)
        .unwrap_or_default();
    let said = without_secrets(&String::from_utf8_lossy(&said), shared, &destination);
    let error = format!("HTTP {} {said}", head.status);
    let wait = retry_after(&head.headers).unwrap_or(backoff);
    let retry_in = (!is_final(due.format, status)).then_some(wait);
    Ok(Attempt {
        status: Some(status),
        error: Some(error.trim().into()),
        retry_in,
    })
}

/// An answer may repeat the request, with its links, URL and token. Vendors say what is wrong before that.
fn without_secrets(said: &str, shared: &Shared, to: &Destination) -> String {
    let (links, url) = (
        shared.public_url.to_string(),
        upstream_uri(&to.url).unwrap_or_default(),
    );
    let parts = url
        .path_and_query()
        .into_iter()
        .flat_map(|rest| rest.as_str().split(['/', '?', '&', '=']));
    let secrets = parts
        .filter(|part| part.len() >= 8)
        .chain([url.path(), &links, &to.credential]);
    let first = secrets
        .filter(|secret| secret.len() > 1)
        .filter_map(|secret| said.find(secret))
        .min();
    excerpt(&said[..first.unwrap_or(said.len())])
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let asked = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let until =
        || Some((DateTime::parse_from_rfc2822(asked).ok()?.to_utc() - Utc::now()).num_seconds());
    let seconds: i64 = asked.parse().ok().or_else(until)?;
    Some(Duration::from_secs(
        seconds.clamp(1, MAX_BACKOFF_SECONDS as i64) as u64,
    ))
}

/// Whether the receiver has said that the same request will never do.
fn is_final(format: Format, status: u16) -> bool {
    match format {
        Format::Json => status == 410,
        Format::Slack | Format::PagerDuty => {
            matches!(status, 400..500) && !matches!(status, 408 | 429)
        }
        // A token that is wrong or disabled can be put right, and a SIEM should then get what it missed.
        Format::Splunk => matches!(status, 400 | 413),
    }
}

fn request(
    format: Format,
    to: &Destination,
    notices: &[Notice],
) -> std::result::Result<Request<Bytes>, String> {
    let first = notices.first().ok_or("its audit records are gone")?;
    let mut request = Request::post(upstream_uri(&to.url)?)
        .header(CONTENT_TYPE, "application/json")
        .header(USER_AGENT, concat!("arrestor/", env!("CARGO_PKG_VERSION")));
    let body = match format {
        Format::Slack => slack::message(first).to_string(),
        Format::PagerDuty => pagerduty::event(first, &to.credential).to_string(),
        Format::Splunk => {
            request = request.header(AUTHORIZATION, format!("Splunk {}", to.credential));
            notices.iter().map(splunk_event).collect()
        }
        Format::Json => {
            let (id, now, body) = (
                first.id.to_string(),
                Utc::now().timestamp(),
                json!(first).to_string(),
            );
            let signatures = signatures(&to.credential, &format!("{id}.{now}.{body}"));
            request = request
                .header("webhook-id", id)
                .header("webhook-timestamp", now);
            request = request.header("webhook-signature", signatures);
            body
        }
    };
    request.body(body.into()).map_err(|why| why.to_string())
}

/// As Standard Webhooks has them.
fn signatures(secret: &str, content: &str) -> String {
    let sign =
        |key: Vec<u8>| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), content.as_bytes());
    let keys = signing_keys(secret).into_iter().flatten();
    Vec::from_iter(keys.map(|key| format!("v1,{}", BASE64_STANDARD.encode(sign(key))))).join(" ")
}

fn splunk_event(notice: &Notice) -> String {
    let time = notice.timestamp.timestamp_millis() as f64 / 1000.0;
    format!(
        "{}\n",
        json!({ "time": time, "source": "arrestor", "sourcetype": "_json", "event": notice })
    )
}
