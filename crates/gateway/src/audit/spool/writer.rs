//! The spool's own thread, and the watch over it.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Spool;

/// A disk that takes this long over one write counts as failed, until it answers.
pub(super) const DISK_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs the writer's thread, for as long as this future lives. It ends only if that thread fails.
pub async fn run_writer(spool: Arc<Spool>) {
    let stop = StopOnDrop(spool.clone());
    tokio::select! {
        _failed = spawn_blocking(move || spool.write_until_stopped()) => {}
        () = stop.0.watch_for_hangs() => {}
    }
}

struct StopOnDrop(Arc<Spool>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop_writer();
    }
}

impl Spool {
    /// The work of the writer's thread.
    pub fn write_until_stopped(&self) {
        loop {
            let mut staging = self.staging.lock();
            while !staging.is_flush_wanted && !staging.is_writer_stopping {
                self.flush_wanted.wait(&mut staging);
            }
            let is_last_flush = staging.is_writer_stopping;
            drop(staging);
            // A failure is logged, and reaches those who wait.
            self.flush().ok();
            if is_last_flush {
                return;
            }
        }
    }

    pub fn stop_writer(&self) {
        self.staging.lock().is_writer_stopping = true;
        self.flush_wanted.notify_one();
    }

    /// Releases the calls that wait for a write which does not return, and stops new ones.
    pub(super) async fn watch_for_hangs(&self) {
        loop {
            let running_flush = self.staging.lock().flushes_begun;
            sleep(DISK_TIMEOUT).await;
            let mut staging = self.staging.lock();
            if staging.flushes_done < running_flush && !staging.is_hanging {
                staging.is_hanging = true;
                staging.failure = Some(format!("the disk has not answered for {DISK_TIMEOUT:?}"));
                drop(staging);
                tracing::error!("a write to the audit spool hangs, so no new call is admitted");
                self.flushed.notify_waiters();
            }
        }
    }
}
