//! One call that needs approval, from joining or opening the approval to claiming it.

use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::approval::DefaultAction;
use arrestor_rules::audit::Release;
use arrestor_rules::call::SessionId;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_wire::{Hold, HoldState, JoinRequest, OpenRequest};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use uuid::Uuid;

use super::machine::{Action, Event, Machine, Reason};
use super::outage_note::OutageNote;
use super::service::Joined;
use super::waiters::Ticket;
use super::{Approvals, ClaimGuard, HoldNotice};
use crate::admission::clearance::Approval;
use crate::admission::extras::Extras;
use crate::admission::policy::ApprovalNeed;
use crate::admission::{Clearance, Content, Gate, policy};
use crate::auth::Principal;
use crate::workspace::Workspace;

/// How long a call that Flightdeck reports as killed or paused waits for that to arrive in the list.
const KILL_ARRIVAL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct HeldCall<'a> {
    approvals: &'a Approvals,
    gate: &'a Gate,
    clearance: &'a Clearance,
    content: &'a Content<'a>,
    need: ApprovalNeed,
    extras: Extras,
    /// Stands for all that an approval is granted for.
    binding: Digest,
    stops: watch::Receiver<()>,
    ticket: Ticket<'a>,
}

/// The principal as the configuration has it after the wait, and what released its call.
type Released = (Arc<Principal>, Approval);

impl<'a> HeldCall<'a> {
    pub fn new(
        approvals: &'a Approvals,
        gate: &'a Gate,
        clearance: &'a Clearance,
        content: &'a Content<'a>,
        need: ApprovalNeed,
    ) -> Self {
        let extras = clearance.extras_to_review(content);
        let call = &clearance.call;
        let binding = extras.bind(call.binding(clearance.principal.id.digest()));
        Self {
            approvals,
            gate,
            clearance,
            content,
            binding: need.requirements.bind(binding),
            need,
            extras,
            // Each wait begins with a check of its own, so no kill falls before this subscription.
            stops: gate.containment.subscribe(),
            ticket: approvals.waiters.enter(call.id, (content.cancel_handle)()),
        }
    }

    /// Takes over the approval of an identical earlier call, if one is open or granted and unused.
    pub async fn join(&self) -> Joined {
        let request = JoinRequest {
            call_id: self.clearance.call.id.to_string(),
            binding: self.binding.0.to_vec(),
            cancel_handle: self.cancel_handle(),
        };
        self.approvals.service.join(&request).await
    }

    /// Opens an approval unless the call has joined one, and waits until that is claimed.
    pub(in crate::admission) async fn wait(
        mut self,
        joined: Joined,
        claim_guard: &mut ClaimGuard<'_>,
    ) -> Result<Released, Refusal> {
        if matches!(joined, Joined::Outage) {
            return Box::pin(self.take_default_action()).await;
        }

        // The note comes first. Should opening fail, the approval may exist all the same.
        let outage_note = self.outage_note(self.binding);
        if let Some(note) = &outage_note {
            note.write().await;
        }
        let hold = match joined {
            Joined::Approval(hold) => *hold,
            _ => Box::pin(self.open()).await.ok_or_else(unavailable)?,
        };
        if hold.state() == HoldState::TooMany {
            // Otherwise a flood of refused calls could evict the notes of held ones.
            if let Some(note) = &outage_note {
                note.withdraw().await;
            }
            return Err(self.too_many());
        }

        self.ticket.follow(&hold.approval_id);
        let approval_id = hold.approval_id.parse().map_err(|_| unavailable())?;
        let released = self.run_machine(hold, approval_id, claim_guard).await;
        let released = released.map_err(|refusal| refusal.for_approval(approval_id))?;
        if let Some(note) = &outage_note {
            note.remove().await;
        }
        Ok(released)
    }

    /// Does what the state machine says, and tells it what happens. `hold` is the latest report.
    async fn run_machine(
        &mut self,
        mut hold: Hold,
        approval_id: Uuid,
        claim_guard: &mut ClaimGuard<'_>,
    ) -> Result<Released, Refusal> {
        let expires_in = Duration::from_millis(hold.expires_in_ms);
        let notice = HoldNotice {
            approval_id,
            expires_at: self.gate.now() + expires_in,
        };
        let max_hold = self.workspace().settings.approval.max_hold;
        let mut machine = Machine::new(
            Instant::now(),
            expires_in,
            max_hold,
            self.content.notice_interval,
        );

        let mut principal = self.screen_again()?;
        let mut event = Event::Reported(hold.state());
        loop {
            event = match machine.step(event, Instant::now()) {
                Action::Wait { until } => {
                    let event = self.next_event(until, &mut hold).await;
                    principal = self.screen_again()?;
                    event
                }
                Action::Notify => {
                    (self.content.on_hold)(notice);
                    Event::Woken
                }
                Action::Claim => {
                    self.apply_policy_again(&principal)?;
                    claim_guard.arm(&principal, &self.clearance.call, approval_id);
                    match self.approvals.service.claim(self.workspace(), &hold).await {
                        Some(claimed) => {
                            hold = claimed;
                            Event::Claimed(hold.state())
                        }
                        None => Event::ClaimFailed,
                    }
                }
                Action::Send(release) => {
                    return Ok((principal, self.claimed(&hold, approval_id, release)));
                }
                Action::Refuse(reason) => return Err(Box::pin(self.refusal(reason, &hold)).await),
            };
        }
    }

