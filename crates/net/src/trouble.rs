//! Keeps the log of a task that retries short.

/// Logs a task's failure once, and its recovery, however often the task tries again.
#[derive(Default)]
pub struct Trouble(Option<String>);

impl Trouble {
    pub fn note<T>(&mut self, task: &str, result: Result<T, impl std::fmt::Display>) -> Option<T> {
        let now = result.as_ref().err().map(|error| format!("{error:#}"));
        match &now {
            _ if now == self.0 => {}
            Some(why) => tracing::warn!("cannot {task}: {why}"),
            None => tracing::info!("can {task} again"),
        }
        self.0 = now;
        result.ok()
    }
}
