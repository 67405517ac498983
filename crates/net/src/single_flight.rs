//! Lets all who ask a slow question at the same time share one answer.

use tokio::sync::Mutex;
use tokio::time::Instant;

/// Runs one question at a time. It holds the last answer, and when that came.
#[derive(Default)]
pub struct SingleFlight<T>(Mutex<Option<(Instant, T)>>);

impl<T: Copy> SingleFlight<T> {
    /// Runs `question`, unless an answer comes while this caller waits for its turn.
    pub async fn ask(&self, question: impl Future<Output = T>) -> T {
        let asked_at = Instant::now();
        let mut last = self.0.lock().await;
        if let Some((answered_at, answer)) = *last
            && answered_at > asked_at
        {
            return answer;
        }
        let answer = question.await;
        *last = Some((Instant::now(), answer));
        answer
    }
}
