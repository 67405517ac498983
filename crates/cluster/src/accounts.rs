//! Budget counters. Postgres owns spend; these add what it has not been sent yet, and what is reserved.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use hashlink::LinkedHashMap;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The limit for each workspace, as for loop histories. An account that is evicted starts again
/// from Postgres.
const MAX_ACCOUNTS: usize = 200_000;
/// How many separate charges an account keeps for one gateway run.
const MAX_CHARGES: usize = 1000;
/// How long an account is kept after its last use.
pub const IDLE_MS: i64 = 24 * 3_600_000;

/// A place in one gateway run's audit spool.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Mark {
    pub boot: Uuid,
    pub offset: u64,
}

/// An amount that a call wants from one account, whose total must stay within `cap`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub account: u64,
    pub amount: u64,
    pub cap: u64,
    /// The account's total in Postgres, as last read.
    pub stored: u64,
}

impl Claim {
    /// Makes a claim that takes nothing, and always fits. It only counts as a use, so that newer
    /// accounts do not evict this one.
    pub fn keeping(account: u64, stored: u64) -> Self {
        Self {
            account,
            amount: 0,
            cap: u64::MAX,
            stored,
        }
    }

    pub(crate) fn only_keeps_account(&self) -> bool {
        self.amount == 0 && self.cap == u64::MAX
    }
}

/// A call's request for budget, which takes all of its claims or none. Repeating it takes nothing
/// more, and extends its lease.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reservation {
    pub workspace_id: Arc<str>,
    pub call_id: Uuid,
    pub claims: Vec<Claim>,
    /// How far each spool had been stored when the totals were read.
    pub shipped: Vec<Mark>,
    pub now_ms: i64,
    pub lease_ms: i64,
}

/// The end of a reservation, with what the call really took.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settlement {
    pub workspace_id: Arc<str>,
    pub call_id: Uuid,
    /// Each account, with what the call really took from it.
    pub amounts: Vec<(u64, u64)>,
    /// The end of the record that takes those amounts to Postgres.
    pub recorded_at: Mark,
}

/// The claim that does not fit, and how much of its account is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shortfall {
    pub claim: usize,
    pub used: u64,
}

/// One budget's counters: what Postgres has, what is on its way there, and what is reserved.
#[derive(Default, Serialize, Deserialize)]
struct Account {
    stored: u64,
    /// The charges that Postgres does not have yet, by gateway run and oldest first. Each is an
    /// offset in that run's spool, and an amount.
    unshipped: HashMap<Uuid, VecDeque<(u64, u64)>>,
    unshipped_total: u64,
    /// The open reservations, by call. Each is an amount, and when its lease ends.
    reserved: HashMap<Uuid, (u64, i64)>,
    used_at_ms: i64,
}

impl Account {
    /// Takes on a newer stored total, and drops the charges that it includes. So each charge is
    /// counted once: here until its record is stored, and in the stored total from then on.
    fn catch_up(&mut self, stored: u64, shipped: &[Mark]) {
        self.stored = self.stored.max(stored);
        for mark in shipped {
            let Some(charges) = self.unshipped.get_mut(&mark.boot) else {
                continue;
            };
            while let Some((_, amount)) = charges.pop_front_if(|(offset, _)| *offset <= mark.offset)
            {
                self.unshipped_total -= amount;
            }
        }
        self.unshipped.retain(|_, charges| !charges.is_empty());
    }

    fn charge(&mut self, amount: u64, Mark { boot, offset }: Mark) {
        self.unshipped_total += amount;
        let charges = self.unshipped.entry(boot).or_default();
        let is_full = charges.len() >= MAX_CHARGES;
        if is_full && let Some((last_offset, last_amount)) = charges.back_mut() {
            // While Flightdeck is down, charges merge, and so count until the last of them is stored.
            *last_offset = offset.max(*last_offset);
            *last_amount += amount;
        } else {
            charges.push_back((offset, amount));
        }
    }
}

/// Each workspace's accounts, least recently used first.
#[derive(Default, Serialize, Deserialize)]
pub struct Accounts(HashMap<Arc<str>, LinkedHashMap<u64, Account>>);

