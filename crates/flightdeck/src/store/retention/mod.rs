//! Deletes what has expired, in steps that are small enough to delay nothing.
//!
//! It never lowers a budget's total, lifts a stop or ends an open approval. The audit chains are cut
//! by the ledger itself.

mod bookkeeping;
mod calls;
mod sessions;

use std::collections::HashMap;
use std::time::Duration;

use arrestor_net::trouble::Trouble;
use arrestor_rules::Time;
use arrestor_rules::budget::Meter;
use arrestor_rules::settings::{Overrides, Retention};
pub use bookkeeping::Bookkeeper;
use sqlx::Postgres;
use sqlx::postgres::PgArguments;
use sqlx::types::Json;
use tokio::time::Instant;

use super::Store;
use super::settings::settings_under;
use crate::error::{Error, Result};

const ROWS_PER_STEP: i64 = 2000;
/// A workspace is looked at ten times within its shortest retention, but within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);

type Statement<'a> = sqlx::query::Query<'a, Postgres, PgArguments>;

/// One replica's round of the workspaces.
#[derive(Default)]
pub struct Sweeper(HashMap<String, Sweep>);

/// Where the sweep of one workspace stands.
#[derive(Default)]
struct Sweep {
    /// When it last had nothing more to delete.
    finished_at: Option<Instant>,
    trouble: Trouble,
}

/// A workspace that has left records, even if it has been deleted since.
#[derive(sqlx::FromRow)]
struct Workspace {
    id: String,
    settings: Json<Overrides>,
    now: Time,
    /// Whether content was erased in it lately, some of which may have been in use.
    has_new_erasure: bool,
}

impl Workspace {
    /// A setting that this release cannot read deletes nothing.
    fn retention(&self) -> Result<Retention> {
        let settings = settings_under("retention.", &self.settings);
        let unreadable = || Error::Internal("this release cannot read its retention".into());
        Ok(settings.ok_or_else(unreadable)?.retention)
    }

    fn caps_sessions(&self) -> bool {
        let meters = [Meter::SessionCalls, Meter::SessionUsd];
        meters
            .iter()
            .any(|meter| self.settings.contains_key(meter.setting()))
    }

    fn pause(&self) -> Duration {
        if self.has_new_erasure {
            return SHORTEST_PAUSE;
        }
        let shortest = self.retention().unwrap_or_default().shortest();
        (shortest / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }
}

impl Sweeper {
    /// Takes a step in each workspace that is due, and returns whether any has more to delete.
    pub async fn run_once(&mut self, store: &Store) -> Result<bool> {
        let query = sqlx::query_as(
            "SELECT workspace_id AS id, coalesce(settings, '{}') AS settings, now(),
                 workspace_id IN (SELECT workspace_id FROM erasures
                     WHERE erased_at > now() - interval '10 minutes') AS has_new_erasure
             FROM audit_chains LEFT JOIN workspaces ON id = workspace_id WHERE chain = 'main'",
        );
        let workspaces: Vec<Workspace> = query.fetch_all(&store.database.urgent).await?;

        let mut has_more = false;
        for workspace in workspaces {
            let sweep = self.0.entry(workspace.id.clone()).or_default();
            if sweep
                .finished_at
                .is_some_and(|at| at.elapsed() < workspace.pause())
            {
                continue;
            }
            let job = format!("apply the retention of workspace `{}`", workspace.id);
            if sweep.trouble.note(&job, store.sweep(&workspace).await) == Some(true) {
                sweep.finished_at = None;
                has_more = true;
            } else {
                sweep.finished_at = Some(Instant::now());
            }
        }
        Ok(has_more)
    }
}

impl Store {
    /// Takes one step of each kind, even if another fails. It returns whether more may be left.
    async fn sweep(&self, workspace: &Workspace) -> Result<bool> {
        let Workspace { id, now, .. } = workspace;
        let now = *now;
        let retention = workspace.retention()?;

        let content_before = now - retention.of_captured_content();
        let arguments_before = retention.content.map(|period| now - period);
        let mut steps = vec![
            self.delete_content(id, content_before).await,
            self.erase_old_arguments(id, arguments_before).await,
        ];
        if let Some(period) = retention.calls {
            steps.push(self.delete_calls(id, now - period).await);
            steps.push(self.delete_approvals(id, now - period).await);
        }
        // The first release would export a cut chain as a broken one, and takes no projection lock.
        let waits_for_upgrade = retention.calls.or(retention.audit).is_some();
        if waits_for_upgrade && self.keeps_first_format().await? {
            return any_has_more(steps);
        }
        if let Some(period) = retention.calls {
            let keeps_totals = workspace.caps_sessions();
            steps.push(self.delete_sessions(id, now - period, keeps_totals).await);
        }
        if let Some(period) = retention.audit {
            steps.push(self.cut_chains(id, period, now).await);
        }
        steps.push(self.delete_cut_records(id).await);
        any_has_more(steps)
    }

    /// Runs a statement whose last parameter is the most rows that it may take, and returns whether
    /// it has taken that many.
    pub(super) async fn take_step(&self, statement: Statement<'_>) -> Result<bool> {
        let mut change = self.begin_routine().await?;
        let statement = statement.persistent(false).bind(ROWS_PER_STEP);
        let done = statement.execute(&mut *change.sql).await?;
        // A step records nothing, and is no action that would need a receipt.
        change.sql.commit().await?;
        Ok(done.rows_affected() >= ROWS_PER_STEP as u64)
    }
}

/// Whether any of these steps has left more to do. If none has, the first failure is returned.
pub fn any_has_more(steps: Vec<Result<bool>>) -> Result<bool> {
    if steps.iter().any(|step| matches!(step, Ok(true))) {
        return Ok(true);
    }
    steps.into_iter().find(Result::is_err).unwrap_or(Ok(false))
}
