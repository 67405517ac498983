//! The sessions that the gateway has with one server, where it is that server's client.
//!
//! A server may keep state in a session, so no two agents share one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use arrestor_rules::digest::Digest;
use hashlink::LruCache;
use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{STATELESS_REVISION, headers};

const MAX_SESSIONS_PER_SERVER: usize = 10_000;
/// Each stream takes one of the server's connections, so one that does not ping gets only a few.
const STREAMS_UNTIL_PINGED: usize = 16;

/// The terms on which a server is spoken to.
#[derive(Clone, PartialEq, Eq)]
pub struct UpstreamSession {
    pub revision: HeaderValue,
    /// The id that the server issued. Without one it keeps no state for its client.
    pub id: Option<HeaderValue>,
}

impl UpstreamSession {
    pub const fn without_id(revision: &'static str) -> Self {
        Self {
            revision: HeaderValue::from_static(revision),
            id: None,
        }
    }

    pub fn is_stateless(&self) -> bool {
        self.revision == STATELESS_REVISION
    }

    pub fn add_headers(&self, request_headers: &mut HeaderMap) {
        request_headers.insert(headers::VERSION, self.revision.clone());
        if let Some(id) = &self.id {
            request_headers.insert(headers::SESSION, id.clone());
        }
    }

    /// The text in which other gateways learn of the session. `None` if it has no id.
    pub fn to_note(&self) -> Option<String> {
        let revision = self.revision.to_str().ok()?;
        let id = self.id.as_ref()?.to_str().ok()?;
        Some(format!("{revision} {id}"))
    }

    pub fn from_note(text: &str) -> Option<Self> {
        let (revision, id) = text.split_once(' ')?;
        Some(Self {
            revision: revision.parse().ok()?,
            id: Some(id.parse().ok()?),
        })
    }
}

pub struct Sessions {
    /// The terms for every agent, once the server has shown that it issues no ids.
    pub common: ArcSwapOption<UpstreamSession>,
    by_agent: Mutex<LruCache<Digest, Arc<SessionSlot>>>,
    /// The streams on which the gateway may listen to the server.
    listening_places: Semaphore,
    has_pinged: AtomicBool,
}

/// The place of one agent's session, which is opened by the first request that needs it.
#[derive(Default)]
pub struct SessionSlot {
    pub session: OnceCell<Arc<UpstreamSession>>,
    /// Cancelled when the slot is pushed out by newer ones.
    pub evicted: CancellationToken,
    /// Cancelled when the session is known to be over.
    pub ended: CancellationToken,
    usage: Mutex<SlotUsage>,
}

#[derive(Default)]
struct SlotUsage {
    running_requests: usize,
    last_request_ended_at: Option<Instant>,
}

/// Marks a slot as used, for as long as it lives.
pub struct SlotInUse(pub Arc<SessionSlot>);

impl Default for Sessions {
    fn default() -> Self {
        Self {
            common: ArcSwapOption::empty(),
            by_agent: Mutex::new(LruCache::new_unbounded()),
            listening_places: Semaphore::new(STREAMS_UNTIL_PINGED),
            has_pinged: AtomicBool::new(false),
        }
    }
}

impl Sessions {
    /// The agent's slot, which is made if it has none.
    pub fn slot(&self, agent: Digest) -> Arc<SessionSlot> {
        let mut by_agent = self.by_agent.lock();
        if let Some(slot) = by_agent.get(&agent) {
            return slot.clone();
        }
        if by_agent.len() >= MAX_SESSIONS_PER_SERVER
            && let Some((_, oldest)) = by_agent.remove_lru()
        {
            oldest.evicted.cancel();
        }
        let slot = Arc::<SessionSlot>::default();
        by_agent.insert(agent, slot.clone());
        slot
    }

    pub fn listening_place(&self) -> Option<SemaphorePermit<'_>> {
        self.listening_places.try_acquire().ok()
    }

    pub fn has_pinged(&self) -> bool {
        self.has_pinged.load(Ordering::Relaxed)
    }

    /// A server that pings may drop any session that does not answer, so all are listened to.
    pub fn note_ping(&self) {
        if !self.has_pinged.swap(true, Ordering::Relaxed) {
            self.listening_places.add_permits(MAX_SESSIONS_PER_SERVER);
        }
    }

    /// Frees the agent's slot, unless that holds another session by now.
    pub fn remove(&self, agent: Digest, session: &UpstreamSession) {
        let mut by_agent = self.by_agent.lock();
        let held = by_agent.peek(&agent).and_then(|slot| slot.session.get());
        if held.is_some_and(|held| **held == *session)
            && let Some(slot) = by_agent.remove(&agent)
        {
            slot.ended.cancel();
        }
    }
}

impl SessionSlot {
    /// For how long no request on this gateway has used the session.
    pub fn idle_time(&self) -> Duration {
        let usage = self.usage.lock();
        match usage.last_request_ended_at {
            Some(ended_at) if usage.running_requests == 0 => ended_at.elapsed(),
            _ => Duration::ZERO,
        }
    }
}

impl SlotInUse {
    pub fn new(slot: Arc<SessionSlot>) -> Self {
        slot.usage.lock().running_requests += 1;
        Self(slot)
    }
}

impl Drop for SlotInUse {
    fn drop(&mut self) {
        let mut usage = self.0.usage.lock();
        usage.running_requests -= 1;
        usage.last_request_ended_at = Some(Instant::now());
    }
}
