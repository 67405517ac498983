//! Webhook deliveries: taking them from the outbox, and their log.

use std::time::Duration;

use arrestor_rules::Time;
use arrestor_rules::address::Reach;
use arrestor_rules::audit::{ChainId, Event, kind};
use arrestor_rules::settings::Overrides;
use arrestor_rules::text::excerpt;
use arrestor_rules::webhook::{Destination, Format};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::PgExecutor;
use uuid::Uuid;

use super::Store;
use super::credentials::{Kind, Owner};
use super::ledger::records::{StoredRecord, records_at};
use super::listing::{Direction, List, Listing, Paging};
use super::settings::install_settings_from;
use crate::error::{Error, Result};
use crate::parameters::{Choice, optional};

#[derive(Clone, PartialEq, Eq, Hash, sqlx::FromRow)]
pub struct WebhookId {
    pub workspace_id: String,
    pub id: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, sqlx::Type, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[sqlx(type_name = "text", rename_all = "lowercase")]
#[schemars(rename = "DeliveryStatus")]
pub enum Status {
    Pending,
    Delivered,
    Failed,
}

impl Choice for Status {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![
            ("pending", Self::Pending),
            ("delivered", Self::Delivered),
            ("failed", Self::Failed),
        ]
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct Filter {
    #[serde(default, deserialize_with = "optional")]
    pub status: Option<Status>,
}

/// A line of the delivery log.
#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Delivery {
    pub id: Uuid,
    pub r#type: String,
    pub chain: Option<String>,
    pub positions: Vec<i64>,
    pub repeats: i64,
    pub created_at: Time,
    pub status: Status,
    pub attempts: i32,
    pub next_attempt_at: Option<Time>,
    pub last_attempt_at: Option<Time>,
    pub last_status: Option<i32>,
    pub last_error: Option<String>,
}

/// A delivery that this replica may send now.
#[derive(sqlx::FromRow)]
pub struct Due {
    pub id: Uuid,
    pub attempts: i32,
    #[sqlx(try_from = "String")]
    pub format: Format,
    pub chain: Option<String>,
    pub show_arguments: Vec<String>,
    positions: Vec<i64>,
    event: Option<Vec<u8>>,
    sealed_credentials: Vec<u8>,
    confined: bool,
    #[sqlx(json)]
    install_settings: Overrides,
}

/// An event to deliver. One that is in no chain has neither position nor hash.
pub struct Cargo {
    pub event: Vec<u8>,
    pub position: Option<i64>,
    pub hash: Option<[u8; 32]>,
}

/// The result of one attempt to send a delivery.
#[derive(Default)]
pub struct Attempt {
    pub status: Option<u16>,
    /// Why the attempt failed, or `None` if it succeeded.
    pub error: Option<String>,
    pub retry_in: Option<Duration>,
}

fn delivery_log(webhook: &WebhookId) -> Listing {
    Listing::new(
        "webhook_deliveries",
        &[("sequence", "bigint")],
        Direction::Descending,
    )
    .filter("workspace_id = ?", Some(&webhook.workspace_id))
    .filter("webhook_id = ?", Some(&webhook.id))
}

/// Queues an event that is in no chain, to be taken once `delay` has passed.
pub(super) async fn queue_event(
    sql: impl PgExecutor<'_>,
    webhook: &WebhookId,
    event: &Event<'_, impl Serialize>,
    delay: Duration,
) -> Result<Uuid> {
    let insert = sqlx::query_scalar(
        "INSERT INTO webhook_deliveries (workspace_id, webhook_id, type, event, next_attempt_at)
         VALUES ($1, $2, $3, $4, now() + $5) RETURNING id",
    );
    let bytes = serde_json::to_vec(event).expect("events are structs with text keys");
    let insert = insert
        .bind(&webhook.workspace_id)
        .bind(&webhook.id)
        .bind(&*event.kind)
        .bind(bytes)
        .bind(delay);
    Ok(insert.fetch_one(sql).await?)
}

impl Store {
    pub async fn deliveries(
        &self,
        webhook: &WebhookId,
        status: Option<Status>,
        paging: &Paging,
    ) -> Result<List<Delivery>> {
        delivery_log(webhook)
            .filter("status = ?", status)
            .page(&self.database.searches, paging)
            .await
    }

    pub async fn delivery(&self, webhook: &WebhookId, id: &str) -> Result<Delivery> {
        let missing = || {
            Error::NotFound(format!(
                "webhook `{}` has no delivery `{}`",
                webhook.id,
                excerpt(id)
            ))
        };
        let id: Uuid = id.parse().map_err(|_| missing())?;
        delivery_log(webhook)
            .filter("id = ?", Some(id))
            .first(&self.database.lookups)
            .await?
            .ok_or_else(missing)
    }

    /// Queues a test event. It is not due for 30 seconds, so that the caller can send it first.
    pub async fn queue_test(
        &self,
        webhook: &WebhookId,
        event: &Event<'_, impl Serialize>,
    ) -> Result<Uuid> {
        let mut change = self.begin_unchained().await?;
        let id = queue_event(&mut *change.sql, webhook, event, Duration::from_secs(30)).await?;
        change.commit().await?;
        Ok(id)
    }

