//! Sends signed checkpoints out of the database, where nobody who can cut a chain's tail can reach them.

use std::time::Duration;

use arrestor_rules::audit::SignedCheckpoint;
use arrestor_rules::signing::SigningKeys;
use arrestor_rules::webhook::CHECKPOINT;

use super::Store;
use super::change::event;
use super::deliveries::{WebhookId, queue_event};
use super::export::Scope;
use crate::error::Result;

impl Store {
    /// Each webhook that takes them gets checkpoints every five minutes in which its workspace's chains have grown.
    pub async fn queue_checkpoints(&self, keys: &SigningKeys) -> Result<()> {
        let due = sqlx::query_as(
            "UPDATE webhooks SET checkpoint_due_at = now() + interval '5 minutes' WHERE (workspace_id, id) IN
                 (SELECT workspace_id, id FROM webhooks WHERE checkpoint_due_at <= now() FOR NO KEY UPDATE SKIP LOCKED)
             RETURNING workspace_id, id",
        );
        let mut outcome = Ok(());
        for webhook in due.fetch_all(&self.database.urgent).await? {
            // One workspace's altered chain must not keep the others' checkpoints in.
            outcome = outcome.and(self.queue_checkpoints_for(&webhook, keys).await);
        }
        outcome
    }

    async fn queue_checkpoints_for(&self, webhook: &WebhookId, keys: &SigningKeys) -> Result<()> {
        let scope = Scope {
            workspace_id: Some(webhook.workspace_id.clone()),
            ..Scope::default()
        };
        let checkpoints = self.checkpoints(&scope).await?;
        let mut change = self.begin_routine().await?;
        let grown = sqlx::query("UPDATE webhooks SET checkpointed = $3 WHERE workspace_id = $1 AND id = $2 AND checkpointed <> $3")
            .bind(&webhook.workspace_id)
            .bind(&webhook.id)
            .bind(checkpoints.iter().map(|checkpoint| checkpoint.position).sum::<i64>());
        if grown.execute(&mut *change.sql).await?.rows_affected() > 0 {
            for checkpoint in &checkpoints {
                let signed = event(
                    CHECKPOINT,
                    &webhook.workspace_id,
                    SignedCheckpoint::from(keys.sign(checkpoint)),
                );
                queue_event(&mut *change.sql, webhook, &signed, Duration::ZERO).await?;
            }
        }
        change.commit().await.map(drop)
    }
}
