//! Sends signed checkpoints out of the database, where nobody who can cut a chain's tail can reach
//! them.

use std::time::Duration;

use arrestor_rules::audit::SignedCheckpoint;
use arrestor_rules::signing::SigningKeys;
use arrestor_rules::webhook::CHECKPOINT;

use super::export::Scope;
use crate::error::Result;
use crate::store::Store;
use crate::store::change::event;
use crate::store::deliveries::{WebhookId, queue_event};

impl Store {
    /// Queues the checkpoints that are due. Each webhook that takes them gets them every five
    /// minutes in which its workspace's chains have grown.
    pub async fn queue_checkpoints(&self, keys: &SigningKeys) -> Result<()> {
        let due = sqlx::query_as(
            "UPDATE webhooks SET checkpoint_due_at = now() + interval '5 minutes' \
                 WHERE (workspace_id, id) IN
                 (SELECT workspace_id, id FROM webhooks \
                 WHERE checkpoint_due_at <= now() FOR NO KEY UPDATE SKIP LOCKED)
             RETURNING workspace_id, id",
        );
        // Outside a change, this statement would be taken for that of the first release.
        let mut change = self.begin_routine().await?;
        let due: Vec<WebhookId> = due.fetch_all(&mut *change.sql).await?;
        change.commit().await?;

        let mut outcome = Ok(());
        for webhook in due {
            // Go on after an error, so that one workspace's altered chain does not hold back the
            // checkpoints of the others.
            let queued = self.queue_checkpoints_for(&webhook, keys).await;
            if outcome.is_ok() {
                outcome = queued;
            }
        }
        outcome
    }

    async fn queue_checkpoints_for(&self, webhook: &WebhookId, keys: &SigningKeys) -> Result<()> {
        let scope = Scope {
            workspace_id: Some(webhook.workspace_id.clone()),
            ..Scope::default()
        };
        let checkpoints = self.checkpoints(&scope).await?;
        let record_count: i64 = checkpoints
            .iter()
            .map(|checkpoint| checkpoint.position)
            .sum();

        let mut change = self.begin_routine().await?;
        let updated = sqlx::query(
            "UPDATE webhooks SET checkpointed = $3 WHERE workspace_id = $1 AND id = $2 \
             AND checkpointed <> $3",
        )
        .bind(&webhook.workspace_id)
        .bind(&webhook.id)
        .bind(record_count)
        .execute(&mut *change.sql)
        .await?;
        let has_grown = updated.rows_affected() > 0;
        if has_grown {
            for checkpoint in &checkpoints {
                let signed = SignedCheckpoint::from(keys.sign(checkpoint));
                let announcement = event(CHECKPOINT, &webhook.workspace_id, signed);
                queue_event(&mut *change.sql, webhook, &announcement, Duration::ZERO).await?;
            }
        }
        change.commit().await.map(drop)
    }
}
