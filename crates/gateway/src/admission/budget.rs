//! Reserves a call's share of each budget before it is sent, and settles it after.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::{self as cluster, Claim, Cluster, Mark, Settlement, Shortfall, Wait};
use arrestor_rules::audit::Outcome;
use arrestor_rules::budget::{Meter, Overrun, Scope};
use arrestor_rules::call::{Call, Plane};
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::usage::Usd;
use arrestor_wire::Spend;
use chrono::Datelike;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::totals::{Subject, Totals};
use super::{Content, OutputRange};
use crate::audit::CallResult;
use crate::auth::Principal;
use crate::background;
use crate::clock::Clock;
use crate::link::Link;

/// How long a reservation lasts. A running call renews it, and a dead gateway's just end.
const LEASE: Duration = Duration::from_secs(15);
/// How often a call tries to reserve. Each cap may lower its output limit, and so may other calls.
const MAX_TRIES: u32 = 8;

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
    wait: Wait,
    meters: Vec<Meter>,
    /// `None` once it is settled.
    settlement: Option<Settlement>,
    renewal: Option<AbortOnDropHandle<()>>,
    /// The output limit that was reserved for, if that is lower than the call's own.
    pub(super) lowered_output_limit: Option<u64>,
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
        principal.budget.caps().next().is_some()
    }

    pub(super) async fn reserve(
        &self,
        principal: &Principal,
        call: &Call,
        content: &Content<'_>,
    ) -> Result<Option<Box<Reservation>>, Refusal> {
        let workspace = &principal.workspace;
        if content.estimate.is_none()
            && let Some((meter, cap)) = principal.budget.caps().find(|(meter, _)| meter.is_money())
        {
            return Err(unpriced(meter, cap, call));
        }
        let caps = Vec::from_iter(
            principal
                .budget
                .caps()
                .filter(|(meter, _)| applies(*meter, call)),
        );
        if caps.is_empty() {
            return Ok(None);
        }

        let spend = self.totals.read(subject(principal, call)).await?;
        let mut command = cluster::Reservation {
            workspace_id: workspace.state_id.clone(),
            call_id: call.id,
            claims: claims(
                principal,
                call,
                &caps,
                content.estimate.unwrap_or_default(),
                &spend,
            ),
            shipped: shipped_marks(&spend),
            now_ms: 0,
            lease_ms: 0,
        };
        let settlement = Settlement {
            workspace_id: workspace.state_id.clone(),
            call_id: call.id,
            amounts: command.claims[..caps.len()]
                .iter()
                .map(|claim| (claim.account, 0))
                .collect(),
            recorded_at: Mark {
                boot: self.boot,
                offset: 0,
            },
        };
        // Made first, because one that is refused or abandoned may still stand on some gateway.
        let mut reservation = Box::new(Reservation {
            cluster: self.cluster.clone(),
            wait: cluster_wait(principal, &caps),
            meters: caps.iter().map(|(meter, _)| *meter).collect(),
            settlement: Some(settlement),
            renewal: None,
            lowered_output_limit: None,
        });

        if let Err(Shortfall { claim, used }) = self
            .fit(&mut command, &mut reservation, content.output)
            .await
        {
            return Err(exceeded(
                reservation.meters[claim],
                &command.claims[claim],
                used,
                principal,
                call,
            ));
        }
        let renewal = renew(
            self.cluster.clone(),
            self.clock.clone(),
            command,
            reservation.wait,
        );
        reservation.renewal = Some(AbortOnDropHandle::new(tokio::spawn(renewal)));
        Ok(Some(reservation))
    }

    /// Has the cluster reserve the claims. Given an `output` range, it lowers those in dollars until they fit.
    async fn fit(
        &self,
        command: &mut cluster::Reservation,
        reservation: &mut Reservation,
        output: Option<&OutputRange<'_>>,
    ) -> Result<(), Shortfall> {
        let mut tries_left = MAX_TRIES;
        loop {
            (command.now_ms, command.lease_ms) = self.clock.span_ms(LEASE);
            let reserving = self.cluster.reserve(command.clone(), reservation.wait);
            let Err(shortfall) = reserving.await else {
                return Ok(());
            };
            tries_left -= 1;
            if tries_left == 0 || !reservation.meters[shortfall.claim].is_money() {
                return Err(shortfall);
            }

            let room = Usd(command.claims[shortfall.claim]
                .cap
                .saturating_sub(shortfall.used));
            let Some((limit, cost)) = output.and_then(|output| output.highest_within(room)) else {
                return Err(shortfall);
            };
            reservation.lowered_output_limit = Some(limit);
            for (meter, claim) in reservation.meters.iter().zip(&mut command.claims) {
                if meter.is_money() {
                    claim.amount = cost.0;
                }
            }
        }
    }
}

fn applies(meter: Meter, call: &Call) -> bool {
    let lacks_session = meter.scope() == Scope::Session && call.session.is_none();
    let is_free = meter.is_money() && call.plane != Plane::Llm;
    !lacks_session && !is_free
}

/// A caller's caps are there to stop a runaway, which is just what makes a cluster slow. So they
/// wait longer before each gateway counts for itself.
fn cluster_wait(principal: &Principal, caps: &[(Meter, u64)]) -> Wait {
    let timeout = principal.workspace.settings.loops.cluster_timeout;
    if caps.iter().any(|(meter, _)| meter.scope() == Scope::Key) {
        Wait::patient(timeout)
    } else {
        Wait::Brief(timeout)
    }
}

