//! Waits for gateways to confirm a change.

use std::time::Duration;

use axum::Json;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::input::Params;
use crate::error::Result;
use crate::store::edit::Edit;
use crate::store::gateways::Confirmation;
use crate::store::{Store, Versions};

const PATIENCE: Duration = Duration::from_secs(6);
/// After an outage of Flightdeck every gateway is silent, and each one retries within this time.
const PATIENCE_WITH_SILENT: Duration = Duration::from_secs(2);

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
}

pub struct Wait(bool);

impl Wait {
    /// Takes the last parameter of a route that changes something.
    pub fn read(mut params: Params, by_default: bool) -> Result<Self> {
        let wait = params.switch("wait")?.unwrap_or(by_default);
        params.finish().map(|()| Self(wait))
    }

    /// A kill is in force even on a gateway that is stuck on an older configuration.
    pub async fn for_list<T>(
        self,
        store: &Store,
        change: Versions,
        result: T,
    ) -> Result<Json<Changed<T>>> {
        self.answer(
            store,
            Versions {
                configuration: 0,
                ..change
            },
            result,
        )
        .await
    }

    /// Commits an edit, and answers with what `result` then reads.
    pub async fn commit<T>(
        self,
        store: &Store,
        mut edit: Edit<'_>,
        result: impl Future<Output = Result<T>>,
    ) -> Result<Json<Changed<T>>> {
        edit.note_gaps().await?;
        let (report, versions) = edit.commit().await?;
        let Json(changed) = self.answer(store, versions, result.await?).await?;
        Ok(Json(Changed {
            notes: report.notes,
            ..changed
        }))
    }

    pub async fn answer<T>(
        self,
        store: &Store,
        change: Versions,
        result: T,
    ) -> Result<Json<Changed<T>>> {
        let confirmation = if self.0 {
            Some(confirmation(store, change).await?)
        } else {
            None
        };
        Ok(Json(Changed {
            confirmation,
            ..Changed::unconfirmed(result)
        }))
    }
}

async fn confirmation(store: &Store, change: Versions) -> Result<Confirmation> {
    let started = Instant::now();
    loop {
        let confirmation = store.confirmation(change).await?;
        let waited = started.elapsed();
        let expects_more = (!confirmation.unconfirmed.is_empty() && waited < PATIENCE)
            || (!confirmation.silent.is_empty() && waited < PATIENCE_WITH_SILENT);
        if !expects_more {
            return Ok(confirmation);
        }
        sleep((waited / 4).clamp(Duration::from_millis(5), Duration::from_millis(100))).await;
    }
}
