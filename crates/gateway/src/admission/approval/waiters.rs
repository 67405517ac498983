//! The list of held calls, through which each hears of its approval and of its cancellation.

use std::collections::HashMap;

use arrestor_rules::digest::Digest;
use arrestor_wire::Hold;
use parking_lot::Mutex;
use tokio::sync::watch;
use uuid::Uuid;

/// The held calls, by call id.
#[derive(Default)]
pub struct Waiters(Mutex<HashMap<Uuid, Waiter>>);

struct Waiter {
    cancel_handle: Option<Digest>,
    /// `None` until the call has an approval.
    approval_id: Option<String>,
    news: watch::Sender<News>,
}

/// The latest that is known of one held call.
#[derive(Clone, Default)]
pub struct News {
    pub is_cancelled: bool,
    pub hold: Option<Hold>,
}

/// A call's place in the list. Dropping it gives that up.
pub struct Ticket<'a> {
    waiters: &'a Waiters,
    call_id: Uuid,
    pub news: watch::Receiver<News>,
}

impl Waiters {
    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    pub fn enter(&self, call_id: Uuid, cancel_handle: Option<Digest>) -> Ticket<'_> {
        let (sender, receiver) = watch::channel(News::default());
        let waiter = Waiter {
            cancel_handle,
            approval_id: None,
            news: sender,
        };
        self.0.lock().insert(call_id, waiter);
        Ticket {
            waiters: self,
            call_id,
            news: receiver,
        }
    }

    pub fn cancel(&self, cancel_handle: Digest) {
        for waiter in self.0.lock().values() {
            if waiter.cancel_handle == Some(cancel_handle) {
                waiter.news.send_modify(|news| news.is_cancelled = true);
            }
        }
    }

    /// Names each call that has an approval, for Flightdeck to report on.
    pub fn holds_to_check(&self) -> Vec<Hold> {
        let mut holds = Vec::new();
        for (call_id, waiter) in self.0.lock().iter() {
            if let Some(approval_id) = &waiter.approval_id {
                holds.push(Hold {
                    approval_id: approval_id.clone(),
                    call_id: call_id.to_string(),
                    ..Hold::default()
                });
            }
        }
        holds
    }

    pub fn report(&self, holds: Vec<Hold>) {
        let waiters = self.0.lock();
        for hold in holds {
            if let Ok(call_id) = hold.call_id.parse()
                && let Some(waiter) = waiters.get(&call_id)
            {
                waiter.news.send_modify(|news| news.hold = Some(hold));
            }
        }
    }
}

impl Ticket<'_> {
    /// From now on, the call hears what becomes of this approval.
    pub fn follow(&self, approval_id: &str) {
        if let Some(waiter) = self.waiters.0.lock().get_mut(&self.call_id) {
            waiter.approval_id = Some(approval_id.to_owned());
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.waiters.0.lock().remove(&self.call_id);
    }
}
