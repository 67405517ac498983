//! Captured content, and the arguments of approvals: all that is stored of what agents have sent.
//!
//! None of it is in a chain, so it can expire and be erased while the audit still verifies.

use std::collections::HashMap;
use std::time::Duration;

use arrestor_rules::Time;
use arrestor_rules::audit::capture::{CapturedLine, CapturedText, KEY_PURPOSE, Part};
use arrestor_rules::audit::kind;
use arrestor_rules::fleet::check_id;
use base64::prelude::*;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;
use sqlx::AssertSqlSafe;
use tokio::time::Instant;
use uuid::Uuid;

use super::change::{Change, event, with_reason};
use super::{Store, bind_columns, indexable};
use crate::error::Result;

/// How long an erasure goes on deleting before it answers.
const ERASURE_PATIENCE: Duration = Duration::from_secs(15);

/// Whether nobody can decide, claim or hear of an approval any more.
pub const HAS_ENDED: &str =
    "status <> 'pending' AND coalesce(greatest(claimable_until, unheard_until) < now(), true)";

/// The time up to which the content of the row `own` has been erased.
const ERASED_UNTIL: &str = "coalesce((SELECT max(erased_at) FROM erasures
    WHERE workspace_id = own.workspace_id AND session_id IN ('', own.session_id)), '-infinity')";

/// What was captured of one call.
#[derive(Default, Serialize, JsonSchema)]
pub struct Content {
    pub arguments: Option<CapturedText>,
    pub result: Option<CapturedText>,
    /// Whether a part is stored that cannot be opened, as after its master key was dropped.
    pub unreadable: bool,
}

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Erased {
    /// How many calls had captured content.
    pub calls: i64,
    /// How many approvals had their arguments.
    pub approvals: i64,
    /// The approvals that keep their arguments until they end, since a reviewer or a call needs them.
    pub open_approvals: i64,
}

/// A row that is to be added to `captured_content`.
struct NewContent {
    call_id: Uuid,
    captured_at: Time,
    part: &'static str,
    workspace_id: String,
    session_id: Option<String>,
    sealed: Vec<u8>,
}

impl NewContent {
    fn read(line: &[u8]) -> Option<Self> {
        let line: CapturedLine = serde_json::from_slice(line).ok()?;
        let fits_postgres = line.captured_at.timestamp() >= 0;
        if !fits_postgres || check_id(&line.workspace_id).is_err() {
            return None;
        }
        Some(Self {
            call_id: line.call_id,
            captured_at: line.captured_at,
            part: line.captured_part.name(),
            session_id: line.session_id.map(|id| indexable(&id).into()),
            sealed: BASE64_URL_SAFE_NO_PAD.decode(line.sealed).ok()?,
            workspace_id: line.workspace_id,
        })
    }
}

impl Change<'_> {
    /// Stores the lines of content in a shipment, unless they have been erased meanwhile.
    ///
    /// A damaged line is dropped. Unlike an event, it must not be kept in a chain.
    pub(super) async fn store_content(&mut self, lines: &[&[u8]]) -> Result<()> {
        let rows = Vec::from_iter(lines.iter().filter_map(|line| NewContent::read(line)));
        if rows.len() < lines.len() {
            tracing::error!("a shipment held captured content that is damaged");
        }
        if rows.is_empty() {
            return Ok(());
        }
        let insert = sqlx::query(AssertSqlSafe(format!(
            "INSERT INTO captured_content (call_id, captured_at, part, workspace_id, session_id, sealed)
             SELECT * FROM unnest($1::uuid[], $2::timestamptz[], $3::text[], $4::text[], $5::text[],
                 $6::bytea[]) AS own (call_id, captured_at, part, workspace_id, session_id, sealed)
             WHERE captured_at > {ERASED_UNTIL} ON CONFLICT DO NOTHING"
        )));
        bind_columns!(
            insert,
            rows,
            call_id,
            captured_at,
            part,
            workspace_id,
            session_id,
            sealed
        )
        .execute(&mut *self.sql)
        .await?;
        Ok(())
    }
}

