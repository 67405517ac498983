//! Watches the background tasks that a server cannot do without.

use anyhow::anyhow;
use tokio::task::JoinSet;

/// Resolves when any of the tasks has ended, in whatever way. The server must then stop.
///
/// A gateway that no longer polls, for example, would serve on without hearing of kills.
pub async fn first_failure(vital_tasks: &mut JoinSet<()>) -> anyhow::Error {
    match vital_tasks.join_next().await {
        Some(Err(panic)) => anyhow::Error::new(panic).context("a background task failed"),
        Some(Ok(())) | None => {
            anyhow!("a background task ended, and this process cannot work without it")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_fails_its_server_whether_it_returns_or_panics() {
        let mut tasks = JoinSet::new();
        tasks.spawn(std::future::pending());
        tasks.spawn(async {});
        let failure = first_failure(&mut tasks).await;
        assert!(failure.to_string().contains("task ended"));

        tasks.spawn(async { panic!("on purpose") });
        let failure = first_failure(&mut tasks).await;
        assert!(failure.to_string().contains("task failed"));
    }
}
