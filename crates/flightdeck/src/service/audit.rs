//! Audit events, and the signed evidence for them.

use arrestor_rules::audit::{Checkpoint, Record, SignedCheckpoint};
use futures_util::stream::BoxStream;
use schemars::JsonSchema;
use serde::Serialize;

use super::Service;
use super::summaries::summarise;
use crate::error::Result;
use crate::parameters::check_period;
use crate::store::events::{Filter, StoredEvent};
use crate::store::export::Scope;
use crate::store::listing::{List, Paging};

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
        filter.workspace_id = self.scope(filter.workspace_id).await?;
        let page = self.store().events(filter, paging).await?;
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
        let scope = Scope {
            workspace_id: self.scope(workspace_id).await?,
            ..Scope::default()
        };
        self.store().checkpoints(&scope).await
    }

    pub fn sign(&self, checkpoint: &Checkpoint) -> SignedCheckpoint {
        self.app.signing_keys.sign(checkpoint).into()
    }

    /// Streams the records of each chain as JSON Lines, followed by the chains' signed checkpoints.
    pub async fn export_evidence(
        self,
        mut scope: Scope,
    ) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        scope.workspace_id = self.scope(scope.workspace_id).await?;
        check_period(scope.from, scope.to)?;
        let checkpoints = self.store().checkpoints(&scope).await?;

        // Each page is a query of its own, so a slow reader holds no connection.
        Ok(Box::pin(async_stream::try_stream! {
            for Checkpoint { id, first, position: last, .. } in &checkpoints {
                let mut next = *first;
                loop {
                    let page = self.store().records(id, next, *last).await?;
                    let Some(end) = page.last() else {
                        break;
                    };
                    next = end.link().position + 1;

                    let mut lines = Vec::new();
                    for record in &page {
                        let event = String::from_utf8_lossy(&record.event);
                        write_line(&mut lines, &Record::new(id, &record.link(), &event));
                    }
                    yield lines;
                }
            }

            let mut lines = Vec::new();
            for checkpoint in &checkpoints {
                write_line(&mut lines, &self.sign(checkpoint));
            }
            yield lines;
        }))
    }
}

fn write_line(lines: &mut Vec<u8>, line: &impl Serialize) {
    serde_json::to_writer(&mut *lines, line).expect("lines are structs with text keys");
    lines.push(b'\n');
}
