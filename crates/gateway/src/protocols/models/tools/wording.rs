//! The sentences that take a call's place in an answer. A person reads them, and later the model.
//!
//! They never repeat a call's arguments, since no part of a call may reach the client unless it is
//! admitted.

use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::text::{excerpt, visible};
use uuid::Uuid;

use crate::admission::HoldNotice;

const MARK: &str = "[Arrestor]";

/// What a stored conversation is told of a call whose answer the client did not wait for.
pub const NOT_DELIVERED: &str = "[Arrestor] This call did not run.";

pub fn waiting(call_name: &str, notice: HoldNotice) -> String {
    let name = visible(&excerpt(call_name));
    format!("{MARK} The call to '{name}' needs a person's approval. {notice}.")
}

/// What was refused, why, and what to do. `loops_kill` says that a loop kills its session.
pub fn refused(call_name: &str, refusal: &Refusal, loops_kill: bool) -> String {
    let name = visible(&excerpt(call_name));
    let reason = refusal.message.trim_end_matches(['.', ' ', '\n']);
    let advice = match refusal.cause {
        _ if refusal.quotes_operator => String::new(),
        Cause::Loop | Cause::Rate if loops_kill => "The session has been killed for it. Start a new session.".into(),
        Cause::Loop => "This looks like a loop. Try another approach; a new message from the user lets the work go on.".into(),
        Cause::Rate => {
            let seconds = refusal.retry_after_seconds().unwrap_or(60);
            format!("Try again in {seconds} s.")
        }
        Cause::PolicyDenied | Cause::ApprovalDenied => {
            "Do not try to do the same in another way. Go on without it, or ask the user.".into()
        }
        Cause::ApprovalPending => match refusal.approval_id {
            Some(id) => format!("The approval's id is {id}."),
            None => String::new(),
        },
        Cause::ApprovalTimeout => "Make the call again to ask for a new approval.".into(),
        Cause::InvalidParams => "Write the call again, with valid arguments.".into(),
        Cause::TooLarge => "Split the work into smaller calls.".into(),
        Cause::SessionKilled => "Start a new session.".into(),
        _ if refusal.is_transient() => "Try again shortly.".into(),
        _ => "Ask the operator of this gateway.".into(),
    };
    let sentence = format!("{MARK} The call to '{name}' did not run. {reason}. {advice}");
    sentence.trim_end().to_owned()
}

/// The trace id leads an operator to the call. It also keeps conversations apart that were refused
/// alike, now that the call's own id is gone from them.
pub fn with_trace(sentence: &str, trace_id: Uuid) -> String {
    format!("{sentence} (Trace {})", trace_id.simple())
}
