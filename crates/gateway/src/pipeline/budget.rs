//! Reserves a call's share of each budget before it is sent, and settles it after.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::{Claim, Mark, Reservation, Settlement, Shortfall};
use arrestor_rules::budget::Meter;
use arrestor_rules::call::{Call, Plane};
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::usage::Usd;
use chrono::Datelike;
use tokio_util::task::AbortOnDropHandle;

use super::in_background;
use super::totals::Subject;
use crate::Shared;
use crate::snapshot::Caller;

/// A running call renews it. A dead gateway's reservations end with it.
const LEASE: Duration = Duration::from_secs(15);

/// Dropping it gives the reservation back unused.
pub struct Reserved {
    shared: Arc<Shared>,
    meters: Vec<Meter>,
    settlement: Option<Settlement>,
    patience: Duration,
    renewal: AbortOnDropHandle<()>,
}

fn account(meter: Meter, call: &Call) -> u64 {
    let day = call.received_at.date_naive();
    let period = match meter {
        Meter::DailyUsd => day.to_string(),
        Meter::MonthlyUsd => format!("{}-{}", day.year(), day.month()),
        _ => call
            .session
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default(),
    };
    Digest::of_parts(&[meter.setting().as_bytes(), period.as_bytes()]).short()
}

/// `estimate` is the most that the call should cost, or `None` if it has no price.
pub async fn reserve(
    shared: &Arc<Shared>,
    caller: &Caller,
    call: &Call,
    estimate: Option<Usd>,
) -> Result<Option<Reserved>, Refusal> {
    let workspace = &caller.workspace;
    let applies = |meter: Meter| {
        (call.session.is_some() || !meter.is_per_session())
            && (call.plane == Plane::Llm || !meter.is_money())
    };
    let (meters, caps): (Vec<_>, Vec<_>) = workspace
        .settings
        .budget
        .caps()
        .filter(|(meter, _)| applies(*meter))
        .unzip();
    if estimate.is_none() && workspace.settings.budget.caps_money() {
        return Err(Cause::BudgetExceeded.saying(format_args!(
            "The model {} has no price, or none for `output`, so no budget in dollars can cover it",
            call.label()
        )));
    }
    if meters.is_empty() {
        return Ok(None);
    }
    let session = call
        .session
        .clone()
        .filter(|_| meters.iter().any(|meter| meter.is_per_session()));
    let subject = Subject {
        workspace_id: workspace.id.clone(),
        session,
        day: call.received_at.date_naive(),
    };
    let spend = shared.totals.read(&shared.link, subject).await?;
    let stored = [
        spend.session_calls,
        spend.session_cost,
        spend.day_cost,
        spend.month_cost,
    ];
    let claim = |(&meter, &cap): (&Meter, &u64)| {
        let amount = if meter.is_money() {
            estimate.unwrap_or_default().0
        } else {
            1
        };
        Claim {
            account: account(meter, call),
            amount,
            cap,
            stored: stored[meter as usize],
        }
    };
    let mut claims = Vec::from_iter(meters.iter().zip(&caps).map(claim));
    let amounts = claims.iter().map(|claim| (claim.account, 0)).collect();
    // Otherwise calls that cost nothing could evict the workspace's own accounts, with sessions that they invent.
    for (meter, _) in workspace.settings.budget.caps() {
        if !meter.is_per_session() && !applies(meter) {
            claims.push(Claim::keeping(account(meter, call), stored[meter as usize]));
        }
    }
    let shipped = spend
        .shipped
        .iter()
        .filter_map(|(boot, &offset)| {
            Some(Mark {
                boot: boot.parse().ok()?,
                offset,
            })
        })
        .collect();
    let (workspace_id, call_id, patience) = (
        workspace.id.clone(),
        call.id,
        workspace.settings.loops.cluster_timeout,
    );
    let (now_ms, lease_ms) = shared.clock.span_ms(LEASE);
    let reservation = Reservation {
        workspace_id: workspace_id.clone(),
        call_id,
        claims: claims.clone(),
        shipped,
        now_ms,
        lease_ms,
    };

    // Made first, because a reservation that is refused or abandoned may still stand on one gateway.
    let recorded_at = Mark {
        boot: shared.recorder.spool.boot,
        offset: 0,
    };
    let reserved = Reserved {
        shared: shared.clone(),
        settlement: Some(Settlement {
            workspace_id,
            call_id,
            amounts,
            recorded_at,
        }),
        renewal: AbortOnDropHandle::new(tokio::spawn(renew(
            shared.clone(),
            reservation.clone(),
            patience,
        ))),
        meters,
        patience,
    };
    let Err(Shortfall { claim, used }) = shared.cluster.reserve(reservation, patience).await else {
        return Ok(Some(reserved));
    };
    let (meter, Claim { amount, cap, .. }) = (reserved.meters[claim], &claims[claim]);
    let setting = meter.setting();
    Err(Cause::BudgetExceeded.saying(match meter.is_money() {
        true => format!(
            "`{setting}` is {}: {} is spent or reserved, and this call could cost {}",
            Usd(*cap),
            Usd(used),
            Usd(*amount)
        ),
        false => format!("`{setting}` is {cap}, and this session has made {used} calls"),
    }))
}

async fn renew(shared: Arc<Shared>, mut reservation: Reservation, patience: Duration) {
    reservation
        .claims
        .iter_mut()
        .for_each(|claim| claim.cap = u64::MAX);
    loop {
        tokio::time::sleep(LEASE / 3).await;
        (reservation.now_ms, reservation.lease_ms) = shared.clock.span_ms(LEASE);
        shared
            .cluster
            .reserve(reservation.clone(), patience)
            .await
            .ok();
    }
}

impl Reserved {
    /// `offset` is where the call's result ends in the spool.
    pub fn charge(&mut self, calls: u64, cost: Usd, offset: u64) {
        let Some(settlement) = &mut self.settlement else {
            return;
        };
        settlement.recorded_at.offset = offset;
        for (meter, (_, amount)) in self.meters.iter().zip(&mut settlement.amounts) {
            *amount = if meter.is_money() { cost.0 } else { calls };
        }
    }

    pub async fn settle(mut self) {
        // A renewal that came after the settlement would reserve the amount once more.
        self.renewal.abort();
        if let Some(settlement) = self.settlement.take() {
            self.shared.cluster.settle(settlement, self.patience).await;
        }
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        if let Some(settlement) = self.settlement.take() {
            let (shared, patience) = (self.shared.clone(), self.patience);
            in_background(async move { shared.cluster.settle(settlement, patience).await });
        }
    }
}
