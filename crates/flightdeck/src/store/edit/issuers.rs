//! Creates, updates and deletes a workspace's issuers of tokens.

use arrestor_rules::audit::kind;
use arrestor_rules::issuer::IssuerSpec;
use arrestor_rules::roles::Need;
use serde_json::{Value, json};
use sqlx::types::Json;

use super::{Edit, invalid};
use crate::error::{Error, Result};
use crate::store::approvals::Void;

impl Edit<'_> {
    pub async fn issuer_ids(&mut self, workspace_id: &str) -> Result<Vec<String>> {
        let query =
            sqlx::query_scalar("SELECT id FROM issuers WHERE workspace_id = $1 ORDER BY id");
        Ok(query
            .bind(workspace_id)
            .fetch_all(&mut *self.change.sql)
            .await?)
    }

    pub(super) async fn put_issuer(&mut self, workspace_id: &str, spec: &IssuerSpec) -> Result<()> {
        let id = &spec.id;
        if spec.is_open_to_all() {
            let note = format!(
                "anyone on the internet can get a token of issuer `{id}`; limit it with `require`"
            );
            self.add_note(workspace_id, &note);
        }
        let query =
            sqlx::query_scalar("SELECT spec FROM issuers WHERE workspace_id = $1 AND id = $2");
        let query = query.bind(workspace_id).bind(id);
        let stored: Option<Value> = query.fetch_optional(&mut *self.change.sql).await?;
        let wanted = json!(spec);
        let (kind, sign) = match &stored {
            None => (kind::ISSUER_CREATED, '+'),
            Some(stored) if *stored == wanted => return Ok(()),
            Some(_) => (kind::ISSUER_UPDATED, '~'),
        };
        self.refuse_keys_named_for(workspace_id, id).await?;
        self.refuse_shared_tokens(workspace_id, spec).await?;

        let stored = stored.unwrap_or_default();
        if stored.is_null() || stored["name-claim"] != wanted["name-claim"] {
            self.note_renamed_pauses(workspace_id, spec).await?;
        }
        let is_other_issuer = stored["issuer"] != wanted["issuer"];
        let mut confined = None;
        if is_other_issuer || stored["jwks-url"] != wanted["jwks-url"] {
            let url = spec.jwks_url.as_ref().unwrap_or(&spec.issuer);
            confined = Some(self.check_confinement(workspace_id, url).await?);
        }
        sqlx::query(
            "INSERT INTO issuers (workspace_id, id, spec, confined) \
                 VALUES ($1, $2, $3, coalesce($4, true))
             ON CONFLICT (workspace_id, id) DO UPDATE \
                 SET spec = $3, confined = coalesce($4, issuers.confined)",
        )
        .bind(workspace_id)
        .bind(id)
        .bind(&wanted)
        .bind(confined)
        .execute(&mut *self.change.sql)
        .await?;

        let mut summary = format!(
            "{sign} issuer {id}: {} for {}",
            spec.issuer,
            spec.audience.join(", ")
        );
        if !spec.require.is_empty() {
            summary += &format!(" with {}", wanted["require"]);
        }
        self.record_difference(kind, workspace_id, wanted, summary);
        if is_other_issuer {
            self.change
                .void_approvals(workspace_id, Void::Issuer(id), &self.actor.name)
                .await?;
        }
        Ok(())
    }

    /// A pause belongs to a name, so it does not follow a caller to the one that this issuer gives it.
    async fn note_renamed_pauses(&mut self, workspace_id: &str, spec: &IssuerSpec) -> Result<()> {
        let query = sqlx::query_scalar(
            "SELECT name FROM pauses JOIN issuers USING (workspace_id)
             WHERE workspace_id = $1 AND ends_at > now() AND starts_with(name, id || ':')
                 AND rtrim(spec ->> 'issuer', '/') = rtrim($2, '/')
             ORDER BY name",
        );
        let query = query.bind(workspace_id).bind(&spec.issuer);
        let names: Vec<String> = query.fetch_all(&mut *self.change.sql).await?;
        for name in names {
            let note = format!(
                "`{name}` is paused, but issuer `{}` gives it another name, which is not",
                spec.id
            );
            self.add_note(workspace_id, &note);
        }
        Ok(())
    }

    /// One name must never stand for two callers, or they would share their pause and their budgets.
    async fn refuse_keys_named_for(&mut self, workspace_id: &str, id: &str) -> Result<()> {
        let prefix = format!("{id}:");
        let names = self.key_names(workspace_id).await?;
        match names.iter().find(|name| name.starts_with(&prefix)) {
            Some(name) => Err(invalid(
                workspace_id,
                format_args!("the callers of issuer `{id}` would be named as key `{name}` is"),
            )),
            None => Ok(()),
        }
    }

    /// A token must lead to one workspace, and it may have several audiences. So only the platform
    /// may share an issuer out. Otherwise one workspace's admin could lock out another's callers.
    async fn refuse_shared_tokens(&mut self, workspace_id: &str, spec: &IssuerSpec) -> Result<()> {
        // Edits of two workspaces share no other lock, and each must see the other's issuers.
        sqlx::query("SELECT pg_advisory_xact_lock(hashtext('arrestor issuers'))")
            .execute(&mut *self.change.sql)
            .await?;
        let query = sqlx::query_as(
            "SELECT workspace_id, spec FROM issuers \
             WHERE workspace_id <> $1 AND rtrim(spec ->> 'issuer', '/') = rtrim($2, '/')",
        );
        let query = query.bind(workspace_id).bind(&spec.issuer);
        let others: Vec<(String, Json<IssuerSpec>)> =
            query.fetch_all(&mut *self.change.sql).await?;

        let id = &spec.id;
        if !self.actor.may(Need::Platform) && !others.is_empty() {
            return Err(Error::Forbidden(format!(
                "another workspace has the issuer of `{id}`, so only a platform role may set it"
            )));
        }
        for (other_workspace_id, Json(other)) in others {
            if !other.overlaps(spec) {
                continue;
            }
            let problem = format!(
                "issuer `{id}` has the issuer and an audience of `{}` in workspace \
                 `{other_workspace_id}`",
                other.id
            );
            if other.require == spec.require {
                let advice = "give each its own `audience` or `require`";
                return Err(invalid(workspace_id, format_args!("{problem}; {advice}")));
            }
            self.add_note(
                workspace_id,
                &format!("{problem}, so a token that suits both is refused"),
            );
        }
        Ok(())
    }

    /// Deletes an issuer, with what is set for its callers, and voids their approvals.
    pub async fn delete_issuer(&mut self, workspace_id: &str, id: &str) -> Result<()> {
        let delete = sqlx::query(
            "WITH callers AS (
                 DELETE FROM token_callers WHERE workspace_id = $1 AND starts_with(name, $2 || ':')
             )
             DELETE FROM issuers WHERE workspace_id = $1 AND id = $2",
        );
        let delete = delete.bind(workspace_id).bind(id);
        if delete.execute(&mut *self.change.sql).await?.rows_affected() == 0 {
            return Err(Error::not_in(workspace_id, "issuer", id));
        }
        self.record_difference(
            kind::ISSUER_DELETED,
            workspace_id,
            json!({ "id": id }),
            format!("- issuer {id}"),
        );
        self.change
            .void_approvals(workspace_id, Void::Issuer(id), &self.actor.name)
            .await
    }
}
