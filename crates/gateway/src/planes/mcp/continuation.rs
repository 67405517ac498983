//! Multi round-trip calls. A client could invent `requestState`, so the gateway wraps the server's in its own seal.

use arrestor_rules::call::Call;
use arrestor_rules::json::{self, Object};
use arrestor_rules::mcp::Message;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::pipeline::{Flight, Round};
use crate::snapshot::Caller;

const STATE: &str = "requestState";

#[derive(Serialize, Deserialize)]
struct Sealed<'a> {
    round: Round,
    #[serde(borrow)]
    state: Option<&'a RawValue>,
}

/// The `input_required` result, with a state that opens only for the same caller, tool and arguments.
pub fn seal(flight: &Flight, result: &str) -> Option<String> {
    let (result, caller) = (Object::parse(result).ok()?, &flight.caller);
    let requests = result.object("inputRequests").unwrap_or_default();
    let round = flight.next_round(
        requests
            .members()
            .map(|(name, _)| name.to_owned())
            .collect(),
    );
    let plain = serde_json::to_vec(&Sealed {
        round,
        state: result.member(STATE),
    })
    .ok()?;
    let sealed = caller
        .workspace
        .sealing
        .seal_text(&flight.binding_as_asked().0, &plain);
    Some(result.edited(&[(STATE, Some(&json::quoted(&sealed)))]))
}

/// The round that a call continues, and its message with the server's own state put back.
pub fn open(caller: &Caller, call: &Call, message: &Message) -> Option<(Round, String)> {
    let sealed: String = serde_json::from_str(message.params.member(STATE)?.get()).ok()?;
    let plain = caller
        .workspace
        .sealing
        .open_text(&call.binding(&caller.key).0, sealed.as_bytes())
        .ok()?;
    let Sealed { round, state } = serde_json::from_slice(&plain).ok()?;
    let params = message.params.edited(&[(STATE, state.map(RawValue::get))]);
    Some((round, message.envelope.edited(&[("params", Some(&params))])))
}
