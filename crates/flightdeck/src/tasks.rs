//! Background work. Each task re-reads its source on a timer, so any replica can do it and none must.

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::trouble::Trouble;
use tokio::time::{sleep, timeout};

use crate::Shared;
use crate::error::Result;

/// Wakes the gateways' polls. This replica's changes nudge it, and the timer finds those of the others.
pub async fn announce_changes(shared: Arc<Shared>) {
    let mut announced = None;
    loop {
        let versions = shared.store.versions().await;
        shared.database_up.set(versions.is_ok().into());
        if let Ok(versions) = versions
            && announced.replace(versions) != Some(versions)
        {
            shared.news.send_replace(());
        }
        timeout(Duration::from_millis(50), shared.store.changed.notified()).await.ok();
    }
}

pub async fn expire_approvals(shared: Arc<Shared>) {
    repeat("expire approvals", Duration::from_secs(1), || shared.store.expire_approvals()).await;
}

pub async fn close_abandoned_calls(shared: Arc<Shared>) {
    repeat("close abandoned calls", Duration::from_mins(1), || shared.store.close_calls_of_silent_gateways())
        .await;
}

pub async fn queue_checkpoints(shared: Arc<Shared>) {
    repeat("queue checkpoints", Duration::from_secs(2), || {
        shared.store.queue_checkpoints(&shared.signing_keys)
    })
    .await;
}

pub async fn forget_old_rows(shared: Arc<Shared>) {
    let store = &shared.store;
    let forget = || async { store.forget_old_deliveries().await.and(store.forget_old_activity().await) };
    repeat("forget old deliveries and activity", Duration::from_mins(1), forget).await;
}

async fn repeat<F: Future<Output = Result<()>>>(job: &str, pause: Duration, run: impl Fn() -> F) {
    let mut trouble = Trouble::default();
    loop {
        trouble.note(job, run().await);
        sleep(pause).await;
    }
}
