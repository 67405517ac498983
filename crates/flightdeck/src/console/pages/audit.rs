//! The audit's events, and the state of its chains.

use arrestor_rules::audit::{Checkpoint, kind};

use super::prelude::*;
use crate::error::Result;
use crate::service::audit::AuditEvent;

#[derive(Template)]
#[template(path = "audit.html")]
struct Audit<'a> {
    request: &'a PageRequest,
    events: List<AuditEvent>,
    /// The head of each chain, or why one cannot be trusted.
    heads: Result<Vec<Checkpoint>>,
    types: &'static [&'static str],
}

pub async fn page(request: PageRequest) -> Page {
    let service = &request.service;
    Ok(render(&Audit {
        request: &request,
        events: service
            .events(request.filter()?, &request.paging(PAGE_SIZE))
            .await?,
        heads: service.checkpoints(request.chosen_id()).await,
        types: kind::ALL,
    }))
}

impl AuditEvent {
    /// Its data as indented JSON.
    fn shown_data(&self) -> String {
        let json = format!("{:#}", self.stored.event.data);
        Vec::from_iter(json.lines().map(str::shown)).join("\n")
    }
}
