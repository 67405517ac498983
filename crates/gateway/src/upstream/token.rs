//! An upstream's access token, which Flightdeck renews.

use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::configuration::AccessToken;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout_at};

/// How long a call waits for a token that is on its way.
const PATIENCE: Duration = Duration::from_secs(5);
/// After this long, a token that is still being refused is reported again.
const REPORT_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// One configuration hands it on to the next, so that a call under way gets the newest token.
#[derive(Clone)]
pub struct RenewedToken(Arc<Shared>);

struct Shared {
    workspace_id: String,
    current: watch::Sender<AccessToken>,
    /// The token that was last reported as refused, and when. All calls that it fails share the
    /// one report and its wait.
    last_report: Mutex<Option<(String, Instant)>>,
}

impl PartialEq for RenewedToken {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl RenewedToken {
    pub fn new(workspace_id: &str, token: AccessToken) -> Self {
        Self(Arc::new(Shared {
            workspace_id: workspace_id.into(),
            current: watch::Sender::new(token),
            last_report: Mutex::default(),
        }))
    }

    pub fn workspace_id(&self) -> &str {
        &self.0.workspace_id
    }

    pub fn set(&self, token: AccessToken) {
        self.0.current.send_replace(token);
    }

    pub fn now(&self) -> AccessToken {
        self.0.current.borrow().clone()
    }

    /// Returns the token to send. If the first one is on its way, it waits for that.
    pub async fn first(&self) -> AccessToken {
        self.other_than(None, Instant::now() + PATIENCE).await
    }

    /// Returns the token that follows a refused one, or the same if none comes in time.
    ///
    /// `report` asks Flightdeck for a renewal. It is awaited only if no other call has asked.
    pub async fn after(&self, refused: &str, report: impl Future<Output = ()>) -> AccessToken {
        let current = self.now();
        if current.value.as_deref() != Some(refused) {
            return self.first().await;
        }

        let mut last_report = self.0.last_report.lock().await;
        let reported_at = match &*last_report {
            Some((token, at)) if token == refused && at.elapsed() < REPORT_AGAIN_AFTER => *at,
            _ => {
                let now = Instant::now();
                timeout_at(now + PATIENCE, report).await.ok();
                *last_report = Some((refused.into(), now));
                now
            }
        };
        drop(last_report);
        self.other_than(Some(refused), reported_at + PATIENCE).await
    }

    async fn other_than(&self, useless: Option<&str>, deadline: Instant) -> AccessToken {
        let ends_wait = |token: &AccessToken| {
            let is_other = token.value.is_some() && token.value.as_deref() != useless;
            is_other || token.problem.is_some()
        };
        let mut changes = self.0.current.subscribe();
        drop(timeout_at(deadline, changes.wait_for(ends_wait)).await);
        self.now()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    fn token(value: &str) -> AccessToken {
        AccessToken {
            value: Some(value.into()),
            problem: None,
        }
    }

    #[tokio::test(start_paused = true)]
    async fn refused_calls_share_one_report_and_get_the_next_token() {
        let renewed = RenewedToken::new("acme", token("old"));
        let reports = AtomicU32::new(0);
        let report = || async {
            reports.fetch_add(1, Ordering::Relaxed);
        };
        let renew = async {
            tokio::time::sleep(PATIENCE / 2).await;
            renewed.set(token("new"));
        };
        let (one, other, ()) = tokio::join!(
            renewed.after("old", report()),
            renewed.after("old", report()),
            renew
        );
        assert!(one == token("new") && other == token("new"));
        assert_eq!(reports.into_inner(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn once_a_renewal_has_failed_to_come_later_calls_do_not_wait() {
        let renewed = RenewedToken::new("acme", token("old"));
        let began = Instant::now();
        for _ in 0..3 {
            assert!(renewed.after("old", async {}).await == token("old"));
        }
        assert_eq!(began.elapsed(), PATIENCE);
    }
}