impl Store {
    /// Returns those of the calls that have content, each with its size.
    pub async fn content_sizes(
        &self,
        workspace_id: &str,
        call_ids: &[Uuid],
    ) -> Result<HashMap<Uuid, i64>> {
        let query = sqlx::query_as(AssertSqlSafe(format!(
            "SELECT call_id, sum(octet_length(sealed)) FROM captured_content own
             WHERE workspace_id = $1 AND call_id = ANY ($2) AND captured_at > {ERASED_UNTIL} GROUP BY 1"
        )));
        let query = query.persistent(false).bind(workspace_id).bind(call_ids);
        let sizes: Vec<(Uuid, i64)> = query.fetch_all(&self.database.searches).await?;
        Ok(sizes.into_iter().collect())
    }

    /// Opens the content of these calls, and records that `actor` has read it. Nothing is returned
    /// unless that is on record.
    pub async fn read_content(
        &self,
        workspace_id: &str,
        session_id: Option<&str>,
        call_ids: &[Uuid],
        actor: &str,
    ) -> Result<HashMap<Uuid, Content>> {
        let query = sqlx::query_as(
            "SELECT call_id, part, sealed FROM captured_content
             WHERE workspace_id = $1 AND call_id = ANY ($2)",
        );
        let query = query.persistent(false).bind(workspace_id).bind(call_ids);
        let rows: Vec<(Uuid, String, Vec<u8>)> = query.fetch_all(&self.database.searches).await?;

        let keys = self.gateway_sealing.for_purpose(KEY_PURPOSE);
        let mut contents: HashMap<Uuid, Content> = HashMap::new();
        for (call_id, part, sealed) in rows {
            let content = contents.entry(call_id).or_default();
            let (part, text) = if part == Part::Arguments.name() {
                (Part::Arguments, &mut content.arguments)
            } else {
                (Part::Result, &mut content.result)
            };
            let plain = keys.open(&part.sealing_context(workspace_id, call_id), &sealed);
            *text = CapturedText::decode(&plain.unwrap_or_default());
            content.unreadable |= text.is_none();
        }
        if contents.is_empty() {
            return Ok(contents);
        }

        let mut data = json!({ "calls": contents.len() });
        if let [call_id] = call_ids {
            data["callId"] = json!(call_id);
        }
        let reading = event(kind::CONTENT_READ, workspace_id, data);
        let mut change = self.begin_in(&[workspace_id]).await?;
        change.record(&reading.in_session(session_id).by(actor));
        change.commit().await?;
        Ok(contents)
    }

    /// Erases the content of a session, or of a whole workspace. Approvals before `from` keep theirs.
    pub async fn erase_content(
        &self,
        workspace_id: &str,
        session_id: Option<&str>,
        from: Option<Time>,
        actor: &str,
        reason: Option<&str>,
    ) -> Result<Erased> {
        let count = sqlx::query_as(AssertSqlSafe(format!(
            "SELECT (SELECT count(DISTINCT call_id) FROM captured_content
                     WHERE workspace_id = $1 AND ($2::text IS NULL OR session_id = $2)
                         AND captured_at >= coalesce($3, '-infinity'::timestamptz)) AS calls,
                 count(*) FILTER (WHERE {HAS_ENDED}) AS approvals,
                 count(*) FILTER (WHERE NOT ({HAS_ENDED})) AS open_approvals
             FROM approvals
             WHERE workspace_id = $1 AND ($2::text IS NULL OR session_id = $2) AND arguments <> 'null'
                 AND requested_at >= coalesce($3, '-infinity'::timestamptz)"
        )));
        let count = count
            .persistent(false)
            .bind(workspace_id)
            .bind(session_id)
            .bind(from);
        let erased: Erased = count.fetch_one(&self.database.exports).await?;

