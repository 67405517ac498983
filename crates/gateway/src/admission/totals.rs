//! What Flightdeck last said has been spent.

use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::call::SessionId;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_wire::{Spend, SpendRequest};
use chrono::NaiveDate;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::link::{Client, Link};

const FRESH_FOR: Duration = Duration::from_secs(1);
/// While Flightdeck is busy, totals of this age still serve. The cluster adds what was spent since.
const USABLE_FOR: Duration = Duration::from_secs(30);
const READ_TIMEOUT: Duration = Duration::from_secs(1);
/// How much longer a call with no usable totals waits for a busy Flightdeck.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long nothing is read after a failure, so that an outage slows few calls.
const READ_PAUSE: Duration = Duration::from_secs(2);
const MAX_SUBJECTS: usize = 100_000;

/// Whose totals these are.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Subject {
    pub workspace_id: Arc<str>,
    /// Keeps the totals of a deleted workspace with the same id from being used.
    pub state_id: Arc<str>,
    /// These two are given only if a cap needs them.
    pub session: Option<SessionId>,
    pub key_name: Option<Arc<str>>,
    pub day: NaiveDate,
}

pub struct Totals {
    link: Arc<Link>,
    by_subject: Mutex<LruCache<Subject, Arc<tokio::sync::Mutex<CachedSpend>>>>,
    failed_at: Mutex<Option<Instant>>,
}

/// The totals of one subject.
#[derive(Default)]
struct CachedSpend {
    /// Totals always go with their `shipped`. An account that got them alone would count a cost
    /// twice: in the total, and as not yet shipped.
    spend: Spend,
    read_at: Option<Instant>,
    /// When a call was last refused for want of them.
    refused_at: Option<Instant>,
}

impl Totals {
    pub fn new(link: Arc<Link>) -> Self {
        Self {
            link,
            by_subject: Mutex::new(LruCache::new(MAX_SUBJECTS)),
            failed_at: Mutex::default(),
        }
    }

    /// Only in an outage does a call go on with totals that are old, or were never read.
    pub async fn read(&self, subject: Subject) -> Result<Spend, Refusal> {
        let link = &self.link;
        let asked_at = Instant::now();
        let entry = self.entry(&subject);
        let mut cached = entry.lock().await;

        let is_pausing = self
            .failed_at
            .lock()
            .is_some_and(|at| at.elapsed() < READ_PAUSE);
        let is_due = !is_pausing && !cached.is_younger_than(FRESH_FOR);
        if is_due && !cached.renew(link, &subject, READ_TIMEOUT).await {
            *self.failed_at.lock() = Some(Instant::now());
        }
        if cached.is_younger_than(USABLE_FOR) || link.is_known_outage() {
            return Ok(cached.spend.clone());
        }

        // Calls that waited behind a refused one share its answer, so that their waits do not add up.
        if cached.refused_at.is_none_or(|at| at < asked_at) {
            if link.is_outage().await || cached.renew(link, &subject, BUSY_TIMEOUT).await {
                return Ok(cached.spend.clone());
            }
            cached.refused_at = Some(Instant::now());
        }
        let message = "This call has a budget, and Flightdeck cannot say just now what is spent";
        Err(Cause::NotReady.saying(message))
    }

    fn entry(&self, subject: &Subject) -> Arc<tokio::sync::Mutex<CachedSpend>> {
        let mut by_subject = self.by_subject.lock();
        let entry = by_subject.remove(subject).unwrap_or_default();
        by_subject.insert(subject.clone(), entry.clone());
        entry
    }
}

impl CachedSpend {
    fn is_younger_than(&self, age: Duration) -> bool {
        self.read_at.is_some_and(|at| at.elapsed() <= age)
    }

    /// Returns whether Flightdeck answered.
    async fn renew(&mut self, link: &Link, subject: &Subject, timeout: Duration) -> bool {
        let request = &SpendRequest {
            workspace_id: subject.workspace_id.to_string(),
            session_id: subject.session.as_ref().map(ToString::to_string),
            key_name: subject.key_name.as_deref().map(Into::into),
            day: subject.day.to_string(),
        };
        let get_spend = |mut client: Client| async move { client.get_spend(request.clone()).await };
        let Ok(spend) = link.ask(timeout, get_spend).await else {
            return false;
        };
        self.spend = spend;
        self.read_at = Some(Instant::now());
        true
    }
}
