//! Holds one call until its approval is claimed, or can no longer be.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::NoteKind;
use arrestor_rules::Time;
use arrestor_rules::approval::{DefaultAction, MIN_DECISION_LIFETIME};
use arrestor_rules::audit::Release;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_wire::{Hold, HoldState, JoinRequest, OpenRequest};
use chrono::SecondsFormat;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use uuid::Uuid;

use super::holds::{Ticket, ask};
use super::{ClaimGuard, Extras, Note, Proposal, authenticate, policy, screen};
use crate::Shared;
use crate::link::Client;
use crate::snapshot::Caller;

/// Time for Flightdeck's own verdict on an expiry to arrive, before its silence counts as an outage.
const EXPIRY_GRACE: Duration = Duration::from_millis(2500);
/// What a note reads once several calls rely on it. Until then it has the id of the call that wrote it.
const SHARED: Option<&str> = Some("open");

/// What the caller of a held call is told.
#[derive(Clone, Copy)]
pub struct Waiting {
    pub approval_id: Uuid,
    pub expires_at: Time,
}

impl std::fmt::Display for Waiting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let expires_at = self.expires_at.to_rfc3339_opts(SecondsFormat::Secs, true);
        write!(
            f,
            "Waiting for approval {}, which expires at {expires_at}",
            self.approval_id
        )
    }
}

#[derive(Clone, Copy)]
pub struct Released {
    pub by: Release,
    pub approval_id: Option<Uuid>,
}

enum Joined {
    Nothing,
    Approval(Hold),
    /// Flightdeck is there, but has not said whether there is an approval.
    Unknown,
    Outage,
}

pub struct Approval<'a> {
    shared: &'a Shared,
    caller: &'a Caller,
    proposal: &'a Proposal<'a>,
    rule: String,
    /// The call's own, and after a claim those that were approved.
    extras: Extras,
    binding: Digest,
    kills: watch::Receiver<()>,
    ticket: Ticket<'a>,
    joined: Joined,
}

impl<'a> Approval<'a> {
    pub fn new(
        shared: &'a Shared,
        caller: &'a Caller,
        proposal: &'a Proposal<'a>,
        rule: String,
        extras: Extras,
    ) -> Result<Self, Refusal> {
        let binding = extras.bind(proposal.call.binding(&caller.key));
        let ticket = shared.holds.enter(caller.key, proposal)?;
        // Each wait begins with a check of its own, so no kill falls between that and this subscription.
        let kills = shared.containment.subscribe();
        Ok(Self {
            shared,
            caller,
            proposal,
            rule,
            extras,
            binding,
            kills,
            ticket,
            joined: Joined::Nothing,
        })
    }

    /// Takes over the approval of an identical earlier call, if one is open or granted and unused.
    ///
    /// Returns whether this call is, or may be, such a retry.
    pub async fn join(&mut self) -> bool {
        let request = &JoinRequest {
            call_id: self.proposal.call.id.to_string(),
            binding: self.binding.0.to_vec(),
            cancel_handle: (self.proposal.cancel_handle)().map(|handle| handle.0.to_vec()),
        };
        let answer = ask(
            self.shared,
            &self.shared.holds.joins,
            |mut client| async move { client.join_approval(request.clone()).await },
        )
        .await;
        self.joined = match answer {
            Some(answer) if !answer.is_busy => {
                answer.hold.map_or(Joined::Nothing, Joined::Approval)
            }
            _ if Box::pin(self.shared.link.is_outage()).await => Joined::Outage,
            _ => Joined::Unknown,
        };
        matches!(self.joined, Joined::Approval(_) | Joined::Unknown)
    }

    /// The extras that the call is to be sent with, once it is released.
    pub fn into_extras(self) -> Extras {
        self.extras
    }