    /// Gives a delivery a fresh day of attempts, the first of them at once.
    pub async fn redeliver(&self, webhook: &WebhookId, id: &str) -> Result<Delivery> {
        let update = sqlx::query_as(
            "UPDATE webhook_deliveries SET status = 'pending', next_attempt_at = DEFAULT, \
                 gives_up_at = DEFAULT
             WHERE id = $1
             RETURNING id, type, chain, positions, repeats, created_at, status, attempts, \
                 next_attempt_at,
                 last_attempt_at, last_status, last_error",
        );
        let delivery_id = self.delivery(webhook, id).await?.id;
        let mut change = self.begin_unchained().await?;
        let delivery = update.bind(delivery_id).fetch_one(&mut *change.sql).await?;
        change.commit().await?;
        self.queued.notify_one();
        Ok(delivery)
    }

    pub async fn webhooks_with_work(&self) -> Result<Vec<WebhookId>> {
        let query = sqlx::query_as(
            "SELECT workspace_id, id FROM webhooks w WHERE (SELECT min(next_attempt_at) \
                 FROM webhook_deliveries
                 WHERE workspace_id = w.workspace_id AND webhook_id = w.id \
                 AND status = 'pending') <= now()",
        );
        Ok(query.fetch_all(&self.database.urgent).await?)
    }

    /// Takes the delivery `only`, or else the next that is due. If its attempt is never recorded,
    /// it is due again in 30 s.
    pub async fn take_delivery(
        &self,
        webhook: &WebhookId,
        only: Option<Uuid>,
    ) -> Result<Option<Due>> {
        let _permit = self.database.routine_permits.acquire().await;
        let update = sqlx::query_as(
            "UPDATE webhook_deliveries d SET attempts = attempts + 1, \
                 next_attempt_at = now() + interval '30 seconds'
             FROM webhooks w WHERE (w.workspace_id, w.id) = ($1, $2) AND d.id = coalesce($3, (
                 SELECT id FROM webhook_deliveries
                 WHERE workspace_id = $1 AND webhook_id = $2 AND status = 'pending' \
                 AND next_attempt_at <= now()
                 ORDER BY next_attempt_at, sequence LIMIT 1 FOR UPDATE SKIP LOCKED))
             RETURNING d.id, attempts, format, chain, positions, event, sealed_credentials, \
                 confined,
                 coalesce((SELECT names FROM webhook_arguments
                     WHERE workspace_id = $1 AND id = $2), '{}') AS show_arguments,
                 (SELECT settings FROM deployment) AS install_settings",
        );
        Ok(update
            .bind(&webhook.workspace_id)
            .bind(&webhook.id)
            .bind(only)
            .fetch_optional(&self.database.urgent)
            .await?)
    }

    /// Returns where a delivery goes, and which addresses it may reach.
    pub fn destination(&self, webhook: &WebhookId, due: &Due) -> Result<(Destination, Reach)> {
        let install = install_settings_from(&due.install_settings)?;
        let owner = Owner(Kind::Webhook, &webhook.workspace_id, &webhook.id);
        let destination = self.open_credentials(owner, &due.sealed_credentials)?;
        Ok((destination, install.reach(due.confined)))
    }

    /// Reads the events that a delivery carries.
    pub async fn cargo(&self, webhook: &WebhookId, due: &Due) -> Result<Vec<Cargo>> {
        if let Some(event) = due.event.clone() {
            return Ok(vec![Cargo {
                event,
                position: None,
                hash: None,
            }]);
        }
        let _permit = self.database.routine_permits.acquire().await;
        let id = ChainId {
            workspace_id: webhook.workspace_id.clone(),
            chain: due.chain.clone().unwrap_or_default(),
        };
        let first = due.positions.iter().copied().min().unwrap_or(0);
        let last = due.positions.iter().copied().max().unwrap_or(0);
        let mut records = records_at(&self.database.urgent, &id, &(first..=last)).await?;
        records.retain(|record| due.positions.contains(&record.link.position));
        if records.is_empty() {
            return Err(Error::NotFound(
                "its events are no longer in the audit".into(),
            ));
        }
        let as_cargo = |record: StoredRecord| Cargo {
            position: Some(record.link.position),
            hash: Some(record.link.hash.0),
            event: record.event,
        };
        Ok(records.into_iter().map(as_cargo).collect())
    }

    pub async fn was_revived_since(
        &self,
        workspace_id: &str,
        session_id: &str,
        since: Time,
    ) -> Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM audit_records
                 WHERE workspace_id = $1 AND session_id = $2 AND type = $3 AND occurred_at > $4)",
        );
        let query = query
            .bind(workspace_id)
            .bind(session_id)
            .bind(kind::AGENT_SESSION_REVIVED)
            .bind(since);
        Ok(query.fetch_one(&self.database.urgent).await?)
    }

    /// Records an attempt, and marks the delivery as delivered, failed, or due again later.
    pub async fn note_attempt(&self, delivery_id: Uuid, attempt: &Attempt) -> Result<()> {
        let _permit = self.database.routine_permits.acquire().await;
        let update = sqlx::query(
            "UPDATE webhook_deliveries SET last_attempt_at = now(), last_status = $2, \
                 last_error = $3,
                 next_attempt_at = CASE WHEN now() + $4 < gives_up_at THEN now() + $4 END,
                 status = CASE WHEN $3 IS NULL THEN 'delivered' WHEN now() + $4 < gives_up_at \
                 THEN 'pending' ELSE 'failed' END
             WHERE id = $1",
        );
        let status = attempt.status.map(i32::from);
        let error = attempt.error.as_deref().map(super::indexable);
        update
            .bind(delivery_id)
            .bind(status)
            .bind(error)
            .bind(attempt.retry_in)
            .execute(&self.database.urgent)
            .await?;
        Ok(())
    }
}
