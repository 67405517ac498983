//! A limited amount of something, of which no principal can take all.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::auth::PrincipalId;

/// How much of a pool one principal may have.
#[derive(Clone, Copy)]
pub enum Share {
    AtMost(usize),
    /// Half of what the others leave, so that a few principals together cannot take all either.
    HalfOfTheRest,
}

pub struct Pool {
    capacity: usize,
    share: Share,
    taken: Mutex<Taken>,
    given_back: Notify,
}

#[derive(Default)]
struct Taken {
    total: usize,
    by_principal: HashMap<PrincipalId, usize>,
}

/// A part of a pool. Dropping it gives that back.
pub struct Lease {
    pool: Arc<Pool>,
    principal: PrincipalId,
    amount: usize,
}

impl Pool {
    pub fn new(capacity: usize, share: Share) -> Arc<Self> {
        Arc::new(Self {
            capacity,
            share,
            taken: Mutex::default(),
            given_back: Notify::new(),
        })
    }

    pub fn taken(&self) -> usize {
        self.taken.lock().total
    }

    /// `None` if this principal's share has no room for so much.
    pub fn try_lease(self: &Arc<Self>, principal: PrincipalId, amount: usize) -> Option<Lease> {
        let mut lease = self.empty_lease(principal);
        lease.try_grow_to(amount).then_some(lease)
    }

    pub fn empty_lease(self: &Arc<Self>, principal: PrincipalId) -> Lease {
        Lease {
            pool: self.clone(),
            principal,
            amount: 0,
        }
    }
}

impl Lease {
    /// Returns whether the lease now covers this amount.
    pub fn try_grow_to(&mut self, amount: usize) -> bool {
        if amount <= self.amount {
            return true;
        }
        let growth = amount - self.amount;
        let pool = &self.pool;
        let mut taken = pool.taken.lock();

        let own = taken
            .by_principal
            .get(&self.principal)
            .copied()
            .unwrap_or(0);
        let left_by_others = pool.capacity - (taken.total - own);
        let allowed = match pool.share {
            Share::AtMost(most) => left_by_others.min(most),
            Share::HalfOfTheRest => left_by_others / 2,
        };
        if own + growth > allowed {
            return false;
        }

        taken.total += growth;
        taken.by_principal.insert(self.principal, own + growth);
        self.amount = amount;
        true
    }

    /// Waits until the lease covers this amount.
    pub(super) async fn grow_to(&mut self, amount: usize) {
        let pool = self.pool.clone();
        loop {
            // Subscribed first, so that nothing given back after the attempt is missed.
            let given_back = pool.given_back.notified();
            if self.try_grow_to(amount) {
                return;
            }
            given_back.await;
        }
    }

    pub(super) fn shrink_to(&mut self, amount: usize) {
        if amount >= self.amount {
            return;
        }
        let surplus = self.amount - amount;
        self.amount = amount;

        let mut taken = self.pool.taken.lock();
        taken.total -= surplus;
        if let Some(own) = taken.by_principal.get_mut(&self.principal) {
            *own -= surplus;
            if *own == 0 {
                taken.by_principal.remove(&self.principal);
            }
        }
        drop(taken);
        self.pool.given_back.notify_waiters();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
