//! One run of the server's command: lines in, lines out.

use std::ffi::OsString;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use futures_util::StreamExt;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

const MAX_LINE_BYTES: usize = 64 << 20;
/// How long a child gets to exit after SIGTERM, and how long its output is read after it exits.
const GRACE: Duration = Duration::from_secs(2);

/// Starts the server's command as child processes.
pub struct Launcher {
    pub command: Vec<OsString>,
    /// This tracks one task for each child that is running.
    pub running: TaskTracker,
}

impl Launcher {
    /// Runs the command until it ends or `stop` is cancelled. Then `stop` is cancelled, and `on_line` dropped.
    pub fn launch(
        &self,
        mut input: mpsc::Receiver<String>,
        mut on_line: impl FnMut(&[u8]) + Send + 'static,
        stop: CancellationToken,
    ) -> anyhow::Result<()> {
        let mut command = Command::new(&self.command[0]);
        // The child gets a process group of its own, because launchers such as npx start the real
        // server as their child.
        command
            .args(&self.command[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0);
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"ARRESTOR_") {
                command.env_remove(name);
            }
        }

        let mut child = command
            .spawn()
            .with_context(|| format!("cannot run {}", self.command[0].display()))?;
        let group = child
            .id()
            .and_then(|id| Pid::from_raw(id as i32))
            .context("the command has no process id")?;
        let mut stdin = child.stdin.take().context("the command has no pipes")?;
        let stdout = child.stdout.take().context("the command has no pipes")?;

        let write = async move {
            while let Some(message) = input.recv().await {
                // In JSON a raw line break can only be spacing.
                let line = message.replace(['\r', '\n'], " ") + "\n";
                stdin.write_all(line.as_bytes()).await.ok();
            }
        };
        let mut read = Box::pin(async move {
            let codec =
                AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), MAX_LINE_BYTES);
            let mut lines = FramedRead::new(stdout, codec);
            while let Some(line) = lines.next().await {
                match line {
                    Ok(line) => on_line(&line),
                    Err(error) => {
                        tracing::warn!("cannot read the server's output: {error}");
                        return;
                    }
                }
            }
        });

        self.running.spawn(async move {
            tokio::select! {
                () = &mut read => {}
                () = write => {}
                () = stop.cancelled() => {}
                _ = child.wait() => {
                    // Its last lines may still be in the pipe.
                    timeout(GRACE, &mut read).await.ok();
                }
            }

            let was_asked_to_stop = stop.is_cancelled();
            stop.cancel();
            drop(read);
            kill_process_group(group, Signal::TERM).ok();
            let status = timeout(GRACE, child.wait()).await;
            kill_process_group(group, Signal::KILL).ok();
            if !was_asked_to_stop && let Ok(Ok(status)) = status {
                tracing::warn!("the server ended ({status}); the next request starts it again");
            }
        });
        Ok(())
    }
}
