//! The one pipeline that governs every call, whichever plane it came from.

mod approval;
mod budget;
mod claim_guard;
mod content;
mod extras;
mod holds;
mod loops;
mod note;
mod permit;
mod recorder;
mod round;
mod totals;

use std::sync::Arc;
use std::time::Duration;

pub use approval::Waiting;
use approval::{Approval, Released};
use arrestor_rules::Time;
use arrestor_rules::audit::Release;
use arrestor_rules::call::{Call, SessionId};
use arrestor_rules::digest::Digest;
use arrestor_rules::json::canonical_digest;
use arrestor_rules::policy::{Facts, Ruling};
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::settings::WhenMissing;
use arrestor_rules::usage::Usd;
use claim_guard::ClaimGuard;
pub use content::{Inspector, Side};
pub use extras::{Extras, is_id};
pub use holds::{Holds, ask_about_holds, cancel_hold};
pub use note::Note;
pub use permit::{Edits, Flight, Permit};
pub use recorder::{Recorder, note_cut};
pub use round::Round;
pub use totals::Totals;

use crate::Shared;
use crate::snapshot::Caller;
use crate::trace::Trace;

/// What a plane asks the pipeline to let through.
pub struct Proposal<'a> {
    pub call: Call,
    /// The JSON that `call.arguments_digest` stands for.
    pub arguments: &'a str,
    /// Its members that the content rules must leave whole.
    pub opaque: &'static [&'static str],
    /// The caller's answers to a server's questions, which the content rules read too.
    pub answers: Option<&'a str>,
    /// All else that the call sends. It is asked for only if the call needs approval.
    pub extras: &'a (dyn Fn() -> Extras + Sync),
    /// What the controls have changed so far.
    pub edits: Edits,
    /// The most that it should cost. `None` if that has no price.
    pub estimate: Option<Usd>,
    /// The bytes that stay in memory while the call is held.
    pub size: usize,
    /// The name by which the caller can cancel the call while it is held.
    pub cancel_handle: &'a (dyn Fn() -> Option<Digest> + Sync),
    pub continues: Option<Round>,
    /// Called when the call is held, and again at each interval.
    pub on_hold: &'a (dyn Fn(Waiting) + Sync),
    pub notice_interval: Duration,
}

impl<'a> Proposal<'a> {
    pub fn new(call: Call, arguments: &'a str, size: usize) -> Self {
        Self {
            call,
            arguments,
            size,
            opaque: &[],
            answers: None,
            extras: &Extras::default,
            edits: Edits::default(),
            estimate: Some(Usd(0)),
            notice_interval: Duration::from_secs(5),
            cancel_handle: &|| None,
            continues: None,
            on_hold: &drop,
        }
    }

    /// The extras as a reviewer sees them.
    fn extras_to_review(&self) -> Extras {
        let mut extras = (self.extras)();
        if let Some(answers) = self.edits.answers.as_deref().or(self.answers) {
            extras.add(extras::INPUT_RESPONSES, answers);
        }
        extras
    }
}

/// Why a call may go.
#[derive(Default)]
struct Grounds {
    entry: Option<loops::Entry>,
    reserved: Option<Box<budget::Reserved>>,
    /// What the content rules found in the request, and its digest before they changed it.
    inspector: Option<Inspector>,
    asked_digest: Digest,
    released: Option<Released>,
    /// The extras that its approval was given for.
    approved_extras: Option<Extras>,
    continues: Option<Round>,
}

pub fn authenticate(
    shared: &Shared,
    key: Option<Digest>,
    now: Time,
) -> Result<Arc<Caller>, Refusal> {
    let snapshot = shared.snapshot.load();
    let Some(snapshot) = snapshot
        .as_ref()
        .filter(|_| shared.containment.is_complete())
    else {
        return Err(Cause::NotReady.saying(
            "This gateway is waiting for its configuration and revocation list from Flightdeck",
        ));
    };
    let caller = key.and_then(|key| snapshot.callers.get(&key));
    if caller.is_none() && key.is_some_and(|key| snapshot.unserved_keys.contains(&key)) {
        return Err(Cause::NotReady
            .saying("This gateway cannot use the configuration of this key's workspace"));
    }
    let caller = caller.filter(|caller| caller.expires_at.is_none_or(|end| now < end));
    caller.cloned().ok_or_else(Refusal::invalid_key)
}

/// Refuses a revoked key, a disabled workspace and a killed session; else returns the session's generation.
pub fn screen(
    shared: &Shared,
    caller: &Caller,
    session: Option<&SessionId>,
    now: Time,
) -> Result<u32, Refusal> {
    let generation = shared
        .containment
        .unless_stopped(caller, session, |generation| generation)?;
    if caller.workspace.settings.refuse_when_stale {
        let age = (now - shared.containment.heard_at())
            .to_std()
            .unwrap_or_default();
        if age > shared.settings().stale_after {
            let seconds = age.as_secs();
            return Err(Cause::StaleList.saying(format_args!(
                "This gateway has not heard from Flightdeck for {seconds} s"
            )));
        }
    }
    Ok(generation)
}

/// Screens a request that needs no permit.
pub fn screen_on_record(shared: &Shared, caller: &Caller, call: &Call) -> Result<(), Refusal> {
    let screened = screen(shared, caller, call.session.as_ref(), call.received_at);
    screened
        .map(drop)
        .inspect_err(|refusal| recorder::refused(shared, caller, call, refusal))
}

/// Records a refusal that a plane has decided on by itself, and hands it back.
pub fn refuse_on_record(
    shared: &Shared,
    caller: &Caller,
    call: &Call,
    refusal: Refusal,
) -> Refusal {
    recorder::refused(shared, caller, call, &refusal);
    refusal
}

