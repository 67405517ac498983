//! What the agents, operators and reviewers share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

use super::history::History;
use crate::harness::Admin;

pub struct World {
    pub gateway_urls: Vec<String>,
    /// One for each Flightdeck.
    pub admins: Vec<Admin>,
    pub flightdeck_urls: Vec<String>,
    /// One for each approver.
    pub voter_tokens: Vec<String>,
    pub verify_key: String,
    pub recorded: Arc<Mutex<History>>,
    /// The crew that is stopped next. Traffic comes from it and its neighbours.
    pub current_crew: AtomicUsize,
    pub errands: AtomicUsize,
    pub closing: CancellationToken,
}

impl World {
    pub fn history(&self) -> MutexGuard<'_, History> {
        self.recorded.lock()
    }

    pub fn any_admin(&self, random: &mut Rng) -> &Admin {
        random.choice(&self.admins).unwrap()
    }

    /// Paces a worker, and returns whether it should go on.
    pub async fn pause(&self, random: &mut Rng, most_ms: u64) -> bool {
        let pause = tokio::time::sleep(Duration::from_millis(random.u64(..most_ms)));
        self.closing.run_until_cancelled(pause).await.is_some()
    }
}
