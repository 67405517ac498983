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
use super::ledger::cuts::Expiry;
use super::settings::{retention_in, settings_under};
use crate::error::{Error, Result};

const ROWS_PER_STEP: i64 = 2000;
/// A workspace is looked at ten times within its shortest retention, but within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
/// An approval may wait for a week, and its grant for another.
const APPROVALS_LOOK_BACK: Duration = Duration::from_hours(15 * 24);

type Statement<'a> = sqlx::query::Query<'a, Postgres, PgArguments>;

/// One replica's round of the workspaces.
#[derive(Default)]
pub struct Sweeper {
    workspaces: Vec<Workspace>,
    /// What `workspaces` was read for.
    read_for: Option<Occasion>,
    sweeps: HashMap<String, Sweep>,
}

/// All that makes the list of workspaces worth reading again.
#[derive(PartialEq, sqlx::FromRow)]
struct Occasion {
    configuration_version: i64,
    last_erased_at: Option<Time>,
    minute: Time,
}

/// Where the sweep of one workspace stands.
#[derive(Default)]
struct Sweep {
    /// When it last had nothing more to delete.
    finished_at: Option<Instant>,
    /// The retention under which it last had nothing more to delete.
    caught_up_with: Option<Retention>,
    trouble: Trouble,
}

/// A workspace in which something may expire, even if it has been deleted.
#[derive(sqlx::FromRow)]
struct Workspace {
    id: String,
    settings: Json<Overrides>,
    /// Whether content was erased in it lately, some of which may have been in use.
    has_new_erasure: bool,
    /// If a deleted workspace had its id: when this one started, and the other's settings.
    started_at: Option<Time>,
    deleted_settings: Option<Json<Overrides>>,
}

impl Workspace {
    /// A setting that this release cannot read deletes nothing.
    fn retention(&self) -> Result<Retention> {
        let settings = settings_under("retention.", &self.settings);
        let unreadable = || Error::Internal("this release cannot read its retention".into());
        Ok(settings.ok_or_else(unreadable)?.retention)
    }

    /// What a deleted workspace with the same id has left expires as it would have.
    fn retention_of_predecessor(&self) -> Retention {
        let settings = self.deleted_settings.as_ref();
        settings.map(|it| retention_in(it)).unwrap_or_default()
    }

    /// A chain is cut from its start, so no record expires before a predecessor's have.
    fn expiry_of_audit(&self, own: Option<Duration>, now: Time) -> Option<Expiry> {
        let after = |retention| Expiry::after(retention, now);
        let Some(started_at) = self.started_at else {
            return own.map(after);
        };
        let inherited = after(self.retention_of_predecessor().audit?);
        if inherited.older_than < started_at {
            return Some(inherited);
        }
        match own.map(after) {
            Some(own) if own.older_than - own.slack > started_at => Some(own),
            _ => Some(Expiry {
                older_than: started_at,
                slack: Duration::ZERO,
                ..inherited
            }),
        }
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
        self.read_workspaces(store).await?;
        let mut has_more = false;
        for workspace in &self.workspaces {
            let sweep = self.sweeps.entry(workspace.id.clone()).or_default();
            if sweep
                .finished_at
                .is_some_and(|at| at.elapsed() < workspace.pause())
            {
                continue;
            }
            let job = format!("apply the retention of workspace `{}`", workspace.id);
            let retention = workspace.retention().ok();
            let has_caught_up = sweep.caught_up_with == retention;
            let swept = sweep
                .trouble
                .note(&job, store.sweep(workspace, has_caught_up).await);
            if swept == Some(false) {
                sweep.caught_up_with = retention;
            }
            if swept == Some(true) {
                sweep.finished_at = None;
                has_more = true;
            } else {
                sweep.finished_at = Some(Instant::now());
            }
        }
        Ok(has_more)
    }

