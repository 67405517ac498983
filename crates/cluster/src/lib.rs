//! State that gateways share, behind one small handle.

mod histories;

use std::sync::Arc;

use arrestor_rules::loops::Detection;
pub use histories::Admission;
use histories::Histories;
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct Cluster {
    local: Arc<Mutex<Histories>>,
}

impl Cluster {
    /// Counts one call against its session's loop history.
    pub async fn admit(&self, admission: Admission) -> Result<(), Detection> {
        self.local.lock().admit(&admission)
    }

    /// Frees the history of sessions that have gone idle.
    pub fn expire(&self, now_ms: i64) {
        self.local.lock().expire(now_ms);
    }
}
