//! Creates, updates and deletes a workspace's webhooks.

use arrestor_rules::audit::kind;
use arrestor_rules::upstream::upstream_uri;
use arrestor_rules::webhook::{CHECKPOINT, Destination, WebhookSpec, chosen_types};
use serde_json::json;

use super::{Edit, invalid};
use crate::error::{Error, Result};
use crate::store::credentials::{Kind, Owner};

#[derive(sqlx::FromRow)]
struct StoredWebhook {
    format: String,
    events: Vec<String>,
    show_arguments: Vec<String>,
    sealed_credentials: Vec<u8>,
}

impl Edit<'_> {
    pub async fn webhook_ids(&mut self, workspace_id: &str) -> Result<Vec<String>> {
        let query =
            sqlx::query_scalar("SELECT id FROM webhooks WHERE workspace_id = $1 ORDER BY id");
        Ok(query
            .bind(workspace_id)
            .fetch_all(&mut *self.change.sql)
            .await?)
    }

    pub(super) async fn put_webhook(
        &mut self,
        workspace_id: &str,
        spec: &WebhookSpec,
    ) -> Result<()> {
        let store = self.change.store;
        let WebhookSpec {
            id,
            events,
            show_arguments,
            ..
        } = spec;
        let format = spec.format.name();
        let owner = Owner(Kind::Webhook, workspace_id, id);
        let stored: Option<StoredWebhook> = sqlx::query_as(
            "SELECT format, events, coalesce(names, '{}') AS show_arguments, sealed_credentials
             FROM webhooks LEFT JOIN webhook_arguments USING (workspace_id, id)
             WHERE workspace_id = $1 AND id = $2",
        )
        .bind(workspace_id)
        .bind(id)
        .fetch_optional(&mut *self.change.sql)
        .await?;

        // The stored destination counts only while the format stays the same.
        let kept: Option<Destination> = match &stored {
            Some(stored) if stored.format == format => {
                Some(store.open_credentials(owner, &stored.sealed_credentials)?)
            }
            _ => None,
        };
        let wanted = spec.destination(kept.as_ref()).map_err(|problem| {
            invalid(
                workspace_id,
                format_args!("the {format} webhook `{id}` {problem}"),
            )
        })?;
        let (kind, sign) = match stored {
            None => (kind::WEBHOOK_CREATED, '+'),
            Some(stored)
                if stored.events == *events
                    && stored.show_arguments == *show_arguments
                    && kept.as_ref() == Some(&wanted) =>
            {
                return Ok(());
            }
            Some(_) => (kind::WEBHOOK_UPDATED, '~'),
        };

        if !spec.format.is_in_first_release() {
            let what = format!("the {format} webhook `{id}`");
            self.change.refuse_beside_first_release(&what).await?;
        }

        self.note_idle_arguments(workspace_id, spec);

        let has_moved = kept.is_none_or(|kept| kept.url != wanted.url);
        let confined = if has_moved {
            Some(self.check_confinement(workspace_id, &wanted.url).await?)
        } else {
            None
        };
        let uri = upstream_uri(&wanted.url).map_err(|problem| invalid(workspace_id, problem))?;
        let host = uri.host().unwrap_or_default();
        sqlx::query(
            "INSERT INTO webhooks (workspace_id, id, format, events, host, sealed_credentials, \
                 checkpoint_due_at, confined)
             VALUES ($1, $2, $3, $4, $5, $6, CASE WHEN $7 THEN now() END, coalesce($8, true))
             ON CONFLICT (workspace_id, id) DO UPDATE SET format = $3, events = $4, host = $5, \
                 sealed_credentials = $6,
                 checkpoint_due_at = excluded.checkpoint_due_at, \
                 confined = coalesce($8, webhooks.confined)",
        )
        .bind(workspace_id)
        .bind(id)
        .bind(format)
        .bind(events)
        .bind(host)
        .bind(store.seal_credentials(owner, &wanted))
        .bind(chosen_types(events, spec.format).contains(&CHECKPOINT))
        .bind(confined)
        .execute(&mut *self.change.sql)
        .await?;

        sqlx::query(
            "INSERT INTO webhook_arguments VALUES ($1, $2, $3)
             ON CONFLICT (workspace_id, id) DO UPDATE SET names = $3",
        )
        .bind(workspace_id)
        .bind(id)
        .bind(show_arguments)
        .execute(&mut *self.change.sql)
        .await?;

        let mut data = json!({ "id": id, "format": format, "host": host, "events": events });
        let mut summary = format!(
            "{sign} webhook {id}: {format} to {host} for {}",
            events.join(", ")
        );
        if !show_arguments.is_empty() {
            data["showArguments"] = json!(show_arguments);
            summary += &format!(", showing {}", show_arguments.join(", "));
        }
        self.record_difference(kind, workspace_id, data, summary);
        Ok(())
    }

    /// Points out a `show-arguments` that is likely to show nothing.
    fn note_idle_arguments(&mut self, workspace_id: &str, spec: &WebhookSpec) {
        let id = &spec.id;
        let mut types = chosen_types(&spec.events, spec.format).into_iter();
        let gets_requests = types.any(|it| kind::APPROVAL_REQUESTED.is(it));
        if !spec.show_arguments.is_empty() && !gets_requests {
            let note =
                format!("webhook `{id}` gets no request for approval, so it shows no arguments");
            self.add_note(workspace_id, &note);
        }
        for name in &spec.show_arguments {
            if let Some(bare) = name.strip_prefix("args.") {
                let note =
                    format!("webhook `{id}` shows `{name}`; what a rule calls so is `{bare}` here");
                self.add_note(workspace_id, &note);
            }
        }
    }

    /// Deletes a webhook, together with its delivery log.
    pub async fn delete_webhook(&mut self, workspace_id: &str, id: &str) -> Result<()> {
        let delete = sqlx::query("DELETE FROM webhooks WHERE workspace_id = $1 AND id = $2");
        let result = delete
            .bind(workspace_id)
            .bind(id)
            .execute(&mut *self.change.sql)
            .await?;
        if result.rows_affected() == 0 {
            return Err(Error::not_in(workspace_id, "webhook", id));
        }
        self.record_difference(
            kind::WEBHOOK_DELETED,
            workspace_id,
            json!({ "id": id }),
            format!("- webhook {id}"),
        );
        Ok(())
    }
}
