//! Works through the outbox. Each webhook has a worker of its own, so a slow one delays no other.

mod notice;
mod pagerduty;
mod send;
mod slack;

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

/// How soon a retry, or another replica's delivery, is noticed.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_mins(1);

pub async fn run(shared: Arc<Shared>) {
    let (mut workers, mut busy) = (JoinSet::new(), HashSet::new());
    loop {
        while let Some(ended) = workers.try_join_next() {
            busy.remove(&ended.expect("a webhook's worker does not panic"));
        }
        for webhook in shared.store.webhooks_with_work().await.unwrap_or_default() {
            if busy.insert(webhook.clone()) {
                workers.spawn(work(shared.clone(), webhook));
            }
        }
        timeout(LOOK_INTERVAL, shared.store.queued.notified())
            .await
            .ok();
    }
}

async fn work(shared: Arc<Shared>, webhook: WebhookId) -> WebhookId {
    while let Ok(Some(due)) = shared.store.take_delivery(&webhook, None).await {
        let attempt = send::attempt(&shared, &webhook, &due).await;
        note(&shared, &webhook, &due, &attempt).await;
        // The endpoint asked for quiet, and means all that is queued for it.
        if let Some(pause) = attempt.retry_in.filter(|_| attempt.status == Some(429)) {
            sleep(pause.min(MAX_PAUSE)).await;
        }
    }
    webhook
}

async fn note(shared: &Shared, webhook: &WebhookId, due: &Due, attempt: &Attempt) {
    let outcome = if attempt.error.is_some() {
        "failed"
    } else {
        "delivered"
    };
    shared
        .webhook_attempts
        .get_or_create(&[("format", due.format.name()), ("outcome", outcome)])
        .inc();
    if let Some(error) = attempt.error.as_ref().filter(|_| due.attempts == 1) {
        tracing::warn!(
            workspace = webhook.workspace_id,
            webhook = webhook.id,
            "a delivery failed: {error}"
        );
    }
    // If this fails too, the delivery is sent again, under the same id.
    shared.store.note_attempt(due.id, attempt).await.ok();
}

/// Makes one attempt, and returns its line of the log.
pub async fn test(shared: &Shared, webhook: &WebhookId, actor: &str) -> Result<Delivery> {
    let test = event(
        TEST,
        &webhook.workspace_id,
        json!({ "webhookId": webhook.id }),
    )
    .by(actor);
    let id = shared.store.queue_test(webhook, &test).await?;
    if let Some(due) = shared.store.take_delivery(webhook, Some(id)).await? {
        let attempt = Attempt {
            retry_in: None,
            ..send::attempt(shared, webhook, &due).await
        };
        note(shared, webhook, &due, &attempt).await;
    }
    shared.store.delivery(webhook, &id.to_string()).await
}