    async fn next_event(&mut self, until: Instant, hold: &mut Hold) -> Event {
        tokio::select! {
            _ = self.ticket.news.changed() => match &self.ticket.news.borrow().hold {
                Some(reported) => {
                    *hold = reported.clone();
                    Event::Reported(hold.state())
                }
                None => Event::Woken,
            },
            _ = self.stops.changed() => Event::Woken,
            () = sleep_until(until) => Event::Timer,
            () = self.approvals.stopping.cancelled() => Event::GatewayStopping,
        }
    }

    /// Much can change while a call waits.
    fn screen_again(&self) -> Result<Arc<Principal>, Refusal> {
        if self.ticket.news.borrow().is_cancelled {
            return Err(cancelled());
        }
        let session = self.clearance.call.session.as_ref();
        self.gate.screen_again(&self.clearance.principal, session)
    }

    fn apply_policy_again(&self, principal: &Principal) -> Result<(), Refusal> {
        let ruling = policy::judge(
            principal,
            &self.clearance.call,
            self.content,
            self.gate.now(),
        );
        if let Some(denial) = ruling.denial {
            return Err(denial);
        }
        if !self.need.requirements.cover(&ruling.requirements) {
            return Err(rule_changed());
        }
        Ok(())
    }

    fn claimed(&mut self, claim: &Hold, approval_id: Uuid, release: Release) -> Approval {
        if release == Release::Granted {
            self.approvals.metrics.approvals_granted.inc();
        } else {
            self.approvals.metrics.approvals_timed_out.inc();
        }
        // An approval has the id of the call that opened it. Any other call is a retry.
        let is_retry = approval_id != self.clearance.call.id;
        let extras = if is_retry {
            Extras::parse(&claim.extras)
        } else {
            std::mem::take(&mut self.extras)
        };
        Approval {
            released_by: release,
            id: Some(approval_id),
            extras: Some(extras),
        }
    }

    /// In an outage, releases the call if the workspace wants that and no approval of it may exist.
    async fn take_default_action(self) -> Result<Released, Refusal> {
        if !self.releases_by_default() {
            return Err(unavailable());
        }
        // A gateway of the first release notes a call without its extras.
        let plain_binding = self
            .clearance
            .call
            .binding(self.clearance.principal.id.digest());
        let mut bindings = vec![self.binding, plain_binding];
        bindings.dedup();
        for binding in bindings {
            let Some(note) = self.outage_note(binding) else {
                return Err(unavailable());
            };
            if note.may_exist().await {
                return Err(unavailable());
            }
        }
        let principal = self.screen_again()?;
        Ok((
            principal,
            Approval {
                released_by: Release::Outage,
                id: None,
                extras: Some(self.extras),
            },
        ))
    }

    async fn open(&self) -> Option<Hold> {
        let hold = self
            .approvals
            .service
            .open(self.workspace(), &|| self.open_request())
            .await?;
        let is_new = hold.state() == HoldState::Pending && hold.approval_id == hold.call_id;
        if is_new {
            self.approvals.metrics.approvals_requested.inc();
        }
        Some(hold)
    }

    fn open_request(&self) -> OpenRequest {
        let call = &self.clearance.call;
        let principal = &self.clearance.principal;
        let rules = &principal.workspace.settings.approval;
        let redacted = self.clearance.edits.arguments.as_deref();
        OpenRequest {
            call_id: call.id.to_string(),
            binding: self.binding.0.to_vec(),
            workspace_id: principal.workspace.id.to_string(),
            key_name: principal.name.to_string(),
            key_digest: principal.id.as_bytes().to_vec(),
            session_id: call.session.as_ref().map(ToString::to_string),
            plane: call.plane.name().into(),
            target: call.target.to_string(),
            operation: call.operation.clone(),
            arguments: redacted.unwrap_or(self.content.arguments).to_owned(),
            arguments_digest: call.arguments_digest.0.to_vec(),
            rule: self.need.rule.clone(),
            timeout_seconds: rules.timeout_seconds,
            approve_on_timeout: self.releases_by_default(),
            trace_id: call.trace_id.to_string(),
            cancel_handle: self.cancel_handle(),
            max_open_per_key: rules.max_open_per_key,
            extras: self.extras.to_json(),
            issuer_id: principal
                .token
                .as_ref()
                .map(|token| token.issuer.spec.id.clone()),
            requirements: self.need.requirements_to_send(),
            caller_aliases: json!(principal.aliases()).to_string(),
        }
    }