    /// Returns the caller as the configuration has it after the wait.
    pub async fn wait(
        &mut self,
        guard: &mut ClaimGuard<'_>,
    ) -> Result<(Arc<Caller>, Released), Refusal> {
        let joined = std::mem::replace(&mut self.joined, Joined::Nothing);
        if matches!(joined, Joined::Outage) {
            return self.default_action().await;
        }
        // Before opening: should that fail, the approval may exist all the same, and then only a claim may release.
        let note = self.note(self.binding);
        let own_text = self.proposal.call.id.to_string();
        if let Some(note) = &note {
            write_note(note, &own_text).await;
        }
        let hold = match joined {
            Joined::Approval(hold) => hold,
            _ => Box::pin(self.open()).await.ok_or_else(unavailable)?,
        };
        if hold.state() == HoldState::TooMany {
            // Otherwise a flood of refused calls could evict the notes of held ones.
            if let Some(note) = note {
                note.swap(Some(&own_text), None).await;
            }
            let limit = self.caller.workspace.settings.approval.max_open_per_key;
            return Err(Cause::TooManyApprovals.saying(format_args!(
                "This key already has {limit} approvals open (`approval.max-open-per-key`)"
            )));
        }
        self.ticket.follow(&hold.approval_id);
        let approval_id = hold.approval_id.parse().map_err(|_| unavailable())?;
        let claimed = self.claim_when_decided(hold, approval_id, guard).await;
        let (caller, by) = claimed.map_err(|refusal| refusal.for_approval(approval_id))?;
        if let Some(note) = note {
            note.swap(Some(&own_text), None).await;
            note.swap(SHARED, None).await;
        }
        Ok((
            caller,
            Released {
                by,
                approval_id: Some(approval_id),
            },
        ))
    }

