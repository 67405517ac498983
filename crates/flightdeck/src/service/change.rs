//! The frame around every change: its precondition, its commit, and the wait for the gateways.

use std::slice;
use std::time::Duration;

use arrestor_rules::abilities::PAUSES;
use arrestor_rules::fleet::WorkspaceSpec;
use arrestor_rules::roles::Need;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::{Service, remarks};
use crate::error::{Error, Result};
use crate::store::edit::{Edit, Part, Report};
use crate::store::gateways::Confirmation;
use crate::store::{Store, Versions};

/// How long a change waits for gateways that have not confirmed it.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(6);
/// How long a change waits for silent gateways. After an outage of Flightdeck every gateway is
/// silent, and each one retries within this time.
const SILENT_GATEWAY_TIMEOUT: Duration = Duration::from_secs(2);

/// How a change to the configuration is to be made.
pub struct Options {
    /// Whether to wait until the gateways have confirmed it.
    pub wait: Option<bool>,
    pub reason: Option<String>,
    /// The tags of which the changed part must still have one, as an `If-Match` header lists them.
    pub if_match: Option<String>,
}

impl Options {
    pub(super) fn checked_reason(&self) -> Result<Option<String>> {
        Ok(remarks::reason(self.reason.as_deref())?.map(Into::into))
    }
}

/// The answer to a change, with the gateways that have it if the caller waited for them.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Changed{T}")]
pub struct Changed<T> {
    #[serde(flatten)]
    pub result: T,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    #[serde(flatten)]
    confirmation: Option<Confirmation>,
}

impl<T> Changed<T> {
    pub(super) fn unconfirmed(result: T) -> Self {
        Self {
            result,
            notes: Vec::new(),
            confirmation: None,
        }
    }
}

/// Whether a save may replace something of the same id.
#[derive(Clone, Copy)]
pub enum Saving {
    OnlyIfNew,
    InAnyCase,
}

/// What a gateway must have for a change to be in force on it.
#[derive(Clone, Copy)]
pub(super) enum Awaited {
    Everything,
    /// The revocation list. A kill is in force even on a gateway that is stuck on an older
    /// configuration.
    List,
    /// The list, and also the configuration on a gateway that learns of pauses from that.
    Pause,
}

/// A change to the configuration that has passed its precondition, and is not committed yet.
pub(super) struct Save<'a> {
    service: &'a Service,
    pub edit: Edit<'a>,
    waits: bool,
    /// Whether the part was there when the change began.
    existed: bool,
}

impl Service {
    /// Applies a part of a fleet file to a workspace that exists, and returns what `read_back`
    /// then reads.
    pub(super) async fn save<T>(
        &self,
        spec: &WorkspaceSpec,
        part: Part<'_>,
        saving: Saving,
        options: &Options,
        read_back: impl Future<Output = Result<T>>,
    ) -> Result<Changed<T>> {
        self.check_specs(slice::from_ref(spec))?;
        let mut save = self.begin(&spec.id, part, options).await?;
        if save.existed && matches!(saving, Saving::OnlyIfNew) {
            return Err(already_has(&spec.id, part));
        }
        save.edit.apply(spec, false).await?;
        save.commit(read_back).await
    }

    /// Begins a change of one part of a workspace, which must exist.
    pub(super) async fn begin(
        &self,
        workspace_id: &str,
        part: Part<'_>,
        options: &Options,
    ) -> Result<Save<'_>> {
        self.authorize(Need::Configure, workspace_id)?;
        let edit = self
            .store()
            .edit_workspace(&self.actor, workspace_id)
            .await?;
        self.begin_with(edit, workspace_id, part, options).await
    }

    /// As `begin`, with an edit that the caller has opened.
    pub(super) async fn begin_with<'a>(
        &'a self,
        mut edit: Edit<'a>,
        workspace_id: &str,
        part: Part<'_>,
        options: &Options,
    ) -> Result<Save<'a>> {
        edit.reason = options.checked_reason()?;
        let tags = edit.tags(workspace_id, part).await?;
        if let Some(if_match) = &options.if_match
            && !tags.iter().any(|tag| tag.is_in(if_match))
        {
            return Err(Error::Stale(format!(
                "someone has changed {part} since you read it, so nothing was saved"
            )));
        }

        // Gateways know nothing of webhooks.
        let waits_by_default = !matches!(part, Part::Webhook(_));
        Ok(Save {
            service: self,
            edit,
            waits: options.wait.unwrap_or(waits_by_default),
            existed: !tags.is_empty(),
        })
    }

    /// Returns `result`, after waiting for the gateways if `waits` says so.
    pub(super) async fn confirm<T>(
        &self,
        result: T,
        change: Versions,
        awaited: Awaited,
        waits: bool,
    ) -> Result<Changed<T>> {
        let mut changed = Changed::unconfirmed(result);
        if waits {
            changed.confirmation = Some(wait_for_gateways(self.store(), change, awaited).await?);
        }
        Ok(changed)
    }

    /// Returns whether the action with this id was carried out. If it was not, it never will be.
    pub async fn settle_action(&self, id: Uuid) -> Result<bool> {
        self.store().settle_action(id).await
    }
}

pub(super) fn already_has(workspace_id: &str, part: Part) -> Error {
    Error::Conflict(format!("workspace `{workspace_id}` already has {part}"))
}

impl Save<'_> {
    /// Commits, and returns what `read_back` reads after the commit.
    pub async fn commit<T>(
        mut self,
        read_back: impl Future<Output = Result<T>>,
    ) -> Result<Changed<T>> {
        self.edit.note_gaps().await?;
        let (report, versions) = self.edit.commit().await?;
        let result = read_back.await?;
        let mut changed = self
            .service
            .confirm(result, versions, Awaited::Everything, self.waits)
            .await?;
        changed.notes = report.notes;
        Ok(changed)
    }

    /// Commits, and returns what has changed.
    pub async fn commit_with_report(self) -> Result<Changed<Report>> {
        let (report, versions) = self.edit.commit().await?;
        self.service
            .confirm(report, versions, Awaited::Everything, self.waits)
            .await
    }
}

/// Polls until every gateway has confirmed the change, or the time is up.
async fn wait_for_gateways(
    store: &Store,
    mut change: Versions,
    awaited: Awaited,
) -> Result<Confirmation> {
    let mut ability_needing_only_list = None;
    match awaited {
        Awaited::Everything => {}
        Awaited::List => change.configuration = 0,
        Awaited::Pause => ability_needing_only_list = Some(PAUSES),
    }

    let started = Instant::now();
    loop {
        let confirmation = store
            .confirmation(change, ability_needing_only_list)
            .await?;
        let waited = started.elapsed();
        let expects_more = (!confirmation.unconfirmed.is_empty() && waited < CONFIRMATION_TIMEOUT)
            || (!confirmation.silent.is_empty() && waited < SILENT_GATEWAY_TIMEOUT);
        if !expects_more {
            return Ok(confirmation);
        }

        let pause = (waited / 4).clamp(Duration::from_millis(5), Duration::from_millis(100));
        sleep(pause).await;
    }
}
