//! A worker: one thread with a runtime of its own, which takes short breaks to write to the disk.
//!
//! A write in a break costs no hand-over to another thread. If a break lasts, a deputy thread runs
//! the worker's tasks meanwhile, so that a slow disk stops only the calls that wait for it.

use std::cell::OnceCell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, Thread};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::Runtime;
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio_util::sync::CancellationToken;

/// The deputy looks this often while the worker is busy. It steps in at its second look at a break.
const DEPUTY_INTERVAL: Duration = Duration::from_millis(10);

thread_local! {
    /// Set on a worker's own thread.
    static OWN_BREAKS: OnceCell<Arc<Breaks>> = const { OnceCell::new() };
}

/// Dropping it stops its threads, without waiting for them.
pub struct Worker {
    runtime: tokio::runtime::Handle,
    breaks: Arc<Breaks>,
    /// Cancelled once its threads have ended, and its tasks are dropped.
    stopped: CancellationToken,
}

#[derive(Default)]
struct Breaks {
    /// Tells the worker that a task waits for a break.
    wanted: Notify,
    /// Lets those tasks go on.
    released: Notify,
    /// Counts each beginning and each end of a break, so it is odd during one.
    count: AtomicU64,
    /// Tells the deputy that the worker is back.
    ended: Notify,
    stopping: CancellationToken,
}

/// Lets the worker take a break, once its other ready tasks have had a turn.
///
/// The break's work may not be done when this returns. Off a worker's thread, this only yields.
pub async fn give_a_break() {
    let Some(breaks) = OWN_BREAKS.with(|breaks| breaks.get().cloned()) else {
        return yield_now().await;
    };
    let released = breaks.released.notified();
    breaks.wanted.notify_one();
    released.await;
}

impl Worker {
    /// `in_break` may block. It runs outside the runtime.
    pub fn start(in_break: impl Fn() + Send + 'static) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .thread_name("gateway-heavy")
            .enable_all()
            .build()?;
        let worker = Self {
            runtime: runtime.handle().clone(),
            breaks: Arc::default(),
            stopped: CancellationToken::new(),
        };
        let shift = Arc::new(Shift {
            runtime,
            breaks: worker.breaks.clone(),
        });

        let deputys_shift = shift.clone();
        let deputy = thread::Builder::new()
            .name("gateway-deputy".into())
            .spawn(move || deputys_shift.watch_breaks())?;
        let reports_stop = worker.stopped.clone().drop_guard();
        thread::Builder::new()
            .name("gateway-worker".into())
            .spawn(move || {
                shift.work(in_break, deputy.thread());
                deputy.thread().unpark();
                deputy.join().ok();
                drop(shift);
                drop(reports_stop);
            })?;

        Ok(worker)
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// Returns when the worker's tasks have been dropped.
    pub async fn stop(self) {
        self.breaks.stopping.cancel();
        self.stopped.cancelled().await;
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.breaks.stopping.cancel();
    }
}

/// What a worker's thread shares with its deputy. Only one of them runs the runtime at a time.
struct Shift {
    runtime: Runtime,
    breaks: Arc<Breaks>,
}

impl Shift {
    fn work(&self, in_break: impl Fn(), deputy: &Thread) {
        let breaks = &self.breaks;
        OWN_BREAKS.with(|own| own.set(breaks.clone()).ok());
        let on_stop = breaks.clone();
        self.runtime.spawn(async move {
            on_stop.stopping.cancelled().await;
            on_stop.wanted.notify_one();
        });

        while !breaks.stopping.is_cancelled() {
            self.runtime.block_on(async {
                // Waking a task is cheaper from inside its runtime.
                breaks.released.notify_waiters();
                breaks.wanted.notified().await;
                // This break serves all who have asked, so a second wish is void.
                breaks.wanted.notified().now_or_never();
            });
            breaks.count.fetch_add(1, SeqCst);
            deputy.unpark();
            in_break();
            breaks.count.fetch_add(1, SeqCst);
            breaks.ended.notify_waiters();
        }
    }

    /// The deputy's work. It sleeps for as long as the worker takes no breaks.
    fn watch_breaks(&self) {
        let breaks = &self.breaks;
        while !breaks.stopping.is_cancelled() {
            let count = breaks.count.load(SeqCst);
            thread::sleep(DEPUTY_INTERVAL);
            let ended = breaks.ended.notified();
            if breaks.count.load(SeqCst) != count {
                continue;
            }
            let is_in_break = count % 2 == 1;
            if is_in_break {
                self.runtime.block_on(async {
                    breaks.released.notify_waiters();
                    breaks.stopping.run_until_cancelled(ended).await;
                });
            } else {
                thread::park();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio_util::task::TaskTracker;

    use super::*;

    const PATIENCE: Duration = Duration::from_mins(1);

    #[tokio::test]
    async fn a_break_that_hangs_holds_up_no_task() {
        let (end_break, break_may_end) = mpsc::channel::<()>();
        let (report, reports) = mpsc::channel();
        let worker = Worker::start(move || break_may_end.recv().unwrap_or(())).unwrap();
        let name_of_thread = || thread::current().name().map(str::to_owned);
        worker.spawn(async move {
            give_a_break().await;
            tokio::time::sleep(Duration::from_millis(1)).await;
            report.send(name_of_thread()).unwrap();
            while name_of_thread().as_deref() != Some("gateway-worker") {
                give_a_break().await;
            }
            report.send(name_of_thread()).unwrap();
        });

        let next_report = || reports.recv_timeout(PATIENCE).unwrap().unwrap();
        assert_eq!(next_report(), "gateway-deputy");
        drop(end_break);
        assert_eq!(next_report(), "gateway-worker");
        worker.stop().await;
    }

    #[tokio::test]
    async fn stopping_drops_the_tasks() {
        let worker = Worker::start(|| {}).unwrap();
        let tasks = TaskTracker::new();
        worker.spawn(tasks.track_future(std::future::pending()));
        worker.stop().await;
        assert!(tasks.is_empty());
    }
}
