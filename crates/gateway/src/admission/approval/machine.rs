//! The state machine of one call that waits for its approval. It does no I/O and reads no clock.
//!
//! | State     | Event                          | Next state | Action                        |
//! |-----------|--------------------------------|------------|-------------------------------|
//! | Undecided | reported as pending, or `Woken`| Undecided  | `Wait`                        |
//! | any       | reported as released           | Released   | `Claim`                       |
//! | any       | reported as anything else      | Over       | `Refuse`                      |
//! | Released  | `Woken`                        | Released   | `Claim` once more             |
//! | Released  | `ClaimFailed`                  | Released   | `Wait`                        |
//! | Released  | `Claimed`, as released         | Over       | `Send`                        |
//! | Released  | `Claimed`, as anything else    | Over       | `Refuse`                      |
//! | any       | `Timer`, past a deadline       | Over       | `Refuse`                      |
//! | any       | `Timer`, otherwise             | the same   | `Notify`                      |
//! | any       | `GatewayStopping`              | Over       | `Refuse`                      |
//!
//! Only a claim leads to `Send`, so a call runs once however many gateways wait for its approval.

use std::time::Duration;

use arrestor_rules::audit::Release;
use arrestor_wire::HoldState;
use tokio::time::Instant;

/// Time for Flightdeck's own verdict on an expiry to arrive, before its silence counts as an outage.
const EXPIRY_GRACE: Duration = Duration::from_millis(2500);

pub struct Machine {
    state: State,
    next_notice_at: Instant,
    notice_interval: Duration,
    /// When the caller is told to call again, if `approval.max-hold-seconds` comes before the expiry.
    hold_ends_at: Option<Instant>,
    /// By now Flightdeck must have said what became of the approval.
    verdict_due_at: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Undecided,
    /// The approval lets a call go, and this one has yet to claim it.
    Released,
    Over,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// Flightdeck has said where the approval stands.
    Reported(HoldState),
    /// Flightdeck has answered the claim.
    Claimed(HoldState),
    /// The claim got no answer. It is safe to repeat.
    ClaimFailed,
    /// Something happened that changed nothing about the approval.
    Woken,
    /// The time that `Wait` named has come.
    Timer,
    GatewayStopping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Wait {
        until: Instant,
    },
    /// Tell the caller that its call is held.
    Notify,
    Claim,
    Send(Release),
    Refuse(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The approval is in this state, which lets no call go.
    Ended(HoldState),
    HeldTooLong,
    NoVerdict,
    GatewayStopping,
}

impl Machine {
    pub fn new(
        now: Instant,
        expires_in: Duration,
        max_hold: Option<Duration>,
        notice_interval: Duration,
    ) -> Self {
        let verdict_due_at = now + expires_in + EXPIRY_GRACE;
        let hold_ends_at = max_hold.map(|max_hold| now + max_hold);
        Self {
            state: State::Undecided,
            next_notice_at: now,
            notice_interval,
            hold_ends_at: hold_ends_at.filter(|end| *end < verdict_due_at),
            verdict_due_at,
        }
    }

    pub fn step(&mut self, event: Event, now: Instant) -> Action {
        let (state, action) = match (self.state, event) {
            (State::Over, _) => (State::Over, Action::Refuse(Reason::NoVerdict)),
            (_, Event::GatewayStopping) => refuse(Reason::GatewayStopping),
            (_, Event::Reported(HoldState::Pending)) => (State::Undecided, self.wait()),
            (_, Event::Reported(reported)) => match release_of(reported) {
                Some(_) => (State::Released, Action::Claim),
                None => refuse(Reason::Ended(reported)),
            },
            (State::Released, Event::Claimed(claimed)) => match release_of(claimed) {
                Some(release) => (State::Over, Action::Send(release)),
                None => refuse(Reason::Ended(claimed)),
            },
            (State::Released, Event::Woken) => (State::Released, Action::Claim),
            (state, Event::Woken | Event::ClaimFailed | Event::Claimed(_)) => (state, self.wait()),
            (_, Event::Timer) if self.hold_ends_at.is_some_and(|end| end <= now) => {
                refuse(Reason::HeldTooLong)
            }
            (_, Event::Timer) if self.verdict_due_at <= now => refuse(Reason::NoVerdict),
            (state, Event::Timer) => {
                self.next_notice_at = now + self.notice_interval;
                (state, Action::Notify)
            }
        };
        self.state = state;
        action
    }

