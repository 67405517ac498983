//! What a process needs from the operating system: logs, signals, limits and output.

use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr, stdout};

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

/// Returns a token that the first SIGINT or SIGTERM cancels. A second one ends the process at once.
pub fn become_server(log_level: &str) -> anyhow::Result<CancellationToken> {
    // When a stop cuts a COMMIT's wait short, sqlx adds a ROLLBACK, about which Postgres warns needlessly.
    let usual = format!("warn,openraft=off,sqlx::postgres::notice=error,arrestor={log_level}");
    let filter = std::env::var("ARRESTOR_LOG").unwrap_or(usual);
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(filter).context("ARRESTOR_LOG is invalid")?)
        .with_target(false)
        .with_writer(stderr);
    match std::env::var("ARRESTOR_LOG_FORMAT").unwrap_or_default().trim().to_lowercase().as_str() {
        "json" => logs.json().flatten_event(true).init(),
        "text" | "" => logs.with_ansi(stderr().is_terminal()).init(),
        other => anyhow::bail!("ARRESTOR_LOG_FORMAT must be text or json, not `{other}`"),
    }

    // Every held call keeps a connection open, and the usual soft limit is 1024.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();

    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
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

/// Unlike `print!`, does not panic when the reader has gone.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    write!(stdout(), "{text}").context("cannot write the output")
}
