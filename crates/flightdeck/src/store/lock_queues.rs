//! Lets changes queue for a workspace's lock without holding a connection.
//!
//! Otherwise a few kills that wait behind one workspace's long import would take every connection,
//! and delay the kills of all the others.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

type Queue = tokio::sync::Mutex<()>;

/// One queue for each workspace whose lock a change is waiting for.
#[derive(Default)]
pub struct LockQueues(Mutex<HashMap<String, Weak<Queue>>>);

impl LockQueues {
    /// Waits until this change is the next to ask for the lock. A change that covers several
    /// workspaces does not queue.
    pub async fn reach_front(
        &self,
        workspace_ids: &[impl AsRef<str>],
    ) -> Option<OwnedMutexGuard<()>> {
        let [workspace_id] = workspace_ids else {
            return None;
        };
        Some(self.queue(workspace_id.as_ref()).lock_owned().await)
    }

    /// Returns the workspace's queue, and forgets the queues in which nobody waits.
    fn queue(&self, workspace_id: &str) -> Arc<Queue> {
        let mut queues = self.0.lock();
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues
            .get(workspace_id)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        queues.insert(workspace_id.to_owned(), Arc::downgrade(&queue));
        queue
    }
}
