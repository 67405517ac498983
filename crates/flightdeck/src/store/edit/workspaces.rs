//! Creates, deletes, disables and enables workspaces, and changes their settings.

use arrestor_rules::abilities::known_settings;
use arrestor_rules::audit::kind;
use arrestor_rules::fleet::WorkspaceSpec;
use arrestor_rules::revocations::Entry;
use arrestor_rules::settings::{Overrides, WorkspaceSettings};
use chrono::Utc;
use serde_json::{Map, Value, json};
use sqlx::types::Json;

use super::{Edit, invalid};
use crate::error::{Error, Result};
use crate::store::approvals::Void;
use crate::store::principals::Selection;
use crate::store::settings::{install_settings_from, retention_in};

impl Edit<'_> {
    /// Returns whether the workspace is disabled, or `None` if there is no such workspace.
    pub async fn is_disabled(&mut self, id: &str) -> Result<Option<bool>> {
        let query = sqlx::query_scalar("SELECT disabled FROM workspaces WHERE id = $1");
        Ok(query.bind(id).fetch_optional(&mut *self.change.sql).await?)
    }

    pub(super) async fn create_workspace(&mut self, id: &str) -> Result<()> {
        sqlx::query("INSERT INTO workspaces (id) VALUES ($1)")
            .bind(id)
            .execute(&mut *self.change.sql)
            .await?;
        let mut data = json!({});
        if self.change.has_predecessor(id).await? {
            data["hasPredecessor"] = true.into();
            self.successors.push(id.into());
            self.add_note(
                id,
                "a deleted workspace had this id; its calls, sessions, spend and kills are \
                 cleared, and only platform roles can read its audit and approvals",
            );
        }
        self.record_difference(kind::WORKSPACE_CREATED, id, data, "+ workspace".into());
        Ok(())
    }

    /// Deletes a workspace with its users and tokens, and revokes its keys. Its sessions and its
    /// audit chain stay.
    ///
    /// The edit must have locked the platform's chain too, where users and tokens are on record.
    pub async fn delete_workspace(&mut self, id: &str) -> Result<()> {
        let exists = self.is_disabled(id).await?.is_some();
        if !exists {
            return Err(Error::no_workspace(id));
        }

        self.change
            .take_shared_roles(id, &self.actor.name, self.reason.as_deref())
            .await?;
        self.change
            .delete_principals(
                &self.actor.name,
                Selection::AllOf { workspace_id: id },
                self.reason.as_deref(),
            )
            .await?;
        self.prune(&WorkspaceSpec::named(id.into())).await?;
        self.change.resume_all(id, &self.actor.name).await?;
        if self.is_disabled(id).await? == Some(true) {
            // The entry must not outlive the workspace and disable its successor.
            self.publish_disabled(id, false);
        }

        let delete = sqlx::query_scalar("DELETE FROM workspaces WHERE id = $1 RETURNING settings");
        let Json::<Overrides>(settings) = delete.bind(id).fetch_one(&mut *self.change.sql).await?;
        self.change.keep_retention(id, settings).await?;
        self.record_difference(kind::WORKSPACE_DELETED, id, json!({}), "- workspace".into());
        Ok(())
    }

    pub async fn set_disabled(&mut self, id: &str, disabled: bool) -> Result<()> {
        let update =
            sqlx::query("UPDATE workspaces SET disabled = $2 WHERE id = $1 AND disabled <> $2");
        let updated = update
            .bind(id)
            .bind(disabled)
            .execute(&mut *self.change.sql)
            .await?;
        if updated.rows_affected() == 0 {
            return Ok(());
        }

        self.publish_disabled(id, disabled);
        if !disabled {
            self.record_difference(kind::WORKSPACE_ENABLED, id, json!({}), "~ enabled".into());
            return Ok(());
        }
        self.record_difference(kind::WORKSPACE_DISABLED, id, json!({}), "~ disabled".into());
        self.change
            .void_approvals(id, Void::Workspace, &self.actor.name)
            .await
    }

    /// Puts on the revocation list whether the workspace is disabled.
    fn publish_disabled(&mut self, id: &str, disabled: bool) {
        self.change.publish(Entry::Workspace {
            workspace_id: id.into(),
            disabled,
            changed_at: Utc::now(),
        });
    }

    /// Merges `document` into the workspace's settings, and returns what is in force afterwards.
    /// Null takes a setting back to its default.
    pub(super) async fn merge_settings(
        &mut self,
        id: &str,
        document: &Map<String, Value>,
    ) -> Result<WorkspaceSettings> {
        let Json::<Overrides>(mut settings) =
            sqlx::query_scalar("SELECT settings FROM workspaces WHERE id = $1")
                .bind(id)
                .fetch_one(&mut *self.change.sql)
                .await?;

        let retention_before = retention_in(&settings);
        let changes = WorkspaceSettings::read(document).map_err(|why| invalid(id, why))?;
        for (key, to) in changes {
            let from = if to.is_null() {
                settings.remove(&key)
            } else {
                settings.insert(key.clone(), to.clone())
            };
            let summary = match (from.as_ref().unwrap_or(&Value::Null), &to) {
                (from, to) if from == to => continue,
                (Value::Null, to) => format!("+ setting {key}: {to}"),
                (from, Value::Null) => format!("- setting {key}: {from}"),
                (from, to) => format!("~ setting {key}: {from} -> {to}"),
            };
            self.record_difference(
                kind::WORKSPACE_SETTING_CHANGED,
                id,
                json!({ "setting": key, "from": from, "to": to }),
                summary,
            );
        }

        for loss in retention_in(&settings).losses_since(&retention_before) {
            self.add_note(id, &loss);
        }
        let sets_audit_period = retention_in(&settings).audit != retention_before.audit;
        if sets_audit_period && self.change.predecessor_keeps_audit(id).await? {
            let note = "`retention.audit` will cut nothing, since the chains begin with the \
                records of a deleted workspace that kept them for good";
            self.add_note(id, note);
        }

        sqlx::query("UPDATE workspaces SET settings = $2 WHERE id = $1 AND settings <> $2")
            .bind(id)
            .bind(Json(&settings))
            .execute(&mut *self.change.sql)
            .await?;
        let install = install_settings_from(&self.change.install_settings().await?)?;
        WorkspaceSettings::resolve(&install, &known_settings(&settings))
            .map_err(|why| invalid(id, why))
    }
}