/// Resolves once the key is revoked, its workspace is disabled or the session is killed.
pub async fn stopped(shared: Arc<Shared>, key: Digest, session: Option<SessionId>) -> Refusal {
    let mut changes = shared.containment.subscribe();
    loop {
        let now = shared.clock.now();
        if let Err(refusal) = authenticate(&shared, Some(key), now)
            .and_then(|it| screen(&shared, &it, session.as_ref(), now))
        {
            return refusal;
        }
        changes.changed().await.ok();
    }
}

/// Yields a permit, or a refusal that is on record.
pub async fn govern(
    shared: &Arc<Shared>,
    caller: Arc<Caller>,
    mut proposal: Proposal<'_>,
    trace: &Trace,
) -> Result<Permit, Refusal> {
    trace.describe(&caller, &proposal.call);
    let mut guard = ClaimGuard::new(shared);
    let judged = judge(shared, &caller, &mut proposal, &mut guard).await;
    // Nothing is awaited from here until the refusal or the intent is on record.
    let claimed = guard.disarm();
    match judged {
        Ok((caller, grounds)) => {
            Permit::issue(
                shared,
                caller,
                proposal.call,
                grounds,
                proposal.edits,
                trace.clone(),
            )
            .await
        }
        Err(refusal) => Err(recorder::refused_after_claim(
            shared,
            &caller,
            &proposal.call,
            refusal,
            claimed,
        )),
    }
}

/// Returns the caller as the configuration has it after any wait. The boxed futures are large, and seldom needed.
async fn judge(
    shared: &Arc<Shared>,
    caller: &Arc<Caller>,
    proposal: &mut Proposal<'_>,
    guard: &mut ClaimGuard<'_>,
) -> Result<(Arc<Caller>, Grounds), Refusal> {
    let (call, settings) = (&proposal.call, &caller.workspace.settings);
    if call.session.is_none() && settings.when_missing == WhenMissing::Refuse {
        return Err(Cause::SessionRequired
            .saying("This workspace takes no call without a session; send X-Session-Id"));
    }
    let generation = screen(shared, caller, call.session.as_ref(), call.received_at)?;
    if let Some(hop) = &call.hop {
        hop.chain
            .guard(&call.target, settings.max_delegation_depth)?;
    }
    let Ruling {
        denial,
        hold,
        observed,
    } = policy(caller, proposal, call.received_at);
    observed
        .iter()
        .for_each(|reason| recorder::policy_observed(shared, caller, call, reason));
    denial.map_or(Ok(()), Err)?;

    // From here on, the digest is that of what will be sent.
    let mut grounds = Grounds {
        asked_digest: call.arguments_digest,
        ..Grounds::default()
    };
    if let Some(mut inspector) = Inspector::new(shared, caller, call, Side::Request) {
        proposal.edits.arguments = inspector.json(proposal.arguments, proposal.opaque)?;
        if let Some(redacted) = &proposal.edits.arguments {
            proposal.call.arguments_digest = canonical_digest(redacted)?;
        }
        if let Some(answers) = proposal.answers {
            proposal.edits.answers = inspector.json(answers, &[])?;
        }
        grounds.inspector = Some(inspector);
    }

    let (call, mut caller) = (&proposal.call, caller.clone());
    let rule = settings.approval.matching(call).or(hold);
    // `None` unless the call needs approval.
    let extras = rule.as_ref().map(|_| proposal.extras_to_review());
    if let Some(round) = &proposal.continues
        && Box::pin(round.claim(shared, &caller, call, extras.as_ref(), guard)).await
    {
        if rule.is_some() {
            grounds.released = Some(Released {
                by: Release::Continuation,
                approval_id: round.approval_id,
            });
            grounds.approved_extras = round.approved_extras();
        }
        grounds.entry = loops::entry(shared, &caller, call);
        grounds.continues = Some(round.clone());
    } else if let Some((rule, extras)) = rule.zip(extras) {
        let asker = caller.clone();
        let mut approval = Box::new(Approval::new(shared, &asker, proposal, rule, extras)?);
        // A retry that joins its approval is no loop.
        grounds.entry = match Box::pin(approval.join()).await {
            true => loops::entry(shared, &caller, call),
            false => loops::count(shared, &caller, call, generation).await?,
        };
        let (current, released) = Box::pin(approval.wait(guard)).await?;
        caller = current;
        grounds.released = Some(released);
        grounds.approved_extras = Some(approval.into_extras());
    } else {
        grounds.entry = loops::count(shared, &caller, call, generation).await?;
    }

    if caller.workspace.settings.budget.caps().next().is_some() {
        let reserved = Box::pin(budget::reserve(shared, &caller, call, proposal.estimate)).await?;
        grounds.reserved = reserved.map(Box::new);
    }
    Ok((caller, grounds))
}

/// A policy sees the arguments as they were sent, before any redaction.
fn policy(
    caller: &Caller,
    Proposal {
        call, arguments, ..
    }: &Proposal,
    now: Time,
) -> Ruling {
    let agent = call
        .hop
        .as_ref()
        .and_then(|hop| hop.chain.agents.last())
        .or(caller.agent.as_ref());
    let facts = Facts {
        call,
        key_name: &caller.key_name,
        caller: agent.map_or("", |id| id),
        arguments,
        now,
    };
    caller.workspace.policy.judge(facts)
}

/// For what a guard must still do as it is dropped. With no runtime left, the gateway is stopping anyway.
fn in_background(work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(work);
    }
}
