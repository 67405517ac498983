//! The published revocation list.

use std::collections::BTreeMap;

use arrestor_rules::Time;
use arrestor_rules::abilities::Abilities;
use arrestor_rules::revocations::{Entry, Page, Position};
use serde_json::Value;
use sqlx::types::Json;
use uuid::Uuid;

use super::change::Change;
use super::{Store, Versions};
use crate::error::Result;

/// The entries that a change will publish at its commit, by workspace and subject.
pub type Unpublished = BTreeMap<(String, String), Entry>;

/// One page of the list, as the query returns it.
#[derive(sqlx::FromRow)]
struct PageRow {
    deployment: Uuid,
    epoch: i64,
    #[sqlx(flatten)]
    versions: Versions,
    version: i64,
    stamp: Option<Uuid>,
    since_stamp: Option<Uuid>,
    /// Whether the reader's version is so old that its stamp is no longer kept.
    is_stamp_forgotten: bool,
    issued_at: Time,
    entries: Json<Vec<Value>>,
}

/// Names what an entry is about, within its workspace.
fn subject(entry: &Entry) -> String {
    match entry {
        Entry::Session { session_id, .. } => format!("session {session_id}"),
        Entry::Key { digest, .. } => format!("key {digest}"),
        Entry::Workspace { .. } => "workspace".into(),
    }
}

impl Store {
    /// Reads the changes after version `since`. One statement reads them, so they match the version
    /// claimed.
    ///
    /// A kind of stop that the reader does not know is left out. Its configuration denies that
    /// caller instead.
    pub async fn revocations(
        &self,
        since: i64,
        held_stamp: Option<Uuid>,
        limit: i64,
        nonce: String,
        reader: &Abilities,
    ) -> Result<(Page<Value>, Versions)> {
        let row: PageRow = sqlx::query_as(
            "WITH changed AS (
                 SELECT entry, version FROM revocations
                 WHERE version > $1 AND (lapses_at IS NULL OR lapses_at > now()) \
                 ORDER BY version LIMIT $2
             ), page AS (
                 SELECT coalesce(jsonb_agg(entry ORDER BY version) \
                 FILTER (WHERE entry ->> 'kind' = ANY ($3)), '[]') AS entries,
                     CASE WHEN count(*) = $2 THEN max(version) ELSE (SELECT list_version \
                     FROM deployment) END AS version
                 FROM changed
             )
             SELECT id AS deployment, epoch, list_version, configuration_version, \
                 now() AS issued_at, entries, version,
                 stamp, (SELECT stamp FROM list_stamps WHERE version = $1) AS since_stamp,
                 coalesce($1 < (SELECT min(version) FROM list_stamps), false) AS is_stamp_forgotten
             FROM deployment, page LEFT JOIN list_stamps USING (version)",
        )
        .bind(since)
        .bind(limit)
        .bind(reader.kinds_of_stop())
        .fetch_one(&self.database.urgent)
        .await?;

        let position = Position {
            deployment: row.deployment,
            epoch: row.epoch,
            version: row.version,
            stamp: row.stamp,
        };
        // So much has changed since that the reader cannot be ahead, and its word is taken.
        let since_stamp = if row.is_stamp_forgotten {
            held_stamp
        } else {
            row.since_stamp
        };
        let page = Page {
            position,
            since,
            since_stamp,
            more: row.version < row.versions.list,
            issued_at: row.issued_at,
            nonce,
            entries: row.entries.0,
        };
        Ok((page, row.versions))
    }
}

impl Change<'_> {
    /// Reads the list's entry that is about the same thing as `same_subject`.
    pub async fn listed(&mut self, same_subject: &Entry) -> Result<Option<Entry>> {
        let query = sqlx::query_scalar(
            "SELECT entry FROM revocations WHERE workspace_id = $1 AND subject = $2",
        );
        let entry = query
            .bind(same_subject.workspace_id())
            .bind(subject(same_subject))
            .fetch_optional(&mut *self.sql)
            .await?;
        Ok(entry.map(|Json(entry)| entry))
    }

    /// At the commit, puts an entry on the list in place of the last one about the same thing.
    pub fn publish(&mut self, entry: Entry) {
        let key = (entry.workspace_id().into(), subject(&entry));
        self.unpublished.insert(key, entry);
    }

    /// Writes the unpublished entries, with consecutive versions that end with `last`.
    pub(super) async fn write_revocations(&mut self, last: i64) -> Result<()> {
        let (keys, entries): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.unpublished).into_iter().unzip();
        let (workspace_ids, subjects): (Vec<_>, Vec<_>) = keys.into_iter().unzip();
        let lapses_at = |entry: &Entry| match entry {
            Entry::Session { state, .. } if state.generation == 0 => {
                state.kill.as_ref()?.expires_at
            }
            _ => None,
        };
        let first = last - entries.len() as i64 + 1;

        sqlx::query(
            "WITH stamps AS (INSERT INTO list_stamps (version) SELECT generate_series($1, $2))
             INSERT INTO revocations (version, workspace_id, subject, entry, lapses_at)
             SELECT generate_series($1, $2), unnest($3::text[]), unnest($4::text[]), \
                 unnest($5::jsonb[]),
                 unnest($6::timestamptz[])
             ON CONFLICT (workspace_id, subject) DO UPDATE
             SET version = excluded.version, entry = excluded.entry, \
                 lapses_at = excluded.lapses_at",
        )
        .bind(first)
        .bind(last)
        .bind(workspace_ids)
        .bind(subjects)
        .bind(Vec::from_iter(entries.iter().map(Json)))
        .bind(Vec::from_iter(entries.iter().map(lapses_at)))
        .execute(&mut *self.sql)
        .await?;
        Ok(())
    }
}
