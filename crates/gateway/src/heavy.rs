//! Keeps long computations from holding up the other calls of a worker.
//!
//! Parsing, hashing and scanning take time in proportion to a message's size. While that runs for a
//! large message, the worker's other calls move on to another thread.

use std::future::poll_fn;

use tokio::task::block_in_place;

/// Work on less than this takes about a millisecond, which is not worth a hand-over.
const LARGE_BYTES: usize = 256 << 10;

/// Does `work` on a message of this size.
pub fn run<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    run_aside_if(bytes >= LARGE_BYTES, work)
}

/// Does `work`, whose cost the size of its input does not tell.
pub fn run_aside_if<T>(is_heavy: bool, work: impl FnOnce() -> T) -> T {
    if is_heavy {
        block_in_place(work)
    } else {
        work()
    }
}

/// As [`run`], for each step of a future that works on a message of this size.
pub fn drive<T>(bytes: usize, work: impl Future<Output = T>) -> impl Future<Output = T> {
    let mut work = Box::pin(work);
    poll_fn(move |context| run(bytes, || work.as_mut().poll(context)))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn another_call_runs_while_a_large_message_is_worked_on() {
        let large_call = tokio::spawn(drive(LARGE_BYTES, async {
            let (sender, receiver) = mpsc::channel();
            tokio::spawn(async move { sender.send(()) });
            // This blocks its thread until the other task has run.
            receiver.recv_timeout(Duration::from_mins(1))
        }));
        assert_eq!(large_call.await.unwrap(), Ok(()));
    }
}
