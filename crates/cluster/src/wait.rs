//! How long a call waits for the cluster before its gateway judges alone.

use std::time::Duration;

/// How long a slow cluster is waited for, where its answer is worth that.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub enum Wait {
    /// At most this long, and not at all if another call has just timed out.
    Brief(Duration),
    /// At most this long, unless the cluster has failed to answer for as long already.
    Patient(Duration),
}

impl Wait {
    /// A wait that outlasts a busy moment of the cluster.
    pub fn patient(cluster_timeout: Duration) -> Self {
        Self::Patient(cluster_timeout.max(PATIENCE))
    }
}

impl From<Duration> for Wait {
    fn from(max_wait: Duration) -> Self {
        Self::Brief(max_wait)
    }
}
