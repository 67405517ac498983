//! Work that a value must still do as it is dropped.

/// Runs `work` as a task of its own. With no runtime left, the gateway is stopping anyway.
pub fn spawn(work: impl Future<Output: Send> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(work);
    }
}
