//! Background tasks. Each one re-reads its source on a timer, so any replica can do the work and
//! no particular replica has to.

pub mod storage;

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::trouble::Trouble;
use tokio::time::{Instant, sleep, timeout};

use crate::Shared;
use crate::error::{Error, Result};

/// How long the database may take to report its versions. A slower one counts as down, as far as a
/// kill is concerned.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a job may run. A slower one is waiting for a vanished server, and starts again.
pub const JOB_TIMEOUT: Duration = Duration::from_mins(1);
/// The time within which live gateways easily poll and ship again after an outage.
const TIME_TO_RETURN: Duration = Duration::from_secs(20);

/// Wakes the gateways' polls when something has changed. This replica's own changes nudge the task,
/// and a timer finds those of the other replicas.
pub async fn announce_changes(shared: Arc<Shared>) {
    let mut announced = None;
    let mut trouble = Trouble::default();
    loop {
        let result = with_timeout(HEALTH_TIMEOUT, shared.store.versions()).await;
        let versions = trouble.note("use the database", result);

        let is_up = versions.is_some();
        shared.database_up.set(is_up.into());
        shared.database_up_since.send_modify(|since| {
            if !is_up {
                *since = None;
            } else if since.is_none() {
                *since = Some(Instant::now());
            }
        });

        if is_up && versions != announced {
            announced = versions;
            shared.changes.send_replace(());
        }
        timeout(Duration::from_millis(50), shared.store.changed.notified())
            .await
            .ok();
    }
}

pub async fn expire_approvals(shared: Arc<Shared>) {
    repeat("expire approvals", Duration::from_secs(1), || {
        shared.store.expire_approvals()
    })
    .await;
}

/// Closes the open calls of gateways and clients that have gone silent. Either counts as silent only
/// once this replica has been able to hear it for a while.
pub async fn close_abandoned_calls(shared: Arc<Shared>) {
    let mut trouble = Trouble::default();
    loop {
        // The time is measured afresh in each round, because a process that was frozen has not been
        // listening either.
        let up_since = *shared.database_up_since.borrow();
        let started = Instant::now();
        sleep(TIME_TO_RETURN).await;

        let was_frozen = started.elapsed() > 2 * TIME_TO_RETURN;
        let stayed_up = up_since.is_some() && up_since == *shared.database_up_since.borrow();
        if stayed_up && !was_frozen {
            let close = async {
                shared.store.close_calls_of_ended_runs().await?;
                shared.store.close_calls_of_silent_gateways().await?;
                shared.store.close_unreported_local_calls().await
            };
            let closed = with_timeout(JOB_TIMEOUT, close).await;
            trouble.note("close abandoned calls", closed);
        }
    }
}

pub async fn queue_checkpoints(shared: Arc<Shared>) {
    repeat("queue checkpoints", Duration::from_secs(2), || {
        shared.store.queue_checkpoints(&shared.signing_keys)
    })
    .await;
}

/// Runs a job forever, with a pause after each run, and logs its failures.
async fn repeat<F: Future<Output = Result<()>>>(job: &str, pause: Duration, run: impl Fn() -> F) {
    let mut trouble = Trouble::default();
    loop {
        let result = with_timeout(JOB_TIMEOUT, run()).await;
        trouble.note(job, result);
        sleep(pause).await;
    }
}

/// Runs `work`, and reports the database as unavailable if that takes longer than `limit`.
pub async fn with_timeout<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, work)
        .await
        .map_err(|_| Error::Unavailable(format!("no answer within {limit:?}")))?
}
