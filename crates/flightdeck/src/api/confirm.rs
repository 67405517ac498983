//! Waits for gateways to confirm a change.

use std::time::Duration;

use arrestor_rules::abilities::PAUSES;
use axum::Json;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::input::Params;
use crate::error::Result;
use crate::store::edit::Edit;
use crate::store::gateways::Confirmation;
use crate::store::{Store, Versions};

/// How long a change waits for gateways that have not confirmed it.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(6);
/// How long a change waits for silent gateways. After an outage of Flightdeck every gateway is
/// silent, and each one retries within this time.
const SILENT_GATEWAY_TIMEOUT: Duration = Duration::from_secs(2);

/// The answer to a change, with the gateways that have it if the caller waited for them.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Changed{T}")]
pub struct Changed<T> {
    #[serde(flatten)]
    result: T,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
    #[serde(flatten)]
    confirmation: Option<Confirmation>,
}

impl<T> Changed<T> {
    pub fn unconfirmed(result: T) -> Self {
        Self {
            result,
            notes: Vec::new(),
            confirmation: None,
        }
    }

    pub fn add_note(&mut self, note: String) {
        self.notes.push(note);
    }
}

/// Whether the caller wants to wait until the gateways have confirmed its change.
pub struct Wait(bool);

impl Wait {
    /// Takes `wait`, the last parameter of a route that changes something, and refuses any others.
    pub fn read(mut params: Params, by_default: bool) -> Result<Self> {
        let wait = params.switch("wait")?.unwrap_or(by_default);
        params.finish()?;
        Ok(Self(wait))
    }

    /// Responds to a change of the revocation list, and waits only for that list. A kill is in
    /// force even on a gateway that is stuck on an older configuration.
    pub async fn respond_to_list_change<T>(
        self,
        store: &Store,
        change: Versions,
        result: T,
    ) -> Result<Json<Changed<T>>> {
        let list_only = Versions {
            configuration: 0,
            ..change
        };
        self.respond(store, list_only, result).await
    }

    /// Responds to a pause or a resumption. A gateway that knows no pauses learns of those from
    /// its configuration, so it must have that too.
    pub async fn respond_to_pause<T>(
        self,
        store: &Store,
        change: Versions,
        result: T,
    ) -> Result<Json<Changed<T>>> {
        self.confirm(store, change, Some(PAUSES), result).await
    }

    /// Commits an edit, and responds with what `result` reads after the commit.
    pub async fn commit<T>(
        self,
        store: &Store,
        mut edit: Edit<'_>,
        result: impl Future<Output = Result<T>>,
    ) -> Result<Json<Changed<T>>> {
        edit.note_gaps().await?;
        let (report, versions) = edit.commit().await?;
        let Json(changed) = self.respond(store, versions, result.await?).await?;
        Ok(Json(Changed {
            notes: report.notes,
            ..changed
        }))
    }

    /// Responds with `result`, after waiting for the gateways if the caller asked for that.
    pub async fn respond<T>(
        self,
        store: &Store,
        change: Versions,
        result: T,
    ) -> Result<Json<Changed<T>>> {
        self.confirm(store, change, None, result).await
    }

    async fn confirm<T>(
        self,
        store: &Store,
        change: Versions,
        ability_needing_only_list: Option<&str>,
        result: T,
    ) -> Result<Json<Changed<T>>> {
        let confirmation = if self.0 {
            Some(wait_for_gateways(store, change, ability_needing_only_list).await?)
        } else {
            None
        };
        Ok(Json(Changed {
            confirmation,
            ..Changed::unconfirmed(result)
        }))
    }
}

/// Polls until every gateway has confirmed the change, or the time is up.
async fn wait_for_gateways(
    store: &Store,
    change: Versions,
    ability_needing_only_list: Option<&str>,
) -> Result<Confirmation> {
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
