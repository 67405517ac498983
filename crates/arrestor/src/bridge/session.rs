//! A child that is started again when it has died.
//!
//! Each transport session has one of its own, and all stateless clients share one.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Context;
use arrestor_rules::json::Object;
use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;

use super::child::Launcher;
use super::switchboard::{BACKLOG, Switchboard};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const INITIALIZED: &str = r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#;

/// The current child, and what has to outlast a restart of it.
pub struct Session {
    switchboard: Mutex<Arc<Switchboard>>,
    /// The sending end of `unprompted`. The shared session has none.
    listener: Option<mpsc::Sender<String>>,
    /// The messages that belong to no request wait here for the client's GET stream.
    pub unprompted: Mutex<mpsc::Receiver<String>>,
    /// The client's own `initialize`, to repeat to the next child.
    pub initialize_request: OnceLock<String>,
    pub used_at: parking_lot::Mutex<Instant>,
}

impl Session {
    pub fn start(launcher: &Launcher, is_shared: bool) -> anyhow::Result<Arc<Self>> {
        let (listener, unprompted) = mpsc::channel(BACKLOG);
        let listener = if is_shared {
            drop(listener);
            None
        } else {
            Some(listener)
        };
        Ok(Arc::new(Self {
            switchboard: Mutex::new(Switchboard::start(launcher, listener.clone())?),
            listener,
            unprompted: Mutex::new(unprompted),
            initialize_request: OnceLock::new(),
            used_at: Instant::now().into(),
        }))
    }

    /// Returns the switchboard of a running child. If the last child has died, this starts another
    /// and repeats the client's handshake to it.
    pub async fn switchboard(&self, launcher: &Launcher) -> anyhow::Result<Arc<Switchboard>> {
        *self.used_at.lock() = Instant::now();
        let mut current = self.switchboard.lock().await;
        if !current.is_alive() {
            let fresh = Switchboard::start(launcher, self.listener.clone())?;
            if let Some(initialize_request) = self.initialize_request.get() {
                let mut call = fresh.request(&Object::parse(initialize_request)?).await;
                let answered = timeout(HANDSHAKE_TIMEOUT, &mut call.response).await;
                answered
                    .ok()
                    .and_then(Result::ok)
                    .context("the restarted server did not answer `initialize`")?;
                fresh.forward(&Object::parse(INITIALIZED)?).await;
            }
            *current = fresh;
        }
        Ok(current.clone())
    }

    pub async fn end(&self) {
        self.switchboard.lock().await.stop();
    }
}
