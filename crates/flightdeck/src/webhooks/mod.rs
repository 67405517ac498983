//! Works through the outbox. Each webhook has a worker of its own, so a slow one delays no other.

mod arguments;
mod incident;
mod notice;
mod opsgenie;
mod pagerduty;
mod send;
mod slack;
mod splunk;
mod teams;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::webhook::TEST;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::Shared;
use crate::error::Result;
use crate::store::change::event;
use crate::store::deliveries::{Attempt, Delivery, Due, WebhookId};

/// How often the outbox is checked, which finds retries and other replicas' deliveries.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_mins(1);

/// Starts a worker for each webhook that has deliveries due and no worker yet.
pub async fn run(shared: Arc<Shared>) {
    let mut workers = JoinSet::new();
    let mut busy = HashSet::new();
    loop {
        while let Some(ended) = workers.try_join_next() {
            busy.remove(&ended.expect("a webhook's worker does not panic"));
        }
        for webhook in shared.store.webhooks_with_work().await.unwrap_or_default() {
            if busy.insert(webhook.clone()) {
                workers.spawn(deliver_all(shared.clone(), webhook));
            }
        }
        timeout(POLL_INTERVAL, shared.store.queued.notified())
            .await
            .ok();
    }
}

/// Sends a webhook's deliveries until none is due, and then returns the webhook's id.
async fn deliver_all(shared: Arc<Shared>, webhook: WebhookId) -> WebhookId {
    while let Ok(Some(due)) = shared.store.take_delivery(&webhook, None).await {
        let attempt = send::attempt(&shared, &webhook, &due).await;
        record_attempt(&shared, &webhook, &due, &attempt).await;
        // A 429 asks for a pause, which applies to everything that is queued for the endpoint.
        if attempt.status == Some(429)
            && let Some(pause) = attempt.retry_in
        {
            sleep(pause.min(MAX_PAUSE)).await;
        }
    }
    webhook
}

/// Records an attempt in the metrics, the log and the database.
async fn record_attempt(shared: &Shared, webhook: &WebhookId, due: &Due, attempt: &Attempt) {
    let outcome = if attempt.error.is_some() {
        "failed"
    } else {
        "delivered"
    };
    shared
        .webhook_attempts
        .get_or_create(&[("format", due.format.name()), ("outcome", outcome)])
        .inc();

    if due.attempts == 1
        && let Some(error) = &attempt.error
    {
        tracing::warn!(
            workspace = webhook.workspace_id,
            webhook = webhook.id,
            "a delivery failed: {error}"
        );
    }

    // If this fails too, the delivery is sent again, under the same id.
    shared.store.note_attempt(due.id, attempt).await.ok();
}

/// Makes one attempt to send a test event, and returns its entry in the delivery log.
pub async fn test(shared: &Shared, webhook: &WebhookId, actor: &str) -> Result<Delivery> {
    let data = json!({ "webhookId": webhook.id });
    let test_event = event(TEST, &webhook.workspace_id, data).by(actor);
    let id = shared.store.queue_test(webhook, &test_event).await?;
    if let Some(due) = shared.store.take_delivery(webhook, Some(id)).await? {
        let attempt = Attempt {
            retry_in: None,
            ..send::attempt(shared, webhook, &due).await
        };
        record_attempt(shared, webhook, &due, &attempt).await;
    }
    shared.store.delivery(webhook, &id.to_string()).await
}
