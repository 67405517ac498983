//! Audit events, and the signed evidence for them.

use std::time::Duration;

use arrestor_rules::Time;
use arrestor_rules::audit::{Checkpoint, Record, SignedCheckpoint};
use arrestor_rules::roles::Need;
use futures_util::stream::BoxStream;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use super::Service;
use super::summaries::summarise;
use crate::error::{Error, Result};
use crate::parameters::check_period;
use crate::store::ledger::events::{Filter, StoredEvent};
use crate::store::ledger::export::{EXPORT_LEASE, Scope};
use crate::store::ledger::records::pages;
use crate::store::listing::{List, Paging};

/// How long a request waits for its rebuild.
const REBUILD_PATIENCE: Duration = Duration::from_secs(20);

pub struct Evidence {
    pub lines: BoxStream<'static, Result<Vec<u8>>>,
    /// It is set if retention may have removed records of the period that was asked for.
    pub expired_before: Option<Time>,
}

#[derive(Serialize, JsonSchema)]
pub struct Rebuilt {
    /// If it is not, it goes on, and ends with the event `PROJECTIONS_REBUILT`.
    finished: bool,
    /// How many events about calls were read, once it is finished.
    events: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
pub struct AuditEvent {
    #[serde(flatten)]
    pub stored: StoredEvent,
    /// What happened, in a sentence. It is no part of the record, and its wording may change.
    pub summary: String,
}

impl Service {
    /// Lists events, newest first.
    pub async fn events(&self, mut filter: Filter, paging: &Paging) -> Result<List<AuditEvent>> {
        filter.workspace_id = self.scope_of_history(filter.workspace_id).await?;
        let start = self
            .start_of_history(filter.workspace_id.as_deref())
            .await?;
        let mut page = self.store().events(filter, paging).await?;
        let precedes_start = |it: &StoredEvent| it.position < start.first_position(&it.chain);
        if page.items.iter().any(precedes_start) {
            page.next_cursor = None;
        }
        page.items.retain(|it| {
            let is_late_enough = it
                .event
                .shipped_call_time()
                .is_none_or(|time| start.precedes(time));
            is_late_enough && !precedes_start(it)
        });

        let with_summary = |stored: StoredEvent| AuditEvent {
            summary: summarise(&stored.event),
            stored,
        };
        Ok(List {
            items: page.items.into_iter().map(with_summary).collect(),
            next_cursor: page.next_cursor,
        })
    }

    /// Streams every event that matches, newest first.
    pub async fn export_events(
        self,
        filter: Filter,
    ) -> Result<BoxStream<'static, Result<AuditEvent>>> {
        // The first page is read now, so that a bad filter gets an error and not a broken file.
        let mut paging = Paging::first(1000);
        let mut page = self.events(filter.clone(), &paging).await?;
        Ok(Box::pin(async_stream::try_stream! {
            loop {
                for event in page.items {
                    yield event;
                }
                paging.cursor = page.next_cursor;
                if paging.cursor.is_none() {
                    break;
                }
                page = self.events(filter.clone(), &paging).await?;
            }
        }))
    }

    /// Returns the head of each chain. It fails if one was altered.
    pub async fn checkpoints(&self, workspace_id: Option<String>) -> Result<Vec<Checkpoint>> {
        let workspace_id = self.scope(workspace_id).await?;
        let scope = Scope {
            start: self.start_of_history(workspace_id.as_deref()).await?,
            workspace_id,
            ..Scope::default()
        };
        self.store().checkpoints(&scope).await
    }

