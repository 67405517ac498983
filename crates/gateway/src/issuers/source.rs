//! The keys of one issuer, and when they are fetched anew.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::sync::{Mutex, Notify};
use tokio::time::Instant;

use super::Issuer;
use super::fetch::{Fetcher, Published};
use super::key_set::KeySet;

/// How soon a key that the issuer has withdrawn is noticed.
const REFRESH_INTERVAL: Duration = Duration::from_mins(1);
/// The time from a failed fetch to the next, and between two fetches that tokens have asked for.
const FETCH_PAUSE: Duration = Duration::from_secs(10);

pub struct KeySource {
    fetcher: Arc<Fetcher>,
    changed: Arc<Notify>,
    /// The last keys that were fetched. They stay in force for as long as fetches fail.
    keys: ArcSwapOption<KeySet>,
    /// Rises whenever the keys change, so that tokens which were checked before are checked again.
    version: AtomicU64,
    /// Why the last fetch failed, if it did.
    failure: ArcSwapOption<String>,
    /// This is held during a fetch, so there is one at a time.
    schedule: Arc<Mutex<Schedule>>,
}

struct Schedule {
    refresh_at: Instant,
    /// No token may ask for a fetch before this.
    open_to_tokens_at: Instant,
}

impl KeySource {
    pub(super) fn new(
        fetcher: Arc<Fetcher>,
        changed: Arc<Notify>,
        saved: Option<Arc<Published>>,
    ) -> Self {
        let schedule = Schedule {
            refresh_at: Instant::now(),
            open_to_tokens_at: Instant::now(),
        };
        Self {
            fetcher,
            changed,
            keys: ArcSwapOption::from_pointee(saved.map(KeySet::read)),
            version: AtomicU64::new(0),
            failure: ArcSwapOption::empty(),
            schedule: Arc::new(Mutex::new(schedule)),
        }
    }

    /// `None` if they have never been fetched.
    pub fn keys(&self) -> Option<Arc<KeySet>> {
        self.keys.load_full()
    }

    /// Read this before the keys, so that it is never newer than they are.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    pub fn failure(&self) -> Option<Arc<String>> {
        self.failure.load_full()
    }

    /// Starts the regular fetch in the background, if it is due.
    pub(super) fn refresh_if_due(self: &Arc<Self>, issuer: &Arc<Issuer>) {
        let Ok(mut schedule) = self.schedule.clone().try_lock_owned() else {
            return;
        };
        if schedule.refresh_at <= Instant::now() {
            let source = self.clone();
            let issuer = issuer.clone();
            tokio::spawn(async move { source.fetch(&issuer, &mut schedule).await });
        }
    }

    /// Waits for keys that are newer than `version`, since a token was not signed with any of those.
    ///
    /// The issuer may have a new key. But anyone can make up such a token, so only one in
    /// `FETCH_PAUSE` leads to a fetch.
    pub async fn look_for_newer(self: &Arc<Self>, issuer: &Arc<Issuer>, version: u64) {
        let asked_at = Instant::now();
        let mut schedule = self.schedule.clone().lock_owned().await;
        if self.version() != version || asked_at < schedule.open_to_tokens_at {
            return;
        }
        // A fetch that was due anyway leaves the tokens their own, in case a new key follows it.
        let is_extra = asked_at < schedule.refresh_at;
        let source = self.clone();
        let issuer = issuer.clone();
        // A task of its own, so that a caller who leaves does not cancel it and then ask again.
        let fetching = tokio::spawn(async move {
            source.fetch(&issuer, &mut schedule).await;
            if is_extra || source.failure().is_some() {
                schedule.open_to_tokens_at = Instant::now() + FETCH_PAUSE;
            }
        });
        fetching.await.ok();
    }

    async fn fetch(&self, issuer: &Issuer, schedule: &mut Schedule) {
        let url = &issuer.spec.issuer;
        match self.fetcher.fetch(issuer).await {
            Ok(published) => {
                schedule.refresh_at = Instant::now() + REFRESH_INTERVAL;
                if self.keys().is_none_or(|keys| *keys.published != published) {
                    self.keys
                        .store(Some(Arc::new(KeySet::read(Arc::new(published)))));
                    self.version.fetch_add(1, Ordering::Release);
                    self.changed.notify_one();
                }
                if self.failure.swap(None).is_some() {
                    tracing::info!(issuer = url, "the issuer's keys can be fetched again");
                }
            }
            Err(why) => {
                schedule.refresh_at = Instant::now() + FETCH_PAUSE;
                let why = Arc::new(format!("{why:#}"));
                if self.failure.swap(Some(why.clone())).as_ref() != Some(&why) {
                    tracing::warn!(issuer = url, "cannot fetch the issuer's keys: {why}");
                }
            }
        }
    }
}
