//! Queues webhook deliveries, in the transaction of the audit records that they carry.

use arrestor_rules::audit::{CallData, ChainId, Event, kind};
use arrestor_rules::revocations::KillSource;
use arrestor_rules::webhook::{Format, chosen_types};
use sqlx::PgConnection;
use uuid::Uuid;

use super::chains::Row;
use super::workspaces::Webhook;
use super::{bind_columns, indexable};
use crate::error::Result;

/// With each event's envelope, a request stays under the 1 MB that every version of Splunk takes.
const BATCH_BYTES: usize = 256 << 10;
/// Past this, a key's sessions count as one, or an agent could page once for each id that it invents.
const SESSIONS_PER_REFUSAL: usize = 10;

#[derive(sqlx::FromRow)]
struct Queued {
    id: Uuid,
    kind: String,
    /// An array literal, since arrays cannot nest unevenly.
    positions: String,
    refusal: Option<String>,
    session_id: Option<String>,
    repeats: i64,
    is_new: bool,
}

impl Queued {
    fn of(records: &[&Row], refusal: Option<String>) -> Self {
        let positions: Vec<_> = records
            .iter()
            .map(|record| record.position.to_string())
            .collect();
        let is_uniform = records.iter().all(|record| record.kind == records[0].kind);
        Self {
            id: Uuid::new_v4(),
            kind: if is_uniform {
                records[0].kind.clone()
            } else {
                "*".into()
            },
            positions: format!("{{{}}}", positions.join(",")),
            session_id: refusal.as_ref().and(records[0].session_id.clone()),
            refusal,
            repeats: 0,
            is_new: true,
        }
    }
}

/// What a record has in common with its repeats, if it is a refusal, and how many it stands for.
fn refusal(record: &Row, format: Format) -> Option<(String, i64)> {
    let Event::<CallData> { key_name, data, .. } = serde_json::from_slice(&record.bytes).ok()?;
    // A program wants to hear of each kill. A person does not.
    let is_auto_kill = data.source == Some(KillSource::Auto) && format != Format::Json;
    let code = data
        .code
        .as_deref()
        .or(data.observed.then_some("observed"))
        .or(is_auto_kill.then_some("auto_kill"))?;
    let subject = format!("{code} {}", key_name.unwrap_or_default());
    Some((
        indexable(&subject).into(),
        data.count.unwrap_or(1).min(u32::MAX.into()) as i64,
    ))
}

/// Returns whether anything was queued. The chain's lock keeps two transactions from both queueing one refusal.
pub(super) async fn queue(
    sql: &mut PgConnection,
    webhook: &Webhook,
    chain: &ChainId,
    appended: &[Row],
) -> Result<bool> {
    // A session that runs away again after its revival is news.
    for revival in appended
        .iter()
        .filter(|record| record.kind == kind::AGENT_SESSION_REVIVED)
    {
        let forget = sqlx::query(
            "UPDATE webhook_deliveries SET refusal = NULL WHERE workspace_id = $1 AND webhook_id = $2
                 AND refusal IS NOT NULL AND created_at > now() - interval '1 hour' AND session_id = $3",
        );
        forget
            .bind(&webhook.workspace_id)
            .bind(&webhook.id)
            .bind(&revival.session_id)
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

fn batches(records: &[&Row]) -> Vec<Queued> {
    let (mut batches, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (end, record) in records.iter().enumerate() {
        if end > start && bytes + record.bytes.len() > BATCH_BYTES {
            batches.push(Queued::of(&records[start..end], None));
            (start, bytes) = (end, 0);
        }
        bytes += record.bytes.len();
    }
    batches.push(Queued::of(&records[start..], None));
    batches
}

/// New deliveries, and those of the last hour whose `repeats` must rise.
async fn without_repeats(
    sql: &mut PgConnection,
    webhook: &Webhook,
    records: &[&Row],
) -> Result<Vec<Queued>> {
    let records: Vec<_> = records
        .iter()
        .map(|record| (record, refusal(record, webhook.format)))
        .collect();
    let mut queued: Vec<Queued> = Vec::new();
    if records.iter().any(|(_, refusal)| refusal.is_some()) {
        let recent = sqlx::query_as(
            "SELECT id, type AS kind, positions::text, refusal, session_id, 0::bigint AS repeats, false AS is_new
             FROM webhook_deliveries WHERE workspace_id = $1 AND webhook_id = $2
                 AND refusal IS NOT NULL AND created_at > now() - interval '1 hour' AND status <> 'failed'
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
        let is_repeat_of = |it: &&mut Queued| {
            it.refusal.as_ref() == Some(&refusal)
                && [&it.kind, kind::REFUSALS_COUNTED].contains(&&*record.kind)
        };
        let mut alike: Vec<_> = queued.iter_mut().filter(is_repeat_of).collect();
        let same_session = alike
            .iter()
            .position(|it| it.session_id == record.session_id);
        match alike.get_mut(same_session.unwrap_or(SESSIONS_PER_REFUSAL - 1)) {
            Some(earlier) => earlier.repeats += count,
            None => queued.push(Queued::of(&[record], Some(refusal))),
        }
    }
    queued.retain(|it| it.is_new || it.repeats > 0);
    Ok(queued)
}