    fn wait(&self) -> Action {
        let deadline = self.hold_ends_at.unwrap_or(self.verdict_due_at);
        Action::Wait {
            until: deadline.min(self.next_notice_at),
        }
    }
}

fn refuse(reason: Reason) -> (State, Action) {
    (State::Over, Action::Refuse(reason))
}

fn release_of(state: HoldState) -> Option<Release> {
    match state {
        HoldState::Granted => Some(Release::Granted),
        HoldState::ReleasedOnTimeout => Some(Release::Timeout),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep_until;

    use super::*;

    const EXPIRES_IN: Duration = Duration::from_secs(11);

    fn machine(max_hold_seconds: Option<u64>) -> Machine {
        let max_hold = max_hold_seconds.map(Duration::from_secs);
        Machine::new(Instant::now(), EXPIRES_IN, max_hold, Duration::from_secs(5))
    }

    /// Lets time pass while Flightdeck answers nothing. Returns each action but the waits, by second.
    async fn run_unanswered(mut machine: Machine, reported: HoldState) -> Vec<(f64, Action)> {
        let start = Instant::now();
        let mut actions = Vec::new();
        let mut event = Event::Reported(reported);
        loop {
            let action = machine.step(event, Instant::now());
            if let Action::Wait { until } = action {
                sleep_until(until).await;
                event = Event::Timer;
                continue;
            }
            actions.push((start.elapsed().as_secs_f64(), action));
            event = match action {
                Action::Notify => Event::Woken,
                Action::Claim => Event::ClaimFailed,
                _ => return actions,
            };
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_undecided_call_gets_notices_until_the_verdict_is_overdue() {
        assert_eq!(
            run_unanswered(machine(None), HoldState::Pending).await,
            [
                (0.0, Action::Notify),
                (5.0, Action::Notify),
                (10.0, Action::Notify),
                (13.5, Action::Refuse(Reason::NoVerdict))
            ]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn the_longest_hold_ends_a_wait_only_if_it_comes_before_the_expiry() {
        let too_long = Action::Refuse(Reason::HeldTooLong);
        let at_once = run_unanswered(machine(Some(0)), HoldState::Pending).await;
        assert_eq!(at_once, [(0.0, too_long)]);
        let early = run_unanswered(machine(Some(3)), HoldState::Pending).await;
        assert_eq!(early, [(0.0, Action::Notify), (3.0, too_long)]);
        let late = run_unanswered(machine(Some(60)), HoldState::Pending).await;
        assert_eq!(
            late.last(),
            Some(&(13.5, Action::Refuse(Reason::NoVerdict)))
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_grant_whose_claims_fail_is_tried_again_and_never_sent() {
        let actions = run_unanswered(machine(None), HoldState::Granted).await;
        let claims = actions
            .iter()
            .filter(|(_, action)| *action == Action::Claim);
        let claimed_at: Vec<f64> = claims.map(|(second, _)| *second).collect();
        assert_eq!(claimed_at, [0.0, 0.0, 5.0, 10.0]);
        assert_eq!(
            actions.last(),
            Some(&(13.5, Action::Refuse(Reason::NoVerdict)))
        );
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_answer_to_a_claim_sends_a_call_and_only_once() {
        let now = Instant::now();
        for (claimed, action) in [
            (HoldState::Granted, Action::Send(Release::Granted)),
            (HoldState::ReleasedOnTimeout, Action::Send(Release::Timeout)),
            (
                HoldState::Superseded,
                Action::Refuse(Reason::Ended(HoldState::Superseded)),
            ),
            (
                HoldState::SessionKilled,
                Action::Refuse(Reason::Ended(HoldState::SessionKilled)),
            ),
        ] {
            let mut machine = machine(None);
            let unasked = machine.step(Event::Claimed(claimed), now);
            assert!(matches!(unasked, Action::Wait { .. }));
            assert_eq!(
                machine.step(Event::Reported(HoldState::Granted), now),
                Action::Claim
            );
            assert_eq!(machine.step(Event::Claimed(claimed), now), action);
            let again = machine.step(Event::Claimed(HoldState::Granted), now);
            assert!(matches!(again, Action::Refuse(_)));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_denial_or_a_shutdown_ends_the_wait_at_once() {
        let now = Instant::now();
        let denied = machine(None).step(Event::Reported(HoldState::Denied), now);
        assert_eq!(denied, Action::Refuse(Reason::Ended(HoldState::Denied)));
        let stopping = machine(None).step(Event::GatewayStopping, now);
        assert_eq!(stopping, Action::Refuse(Reason::GatewayStopping));
    }
}