        // From this commit on, no captured content is shown or stored. Retention finishes what the
        // loops below leave.
        let mut change = self.begin_in(&[workspace_id]).await?;
        let upsert = sqlx::query(
            "INSERT INTO erasures VALUES ($1, coalesce($2, ''), clock_timestamp())
             ON CONFLICT (workspace_id, session_id) DO UPDATE SET erased_at = excluded.erased_at",
        );
        let upsert = upsert.bind(workspace_id).bind(session_id);
        upsert.execute(&mut *change.sql).await?;
        let data = with_reason(json!(erased), reason);
        let erasure = event(kind::CONTENT_ERASED, workspace_id, data);
        change.record(&erasure.in_session(session_id).by(actor));
        change.commit().await?;

        let deadline = Instant::now() + ERASURE_PATIENCE;
        while self.erase_old_arguments(workspace_id, from, None).await? && Instant::now() < deadline
        {
        }
        while self.delete_content(workspace_id, Time::UNIX_EPOCH).await?
            && Instant::now() < deadline
        {}
        Ok(erased)
    }

    /// Deletes some of the content that was captured before a time, or has been erased.
    pub(super) async fn delete_content(&self, workspace_id: &str, before: Time) -> Result<bool> {
        let delete = sqlx::query(
            "DELETE FROM captured_content WHERE ctid = ANY (ARRAY(
                 SELECT ctid FROM captured_content WHERE workspace_id = $1 AND captured_at <= greatest($2,
                     (SELECT erased_at FROM erasures WHERE workspace_id = $1 AND session_id = ''))
                 UNION ALL
                 SELECT own.ctid FROM erasures, LATERAL (
                     SELECT ctid FROM captured_content WHERE session_id = erasures.session_id
                         AND workspace_id = $1 AND captured_at <= erased_at OFFSET 0) own
                 WHERE workspace_id = $1 AND session_id <> '' AND erased_at > now() - interval '30 days'
                 LIMIT $3))",
        );
        self.take_step(delete.bind(workspace_id).bind(before)).await
    }

    /// As `erase_old_arguments`, by their time alone.
    pub(super) async fn expire_arguments(&self, workspace_id: &str, before: Time) -> Result<bool> {
        let update = sqlx::query(blank_arguments_of(&format!(
            "SELECT id FROM approvals WHERE workspace_id = $1 AND requested_at < $2
                 AND arguments <> 'null' AND {HAS_ENDED} LIMIT $3"
        )));
        self.take_step(update.bind(workspace_id).bind(before)).await
    }

    /// Blanks the arguments of some ended approvals that were asked for before a time, or before an
    /// erasure. Those before `from` are known to be done.
    pub(super) async fn erase_old_arguments(
        &self,
        workspace_id: &str,
        from: Option<Time>,
        before: Option<Time>,
    ) -> Result<bool> {
        let update = sqlx::query(blank_arguments_of(&format!(
            "SELECT id FROM approvals own
             WHERE workspace_id = $1 AND arguments <> 'null' AND {HAS_ENDED}
                 AND requested_at <= (SELECT greatest($2, max(erased_at)) FROM erasures
                     WHERE workspace_id = $1)
                 AND requested_at <= greatest($2, {ERASED_UNTIL})
                 AND requested_at >= coalesce($3, '-infinity'::timestamptz)
             LIMIT $4"
        )));
        self.take_step(update.bind(workspace_id).bind(before).bind(from))
            .await
    }
}

/// Makes the SQL that blanks the arguments, and deletes the extras, of the approvals whose ids
/// `selection` returns.
fn blank_arguments_of(selection: &str) -> AssertSqlSafe<String> {
    AssertSqlSafe(format!(
        "WITH blanked AS (
             UPDATE approvals SET arguments = 'null' WHERE id = ANY (ARRAY({selection}))
             RETURNING id
         ), extras AS (
             DELETE FROM approval_extras WHERE approval_id = ANY (ARRAY(SELECT id FROM blanked))
         )
         SELECT FROM blanked"
    ))
}
