//! Says in a few words, and with a colour, what state a thing is in.

use arrestor_rules::budget::Meter;
use arrestor_rules::call::Plane;
use arrestor_rules::refusal::Cause;

use super::text::{CostForPeople as _, TextForPeople as _, TimeForPeople as _, dollars};
use crate::store::approvals::{Approval, Channel, Status};
use crate::store::budgets::BudgetUse;
use crate::store::calls::{Call, Outcome};
use crate::store::deliveries::{self, Delivery};
use crate::store::gateways::Gateway;
use crate::store::keys::Key;
use crate::store::sessions::{Session, State};

/// The share of a cap from which it is shown as nearly used up.
const NEARLY_USED_UP: f64 = 0.8;

/// The class of a colour, and the words.
pub struct Badge(pub &'static str, pub &'static str);

impl Session {
    pub fn badge(&self) -> Badge {
        match self.state {
            State::Killed => Badge("bad", "killed"),
            State::Looping => Badge("bad", "looping"),
            State::Waiting => Badge("warn", "waiting"),
            State::Running => Badge("good", "running"),
            State::Idle => Badge("quiet", "idle"),
        }
    }
}

impl Call {
    /// Whether it waited for approval as long as one request may, and was told to ask again.
    fn was_told_to_wait(&self) -> bool {
        self.code.as_deref() == Some(Cause::ApprovalPending.code_on(self.plane))
    }

    /// Why it did not succeed, if that is known.
    pub fn reason(&self) -> Option<String> {
        if self.was_told_to_wait() {
            let status = self.approval_status.map_or("unknown", |it| it.badge().1);
            return Some(format!(
                "Nobody had decided yet, so the agent was told to ask again. The approval is now {status}."
            ));
        }
        let failure = match self.outcome {
            Some(Outcome::NotSent) => {
                Some("The gateway could not hand it to its upstream, so it did not run.")
            }
            Some(Outcome::Unknown) => {
                Some("It was sent, but no whole answer came, so it may have run.")
            }
            _ => None,
        };
        let reason = self.explanation.reason.as_deref().or(failure);
        reason.map(str::shown)
    }

    pub fn badge(&self) -> Badge {
        match self.outcome {
            _ if self.blocked => Badge("bad", "answer blocked"),
            _ if self.was_told_to_wait() => Badge("warn", "told to wait"),
            Some(Outcome::Success) => Badge("good", "success"),
            Some(Outcome::Error) => Badge("bad", "error"),
            Some(Outcome::Refused | Outcome::Blocked) => Badge("bad", "refused"),
            Some(Outcome::NotSent) => Badge("warn", "not sent"),
            Some(Outcome::Unknown) => Badge("warn", "unknown"),
            Some(Outcome::Held) => Badge("warn", "held"),
            None if self.plane == Plane::Local => Badge("info", "allowed"),
            Some(Outcome::Running) | None => Badge("info", "running"),
        }
    }

    /// Its tool, model or skill. A hop need not name one.
    pub fn title(&self) -> String {
        match self.explanation.count {
            Some(1) => "1 more refusal".into(),
            Some(count) => format!("{count} more refusals"),
            None if self.tool_name.is_empty() => self.server_id.shown(),
            None => self.tool_name.shown(),
        }
    }

    /// What a person should know about it first, if there is anything.
    pub fn remark(&self) -> Option<String> {
        let explanation = &self.explanation;
        if self.outcome == Some(Outcome::Held) {
            return Some(format!("It waits for approval: {}", self.held_by.shown()));
        }
        let by_code = self
            .code
            .as_ref()
            .map(|code| format!("Refused with {}", code.shown()));
        if explanation.count.is_some() {
            return by_code;
        }
        let observation = explanation.observations.first().map(|text| text.shown());
        self.reason().or(by_code).or(observation)
    }

    pub fn tokens_and_cost(&self) -> Option<String> {
        let usage = self.usage?;
        let cost = usage.cost_usd.map(|cost| cost.dollars()).as_cost();
        let caveat = if usage.estimated { " (estimated)" } else { "" };
        Some(format!(
            "{} in, {} out · {cost}{caveat}",
            usage.input_tokens, usage.output_tokens
        ))
    }
}

impl Status {
    pub fn badge(self) -> Badge {
        match self {
            Self::Pending => Badge("warn", "pending"),
            Self::Approved => Badge("good", "approved"),
            Self::Denied => Badge("bad", "denied"),
            Self::TimedOut => Badge("warn", "timed out"),
            Self::Voided => Badge("quiet", "voided"),
        }
    }
}

impl Approval {
    pub fn is_pending(&self) -> bool {
        self.status == Status::Pending
    }

    pub fn runs_by_default(&self) -> bool {
        self.subject.default_action == "approve"
    }