/// Whose totals the call's claims need.
fn subject(principal: &Principal, call: &Call) -> Subject {
    let mut subject = Subject {
        workspace_id: principal.workspace.id.clone(),
        state_id: principal.workspace.state_id.clone(),
        session: None,
        key_name: None,
        day: call.received_at.date_naive(),
    };
    for (meter, _) in principal.budget.caps() {
        match meter.scope() {
            Scope::Session if applies(meter, call) => subject.session.clone_from(&call.session),
            Scope::Key => subject.key_name = Some(principal.name.clone()),
            Scope::Session | Scope::Workspace => {}
        }
    }
    subject
}

/// One claim for each of `caps`, in their order, and then some that only keep an account.
fn claims(
    principal: &Principal,
    call: &Call,
    caps: &[(Meter, u64)],
    estimate: Usd,
    spend: &Spend,
) -> Vec<Claim> {
    let mut claims = Vec::new();
    for &(meter, cap) in caps {
        claims.push(Claim {
            account: account(meter, principal, call),
            amount: if meter.is_money() { estimate.0 } else { 1 },
            cap,
            stored: stored(meter, spend),
        });
    }
    // Otherwise free calls, in sessions that they invent, could evict the accounts that outlast a session.
    for (meter, _) in principal.budget.caps() {
        if meter.scope() != Scope::Session && !applies(meter, call) {
            claims.push(Claim::keeping(
                account(meter, principal, call),
                stored(meter, spend),
            ));
        }
    }
    claims
}

/// The number under which the cluster counts this meter, for the call's session, caller and period.
fn account(meter: Meter, principal: &Principal, call: &Call) -> u64 {
    let day = call.received_at.date_naive();
    // Redis shares accounts with the first release, so these spellings must stay.
    let period = match meter {
        Meter::MonthlyUsd | Meter::KeyMonthlyUsd => format!("{}-{}", day.year(), day.month()),
        _ => day.to_string(),
    };
    let subject = match meter.scope() {
        Scope::Session => call
            .session
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default(),
        Scope::Key => format!("{period} {}", principal.name),
        Scope::Workspace => period,
    };
    Digest::of_parts(&[meter.setting().as_bytes(), subject.as_bytes()]).short()
}

/// What Postgres has for this meter.
fn stored(meter: Meter, spend: &Spend) -> u64 {
    match meter {
        Meter::SessionCalls => spend.session_calls,
        Meter::SessionUsd => spend.session_cost,
        Meter::KeyDailyCalls => spend.key_day_calls,
        Meter::KeyDailyUsd => spend.key_day_cost,
        Meter::KeyMonthlyUsd => spend.key_month_cost,
        Meter::DailyUsd => spend.day_cost,
        Meter::MonthlyUsd => spend.month_cost,
        // Only the cluster counts a rate.
        Meter::KeyCallsPerMinute => 0,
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

fn exceeded(meter: Meter, claim: &Claim, used: u64, principal: &Principal, call: &Call) -> Refusal {
    let setting = meter.setting();
    let (whose, who) = match meter.scope() {
        Scope::Key => (format!(" for '{}'", principal.name), "this caller"),
        Scope::Session | Scope::Workspace => (String::new(), "this session"),
    };
    let message = if meter.is_money() {
        format!(
            "`{setting}` is {}{whose}: {} is spent or reserved, and this call could cost {}",
            Usd(claim.cap),
            Usd(used),
            Usd(claim.amount)
        )
    } else {
        format!(
            "`{setting}` is {}{whose}, and {who} has made {used} calls",
            claim.cap
        )
    };
    Refusal {
        overrun: Some(Overrun::new(meter, claim.cap, Some(used), call.received_at).into()),
        ..Cause::BudgetExceeded.saying(message)
    }
}

fn unpriced(meter: Meter, cap: u64, call: &Call) -> Refusal {
    let others = if call.models.is_empty() {
        ""
    } else {
        ", or another that the request names,"
    };
    Refusal {
        overrun: Some(Overrun::new(meter, cap, None, call.received_at).into()),
        ..Cause::BudgetExceeded.saying(format_args!(
            "The model {}{others} has no price, or none for `output`, so no budget in dollars can cover it",
            call.label()
        ))
    }
}

async fn renew(
    cluster: Arc<Cluster>,
    clock: Arc<Clock>,
    mut command: cluster::Reservation,
    wait: Wait,
) {
    // The call is running already, so no cap may refuse it now.
    for claim in &mut command.claims {
        claim.cap = u64::MAX;
    }
    loop {
        tokio::time::sleep(LEASE / 3).await;
        (command.now_ms, command.lease_ms) = clock.span_ms(LEASE);
        cluster.reserve(command.clone(), wait).await.ok();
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
        self.renewal = None;
        if let Some(settlement) = self.settlement.take() {
            self.cluster.settle(settlement, self.wait).await;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(settlement) = self.settlement.take() {
            let cluster = self.cluster.clone();
            let wait = self.wait;
            background::spawn(async move { cluster.settle(settlement, wait).await });
        }
    }
}