impl Accounts {
    /// Reserves every claim, or reports the first one that does not fit.
    pub fn reserve(&mut self, call: &Reservation) -> Result<(), Shortfall> {
        let accounts = self.0.entry(call.workspace_id.clone()).or_default();

        let mut verdict = Ok(());
        for (index, claim) in call.claims.iter().enumerate() {
            // Taking the account out and putting it back makes it the most recently used.
            let mut account = accounts.remove(&claim.account).unwrap_or_default();
            account.used_at_ms = call.now_ms;
            account.catch_up(claim.stored, &call.shipped);
            account
                .reserved
                .retain(|id, (_, until_ms)| *id != call.call_id && call.now_ms < *until_ms);
            let reserved: u64 = account.reserved.values().map(|(amount, _)| amount).sum();
            let used = account.stored + account.unshipped_total + reserved;
            if used.saturating_add(claim.amount) > claim.cap && verdict.is_ok() {
                verdict = Err(Shortfall { claim: index, used });
            }
            accounts.insert(claim.account, account);
        }

        if verdict.is_ok() {
            for claim in call.claims.iter().filter(|claim| claim.amount > 0) {
                let until_ms = call.now_ms + call.lease_ms;
                let account = &mut accounts[&claim.account];
                account
                    .reserved
                    .insert(call.call_id, (claim.amount, until_ms));
            }
        }

        while accounts.len() > MAX_ACCOUNTS {
            accounts.pop_front();
        }
        verdict
    }

    pub fn settle(&mut self, call: &Settlement) {
        let Some(accounts) = self.0.get_mut(&call.workspace_id) else {
            return;
        };
        for (account, amount) in &call.amounts {
            let Some(account) = accounts.get_mut(account) else {
                continue;
            };
            account.reserved.remove(&call.call_id);
            if *amount > 0 {
                account.charge(*amount, call.recorded_at);
            }
        }
    }

    pub fn expire(&mut self, now_ms: i64) {
        self.0.retain(|_, accounts| {
            while let Some((_, oldest)) = accounts.front()
                && oldest.used_at_ms + IDLE_MS <= now_ms
            {
                accounts.pop_front();
            }
            !accounts.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOOT: Uuid = Uuid::from_u128(9);

    fn reservation(
        call: u128,
        amount: u64,
        (stored, offset): (u64, u64),
        now_ms: i64,
    ) -> Reservation {
        let claims = vec![Claim {
            account: 1,
            amount,
            cap: 100,
            stored,
        }];
        let shipped = vec![Mark { boot: BOOT, offset }];
        Reservation {
            workspace_id: "w".into(),
            call_id: Uuid::from_u128(call),
            claims,
            shipped,
            now_ms,
            lease_ms: 30,
        }
    }

    #[test]
    fn a_charge_counts_once_on_its_way_to_postgres_and_a_lease_ends() {
        let mut accounts = Accounts::default();
        let used = |accounts: &mut Accounts, ledger, now| {
            accounts
                .reserve(&reservation(0, 999, ledger, now))
                .unwrap_err()
                .used
        };
        for call in [1, 1, 2] {
            accounts
                .reserve(&reservation(call, 40, (10, 0), 0))
                .unwrap();
        }
        assert_eq!(used(&mut accounts, (10, 0), 0), 90);

        let recorded_at = Mark {
            boot: BOOT,
            offset: 500,
        };
        let call_id = Uuid::from_u128(1);
        accounts.settle(&Settlement {
            workspace_id: "w".into(),
            call_id,
            amounts: vec![(1, 5)],
            recorded_at,
        });
        // Before the record is stored, after that, and by a gateway that has not heard of it.
        for ledger in [(10, 499), (15, 500), (10, 0)] {
            assert_eq!(used(&mut accounts, ledger, 0), 55);
        }
        assert_eq!(used(&mut accounts, (15, 500), 30), 15);
    }

    #[test]
    fn invented_sessions_evict_no_account_that_their_calls_keep() {
        let mut accounts = Accounts::default();
        accounts.reserve(&reservation(1, 80, (0, 0), 0)).unwrap();
        for session in 2..=2 + MAX_ACCOUNTS as u64 {
            let own = Claim {
                account: session,
                amount: 1,
                cap: 100,
                stored: 0,
            };
            let claims = vec![own, Claim::keeping(1, 0)];
            accounts
                .reserve(&Reservation {
                    claims,
                    ..reservation(session.into(), 0, (0, 0), 0)
                })
                .unwrap();
        }
        assert_eq!(
            accounts.reserve(&reservation(0, 80, (0, 0), 0)),
            Err(Shortfall { claim: 0, used: 80 })
        );
    }
}
