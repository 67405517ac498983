//! The state machine of one admitted call: how far it has come, and so what is recorded of it.
//!
//! ```text
//!            Sending               Concluded
//!  Unsent ─────────────► Sent ───────────────► Concluded
//!     ▲                  │  ▲
//!     └─── TurnedAway ───┘  │ Sending     (TurnedAway goes back to where the
//!  BetweenRounds ───────────┘              call was before it was sent)
//!     ▲
//!     └─── RoundRan ─── Sent
//! ```
//!
//! | The call ends while    | Its outcome is                                                      |
//! |------------------------|---------------------------------------------------------------------|
//! | Unsent                 | `not_sent`                                                          |
//! | Sent, or BetweenRounds | `error` if the upstream rejected it. `not_sent` if no connection was made, and no round ran. Otherwise `unknown` |
//! | Concluded              | What the upstream said, even if the caller does not get its answer  |

use arrestor_rules::audit::Outcome;
use arrestor_rules::refusal::Cause;
use arrestor_rules::usage::Usage;

use crate::audit::CallResult;
use crate::audit::capture::Capture;
use crate::dispatch::Conclusion;

#[derive(Default)]
pub struct FlightState {
    stage: Stage,
    /// What a model call has used so far.
    pub usage: Option<Usage>,
    /// Given if the workspace captures the call's content.
    pub capture: Option<Box<Capture>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unsent,
    /// The request is on its way, or may be.
    Sent {
        is_further_round: bool,
    },
    /// A round of the call has run, and the next is not on its way.
    BetweenRounds,
    Concluded(Conclusion),
}

#[derive(Clone, Copy)]
pub enum FlightEvent {
    /// The request is about to be written to the upstream.
    Sending,
    /// The upstream has rejected the request without reading it, so it may be sent again.
    TurnedAway,
    /// The upstream has run a round of the call, and wants another.
    RoundRan,
    Concluded(Conclusion),
}

impl FlightState {
    pub fn advance(&mut self, event: FlightEvent) {
        self.stage = match (self.stage, event) {
            (_, FlightEvent::Concluded(conclusion)) => Stage::Concluded(conclusion),
            (Stage::Unsent, FlightEvent::Sending) => Stage::Sent {
                is_further_round: false,
            },
            (Stage::BetweenRounds, FlightEvent::Sending) => Stage::Sent {
                is_further_round: true,
            },
            (
                Stage::Sent {
                    is_further_round: false,
                },
                FlightEvent::TurnedAway,
            ) => Stage::Unsent,
            (Stage::Sent { .. }, FlightEvent::TurnedAway | FlightEvent::RoundRan) => {
                Stage::BetweenRounds
            }
            (stage, _) => stage,
        };
    }

    /// Whether some part of the call has run, or may have, with no word yet on how it went.
    pub fn is_running(&self) -> bool {
        matches!(self.stage, Stage::Sent { .. } | Stage::BetweenRounds)
    }

    /// What is recorded if the call ends now, with this `failure` if its caller gets one.
    pub fn result(&self, failure: Option<Cause>) -> CallResult {
        let outcome = match (self.stage, failure) {
            (Stage::Concluded(conclusion), _) => conclusion.outcome,
            (Stage::Unsent, _) => Outcome::NotSent,
            (
                Stage::Sent {
                    is_further_round: false,
                },
                Some(Cause::UpstreamUnreachable),
            ) => Outcome::NotSent,
            (_, Some(Cause::UpstreamError | Cause::UnknownTransportSession)) => Outcome::Error,
            _ => Outcome::Unknown,
        };
        let status = match (self.stage, failure) {
            (_, Some(cause)) => cause.status(),
            (Stage::Concluded(conclusion), None) => conclusion.status.as_u16(),
            (Stage::Unsent, None) => Cause::Cancelled.status(),
            (_, None) => Cause::OutcomeUnknown.status(),
        };
        let (digest, usage) = match self.stage {
            Stage::Concluded(conclusion) => (conclusion.digest, self.usage),
            // The provider may bill a call whose answer never came.
            _ if outcome == Outcome::Unknown => (None, self.usage),
            _ => (None, None),
        };
        CallResult {
            outcome,
            status,
            digest,
            usage,
        }
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;

    use super::FlightEvent::*;
    use super::*;

    fn result_after(events: &[FlightEvent], failure: Option<Cause>) -> CallResult {
        let mut state = FlightState {
            usage: Some(Usage::default()),
            ..FlightState::default()
        };
        for event in events {
            state.advance(*event);
        }
        state.result(failure)
    }

    #[test]
    fn each_way_to_end_has_its_true_outcome() {
        let success = Concluded(Conclusion::new(Outcome::Success, StatusCode::OK));
        let unreachable = Some(Cause::UpstreamUnreachable);
        let killed = Some(Cause::SessionKilled);
        let cases: [(&[FlightEvent], _, _, _); 11] = [
            (&[], None, Outcome::NotSent, 499),
            (&[], killed, Outcome::NotSent, 403),
            (&[Sending], None, Outcome::Unknown, 502),
            (&[Sending], killed, Outcome::Unknown, 403),
            (&[Sending], unreachable, Outcome::NotSent, 502),
            (&[Sending], Some(Cause::UpstreamError), Outcome::Error, 502),
            (&[Sending, TurnedAway], killed, Outcome::NotSent, 403),
            (
                &[Sending, RoundRan, Sending],
                unreachable,
                Outcome::Unknown,
                502,
            ),
            (
                &[Sending, RoundRan, Sending, TurnedAway],
                killed,
                Outcome::Unknown,
                403,
            ),
            (&[Sending, success], None, Outcome::Success, 200),
            (
                &[Sending, success],
                Some(Cause::PiiBlocked),
                Outcome::Success,
                403,
            ),
        ];
        for (number, (events, failure, outcome, status)) in cases.into_iter().enumerate() {
            let result = result_after(events, failure);
            assert_eq!(
                (result.outcome, result.status),
                (outcome, status),
                "case {number}"
            );
        }
    }

    #[test]
    fn only_a_call_that_may_have_run_is_charged() {
        assert!(
            result_after(&[Sending], Some(Cause::OutcomeUnknown))
                .usage
                .is_some()
        );
        assert!(
            result_after(&[Sending], Some(Cause::UpstreamUnreachable))
                .usage
                .is_none()
        );
        assert!(
            result_after(&[Sending], Some(Cause::UpstreamError))
                .usage
                .is_none()
        );
        assert!(result_after(&[], None).usage.is_none());
    }
}
