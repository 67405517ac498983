//! Reads a workspace's calls back from its audit chains, for a replay.

use std::collections::{BTreeMap, HashMap};

use arrestor_rules::Time;
use arrestor_rules::audit::{CallData, Event, Outcome, kind};
use arrestor_rules::call::{Call, SessionSource};
use arrestor_rules::refusal::Cause;
use arrestor_rules::replay::Recorded;
use uuid::Uuid;

use super::Store;
use crate::error::{Error, Result};

const PAGE_RECORDS: i64 = 5000;
const MAX_CALLS: usize = 500_000;

/// Each session's calls, in order.
pub type Sessions = BTreeMap<String, Vec<Recorded>>;

#[derive(Default)]
struct Reader {
    calls: Vec<(String, Recorded)>,
    /// Where in `calls` each call is, and the call of each approval.
    places: HashMap<Uuid, usize>,
    approvals: HashMap<Uuid, usize>,
}

impl Reader {
    /// Takes the calls that reached the loop rules, each once however often it was retried for its approval.
    fn add(
        &mut self,
        Event {
            kind,
            timestamp,
            session_id,
            data,
            ..
        }: Event<CallData>,
    ) -> Option<()> {
        if kind::RESULT.is(&kind) {
            let answer = data
                .result_digest
                .map(|digest| (data.outcome == Some(Outcome::Error), digest));
            self.calls[*self.places.get(&data.call_id?)?].1.answer = answer;
            return None;
        }
        let (plane, id) = (data.plane?, data.call_id?);
        let was_refused_late = [
            Cause::Loop,
            Cause::Rate,
            Cause::BudgetExceeded,
            Cause::TooManyApprovals,
        ]
        .iter()
        .any(|cause| data.code.as_deref() == Some(cause.code_on(plane)));
        let was_counted = kind::INTENT.is(&kind) || was_refused_late || data.approval_id.is_some();
        if let Some(place) = data.approval_id.and_then(|id| self.approvals.get(&id)) {
            self.places.insert(id, *place);
            return None;
        }
        let session_id = session_id.filter(|_| was_counted && data.continues.is_none())?;
        let began = id
            .get_timestamp()
            .map(|at| at.to_unix())
            .and_then(|(seconds, nanos)| Time::from_timestamp(seconds as i64, nanos));
        let call = Call {
            received_at: began.unwrap_or(timestamp),
            session_source: data.session_source.or(Some(SessionSource::Named)),
            read_only: data.read_only,
            ..Call::new(
                plane,
                data.server_id.as_ref().into(),
                data.tool_name.into(),
                data.arguments_digest?,
            )
        };
        self.places.insert(id, self.calls.len());
        self.approvals
            .extend(data.approval_id.map(|id| (id, self.calls.len())));
        self.calls
            .push((session_id.into(), Recorded { call, answer: None }));
        Some(())
    }
}

impl Store {
    pub async fn recorded_calls(&self, workspace_id: &str, since: Time) -> Result<Sessions> {
        let mut reader = Reader::default();
        for chain in [kind::MAIN, kind::A2A] {
            let query = sqlx::query_scalar(
                "SELECT min(position) FROM audit_records WHERE workspace_id = $1 AND chain = $2 AND occurred_at >= $3",
            );
            let mut next: Option<i64> = query
                .persistent(false)
                .bind(workspace_id)
                .bind(chain)
                .bind(since)
                .fetch_one(&self.database.exports)
                .await?;
            while let Some(first) = next {
                let query = sqlx::query_scalar(
                    "SELECT event FROM audit_records WHERE workspace_id = $1 AND chain = $2 AND position >= $3 AND position < $3 + $4 ORDER BY position",
                );
                let page: Vec<Vec<u8>> = query
                    .persistent(false)
                    .bind(workspace_id)
                    .bind(chain)
                    .bind(first)
                    .bind(PAGE_RECORDS)
                    .fetch_all(&self.database.exports)
                    .await?;
                for event in page
                    .iter()
                    .filter_map(|bytes| serde_json::from_slice(bytes).ok())
                {
                    reader.add(event);
                }
                if reader.calls.len() > MAX_CALLS {
                    return Err(Error::Invalid(format!(
                        "a replay takes up to {MAX_CALLS} calls; choose a later `since`"
                    )));
                }
                next = (!page.is_empty()).then_some(first + PAGE_RECORDS);
            }
        }
        // Gateways ship in batches, so the chain is not in the order of the calls.
        reader
            .calls
            .sort_by_key(|(_, recorded)| recorded.call.received_at);
        let mut sessions = Sessions::new();
        for (session_id, recorded) in reader.calls {
            sessions.entry(session_id).or_default().push(recorded);
        }
        Ok(sessions)
    }
}
