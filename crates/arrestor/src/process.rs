//! What a process needs from the operating system: signals, limits, memory and output.

use std::fmt::Display;
use std::io::{Write, stderr, stdout};
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// How often a server gives the memory that it no longer uses back to the system.
const MEMORY_RETURN_INTERVAL: Duration = Duration::from_secs(2);

/// Starts the log, raises the limit on open files, returns unused memory, and listens for signals.
///
/// Returns a token that the first SIGINT or SIGTERM cancels. A second one ends the process at once.
pub fn become_server(log_level: &str) -> anyhow::Result<CancellationToken> {
    crate::log::start(log_level)?;

    // Every held call keeps a connection open, and the usual soft limit is 1024.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let limit = Rlimit {
        current: maximum,
        maximum,
    };
    setrlimit(Resource::Nofile, limit).ok();

    tokio::spawn(return_unused_memory());

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let stopping = CancellationToken::new();
    let stop = stopping.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if stop.is_cancelled() {
                std::process::exit(130);
            }
            stop.cancel();
        }
    });
    Ok(stopping)
}

/// Left to itself, the allocator returns memory only while it is busy. A server that fell idle
/// after a burst would keep all that the burst took.
async fn return_unused_memory() {
    // Without force, what was freed in the last few seconds stays, since it may be needed again.
    let force = false;
    loop {
        tokio::time::sleep(MEMORY_RETURN_INTERVAL).await;
        mimalloc::collect(force);
    }
}

/// Writes to stdout. Unlike `print!`, it does not panic when the reader has gone.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    write!(stdout(), "{text}").context("cannot write the output")
}

/// Writes to stderr. Unlike `eprint!`, it does not panic when the reader has gone.
pub fn print_stderr(text: impl Display) {
    write!(stderr(), "{text}").ok();
}