    /// Where an outage releases calls, this tells every gateway that such a call has an approval already.
    fn note(&self, binding: Digest) -> Option<Note<'a>> {
        let rules = &self.caller.workspace.settings.approval;
        let until_timeout = Duration::from_secs(rules.timeout_seconds.into());
        let until_unclaimable = until_timeout + until_timeout.max(MIN_DECISION_LIFETIME);
        (rules.default_action == DefaultAction::Approve).then(|| {
            Note::new(
                self.shared,
                self.caller,
                NoteKind::Approval,
                &binding.0,
                until_unclaimable,
            )
        })
    }

    async fn default_action(&self) -> Result<(Arc<Caller>, Released), Refusal> {
        // A gateway of the first release notes a call without its extras.
        let mut bindings = vec![self.binding, self.proposal.call.binding(&self.caller.key)];
        bindings.dedup();
        for binding in bindings {
            match self.note(binding) {
                Some(note) if !note.may_exist().await => {}
                _ => return Err(unavailable()),
            }
        }
        Ok((
            self.recheck()?,
            Released {
                by: Release::Outage,
                approval_id: None,
            },
        ))
    }

    async fn open(&self) -> Option<Hold> {
        let (call, rules) = (
            &self.proposal.call,
            &self.caller.workspace.settings.approval,
        );
        let request = || OpenRequest {
            call_id: call.id.to_string(),
            binding: self.binding.0.to_vec(),
            workspace_id: self.caller.workspace.id.to_string(),
            key_name: self.caller.key_name.to_string(),
            key_digest: self.caller.key.0.to_vec(),
            session_id: call.session.as_ref().map(ToString::to_string),
            plane: call.plane.name().into(),
            target: call.target.to_string(),
            operation: call.operation.clone(),
            arguments: self
                .proposal
                .edits
                .arguments
                .as_deref()
                .unwrap_or(self.proposal.arguments)
                .to_owned(),
            arguments_digest: call.arguments_digest.0.to_vec(),
            rule: self.rule.clone(),
            timeout_seconds: rules.timeout_seconds,
            approve_on_timeout: rules.default_action == DefaultAction::Approve,
            trace_id: call.trace_id.to_string(),
            cancel_handle: (self.proposal.cancel_handle)().map(|handle| handle.0.to_vec()),
            max_open_per_key: rules.max_open_per_key,
            extras: self.extras.to_json(),
        };
        let hold = ask(
            self.shared,
            &self.shared.holds.change_lane(self.caller),
            |mut client| async move { client.open_approval(request()).await },
        )
        .await?;
        if hold.state() == HoldState::Pending && hold.approval_id == hold.call_id {
            self.shared.metrics.approvals_requested.inc();
        }
        Some(hold)
    }

    async fn claim_when_decided(
        &mut self,
        mut hold: Hold,
        approval_id: Uuid,
        guard: &mut ClaimGuard<'_>,
    ) -> Result<(Arc<Caller>, Release), Refusal> {
        let metrics = &self.shared.metrics;
        let (mut next_notice, time_left) =
            (Instant::now(), Duration::from_millis(hold.expires_in_ms));
        let waiting = Waiting {
            approval_id,
            expires_at: self.shared.clock.now() + time_left,
        };
        let deadline = next_notice + time_left + EXPIRY_GRACE;
        let max_hold = self.caller.workspace.settings.approval.max_hold;
        let answer_by = max_hold
            .map(|max_hold| next_notice + max_hold)
            .filter(|end| *end < deadline);
        loop {
            let caller = self.recheck()?;
            if release(&hold).is_some() {
                policy(&caller, self.proposal, self.shared.clock.now())
                    .denial
                    .map_or(Ok(()), Err)?;
                guard.arm(&caller, &self.proposal.call, approval_id);
                if let Some(claim) = self.claim(&hold).await {
                    let Some(by) = release(&claim) else {
                        return Err(self.ended(&claim).await);
                    };
                    let counter = if by == Release::Granted {
                        &metrics.approvals_granted
                    } else {
                        &metrics.approvals_timed_out
                    };
                    counter.inc();
                    // An approval has the id of the call that opened it. Any other call is a retry.
                    if approval_id != self.proposal.call.id {
                        self.extras = Extras::parse(&claim.extras);
                    }
                    return Ok((caller, by));
                }
            } else if hold.state() != HoldState::Pending {
                return Err(self.ended(&hold).await);
            }
            tokio::select! {
                _ = self.ticket.news.changed() => hold = self.ticket.news.borrow().hold.clone().unwrap_or(hold),
                _ = self.kills.changed() => {}
                () = sleep_until(next_notice.min(answer_by.unwrap_or(deadline))) => match Instant::now() {
                    now if answer_by.is_some_and(|end| end <= now) => return Err(pending("nobody has decided yet")),
                    now if deadline <= now => return Err(unavailable()),
                    now => {
                        (self.proposal.on_hold)(waiting);
                        next_notice = now + self.proposal.notice_interval;
                    }
                },
                () = self.shared.stopping.cancelled() => return Err(pending("this gateway is stopping")),
            }
        }
    }

    async fn claim(&self, hold: &Hold) -> Option<Hold> {
        let claim = |mut client: Client| async move { client.claim(hold.clone()).await };
        ask(
            self.shared,
            &self.shared.holds.change_lane(self.caller),
            claim,
        )
        .await
    }

    /// Much can change while a call waits.
    fn recheck(&self) -> Result<Arc<Caller>, Refusal> {
        if self.ticket.news.borrow().cancelled {
            return Err(cancelled());
        }
        let now = self.shared.clock.now();
        let caller = authenticate(self.shared, Some(self.caller.key), now)?;
        screen(
            self.shared,
            &caller,
            self.proposal.call.session.as_ref(),
            now,
        )?;
        Ok(caller)
    }

    async fn ended(&mut self, hold: &Hold) -> Refusal {
        let (call, metrics) = (&self.proposal.call, &self.shared.metrics);
        let tool = call.label();
        match (hold.state(), &call.session) {
            (HoldState::Denied, _) => {
                // Until some caller has heard it, a denial answers every retry.
                self.claim(hold).await;
                metrics.approvals_denied.inc();
                let separator = if hold.reason.is_empty() { "" } else { ": " };
                Cause::ApprovalDenied.saying(format_args!(
                    "A reviewer denied the call to {tool}{separator}{}",
                    hold.reason
                ))
            }
            (HoldState::TimedOut, _) => {
                metrics.approvals_timed_out.inc();
                Cause::ApprovalTimeout
                    .saying(format_args!("Nobody decided on the call to {tool} in time"))
            }
            (HoldState::SessionKilled, Some(session)) => {
                // The kill's source and first refusal are recorded from the list, which may lag.
                self.shared.link.poll_now.notify_one();
                timeout(Duration::from_secs(1), self.kills.changed())
                    .await
                    .ok();
                Refusal::session_killed(session)
            }
            (HoldState::KeyRevoked, _) => Refusal::invalid_key(),
            (HoldState::WorkspaceDisabled, _) => {
                Refusal::workspace_disabled(&self.caller.workspace.id)
            }
            (HoldState::DatabaseRestored, _) => Cause::ApprovalUnavailable
                .saying("The approval was voided by a database restore; call again for a new one"),
            (HoldState::Superseded, _) => pending("a newer identical call now waits for it"),
            (HoldState::Cancelled, _) => cancelled(),
            _ => unavailable(),
        }
    }
}

async fn write_note(note: &Note<'_>, own_text: &str) {
    let Some(earlier) = note
        .swap(None, Some(own_text))
        .await
        .filter(|text| **text != *own_text)
    else {
        return;
    };
    // It gets a full lifetime again, and its writer can no longer withdraw it.
    if note.swap(Some(&earlier), SHARED).await.is_none() {
        note.swap(None, SHARED).await;
    }
}

fn release(hold: &Hold) -> Option<Release> {
    match hold.state() {
        HoldState::Granted => Some(Release::Granted),
        HoldState::ReleasedOnTimeout => Some(Release::Timeout),
        _ => None,
    }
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
