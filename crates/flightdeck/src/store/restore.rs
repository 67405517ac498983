//! Recovery after the database was restored from a backup.

use arrestor_rules::Time;
use arrestor_rules::audit::kind;
use arrestor_rules::digest::Digest;
use arrestor_rules::revocations::Entry;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::approvals::Void;
use super::change::{Change, event};
use super::{Store, Versions};
use crate::error::Result;

#[derive(Serialize, JsonSchema)]
pub struct NewEpoch {
    epoch: i64,
    /// How many audit chains got a gap.
    chains: usize,
}

impl Store {
    /// Starts a new epoch after a restore. Gateways respond by handing back their revocation lists.
    pub async fn start_epoch(&self, actor: &str) -> Result<(NewEpoch, Versions)> {
        let workspace_ids = self.chained_workspaces().await?;
        let mut change = self.begin_in(&workspace_ids).await?;
        // The epoch comes from the clock, so that restoring the same backup twice does not repeat
        // one.
        let epoch = sqlx::query_scalar(
            "UPDATE deployment SET epoch = greatest(epoch + 1, \
             (extract(epoch FROM now()) * 1000)::bigint) RETURNING epoch",
        )
        .fetch_one(&mut *change.sql)
        .await?;

        for id in &workspace_ids {
            let data = json!({ "reason": "database_restored", "epoch": epoch });
            change.record(&event(kind::AUDIT_GAP, id, data).by(actor));
            // The backup may hold a grant that has been used since, or an approval that was denied.
            change.void_approvals(id, Void::Restore, actor).await?;
        }
        // Sign everyone out, because some sign-ins may have been ended since the backup.
        sqlx::query("DELETE FROM sign_ins")
            .execute(&mut *change.sql)
            .await?;
        change.reconfigures = true;
        let versions = change.commit().await?;
        let new_epoch = NewEpoch {
            epoch,
            chains: workspace_ids.len(),
        };
        Ok((new_epoch, versions))
    }

    /// Merges entries of a gateway's list into the database's own. Doing it again changes nothing.
    pub async fn take_back(&self, gateway: &str, entries: Vec<Entry>) -> Result<()> {
        let workspace_ids: Vec<_> = entries.iter().map(Entry::workspace_id).collect();
        let mut change = self.begin_routine_in(&workspace_ids).await?;
        let actor = &format!("gateway:{gateway}");

        // Only what came before the restore can be missing, so a gateway can lift nothing that came
        // after.
        let epoch = sqlx::query_scalar("SELECT epoch FROM deployment")
            .fetch_one(&mut *change.sql)
            .await?;
        let restored_at = Time::from_timestamp_millis(epoch).unwrap_or_default();

        for entry in entries {
            let entry = entry.dated_no_later_than(restored_at);
            let listed = change.listed(&entry).await?;
            let merged = match &listed {
                Some(listed) => listed.merge(entry),
                None => entry,
            };
            if listed.as_ref() != Some(&merged) {
                let workspace_id = merged.workspace_id();
                change.record(&event(kind::REVOCATION_RECOVERED, workspace_id, &merged).by(actor));
                change.enforce(merged, actor).await?;
            }
        }
        change.commit().await.map(drop)
    }
}

impl Change<'_> {
    /// Publishes an entry, and brings the tables into line with it.
    async fn enforce(&mut self, entry: Entry, actor: &str) -> Result<()> {
        match &entry {
            Entry::Session {
                workspace_id,
                session_id,
                state,
            } => {
                let reason = Some("recovered after a database restore");
                return self
                    .put_session(workspace_id, session_id, state.clone(), actor, reason)
                    .await;
            }
            Entry::Key {
                workspace_id,
                digest,
            } => {
                self.revoke_recovered_key(workspace_id, digest, actor)
                    .await?
            }
            Entry::Workspace {
                workspace_id,
                disabled,
                ..
            } => {
                // A disabled workspace that the backup lacks is made, so that an import finds it
                // disabled.
                sqlx::query(
                    "INSERT INTO workspaces (id, disabled) SELECT $1, $2 \
                         WHERE $2 OR EXISTS (SELECT FROM workspaces WHERE id = $1)
                     ON CONFLICT (id) DO UPDATE SET disabled = $2",
                )
                .bind(workspace_id)
                .bind(disabled)
                .execute(&mut *self.sql)
                .await?;
                if *disabled {
                    self.void_approvals(workspace_id, Void::Workspace, actor)
                        .await?;
                }
            }
        }
        self.publish(entry);
        Ok(())
    }

    /// Revokes a key. One that the backup lacks gets a row too, so that its secret can never come
    /// back.
    async fn revoke_recovered_key(
        &mut self,
        workspace_id: &str,
        digest: &Digest,
        actor: &str,
    ) -> Result<()> {
        sqlx::query(
            "INSERT INTO api_keys (digest, workspace_id, name, revoked_at) \
                 VALUES ($1, $2, '(lost in a restore)', now())
             ON CONFLICT (digest) DO UPDATE SET revoked_at = coalesce(api_keys.revoked_at, now())",
        )
        .bind(digest.0)
        .bind(workspace_id)
        .execute(&mut *self.sql)
        .await?;
        self.void_approvals(workspace_id, Void::Key(*digest), actor)
            .await?;
        self.reconfigures = true;
        Ok(())
    }
}
