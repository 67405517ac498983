//! Reserves a call's share of each budget before it is sent, and settles it after.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::{self as cluster, Claim, Cluster, Mark, Settlement, Shortfall};
use arrestor_rules::audit::Outcome;
use arrestor_rules::budget::Meter;
use arrestor_rules::call::{Call, Plane};
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::usage::Usd;
use arrestor_wire::Spend;
use chrono::Datelike;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::totals::{Subject, Totals};
use crate::audit::CallResult;
use crate::auth::Principal;
use crate::background;
use crate::clock::Clock;
use crate::link::Link;

/// How long a reservation lasts. A running call renews it, and a dead gateway's just end.
const LEASE: Duration = Duration::from_secs(15);

pub struct Budgets {
    cluster: Arc<Cluster>,
    clock: Arc<Clock>,
    totals: Totals,
    /// Names this run of the gateway, in whose spool the results are.
    boot: Uuid,
}

/// A call's share of the budgets. Dropping it settles it at what was charged, if anything.
pub(super) struct Reservation {
    cluster: Arc<Cluster>,
    cluster_timeout: Duration,
    meters: Vec<Meter>,
    /// `None` once it is settled.
    settlement: Option<Settlement>,
    renewal: AbortOnDropHandle<()>,
}

impl Budgets {
    pub fn new(cluster: Arc<Cluster>, clock: Arc<Clock>, link: Arc<Link>, boot: Uuid) -> Self {
        Self {
            cluster,
            clock,
            totals: Totals::new(link),
            boot,
        }
    }

    pub(super) fn has_caps(principal: &Principal) -> bool {
        principal.workspace.settings.budget.caps().next().is_some()
    }

    /// `estimate` is the most that the call should cost, or `None` if it has no price.
    pub(super) async fn reserve(
        &self,
        principal: &Principal,
        call: &Call,
        estimate: Option<Usd>,
    ) -> Result<Option<Box<Reservation>>, Refusal> {
        let workspace = &principal.workspace;
        let budget = &workspace.settings.budget;
        if estimate.is_none() && budget.caps_money() {
            return Err(Cause::BudgetExceeded.saying(format_args!(
                "The model {} has no price, or none for `output`, so no budget in dollars can cover it",
                call.label()
            )));
        }
        let caps: Vec<(Meter, u64)> = budget
            .caps()
            .filter(|(meter, _)| applies(*meter, call))
            .collect();
        if caps.is_empty() {
            return Ok(None);
        }

        let has_session_cap = caps.iter().any(|(meter, _)| meter.is_per_session());
        let subject = Subject {
            workspace_id: workspace.id.clone(),
            session: if has_session_cap {
                call.session.clone()
            } else {
                None
            },
            day: call.received_at.date_naive(),
        };
        let spend = self.totals.read(subject).await?;

        let mut claims = Vec::new();
        for &(meter, cap) in &caps {
            let amount = if meter.is_money() {
                estimate.unwrap_or_default().0
            } else {
                1
            };
            claims.push(Claim {
                account: account(meter, call),
                amount,
                cap,
                stored: stored(meter, &spend),
            });
        }
        let settlement = Settlement {
            workspace_id: workspace.id.clone(),
            call_id: call.id,
            amounts: claims.iter().map(|claim| (claim.account, 0)).collect(),
            recorded_at: Mark {
                boot: self.boot,
                offset: 0,
            },
        };
        // Otherwise free calls, in sessions that they invent, could evict the workspace's accounts.
        for (meter, _) in budget.caps() {
            if !meter.is_per_session() && !applies(meter, call) {
                claims.push(Claim::keeping(account(meter, call), stored(meter, &spend)));
            }
        }

        let (now_ms, lease_ms) = self.clock.span_ms(LEASE);
        let command = cluster::Reservation {
            workspace_id: workspace.id.clone(),
            call_id: call.id,
            claims: claims.clone(),
            shipped: shipped_marks(&spend),
            now_ms,
            lease_ms,
        };
        let cluster_timeout = workspace.settings.loops.cluster_timeout;
        let renewal = renew(
            self.cluster.clone(),
            self.clock.clone(),
            command.clone(),
            cluster_timeout,
        );
        // Made first, because one that is refused or abandoned may still stand on some gateway.
        let reservation = Box::new(Reservation {
            cluster: self.cluster.clone(),
            cluster_timeout,
            meters: caps.iter().map(|(meter, _)| *meter).collect(),
            settlement: Some(settlement),
            renewal: AbortOnDropHandle::new(tokio::spawn(renewal)),
        });
        match self.cluster.reserve(command, cluster_timeout).await {
            Ok(()) => Ok(Some(reservation)),
            Err(Shortfall { claim, used }) => {
                Err(exceeded(reservation.meters[claim], &claims[claim], used))
            }
        }
    }
}