    /// Who decided what, and why. It is empty while the approval is pending.
    pub fn decision(&self) -> String {
        let decider = self.decided_by.shown();
        let voters = Vec::from_iter(self.votes.iter().map(|vote| vote.by.as_str()));
        let approvers = if voters.is_empty() {
            decider.clone()
        } else {
            voters.join(" and ").shown()
        };
        let by = |verb: &str, people: &str| {
            let decision = format!("{verb} by {people}");
            match &self.reason {
                Some(reason) => {
                    format!("{decision}: {}", reason.replace(['\r', '\n'], " ").shown())
                }
                None => decision,
            }
        };
        let voiding = self.voiding.as_ref();
        let voided = voiding.map(|it| format!("by {}: {}", it.by, it.reason).shown());
        // Containment names itself as the decider of an approval that nobody had granted.
        let was_granted = !matches!(self.channel, Some(Channel::Containment) | None);

        match (self.status, voided) {
            (Status::Pending, _) => String::new(),
            (_, Some(voided)) if was_granted => {
                format!("{}. Then voided {voided}", by("Approved", &approvers))
            }
            (_, Some(voided)) => format!("Voided {voided}"),
            (Status::Approved, None) => by("Approved", &approvers),
            (Status::Denied, None) => by("Denied", &decider),
            (Status::Voided, None) => by("Voided", &decider),
            (Status::TimedOut, None) if self.runs_by_default() => {
                "Timed out, and approved by default".into()
            }
            (Status::TimedOut, None) => "Timed out, and denied by default".into(),
        }
    }

    /// Whether the call ran.
    pub fn fate(&self) -> Badge {
        if self.claimed_at.is_none() {
            let may_still_run = self.claimable_until.is_some_and(|end| !end.has_passed());
            return match self.status {
                Status::Pending => Badge("quiet", "has not run"),
                _ if may_still_run => Badge("warn", "runs if the agent asks again"),
                _ => Badge("quiet", "did not run"),
            };
        }
        match self.outcome {
            Some(Outcome::Success | Outcome::Blocked) => Badge("good", "ran"),
            Some(Outcome::Error) => Badge("bad", "ran, and failed"),
            Some(Outcome::Unknown) => Badge("warn", "may have run"),
            Some(Outcome::Refused | Outcome::NotSent) => Badge("quiet", "did not run"),
            Some(Outcome::Held | Outcome::Running) | None => Badge("info", "released to run"),
        }
    }
}

impl Key {
    pub fn badge(&self) -> Badge {
        if self.revoked_at.is_some() {
            Badge("quiet", "revoked")
        } else if self.pause.is_some() {
            Badge("bad", "paused")
        } else if self.expires_at.is_some_and(|end| end.has_passed()) {
            Badge("bad", "expired")
        } else {
            Badge("good", "active")
        }
    }
}

impl Gateway {
    pub fn badge(&self) -> Badge {
        if self.has_left {
            Badge("quiet", "stopped")
        } else if !self.live {
            Badge("bad", "silent")
        } else if self.list_lag > 0 || self.configuration_lag > 0 || self.is_ahead {
            Badge("warn", "out of step")
        } else {
            Badge("good", "current")
        }
    }
}

impl Delivery {
    pub fn badge(&self) -> Badge {
        match self.status {
            deliveries::Status::Delivered => Badge("good", "delivered"),
            deliveries::Status::Failed => Badge("bad", "failed"),
            deliveries::Status::Pending if self.last_error.is_some() => Badge("warn", "retrying"),
            deliveries::Status::Pending => Badge("info", "pending"),
        }
    }
}

impl BudgetUse {
    /// How much of the cap is used, from 0 to 1.
    pub fn share(&self) -> f64 {
        if self.used_up {
            return 1.0;
        }
        self.used / self.limit
    }

    pub fn badge(&self) -> Badge {
        if self.used_up {
            Badge("bad", "used up")
        } else if self.share() >= NEARLY_USED_UP {
            Badge("warn", "nearly used up")
        } else {
            Badge("good", "within budget")
        }
    }

    /// As in `$3.20 of $10.00 today`.
    pub fn amounts(&self) -> String {
        let period = match self.meter {
            Meter::SessionCalls | Meter::SessionUsd => "in the session",
            Meter::DailyUsd | Meter::KeyDailyUsd | Meter::KeyDailyCalls => "today",
            Meter::MonthlyUsd | Meter::KeyMonthlyUsd => "this month",
            Meter::KeyCallsPerMinute => "in a minute",
        };
        if self.meter.is_money() {
            format!("{} of {} {period}", dollars(self.used), dollars(self.limit))
        } else {
            format!("{} of {} calls {period}", self.used, self.limit)
        }
    }

    pub fn is_of_caller(&self, workspace_id: &str, name: &str) -> bool {
        self.workspace_id == workspace_id && self.key_name.as_deref() == Some(name)
    }
}