    /// Whether the call goes if nobody decides. One that needs votes never does.
    fn releases_by_default(&self) -> bool {
        let default_action = self.workspace().settings.approval.default_action;
        default_action == DefaultAction::Approve && self.need.requirements.is_empty()
    }

    async fn refusal(&mut self, reason: Reason, hold: &Hold) -> Refusal {
        let metrics = &self.approvals.metrics;
        let call = &self.clearance.call;
        let label = call.label();
        match reason {
            Reason::HeldTooLong => pending("nobody has decided yet"),
            Reason::GatewayStopping => pending("this gateway is stopping"),
            Reason::Ended(HoldState::Superseded) => {
                pending("a newer identical call now waits for it")
            }
            Reason::Ended(HoldState::Denied) => {
                // Until some caller has claimed it, a denial answers every retry.
                self.approvals.service.claim(self.workspace(), hold).await;
                metrics.approvals_denied.inc();
                let separator = if hold.reason.is_empty() { "" } else { ": " };
                let why = &hold.reason;
                Cause::ApprovalDenied.saying(format_args!(
                    "A reviewer denied the call to {label}{separator}{why}"
                ))
            }
            Reason::Ended(HoldState::TimedOut) => {
                metrics.approvals_timed_out.inc();
                Cause::ApprovalTimeout.saying(format_args!(
                    "Nobody decided on the call to {label} in time"
                ))
            }
            Reason::Ended(HoldState::SessionKilled) => match &call.session {
                Some(session) => {
                    self.explain(Refusal::session_killed(session), session)
                        .await
                }
                None => unavailable(),
            },
            Reason::Ended(HoldState::KeyPaused) => {
                let principal = &self.clearance.principal;
                self.explain(Refusal::key_paused(&principal.name), &principal.pause_id)
                    .await
            }
            Reason::Ended(HoldState::KeyRevoked) => Refusal::invalid_key(),
            Reason::Ended(HoldState::WorkspaceDisabled) => {
                Refusal::workspace_disabled(&self.workspace().id)
            }
            Reason::Ended(HoldState::DatabaseRestored) => Cause::ApprovalUnavailable
                .saying("The approval was voided by a database restore; call again for a new one"),
            Reason::Ended(HoldState::RuleChanged) => rule_changed(),
            Reason::Ended(HoldState::Cancelled) => cancelled(),
            Reason::Ended(_) | Reason::NoVerdict => unavailable(),
        }
    }

    /// Completes the refusal for a kill or a pause that Flightdeck has reported. Its message, and
    /// the source that is recorded, are in the list, which may lag.
    async fn explain(&mut self, refusal: Refusal, id: &SessionId) -> Refusal {
        self.approvals.service.poll_now();
        let arrival = async {
            loop {
                if let Some(kill) = self.gate.containment.kill_of(&self.clearance.principal, id) {
                    return kill;
                }
                self.stops.changed().await.ok();
            }
        };
        match timeout(KILL_ARRIVAL_TIMEOUT, arrival).await {
            Ok(kill) => refusal.explained_by(&kill),
            Err(_) => refusal,
        }
    }

    fn too_many(&self) -> Refusal {
        let limit = self.workspace().settings.approval.max_open_per_key;
        Cause::TooManyApprovals.saying(format_args!(
            "This key already has {limit} approvals open (`approval.max-open-per-key`)"
        ))
    }

    fn workspace(&self) -> &'a Workspace {
        &self.clearance.principal.workspace
    }

    fn outage_note(&self, binding: Digest) -> Option<OutageNote<'a>> {
        OutageNote::new(
            &self.approvals.notes,
            self.workspace(),
            binding,
            self.clearance.call.id,
        )
    }

    fn cancel_handle(&self) -> Option<Vec<u8>> {
        (self.content.cancel_handle)().map(|handle| handle.0.to_vec())
    }
}

fn rule_changed() -> Refusal {
    Cause::ApprovalPending.saying(
        "A rule now asks for other approvers than this approval had. \
         Call again with the same arguments to ask them",
    )
}

fn cancelled() -> Refusal {
    Cause::Cancelled.saying("The caller cancelled this call while it waited for approval")
}

fn unavailable() -> Refusal {
    Cause::ApprovalUnavailable
        .saying("This call needs approval, and the approval service is unavailable")
}

fn pending(why: &str) -> Refusal {
    Cause::ApprovalPending.saying(format_args!(
        "The approval is still pending, and {why}. Call again with the same arguments to go on waiting"
    ))
}
