//! The one pipeline that governs every call, whichever plane it came from.

mod approval;
mod holds;
mod loops;
mod note;
mod permit;
mod recorder;
mod round;

use std::sync::Arc;

pub use approval::Waiting;
use approval::{Approval, Released};
use arrestor_rules::Time;
use arrestor_rules::audit::Release;
use arrestor_rules::call::{Call, SessionId};
use arrestor_rules::digest::Digest;
use arrestor_rules::loops::Step;
use arrestor_rules::refusal::{Cause, Refusal};
use chrono::Utc;
pub use holds::{Holds, ask_about_holds, cancel_hold};
pub use note::Note;
pub use permit::{Flight, Permit};
pub use recorder::Recorder;
pub use round::Round;

use crate::Shared;
use crate::snapshot::Caller;

/// What a plane asks the pipeline to let through.
pub struct Proposal<'a> {
    pub call: Call,
    /// The JSON that `call.arguments_digest` stands for, which a reviewer sees.
    pub arguments: &'a str,
    /// The bytes that stay in memory while the call is held.
    pub size: usize,
    /// The name by which the caller can cancel the call while it is held.
    pub cancel_handle: Option<Digest>,
    pub continues: Option<Round>,
    /// Called when the call is held, and every few seconds from then on.
    pub on_hold: &'a (dyn Fn(Waiting) + Sync),
}

impl<'a> Proposal<'a> {
    pub fn new(call: Call, arguments: &'a str, size: usize) -> Self {
        Self { call, arguments, size, cancel_handle: None, continues: None, on_hold: &drop }
    }
}

/// Why a call may go.
#[derive(Clone, Copy, Default)]
struct Grounds {
    /// The call's entry in the loop history, which awaits its answer.
    step: Option<Step>,
    released: Option<Released>,
    continues: Option<Round>,
}

pub fn authenticate(shared: &Shared, key: Option<Digest>, now: Time) -> Result<Arc<Caller>, Refusal> {
    let snapshot = shared.snapshot.load();
    let Some(snapshot) = snapshot.as_ref().filter(|_| shared.containment.is_complete()) else {
        return Err(Cause::NotReady
            .saying("This gateway has not had its configuration and revocation list from Flightdeck"));
    };
    let caller = key.and_then(|key| snapshot.callers.get(&key));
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
    let generation = shared.containment.unless_stopped(caller, session, now, |generation| generation)?;
    if caller.workspace.settings.refuse_when_stale {
        let age = (now - shared.containment.heard_at()).to_std().unwrap_or_default();
        if age > shared.settings().stale_after {
            let seconds = age.as_secs();
            return Err(Cause::StaleList
                .saying(format_args!("This gateway has not heard from Flightdeck for {seconds} s")));
        }
    }
    Ok(generation)
}

/// Screens a request that needs no permit.
pub fn screen_on_record(shared: &Shared, caller: &Caller, call: &Call) -> Result<(), Refusal> {
    let screened = screen(shared, caller, call.session.as_ref(), call.received_at);
    screened.map(drop).inspect_err(|refusal| recorder::refused(shared, caller, call, refusal))
}

/// Resolves once the key is revoked or its workspace is disabled.
pub async fn shut_out(shared: Arc<Shared>, key: Digest) {
    let mut changes = shared.containment.subscribe();
    let is_welcome =
        |now| authenticate(&shared, Some(key), now).and_then(|it| screen(&shared, &it, None, now));
    while is_welcome(Utc::now()).is_ok() && changes.changed().await.is_ok() {}
}

/// Yields a permit, or a refusal that is on record.
pub async fn govern(
    shared: &Arc<Shared>,
    caller: Arc<Caller>,
    proposal: Proposal<'_>,
) -> Result<Permit, Refusal> {
    let judged = judge(shared, &caller, &proposal).await;
    let (caller, grounds) =
        judged.inspect_err(|refusal| recorder::refused(shared, &caller, &proposal.call, refusal))?;
    Permit::issue(shared, caller, proposal.call, grounds).await
}

/// Returns the caller as the configuration has it after any wait.
async fn judge(
    shared: &Shared,
    caller: &Arc<Caller>,
    proposal: &Proposal<'_>,
) -> Result<(Arc<Caller>, Grounds), Refusal> {
    let call = &proposal.call;
    let rule = caller.workspace.settings.approval.matching(&call.target, &call.operation);

    // A call that may be held subscribes to kills before it checks them, so that none falls in between.
    let held = rule.map(|rule| (rule, shared.containment.subscribe()));
    let generation = screen(shared, caller, call.session.as_ref(), call.received_at)?;

    // The boxed futures are large, and most calls need none of them.
    if let Some(round) = proposal.continues
        && Box::pin(round.claim(shared, caller, call, held.is_some())).await
    {
        let released = held.map(|_| Released { by: Release::Continuation, approval_id: round.approval_id });
        return Ok((
            caller.clone(),
            Grounds { step: loops::step(caller, call), released, continues: Some(round) },
        ));
    }
    let Some((rule, kills)) = held else {
        let step = loops::count(shared, caller, call, generation).await?;
        return Ok((caller.clone(), Grounds { step, ..Grounds::default() }));
    };

    // A retry that joins its approval is no loop.
    let mut approval = Box::new(Approval::new(shared, caller, proposal, rule, kills)?);
    let step = match Box::pin(approval.join()).await {
        true => loops::step(caller, call),
        false => loops::count(shared, caller, call, generation).await?,
    };
    let (caller, released) = Box::pin(approval.wait()).await?;
    Ok((caller, Grounds { step, released: Some(released), continues: None }))
}
