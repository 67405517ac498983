//! Queues webhook deliveries, in the transaction of the audit records that they carry.

use arrestor_rules::audit::{CallData, ChainId, Event, kind};
use arrestor_rules::revocations::KillSource;
use arrestor_rules::webhook::{Format, chosen_types};
use sqlx::PgConnection;
use uuid::Uuid;

use super::chains::NewRecord;
use crate::error::Result;
use crate::store::workspaces::Webhook;
use crate::store::{bind_columns, indexable};

/// The size of a batch for Splunk. With each event's envelope, a request stays under the 1 MB that
/// every version of Splunk takes.
const BATCH_BYTES: usize = 256 << 10;
/// How many sessions of a key get a delivery of their own for one refusal. The rest count as one,
/// or an agent could page someone once for each id that it invents.
const SESSIONS_PER_REFUSAL: usize = 10;

/// A delivery that is about to be inserted, or whose count of repeats is about to rise.
#[derive(sqlx::FromRow)]
struct Queued {
    id: Uuid,
    kind: String,
    /// The positions of its records. They are an array literal, since arrays cannot nest unevenly.
    positions: String,
    refusal: Option<String>,
    session_id: Option<String>,
    repeats: i64,
    is_new: bool,
}

impl Queued {
    fn of(records: &[&NewRecord], refusal: Option<String>) -> Self {
        let positions: Vec<_> = records
            .iter()
            .map(|record| record.position.to_string())
            .collect();
        let is_uniform = records.iter().all(|record| record.kind == records[0].kind);
        let kind = if is_uniform {
            records[0].kind.clone()
        } else {
            "*".into()
        };
        let session_id = if refusal.is_some() {
            records[0].session_id.clone()
        } else {
            None
        };
        Self {
            id: Uuid::new_v4(),
            kind,
            positions: format!("{{{}}}", positions.join(",")),
            session_id,
            refusal,
            repeats: 0,
            is_new: true,
        }
    }
}

/// If the record is a refusal, returns what it has in common with its repeats, and how many
/// refusals it stands for.
fn refusal(record: &NewRecord, format: Format) -> Option<(String, i64)> {
    let Event::<CallData> { key_name, data, .. } = serde_json::from_slice(&record.bytes).ok()?;
    // A program wants to hear of each kill and of each session's budget. A person does not.
    let is_for_people = format != Format::Json;
    let is_session_news = is_for_people && record.session_id.is_some();
    let code = match data.code.as_deref() {
        Some(code) => code,
        None if data.observed => "observed",
        None if is_session_news && data.source == Some(KillSource::Auto) => "auto_kill",
        None if is_session_news && record.kind == kind::BUDGET_EXCEEDED => "session_budget",
        None => return None,
    };
    let subject = format!("{code} {}", key_name.unwrap_or_default());
    let count = data.count.unwrap_or(1).min(u32::MAX.into()) as i64;
    Some((indexable(&subject).into(), count))
}

/// Queues the records that the webhook takes, and returns whether there were any. The chain's lock
/// keeps two transactions from both queueing one refusal.
pub async fn queue(
    sql: &mut PgConnection,
    webhook: &Webhook,
    chain: &ChainId,
    appended: &[NewRecord],
) -> Result<bool> {
    // Forget a revived session's refusals, so that it is reported if it runs away again.
    for record in appended {
        if record.kind != kind::AGENT_SESSION_REVIVED {
            continue;
        }
        let forget = sqlx::query(
            "UPDATE webhook_deliveries SET refusal = NULL \
                 WHERE workspace_id = $1 AND webhook_id = $2
                 AND refusal IS NOT NULL AND created_at > now() - interval '1 hour' \
                 AND session_id = $3",
        );
        forget
            .bind(&webhook.workspace_id)
            .bind(&webhook.id)
            .bind(&record.session_id)
            .execute(&mut *sql)
            .await?;
    }

    let types = chosen_types(&webhook.events, webhook.format);
    let records: Vec<_> = appended
        .iter()
        .filter(|record| types.contains(&record.kind.as_str()))
        .collect();
    if records.is_empty() {
        return Ok(false);
    }
    let queued = match webhook.format {
        Format::Splunk => batches(&records),
        _ => without_repeats(sql, webhook, &records).await?,
    };

    let upsert = sqlx::query(
        "INSERT INTO webhook_deliveries AS known
             (workspace_id, webhook_id, chain, id, type, positions, refusal, session_id, repeats)
         SELECT $1, $2, $3, unnest($4::uuid[]), unnest($5::text[]), unnest($6::text[])::bigint[],
             unnest($7::text[]), unnest($8::text[]), unnest($9::bigint[])
         ON CONFLICT (id) DO UPDATE SET repeats = known.repeats + excluded.repeats",
    );
    let upsert = upsert
        .bind(&webhook.workspace_id)
        .bind(&webhook.id)
        .bind(&chain.chain);
    bind_columns!(
        upsert, queued, id, kind, positions, refusal, session_id, repeats
    )
    .execute(sql)
    .await?;
    Ok(true)
}

/// Packs the records into deliveries of about `BATCH_BYTES` each.
fn batches(records: &[&NewRecord]) -> Vec<Queued> {
    let mut batches = Vec::new();
    let mut start = 0;
    let mut bytes = 0;
    for (end, record) in records.iter().enumerate() {
        if end > start && bytes + record.bytes.len() > BATCH_BYTES {
            batches.push(Queued::of(&records[start..end], None));
            start = end;
            bytes = 0;
        }
        bytes += record.bytes.len();
    }
    batches.push(Queued::of(&records[start..], None));
    batches
}

/// Returns the new deliveries, and those of the last hour whose `repeats` must rise.
async fn without_repeats(
    sql: &mut PgConnection,
    webhook: &Webhook,
    records: &[&NewRecord],
) -> Result<Vec<Queued>> {
    let records: Vec<_> = records
        .iter()
        .map(|record| (record, refusal(record, webhook.format)))
        .collect();
    let mut queued: Vec<Queued> = Vec::new();
    if records.iter().any(|(_, refusal)| refusal.is_some()) {
        let recent = sqlx::query_as(
            "SELECT id, type AS kind, positions::text, refusal, session_id, 0::bigint AS repeats, \
                 false AS is_new
             FROM webhook_deliveries WHERE workspace_id = $1 AND webhook_id = $2
                 AND refusal IS NOT NULL AND created_at > now() - interval '1 hour' \
                 AND status <> 'failed'
             ORDER BY sequence",
        );
        queued = recent
            .bind(&webhook.workspace_id)
            .bind(&webhook.id)
            .fetch_all(sql)
            .await?;
    }

    for (record, refusal) in records {
        let Some((refusal, count)) = refusal else {
            queued.push(Queued::of(&[record], None));
            continue;
        };
        let is_alike = |earlier: &&mut Queued| {
            earlier.refusal.as_ref() == Some(&refusal)
                && (record.kind == earlier.kind || record.kind == kind::REFUSALS_COUNTED)
        };
        let mut alike: Vec<_> = queued.iter_mut().filter(is_alike).collect();
        let same_session = alike
            .iter()
            .position(|earlier| earlier.session_id == record.session_id);
        // Once enough sessions have a delivery, the last of those counts all further sessions.
        let index = same_session.unwrap_or(SESSIONS_PER_REFUSAL - 1);
        match alike.get_mut(index) {
            Some(earlier) => earlier.repeats += count,
            None => queued.push(Queued::of(&[record], Some(refusal))),
        }
    }
    queued.retain(|delivery| delivery.is_new || delivery.repeats > 0);
    Ok(queued)
}
