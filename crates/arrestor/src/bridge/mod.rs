//! `arrestor bridge`: serves a stdio MCP server over Streamable HTTP, so that no gateway ever runs a command.

mod child;
mod http;
mod session;
mod switchboard;

use std::collections::HashMap;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use arrestor_net::secret::{self, Tokens};
use arrestor_net::site::Site;
use axum::serve::ListenerExt;
use child::Launcher;
use parking_lot::Mutex;
use session::Session;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::process;

const IDLE_TIMEOUT: Duration = Duration::from_mins(30);
const DRAIN_TIME: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Options {
    /// Address on which /mcp is served
    #[arg(long, env = "ARRESTOR_LISTEN", default_value = "127.0.0.1:8070", value_parser = arrestor_net::listen_address)]
    listen: SocketAddr,
    /// The bearer token that callers must send. Required off loopback
    #[arg(long, env = "ARRESTOR_TOKEN", hide_env_values = true, value_parser = secret::flag::<Tokens>())]
    token: Option<Tokens>,
    /// The most transport sessions at a time. Each is a process
    #[arg(
        long,
        env = "ARRESTOR_MAX_SESSIONS",
        value_name = "N",
        default_value_t = 256
    )]
    max_sessions: usize,
    /// The server's command and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

struct Bridge {
    launcher: Launcher,
    site: Site,
    token: Option<Tokens>,
    max_sessions: usize,
    shared: Arc<Session>,
    sessions: Mutex<HashMap<String, Entry>>,
}

#[derive(Clone)]
struct Entry {
    session: Arc<Session>,
    /// Closes its GET stream.
    ended: CancellationToken,
}

impl Entry {
    async fn end(&self) {
        self.ended.cancel();
        self.session.end().await;
    }
}

impl Bridge {
    /// Few clients end their sessions, so at the limit the one that has been idle longest makes room.
    fn open_session(&self) -> anyhow::Result<Option<Arc<Session>>> {
        let mut sessions = self.sessions.lock();
        let children_of_sessions = self.launcher.running.len().saturating_sub(1);
        if children_of_sessions >= self.max_sessions {
            let idle = sessions
                .iter()
                .filter(|(_, entry)| Arc::strong_count(&entry.session) == 1);
            let Some(id) = idle
                .min_by_key(|(_, entry)| *entry.session.used_at.lock())
                .map(|(id, _)| id.clone())
            else {
                tracing::warn!(
                    "refusing a session: all {} are in use (--max-sessions)",
                    self.max_sessions
                );
                return Ok(None);
            };
            sessions.remove(&id);
        }
        Session::start(&self.launcher, false).map(Some)
    }

    /// A session with an open request or stream is in use.
    fn end_idle_sessions(&self) {
        let is_in_use = |it: &Arc<Session>| {
            Arc::strong_count(it) > 1 || it.used_at.lock().elapsed() < IDLE_TIMEOUT
        };
        self.sessions
            .lock()
            .retain(|_, entry| is_in_use(&entry.session));
    }
}

pub async fn run(
    Options {
        listen,
        token,
        max_sessions,
        command,
    }: Options,
) -> anyhow::Result<()> {
    ensure!(
        token.is_some() || listen.ip().is_loopback(),
        "off loopback, the bridge needs --token"
    );
    let stopping = process::become_server("info")?;
    let listener = arrestor_net::listen(listen, "--listen")?;
    let (address, launcher) = (
        listener.local_addr()?,
        Launcher {
            command,
            running: TaskTracker::new(),
        },
    );
    // Started now, so that a command that cannot run is an error here, and not at the first call.
    let shared = Session::start(&launcher, true)?;
    tracing::info!(
        needs_token = token.is_some(),
        "bridge listening at http://{address}/mcp"
    );
    let site = Site::new(address, None);
    let bridge = Arc::new(Bridge {
        launcher,
        site,
        token,
        max_sessions,
        shared,
        sessions: Mutex::default(),
    });

    let serve = axum::serve(
        listener.tap_io(|stream| _ = stream.set_nodelay(true)),
        http::router(&bridge),
    );
    let serve = tokio::spawn(
        serve
            .with_graceful_shutdown(stopping.clone().cancelled_owned())
            .into_future(),
    );
    while stopping
        .run_until_cancelled(sleep(Duration::from_mins(1)))
        .await
        .is_some()
    {
        bridge.end_idle_sessions();
    }

    let sessions = std::mem::take(&mut *bridge.sessions.lock());
    sessions.values().for_each(|entry| entry.ended.cancel());
    timeout(DRAIN_TIME, serve).await.ok();
    for entry in sessions.values() {
        entry.end().await;
    }
    bridge.shared.end().await;
    bridge.launcher.running.close();
    timeout(Duration::from_secs(5), bridge.launcher.running.wait())
        .await
        .ok();
    Ok(())
}
