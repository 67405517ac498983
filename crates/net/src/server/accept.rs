//! Accepts connections up to a limit. At the limit, idle ones make way for new ones.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::KEEPALIVE_TIME;

/// The connections above the limit that are accepted only to be refused. Further ones wait in the
/// kernel's queue.
const SPARE_CONNECTIONS: usize = 256;
/// A connection that is idle for less than this may be about to send a request.
const MIN_IDLE_TIME: Duration = Duration::from_secs(1);
/// One search for idle connections closes up to this part of them all, so that searches are rare.
const CLOSED_AT_ONCE: usize = 16;
/// This is longer than load balancers keep an idle connection, so that it is they who close it.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_mins(11);
/// One regular search for connections past that time is cheaper than a timer for each request.
pub(super) const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

pub struct Acceptor {
    listener: TcpListener,
    connections: Arc<OpenConnections>,
    _sweeper: AbortOnDropHandle<()>,
}

/// A connection that has yet to be served.
pub struct Accepted {
    pub(super) stream: std::net::TcpStream,
    pub(super) slot: Slot,
}

/// The connections of one server.
pub struct OpenConnections {
    limit: usize,
    /// One for each connection, the spare ones included.
    permits: Arc<Semaphore>,
    /// The connections that have not been asked to close, by number.
    staying: Mutex<Registry>,
    stopping: CancellationToken,
}

#[derive(Default)]
struct Registry {
    next_number: u64,
    states: HashMap<u64, Arc<ConnectionState>>,
}

pub(super) struct ConnectionState {
    /// `None` while a request is being answered.
    idle_since: Mutex<Option<Instant>>,
    /// Asks the connection to close once it has answered.
    pub closing: CancellationToken,
    pub is_over_limit: bool,
}

/// A connection's place among the open ones.
pub(super) struct Slot {
    pub state: Arc<ConnectionState>,
    connections: Arc<OpenConnections>,
    number: u64,
    _permit: OwnedSemaphorePermit,
}

impl Acceptor {
    pub fn new(listener: TcpListener, max_connections: usize, stopping: CancellationToken) -> Self {
        let connections = OpenConnections::new(max_connections, stopping);
        let sweeper = tokio::spawn(connections.clone().keep_sweeping());
        Self {
            listener,
            connections,
            _sweeper: AbortOnDropHandle::new(sweeper),
        }
    }

    pub fn connections(&self) -> Arc<OpenConnections> {
        self.connections.clone()
    }

    /// `None` once the server is stopping.
    pub async fn accept(&self) -> Option<Accepted> {
        self.connections
            .stopping
            .run_until_cancelled(self.accept_one())
            .await
    }

    async fn accept_one(&self) -> Accepted {
        let permit = self.connections.permit().await;
        loop {
            match self
                .listener
                .accept()
                .await
                .and_then(|(stream, _)| prepare(stream))
            {
                Ok(stream) => {
                    return Accepted {
                        stream,
                        slot: self.connections.open(permit),
                    };
                }
                Err(error) => {
                    // The usual cause is the limit on open files.
                    tracing::warn!("cannot accept a connection: {error}");
                    self.connections.close_idle_ones();
                    sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
    }
}

/// Sets the socket's options, and frees it from the accepting runtime.
fn prepare(stream: TcpStream) -> io::Result<std::net::TcpStream> {
    // A client that has gone already can make these fail, which serving it will show.
    stream.set_nodelay(true).ok();
    let keepalive = TcpKeepalive::new()
        .with_time(KEEPALIVE_TIME)
        .with_interval(KEEPALIVE_TIME);
    SockRef::from(&stream).set_tcp_keepalive(&keepalive).ok();
    stream.into_std()
}

impl Accepted {
    /// Whether the server has no room for it. Its one request is then to be refused.
    pub fn is_over_limit(&self) -> bool {
        self.slot.state.is_over_limit
    }
}

impl OpenConnections {
    pub(super) fn new(limit: usize, stopping: CancellationToken) -> Arc<Self> {
        let permits = Arc::new(Semaphore::new(limit + SPARE_CONNECTIONS));
        Arc::new(Self {
            limit,
            permits,
            staying: Mutex::default(),
            stopping,
        })
    }

    pub fn count(&self) -> usize {
        self.staying.lock().states.len()
    }

    pub(super) async fn permit(&self) -> OwnedSemaphorePermit {
        loop {
            // Connections that never send anything could otherwise take the spare places for good.
            let acquired =
                tokio::time::timeout(MIN_IDLE_TIME, self.permits.clone().acquire_owned());
            match acquired.await {
                Ok(permit) => return permit.expect("the semaphore is never closed"),
                Err(_still_full) => self.close_idle_ones(),
            }
        }
    }

    pub(super) fn open(self: &Arc<Self>, permit: OwnedSemaphorePermit) -> Slot {
        if self.count() >= self.limit {
            self.close_idle_ones();
        }
        let mut staying = self.staying.lock();
        let state = Arc::new(ConnectionState {
            idle_since: Mutex::new(Some(Instant::now())),
            closing: self.stopping.child_token(),
            is_over_limit: staying.states.len() >= self.limit,
        });
        let number = staying.next_number;
        staying.next_number += 1;
        staying.states.insert(number, state.clone());
        Slot {
            state,
            connections: self.clone(),
            number,
            _permit: permit,
        }
    }

    /// Asks each connection to close that has been idle for too long.
    pub(super) async fn keep_sweeping(self: Arc<Self>) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            let now = Instant::now();
            for state in self.staying.lock().states.values() {
                let idle_since = *state.idle_since.lock();
                if idle_since.is_some_and(|since| now.duration_since(since) >= IDLE_TIMEOUT) {
                    state.closing.cancel();
                }
            }
        }
    }

    /// Asks those that have been idle for longest to close.
    fn close_idle_ones(&self) {
        let mut staying = self.staying.lock();
        let now = Instant::now();
        let mut idle = Vec::new();
        for (number, state) in &staying.states {
            if let Some(since) = *state.idle_since.lock()
                && now.duration_since(since) >= MIN_IDLE_TIME
            {
                idle.push((since, *number));
            }
        }
        idle.sort_unstable();
        let surplus = staying.states.len().saturating_sub(self.limit);
        idle.truncate(surplus + self.limit.div_ceil(CLOSED_AT_ONCE));
        for (_, number) in idle {
            if let Some(state) = staying.states.remove(&number) {
                state.closing.cancel();
            }
        }
    }
}

impl ConnectionState {
    pub fn mark_busy(&self) {
        *self.idle_since.lock() = None;
    }

    pub fn mark_idle(&self) {
        *self.idle_since.lock() = Some(Instant::now());
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.connections.staying.lock().states.remove(&self.number);
    }
}
