//! What a process needs from the operating system: signals, limits and output.

use std::fmt::Display;
use std::io::{Write, stderr, stdout};

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Starts the log, raises the limit on open files, and listens for signals.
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

/// Writes to stdout. Unlike `print!`, it does not panic when the reader has gone.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    write!(stdout(), "{text}").context("cannot write the output")
}

/// Writes to stderr. Unlike `eprint!`, it does not panic when the reader has gone.
pub fn print_stderr(text: impl Display) {
    write!(stderr(), "{text}").ok();
}
