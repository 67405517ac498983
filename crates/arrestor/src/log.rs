//! The servers' log. Whatever becomes of its reader, no work waits for it or fails because of it.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{IsTerminal, stderr};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

use crate::process::print_stderr;

/// How many lines may wait for a slow reader. Further ones are dropped.
const MAX_WAITING_LINES: usize = 10_000;
/// How long a server that is ending waits for its reader.
const LAST_WRITES_TIMEOUT: Duration = Duration::from_secs(2);

/// The guard of the thread that writes the lines. Dropping it flushes them.
static WRITER: Mutex<Option<WorkerGuard>> = Mutex::new(None);

/// Starts logging to stderr, and sends panics to the log too.
pub fn start(level: &str) -> anyhow::Result<()> {
    // When a stop cuts a COMMIT's wait short, sqlx adds a ROLLBACK, about which Postgres warns needlessly.
    let default_filter = format!("warn,openraft=off,sqlx::postgres::notice=error,arrestor={level}");
    let filter = std::env::var("ARRESTOR_LOG").unwrap_or(default_filter);
    let filter = EnvFilter::try_new(filter).context("ARRESTOR_LOG is invalid")?;

    let queue = NonBlockingBuilder::default()
        .buffered_lines_limit(MAX_WAITING_LINES)
        .thread_name("log");
    let (lines, writer) = queue.finish(stderr());
    *WRITER.lock() = Some(writer);

    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(lines)
        // The library would report its own errors with `eprintln!`, which panics on a closed pipe.
        .log_internal_errors(false);
    let format = std::env::var("ARRESTOR_LOG_FORMAT").unwrap_or_default();
    match format.trim().to_lowercase().as_str() {
        "json" => logs.json().flatten_event(true).init(),
        "text" | "" => logs.with_ansi(stderr().is_terminal()).init(),
        other => anyhow::bail!("ARRESTOR_LOG_FORMAT must be text or json, not `{other}`"),
    }

    // The usual hook writes to stderr itself. A task that waited there would never be seen to have failed.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            tracing::error!("{backtrace}");
        }
        let ends_process = std::thread::current().name() == Some("main");
        if ends_process {
            finish(String::new());
        }
    }));
    Ok(())
}

/// Writes the waiting lines, and then `final_message`. Call it before the process ends.
pub fn finish(final_message: String) {
    let Some(writer) = WRITER.lock().take() else {
        print_stderr(final_message);
        return;
    };
    // Another thread writes, so that a reader that is stuck cannot keep the process from ending.
    let (done_sender, done_receiver) = mpsc::channel();
    std::thread::spawn(move || {
        drop(writer);
        print_stderr(final_message);
        done_sender.send(()).ok();
    });
    done_receiver.recv_timeout(LAST_WRITES_TIMEOUT).ok();
}