    /// Derives a workspace's calls, sessions and totals from its audit again.
    pub async fn rebuild_projections(&self, workspace_id: &str) -> Result<Rebuilt> {
        self.authorize(Need::Platform, workspace_id)?;
        self.store().check_known(workspace_id).await?;
        self.store().prepare_rebuild().await?;

        // It is a task of its own, so that it goes on when its request has ended.
        let service = self.clone();
        let id = workspace_id.to_owned();
        let rebuild = tokio::spawn(async move {
            let rebuilt = service
                .store()
                .rebuild_projections(&id, &service.actor.name)
                .await;
            rebuilt.inspect_err(|why| tracing::error!("cannot rebuild workspace `{id}`: {why}"))
        });
        let events = match timeout(REBUILD_PATIENCE, rebuild).await {
            Ok(ended) => Some(ended.map_err(|why| Error::Internal(why.to_string()))??),
            Err(_) => None,
        };
        Ok(Rebuilt {
            finished: events.is_some(),
            events,
        })
    }

    pub fn sign(&self, checkpoint: &Checkpoint) -> SignedCheckpoint {
        self.app.signing_keys.sign(checkpoint).into()
    }

    /// Streams the records of each chain as JSON Lines, followed by the chains' signed checkpoints.
    pub async fn export_evidence(self, mut scope: Scope) -> Result<Evidence> {
        scope.workspace_id = self.scope(scope.workspace_id).await?;
        scope.start = self.start_of_history(scope.workspace_id.as_deref()).await?;
        check_period(scope.from, scope.to)?;
        let mut lease = ExportLease::take(&self, scope.workspace_id.clone()).await?;
        let checkpoints = self.store().checkpoints(&scope).await?;
        let expired_before = self.store().expired_before(&scope).await?;

        // Each page is a query of its own, so a slow reader holds no connection.
        let lines = Box::pin(async_stream::try_stream! {
            for Checkpoint { id, first, position: last, .. } in &checkpoints {
                for page in pages(*first..=*last) {
                    lease.renew_if_due().await?;
                    let records = self.store().records(id, &page).await?;
                    if lease.has_lapsed && records.len() < page.count() {
                        Err(Error::Conflict("records expired while the export stood still".into()))?;
                    }
                    let mut lines = Vec::new();
                    for record in records {
                        let event = String::from_utf8_lossy(&record.event);
                        write_line(&mut lines, &Record::new(id, &record.link, &event));
                    }
                    yield lines;
                }
            }

            let mut lines = Vec::new();
            for checkpoint in &checkpoints {
                write_line(&mut lines, &self.sign(checkpoint));
            }
            yield lines;
        });
        Ok(Evidence {
            lines,
            expired_before,
        })
    }
}

/// Keeps retention from deleting records while an export runs.
struct ExportLease {
    service: Service,
    id: Uuid,
    workspace_id: Option<String>,
    renewed_at: Instant,
    /// Whether the reader has paused for so long that records may have been deleted.
    has_lapsed: bool,
}

impl ExportLease {
    async fn take(service: &Service, workspace_id: Option<String>) -> Result<Self> {
        let id = Uuid::new_v4();
        service
            .store()
            .note_export(id, workspace_id.as_deref())
            .await?;
        Ok(Self {
            service: service.clone(),
            id,
            workspace_id,
            renewed_at: Instant::now(),
            has_lapsed: false,
        })
    }

    async fn renew_if_due(&mut self) -> Result<()> {
        self.has_lapsed |= self.renewed_at.elapsed() > EXPORT_LEASE;
        if self.renewed_at.elapsed() > EXPORT_LEASE / 4 {
            self.renewed_at = Instant::now();
            let store = self.service.store();
            store
                .note_export(self.id, self.workspace_id.as_deref())
                .await?;
        }
        Ok(())
    }
}

impl Drop for ExportLease {
    fn drop(&mut self) {
        let service = self.service.clone();
        let id = self.id;
        // If this fails, the lease lapses by itself.
        tokio::spawn(async move { service.store().end_export(id).await });
    }
}

fn write_line(lines: &mut Vec<u8>, line: &impl Serialize) {
    serde_json::to_writer(&mut *lines, line).expect("lines are structs with text keys");
    lines.push(b'\n');
}
