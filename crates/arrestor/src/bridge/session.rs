//! A child that is started again when it has died: a transport session's own, or the one for stateless clients.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Context;
use arrestor_rules::json::Object;
use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;

use super::child::Launcher;
use super::switchboard::{BACKLOG, Switchboard};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Session {
    switchboard: Mutex<Arc<Switchboard>>,
    listener: Option<mpsc::Sender<String>>,
    /// What belongs to no request waits here for the client's GET stream.
    pub unprompted: Mutex<mpsc::Receiver<String>>,
    /// The client's own `initialize`, to repeat to the next child.
    pub greeting: OnceLock<String>,
    pub used_at: parking_lot::Mutex<Instant>,
}

impl Session {
    pub fn start(launcher: &Launcher, is_shared: bool) -> anyhow::Result<Arc<Self>> {
        let (listener, unprompted) = mpsc::channel(BACKLOG);
        let listener = (!is_shared).then_some(listener);
        Ok(Arc::new(Self {
            switchboard: Mutex::new(Switchboard::start(launcher, listener.clone())?),
            listener,
            unprompted: Mutex::new(unprompted),
            greeting: OnceLock::new(),
            used_at: Instant::now().into(),
        }))
    }

    pub async fn switchboard(&self, launcher: &Launcher) -> anyhow::Result<Arc<Switchboard>> {
        *self.used_at.lock() = Instant::now();
        let mut current = self.switchboard.lock().await;
        if !current.is_alive() {
            let fresh = Switchboard::start(launcher, self.listener.clone())?;
            if let Some(greeting) = self.greeting.get() {
                let mut call = fresh.request(&Object::parse(greeting)?).await;
                let answered = timeout(HANDSHAKE_TIMEOUT, &mut call.response).await;
                answered
                    .ok()
                    .and_then(Result::ok)
                    .context("the restarted server did not answer `initialize`")?;
                fresh
                    .tell(&Object::parse(
                        r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#,
                    )?)
                    .await;
            }
            *current = fresh;
        }
        Ok(current.clone())
    }

    pub async fn end(&self) {
        self.switchboard.lock().await.stop();
    }
}
