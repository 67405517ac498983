//! Keeps a task that retries from flooding the log.

/// Logs a task's failure once, and its recovery, however often the task tries again.
#[derive(Default)]
pub struct Trouble(Option<String>);

impl Trouble {
    /// Logs a failure that differs from the last one, or a recovery. Returns the result's value.
    pub fn note<T>(&mut self, task: &str, result: Result<T, impl std::fmt::Display>) -> Option<T> {
        let failure = result.as_ref().err().map(|error| format!("{error:#}"));
        if failure != self.0 {
            match &failure {
                Some(why) => tracing::warn!("cannot {task}: {why}"),
                None => tracing::info!("can {task} again"),
            }
        }
        self.0 = failure;
        result.ok()
    }
}