    async fn read_workspaces(&mut self, store: &Store) -> Result<()> {
        let query = sqlx::query_as(
            "SELECT configuration_version, (SELECT max(erased_at) FROM erasures) AS last_erased_at,
                 date_trunc('minute', now()) AS minute
             FROM deployment",
        );
        let occasion = Some(query.fetch_one(&store.database.urgent).await?);
        if occasion == self.read_for {
            return Ok(());
        }

        let query = sqlx::query_as(
            "SELECT id, settings, id IN (SELECT workspace_id FROM erasures
                 WHERE erased_at > now() - interval '10 minutes') AS has_new_erasure,
                 (SELECT started_at FROM workspace_starts WHERE workspace_id = id), deleted_settings
             FROM (SELECT workspace_id AS id, coalesce(own.settings, deleted.settings, '{}') AS settings,
                       deleted.settings AS deleted_settings
                   FROM audit_chains LEFT JOIN workspaces own ON own.id = workspace_id
                       LEFT JOIN deleted_workspaces deleted ON deleted.id = workspace_id
                   WHERE chain = 'main') known
             WHERE settings ?| '{capture.content, retention.content, retention.calls, retention.audit}'
                 OR deleted_settings <> '{}'
                 OR EXISTS (SELECT FROM captured_content WHERE workspace_id = id OFFSET 0)
                 OR id IN (SELECT workspace_id FROM erasures UNION SELECT workspace_id FROM ledger_cuts)",
        );
        self.workspaces = query.fetch_all(&store.database.urgent).await?;
        self.read_for = occasion;
        // A changed setting takes effect at once.
        for sweep in self.sweeps.values_mut() {
            sweep.finished_at = None;
        }
        Ok(())
    }
}

impl Store {
    /// Takes one step of each kind, even if another fails. It returns whether more may be left.
    async fn sweep(&self, workspace: &Workspace, has_caught_up: bool) -> Result<bool> {
        let id = &workspace.id;
        let now: Time = sqlx::query_scalar("SELECT now()")
            .fetch_one(&self.database.urgent)
            .await?;
        let retention = workspace.retention()?;

        // Approvals have no index by workspace. Once the oldest are done, only those are looked at
        // that may have ended or expired since.
        let approvals_from = |period: Option<Duration>| {
            let done_until =
                has_caught_up.then(|| now - period.unwrap_or_default() - APPROVALS_LOOK_BACK);
            done_until.max(workspace.started_at)
        };
        let content_before = now - retention.of_captured_content();
        let arguments_before = retention.content.map(|period| now - period);
        let mut steps = vec![
            self.delete_content(id, content_before).await,
            self.erase_old_arguments(id, approvals_from(retention.content), arguments_before)
                .await,
        ];
        if let Some(period) = retention.calls {
            steps.push(self.delete_calls(id, now - period).await);
            steps.push(
                self.delete_approvals(id, approvals_from(Some(period)), now - period)
                    .await,
            );
        }
        if let Some(started_at) = workspace.started_at {
            let inherited = workspace.retention_of_predecessor();
            if let Some(period) = inherited.content {
                steps.push(
                    self.expire_arguments(id, started_at.min(now - period))
                        .await,
                );
            }
            if let Some(period) = inherited.calls {
                steps.push(
                    self.delete_approvals(id, None, started_at.min(now - period))
                        .await,
                );
            }
        }
        let audit_expiry = workspace.expiry_of_audit(retention.audit, now);
        // The first release would export a cut chain as a broken one, and takes no projection lock.
        let waits_for_upgrade = retention.calls.is_some() || audit_expiry.is_some();
        if waits_for_upgrade && self.keeps_first_format().await? {
            return any_has_more(steps);
        }
        if let Some(period) = retention.calls {
            let keeps_totals = workspace.caps_sessions();
            steps.push(self.delete_sessions(id, now - period, keeps_totals).await);
            if !keeps_totals {
                steps.push(self.relist_sessions(id).await);
            }
        }
        if let Some(expiry) = audit_expiry {
            steps.push(self.cut_chains(id, expiry).await);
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
