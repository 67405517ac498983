//! Keeps long computations from holding up the other calls of a worker.
//!
//! Parsing, hashing and scanning take time in proportion to a message's size. Before such work on a
//! large message, a call steps aside: it goes on in another thread, until it next has to wait.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::num::NonZero;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::future::BoxFuture;
use tokio::sync::{Notify, Semaphore};
use tokio::task::spawn_blocking;

/// Work on less than this takes about a millisecond, which is not worth a hand-over.
const LARGE_BYTES: usize = 256 << 10;
/// How many principals can each use all cores at a time.
const PRINCIPALS_AT_ONCE: usize = 3;

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));
static TURNS_OF_ALL: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(PRINCIPALS_AT_ONCE * *CORES));

thread_local! {
    static PLACE: Cell<Place> = const { Cell::new(Place::Fixed) };
}

/// Where the work stands that this thread is polling.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// It is aside already, or it was not made movable.
    Fixed,
    OnWorker,
    WantsToStepAside,
}

/// One principal's turns at heavy work. They bound the threads, and the memory that parsing takes.
pub struct Turns(Semaphore);

/// Remembers that work which began to wait while it was aside can go on.
#[derive(Default)]
struct WakeUp(Notify);

pub fn is_large(bytes: usize) -> bool {
    bytes >= LARGE_BYTES
}

/// If a message of this size is large, what follows runs off the worker, up to the next wait.
pub async fn step_aside_for(bytes: usize) {
    if is_large(bytes) {
        step_aside().await;
    }
}

async fn step_aside() {
    poll_fn(|context| {
        if PLACE.get() == Place::Fixed {
            return Poll::Ready(());
        }
        PLACE.set(Place::WantsToStepAside);
        // A combinator such as `join_all` polls again only what has been woken.
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Runs `work` so that it can step aside. Every task that may meet a large message starts with this.
pub async fn movable<T: Send + 'static>(mut work: BoxFuture<'static, T>) -> T {
    loop {
        if let Some(output) = poll_fn(|context| poll_on_worker(&mut work, context)).await {
            return output;
        }
        match Box::pin(poll_aside(work)).await {
            Ok(output) => return output,
            Err(unfinished) => work = unfinished,
        }
    }
}

/// Is ready with `None` if the work wants to step aside.
fn poll_on_worker<T>(work: &mut BoxFuture<'_, T>, context: &mut Context<'_>) -> Poll<Option<T>> {
    let polled;
    let place_afterwards;
    {
        let _restore = RestorePlace(PLACE.replace(Place::OnWorker));
        polled = work.as_mut().poll(context);
        place_afterwards = PLACE.get();
    }
    match polled {
        Poll::Pending if place_afterwards == Place::WantsToStepAside => Poll::Ready(None),
        polled => polled.map(Some),
    }
}

/// Puts the thread's place back, even after a panic.
struct RestorePlace(Place);

impl Drop for RestorePlace {
    fn drop(&mut self) {
        PLACE.set(self.0);
    }
}

/// Polls once on another thread. Unfinished work is handed back when it can go on.
async fn poll_aside<T: Send + 'static>(
    mut work: BoxFuture<'static, T>,
) -> Result<T, BoxFuture<'static, T>> {
    let wake_up = Arc::new(WakeUp::default());
    let waker = Waker::from(wake_up.clone());
    let polling = spawn_blocking(move || {
        let polled = work.as_mut().poll(&mut Context::from_waker(&waker));
        (polled, work)
    });
    match polling.await {
        Ok((Poll::Ready(output), _)) => Ok(output),
        Ok((Poll::Pending, work)) => {
            wake_up.0.notified().await;
            Err(work)
        }
        Err(failure) if failure.is_panic() => resume_unwind(failure.into_panic()),
        // The runtime is shutting down, and is about to drop this task too.
        Err(_cancelled) => pending().await,
    }
}

impl Wake for WakeUp {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

impl Default for Turns {
    fn default() -> Self {
        Self(Semaphore::new(*CORES))
    }
}

impl Turns {
    /// Runs each step of `work` aside, in its turn. While `work` waits, it takes no turn.
    pub async fn drive<T>(&self, mut work: Pin<&mut impl Future<Output = T>>) -> T {
        loop {
            let own_turn = self.0.acquire().await;
            let shared_turn = TURNS_OF_ALL.acquire().await;
            step_aside().await;
            let step = poll_fn(|context| Poll::Ready(work.as_mut().poll(context)));
            if let Poll::Ready(output) = step.await {
                return output;
            }
            drop((own_turn, shared_turn));
            until_woken().await;
        }
    }
}

/// Waits for whatever the task has asked to be woken by.
async fn until_woken() {
    let mut has_waited = false;
    poll_fn(|_| {
        if std::mem::replace(&mut has_waited, true) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    #[tokio::test]
    async fn another_call_runs_while_a_large_message_is_worked_on() {
        let large_call = async {
            let work = pin!(async {
                let (sender, receiver) = mpsc::channel();
                tokio::spawn(async move { sender.send(()) });
                // This blocks its thread until the other task has run.
                receiver.recv_timeout(Duration::from_mins(1))
            });
            Turns::default().drive(work).await
        };
        assert_eq!(movable(Box::pin(large_call)).await, Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_is_aside_only_for_a_large_message_and_until_it_waits() {
        let worker = thread::current().id();
        let is_aside = move || thread::current().id() != worker;
        let call = async move {
            step_aside_for(LARGE_BYTES - 1).await;
            let for_small = is_aside();
            step_aside_for(LARGE_BYTES).await;
            let for_large = is_aside();
            sleep(Duration::from_secs(1)).await;
            [for_small, for_large, is_aside()]
        };
        assert_eq!(movable(Box::pin(call)).await, [false, true, false]);
    }

    #[tokio::test]
    async fn many_parts_of_one_call_can_step_aside_at_once() {
        let parts = (0..100).map(|_| step_aside_for(LARGE_BYTES));
        assert_eq!(movable(Box::pin(join_all(parts))).await.len(), 100);
    }

    #[tokio::test(start_paused = true)]
    async fn work_that_waits_is_not_polled_until_it_is_woken() {
        let call = async {
            let mut polls = 0;
            let mut pause = pin!(sleep(Duration::from_secs(1)));
            let work = pin!(poll_fn(|context| {
                polls += 1;
                pause.as_mut().poll(context)
            }));
            Turns::default().drive(work).await;
            polls
        };
        assert_eq!(movable(Box::pin(call)).await, 2);
    }

    #[tokio::test]
    async fn work_that_waits_leaves_its_turn_to_others() {
        let turns = Turns(Semaphore::new(1));
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let waiting = async { turns.drive(pin!(receiver)).await };
        let other = async {
            let work = pin!(async { sender.send(turns.0.available_permits()) });
            turns.drive(work).await
        };
        let (free_turns_during_other, _) = tokio::join!(waiting, other);
        assert_eq!(free_turns_during_other, Ok(0));
    }
}
