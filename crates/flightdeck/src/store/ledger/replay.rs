//! Reads a workspace's calls back from its audit chains, for a replay.

use std::collections::{BTreeMap, HashMap};

use arrestor_rules::Time;
use arrestor_rules::audit::{CallData, Event, Outcome, kind};
use arrestor_rules::call::{Call, Plane, SessionSource};
use arrestor_rules::digest::Digest;
use arrestor_rules::local::{self, LocalTool};
use arrestor_rules::refusal::Cause;
use arrestor_rules::replay::Recorded;
use uuid::Uuid;

use super::ingest::parse;
use super::records::{Period, pages};
use crate::error::{Error, Result};
use crate::store::Store;
use crate::store::listing::Direction;
use crate::store::predecessors::began_at;

const MAX_CALLS: usize = 500_000;

/// Each session's calls, in order.
pub type Sessions = BTreeMap<String, Vec<Recorded>>;

/// Collects calls and their results from audit events.
#[derive(Default)]
struct Reader {
    /// The calls so far, each with its session id.
    calls: Vec<(String, Recorded)>,
    /// The index in `calls` for each call id.
    index_by_call: HashMap<Uuid, usize>,
    /// The index in `calls` of the call that each approval is for, on each plane.
    index_by_approval: HashMap<(Uuid, Plane), usize>,
    /// The answers to local calls whose intents another gateway has shipped later.
    early_answers: HashMap<Uuid, (bool, Digest)>,
    /// The local calls whose MCP calls were of read-only tools.
    read_only_local_calls: Vec<Uuid>,
}

impl Reader {
    /// Takes the calls that reached the loop rules, each once however often it was retried for its
    /// approval. It returns `None` if the event adds no call.
    fn add(&mut self, event: Event<CallData>) -> Option<()> {
        let Event {
            kind,
            timestamp,
            session_id,
            data,
            ..
        } = event;
        if kind::RESULT.is(&kind) {
            let answer = (data.outcome == Some(Outcome::Error), data.result_digest?);
            match self.index_by_call.get(&data.call_id?) {
                Some(index) => self.calls[*index].1.answer = Some(answer),
                None => drop(self.early_answers.insert(data.call_id?, answer)),
            }
            return None;
        }

        let plane = data.plane?;
        let call_id = data.call_id?;
        let late_causes = [
            Cause::Loop,
            Cause::Rate,
            Cause::BudgetExceeded,
            Cause::TooManyApprovals,
        ];
        // A caller's rate has a budget's code, but another status, and refuses before the loop rules.
        let was_refused_late = late_causes.iter().any(|cause| {
            data.code.as_deref() == Some(cause.code_on(plane))
                && data.status == Some(cause.status())
        });
        let was_counted = kind::INTENT.is(&kind) || was_refused_late || data.approval_id.is_some();
        if let Some(approval_id) = data.approval_id
            && let Some(index) = self.index_by_approval.get(&(approval_id, plane))
        {
            self.index_by_call.insert(call_id, *index);
            return None;
        }
        if !was_counted || data.continues.is_some() {
            return None;
        }

        let session_id = session_id?;
        let began = call_id.get_timestamp().and_then(|stamp| {
            let (seconds, nanos) = stamp.to_unix();
            Time::from_timestamp(seconds as i64, nanos)
        });
        let local = (plane == Plane::Local).then(|| {
            let server = std::iter::once(&*data.server_id).filter(|id| *id != local::CLIENT);
            Box::new(LocalTool::named(&data.tool_name, server))
        });
        if data.read_only {
            self.read_only_local_calls.extend(data.local_call_id);
        }
        let call = Call {
            received_at: began.unwrap_or(timestamp),
            session_source: data.session_source.or(Some(SessionSource::Named)),
            read_only: data.read_only,
            compared_digest: data.compared_digest,
            local,
            local_call_id: data.local_call_id,
            prompt: data.prompt,
            sub_agent: data.sub_agent,
            ..Call::new(
                plane,
                data.server_id.as_ref().into(),
                data.tool_name.into(),
                data.arguments_digest?,
            )
        };

        let index = self.calls.len();
        self.index_by_call.insert(call_id, index);
        if let Some(approval_id) = data.approval_id {
            self.index_by_approval.insert((approval_id, plane), index);
        }
        let answer = self.early_answers.remove(&call_id);
        self.calls
            .push((session_id.into(), Recorded { call, answer }));
        Some(())
    }
}

impl Store {
    pub async fn recorded_calls(&self, workspace_id: &str, since: Time) -> Result<Sessions> {
        let mut reader = Reader::default();
        let start = self.workspace_start(workspace_id).await?;
        let period = Period {
            from: Some(since),
            to: None,
        };
        for (id, head) in self
            .heads(&self.database.lookups, Some(workspace_id))
            .await?
        {
            let whole_chain = start.first_position(&id.chain)..=head.position;
            let first = self.first_in_period(&id, &whole_chain, period, Direction::Ascending);
            let Some(first) = first.await? else {
                continue;
            };
            for page in pages(first..=head.position) {
                for record in self.records(&id, &page).await? {
                    // A spool that was shipped late puts older events among the recent ones.
                    if let Some(event) = parse(&record.event)
                        && event.timestamp >= since
                        && start.owns(
                            &id.chain,
                            record.link.position,
                            began_at(event.timestamp, event.data.call_id),
                        )
                    {
                        reader.add(event);
                    }
                }
                if reader.calls.len() > MAX_CALLS {
                    return Err(Error::Invalid(format!(
                        "a replay takes up to {MAX_CALLS} calls; choose a later `since`"
                    )));
                }
            }
        }

        for id in &reader.read_only_local_calls {
            if let Some(index) = reader.index_by_call.get(id) {
                reader.calls[*index].1.call.read_only = true;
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
