//! Reads the revocation list.

use arrestor_rules::Time;
use arrestor_rules::revocations::{Entry, Page, Position};
use sqlx::types::Json;
use uuid::Uuid;

use super::{Store, Versions};
use crate::error::Result;

#[derive(sqlx::FromRow)]
struct Row {
    id: Uuid,
    epoch: i64,
    #[sqlx(flatten)]
    versions: Versions,
    now: Time,
    entries: Json<Vec<Entry>>,
    last_version: Option<i64>,
}

impl Store {
    /// The changes after version `since`. One statement reads them, so they match the version claimed.
    pub async fn revocations(&self, since: i64, limit: i64, nonce: String) -> Result<(Page, Versions)> {
        let row: Row = sqlx::query_as(
            "SELECT id, epoch, list_version, configuration_version, now(), page.* FROM deployment, (
                 SELECT coalesce(jsonb_agg(entry ORDER BY version), '[]') AS entries, max(version) AS last_version
                 FROM (SELECT entry, version FROM revocations
                       WHERE version > $1 AND (lapses_at IS NULL OR lapses_at > now())
                       ORDER BY version LIMIT $2) changed
             ) page",
        )
        .bind(since)
        .bind(limit)
        .fetch_one(&self.pool)
        .await?;
        let Row { id: deployment, epoch, versions, entries: Json(entries), .. } = row;
        let version = row.last_version.filter(|_| entries.len() as i64 == limit).unwrap_or(versions.list);
        let position = Position { deployment, epoch, version };
        Ok((
            Page { position, since, more: version < versions.list, issued_at: row.now, nonce, entries },
            versions,
        ))
    }
}
