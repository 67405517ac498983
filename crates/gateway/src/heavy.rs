//! Keeps long computations from holding up the other calls of a worker.
//!
//! Parsing, hashing and scanning take time in proportion to a message's size. While that runs for a
//! large message, the worker's other calls move on to another thread.

use std::future::poll_fn;
use std::num::NonZero;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::Poll;

use tokio::sync::Semaphore;
use tokio::task::block_in_place;

/// Work on less than this takes about a millisecond, which is not worth a hand-over.
const LARGE_BYTES: usize = 256 << 10;
/// How many principals can each use all cores at a time.
const PRINCIPALS_AT_ONCE: usize = 3;

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));
static TURNS_OF_ALL: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(PRINCIPALS_AT_ONCE * *CORES));

/// One principal's turns at heavy work. They bound the threads, and the memory that parsing takes.
pub struct Turns(Semaphore);

pub fn is_large(bytes: usize) -> bool {
    bytes >= LARGE_BYTES
}

/// Does `work` on a message of this size.
pub fn run<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if is_large(bytes) {
        block_in_place(work)
    } else {
        work()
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
            let step =
                poll_fn(|context| Poll::Ready(block_in_place(|| work.as_mut().poll(context))));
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
    use std::sync::{Arc, mpsc};
    use std::time::Duration;

    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn another_call_runs_while_a_large_message_is_worked_on() {
        let large_call = tokio::spawn(async {
            let work = pin!(async {
                let (sender, receiver) = mpsc::channel();
                tokio::spawn(async move { sender.send(()) });
                // This blocks its thread until the other task has run.
                receiver.recv_timeout(Duration::from_mins(1))
            });
            Turns::default().drive(work).await
        });
        assert_eq!(large_call.await.unwrap(), Ok(()));
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn work_that_waits_leaves_its_turn_to_others() {
        let turns = Arc::new(Turns(Semaphore::new(1)));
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
