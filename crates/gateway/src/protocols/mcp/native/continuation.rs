//! Multi round-trip calls. A client could invent `requestState`, so the gateway wraps the server's
//! in a seal of its own.

use arrestor_rules::call::Call;
use arrestor_rules::json::{self, Object};
use arrestor_rules::mcp::Message;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::admission::Round;
use crate::auth::Principal;
use crate::dispatch::ReplyContext;

const STATE: &str = "requestState";

#[derive(Serialize, Deserialize)]
struct Sealed<'a> {
    round: Round,
    /// The server's own state.
    #[serde(borrow)]
    state: Option<&'a RawValue>,
}

/// The `input_required` result, with a state that opens only for the same caller, tool and arguments.
pub fn seal(context: &ReplyContext, result: &str) -> Option<String> {
    let clearance = context.clearance?;
    let result = Object::parse(result).ok()?;
    let requests = result.object("inputRequests").unwrap_or_default();
    let questions = requests
        .members()
        .map(|(name, _)| name.to_owned())
        .collect();
    let round = Round::following(clearance, questions, context.clock.now());

    let plain = serde_json::to_vec(&Sealed {
        round,
        state: result.member(STATE),
    })
    .ok()?;
    let sealing = &clearance.principal().workspace.sealing;
    let sealed = sealing.seal_text(&clearance.binding_as_asked().0, &plain);
    Some(result.edited(&[(STATE, Some(&json::quoted(&sealed)))]))
}

/// The round that a call continues, and its message with the server's own state put back.
pub fn open(principal: &Principal, call: &Call, message: &Message) -> Option<(Round, String)> {
    let sealed: String = serde_json::from_str(message.params.member(STATE)?.get()).ok()?;
    let binding = call.binding(principal.id.digest());
    let plain = principal
        .workspace
        .sealing
        .open_text(&binding.0, sealed.as_bytes())
        .ok()?;
    let Sealed { round, state } = serde_json::from_slice(&plain).ok()?;
    let params = message.params.edited(&[(STATE, state.map(RawValue::get))]);
    Some((round, message.envelope.edited(&[("params", Some(&params))])))
}