fn applies(meter: Meter, call: &Call) -> bool {
    let lacks_session = meter.is_per_session() && call.session.is_none();
    let is_free = meter.is_money() && call.plane != Plane::Llm;
    !lacks_session && !is_free
}

/// The number under which the cluster counts this meter, for the call's session or period.
fn account(meter: Meter, call: &Call) -> u64 {
    let day = call.received_at.date_naive();
    let period = match meter {
        Meter::DailyUsd => day.to_string(),
        Meter::MonthlyUsd => format!("{}-{}", day.year(), day.month()),
        Meter::SessionCalls | Meter::SessionUsd => call
            .session
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default(),
    };
    Digest::of_parts(&[meter.setting().as_bytes(), period.as_bytes()]).short()
}

/// What Postgres has for this meter.
fn stored(meter: Meter, spend: &Spend) -> u64 {
    match meter {
        Meter::SessionCalls => spend.session_calls,
        Meter::SessionUsd => spend.session_cost,
        Meter::DailyUsd => spend.day_cost,
        Meter::MonthlyUsd => spend.month_cost,
    }
}

/// How far into each spool those totals reach.
fn shipped_marks(spend: &Spend) -> Vec<Mark> {
    let mark = |(boot, offset): (&String, &u64)| {
        Some(Mark {
            boot: boot.parse().ok()?,
            offset: *offset,
        })
    };
    spend.shipped.iter().filter_map(mark).collect()
}

fn exceeded(meter: Meter, claim: &Claim, used: u64) -> Refusal {
    let setting = meter.setting();
    let message = if meter.is_money() {
        format!(
            "`{setting}` is {}: {} is spent or reserved, and this call could cost {}",
            Usd(claim.cap),
            Usd(used),
            Usd(claim.amount)
        )
    } else {
        format!(
            "`{setting}` is {}, and this session has made {used} calls",
            claim.cap
        )
    };
    Cause::BudgetExceeded.saying(message)
}

async fn renew(
    cluster: Arc<Cluster>,
    clock: Arc<Clock>,
    mut command: cluster::Reservation,
    timeout: Duration,
) {
    // The call is running already, so no cap may refuse it now.
    for claim in &mut command.claims {
        claim.cap = u64::MAX;
    }
    loop {
        tokio::time::sleep(LEASE / 3).await;
        (command.now_ms, command.lease_ms) = clock.span_ms(LEASE);
        cluster.reserve(command.clone(), timeout).await.ok();
    }
}

impl Reservation {
    /// `spool_offset` is where the call's result ends in the spool.
    pub(super) fn charge(&mut self, result: &CallResult, spool_offset: u64) {
        let Some(settlement) = &mut self.settlement else {
            return;
        };
        let cost = result
            .usage
            .and_then(|usage| usage.cost_usd)
            .unwrap_or_default();
        let calls = u64::from(result.outcome != Outcome::NotSent);
        settlement.recorded_at.offset = spool_offset;
        for (meter, (_account, amount)) in self.meters.iter().zip(&mut settlement.amounts) {
            *amount = if meter.is_money() { cost.0 } else { calls };
        }
    }

    pub(super) async fn settle(mut self: Box<Self>) {
        // A renewal that came after the settlement would reserve the amount once more.
        self.renewal.abort();
        if let Some(settlement) = self.settlement.take() {
            self.cluster.settle(settlement, self.cluster_timeout).await;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(settlement) = self.settlement.take() {
            let cluster = self.cluster.clone();
            let timeout = self.cluster_timeout;
            background::spawn(async move { cluster.settle(settlement, timeout).await });
        }
    }
}
