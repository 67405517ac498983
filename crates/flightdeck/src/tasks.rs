//! Background work. Each task re-reads its source on a timer, so any replica can do it and none must.

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::trouble::Trouble;
use tokio::time::{Instant, sleep, timeout};

use crate::Shared;
use crate::error::{Error, Result};

/// A database that takes longer to tell its versions is not up, as far as a kill is concerned.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);
/// A job that takes longer is waiting for a server that has vanished, and starts again.
pub const JOB_TIMEOUT: Duration = Duration::from_mins(1);
/// After an outage, the gateways that are alive poll and ship again well within this time.
const TIME_TO_RETURN: Duration = Duration::from_secs(20);

/// Wakes the gateways' polls. This replica's changes nudge it, and the timer finds those of the others.
pub async fn announce_changes(shared: Arc<Shared>) {
    let mut announced = None;
    let mut trouble = Trouble::default();
    loop {
        let versions = trouble.note(
            "use the database",
            within(HEALTH_TIMEOUT, shared.store.versions()).await,
        );
        shared.database_up.set(versions.is_some().into());
        shared
            .database_up_since
            .send_modify(|since| match versions {
                Some(_) => _ = since.get_or_insert_with(Instant::now),
                None => *since = None,
            });
        if versions.is_some() && versions != announced {
            announced = versions;
            shared.news.send_replace(());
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

/// A gateway counts as silent only once this replica could have heard it for a while.
pub async fn close_abandoned_calls(shared: Arc<Shared>) {
    let mut trouble = Trouble::default();
    loop {
        // Counted afresh each time, because a process that was frozen has not been listening either.
        let up_since = *shared.database_up_since.borrow();
        let started = Instant::now();
        sleep(TIME_TO_RETURN).await;
        let was_frozen = started.elapsed() > 2 * TIME_TO_RETURN;
        let stayed_up = up_since.is_some() && up_since == *shared.database_up_since.borrow();
        if stayed_up && !was_frozen {
            let closed = within(JOB_TIMEOUT, shared.store.close_calls_of_silent_gateways()).await;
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

pub async fn forget_old_rows(shared: Arc<Shared>) {
    let store = &shared.store;
    let forget = || async {
        store
            .forget_old_deliveries()
            .await
            .and(store.forget_old_activity().await)
    };
    repeat(
        "forget old deliveries and activity",
        Duration::from_mins(1),
        forget,
    )
    .await;
}

async fn repeat<F: Future<Output = Result<()>>>(job: &str, pause: Duration, run: impl Fn() -> F) {
    let mut trouble = Trouble::default();
    loop {
        trouble.note(job, within(JOB_TIMEOUT, run()).await);
        sleep(pause).await;
    }
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, work)
        .await
        .map_err(|_| Error::Unavailable(format!("no answer within {limit:?}")))?
}
