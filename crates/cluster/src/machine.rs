//! The replicated state. It has no clock: every time that it uses comes in a command.

use std::sync::Arc;

use arrestor_rules::call::SessionId;
use arrestor_rules::loops::Detection;
use arrestor_rules::revocations::AutoKill;
use hashlink::LinkedHashMap;
use serde::{Deserialize, Serialize};

use crate::accounts::{Accounts, Reservation, Settlement, Shortfall};
use crate::callers::{CallerEvent, CallerReport, CallerVerdict};
use crate::histories::{Admission, Amendment, Finish, Histories};
use crate::notes::{Notes, Swap};

/// How many kills are kept. Evicting one lifts nothing, because each gateway keeps its own copy
/// until Flightdeck has stored it.
const MAX_KILLS: usize = 100_000;
/// How many writers' last batches are kept. Only a process that died long ago can be this far from
/// the most recent writers.
const MAX_WRITERS: usize = 1000;

/// An operation on the shared state. Add new ones at the end, since Redis keeps some by their number.
#[derive(Serialize, Deserialize)]
pub enum Command {
    Admit(Admission),
    Finish(Finish),
    Swap(Swap),
    Reserve(Reservation),
    Settle(Settlement),
    Kill(AutoKill),
    Expire { now_ms: i64 },
    Ping,
    Amend(Amendment),
    Caller(CallerReport),
}

/// The result of one command.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Verdict(Verdict),
    Note(Option<Arc<str>>),
    Reserved(Result<(), Shortfall>),
    Caller(CallerVerdict),
}

/// Whether a call may go ahead, given its session's history and kills.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Admitted,
    Loop(Detection),
    Killed(Box<AutoKill>),
}

impl Reply {
    pub fn verdict(self) -> Option<Verdict> {
        match self {
            Self::Verdict(verdict) => Some(verdict),
            _ => None,
        }
    }
}

impl From<Result<(), Detection>> for Verdict {
    fn from(judged: Result<(), Detection>) -> Self {
        match judged {
            Ok(()) => Self::Admitted,
            Err(detection) => Self::Loop(detection),
        }
    }
}

/// One entry of the log. A writer has one batch in flight, and numbers them upwards.
#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub writer: u64,
    pub sequence: u64,
    pub commands: Vec<Command>,
}

/// All the state that gateways share.
///
/// It can gain no field, since Redis keeps notes and accounts in this form for the first release too.
#[derive(Default, Serialize, Deserialize)]
pub struct Machine {
    histories: Histories,
    notes: Notes,
    accounts: Accounts,
    kills: LinkedHashMap<(Arc<str>, SessionId), AutoKill>,
    /// Each writer's last batch and its replies, since a write that failed may have committed.
    answered: LinkedHashMap<u64, (u64, Vec<Reply>)>,
}

impl Machine {
    /// Runs a batch at most once. A repeat of the writer's last batch gets the same replies again,
    /// and an older batch gets none.
    pub fn apply(&mut self, batch: Batch, mut on_kill: impl FnMut(&AutoKill)) -> Vec<Reply> {
        match self.answered.get(&batch.writer) {
            Some((sequence, replies)) if *sequence == batch.sequence => return replies.clone(),
            Some((sequence, _)) if *sequence > batch.sequence => return Vec::new(),
            _ => {}
        }

        let mut replies = Vec::with_capacity(batch.commands.len());
        for command in batch.commands {
            if let Command::Kill(kill) = &command {
                on_kill(kill);
            }
            replies.push(self.run(command));
        }

        self.answered
            .insert(batch.writer, (batch.sequence, replies.clone()));
        if self.answered.len() > MAX_WRITERS {
            self.answered.pop_front();
        }
        replies
    }

    pub fn run(&mut self, command: Command) -> Reply {
        match command {
            Command::Admit(call) => return Reply::Verdict(self.admit(&call)),
            Command::Swap(swap) => return Reply::Note(self.notes.swap(&swap)),
            Command::Reserve(call) => return Reply::Reserved(self.accounts.reserve(&call)),
            Command::Caller(report) => return Reply::Caller(self.note_caller(&report)),
            Command::Settle(call) => self.accounts.settle(&call),
            Command::Finish(call) => self.histories.finish(&call),
            Command::Amend(amendment) => self.histories.amend(&amendment),
            Command::Kill(kill) => self.kill(kill),
            Command::Expire { now_ms } => {
                self.histories.expire(now_ms);
                self.notes.expire(now_ms);
                self.accounts.expire(now_ms);
                self.kills
                    .retain(|_, kill| now_ms < kill.expires_at.timestamp_millis());
            }
            Command::Ping => {}
        }
        Reply::Done
    }

    fn admit(&mut self, call: &Admission) -> Verdict {
        let session = (call.workspace_id.clone(), call.session.clone());
        match self.live_kill(&session, call.generation, call.now_ms) {
            Some(kill) => Verdict::Killed(kill),
            None => self.histories.admit(call).into(),
        }
    }

    fn note_caller(&mut self, report: &CallerReport) -> CallerVerdict {
        let caller = (report.workspace_id.clone(), report.caller.clone());
        if matches!(report.event, CallerEvent::Calls { .. })
            && let Some(pause) = self.live_kill(&caller, report.generation, report.now_ms)
        {
            return CallerVerdict::Paused(pause);
        }
        self.histories.note_caller(report)
    }

    /// The kill of a session, or the pause of a caller, unless it has ended or was lifted.
    fn live_kill(
        &mut self,
        id: &(Arc<str>, SessionId),
        generation: u32,
        now_ms: i64,
    ) -> Option<Box<AutoKill>> {
        let kill = self.kills.get(id)?;
        if kill.generation < generation {
            self.kills.remove(id);
            return None;
        }
        (now_ms < kill.expires_at.timestamp_millis()).then(|| Box::new(kill.clone()))
    }

    /// Records a kill, unless a later one of the same session is known.
    fn kill(&mut self, kill: AutoKill) {
        let session = (kill.workspace_id.as_str().into(), kill.session_id.clone());
        let rank = |kill: &AutoKill| (kill.generation, kill.expires_at);
        let known = self.kills.get(&session);
        if known.is_none_or(|known| rank(known) < rank(&kill)) {
            self.kills.insert(session, kill);
        }
        if self.kills.len() > MAX_KILLS {
            self.kills.pop_front();
        }
    }

    pub fn kills(&self) -> impl Iterator<Item = &AutoKill> {
        self.kills.values()
    }
}

#[cfg(test)]
pub mod tests {
    use arrestor_rules::Time;

    use super::*;
    use crate::callers::tests::report;
    use crate::histories::tests::call;

    pub fn kill(session: &str) -> AutoKill {
        AutoKill {
            workspace_id: "acme".into(),
            session_id: SessionId::parse(session).unwrap(),
            generation: 0,
            expires_at: Time::from_timestamp_millis(500).unwrap(),
            reason: String::new(),
            gateway: String::new(),
        }
    }

    fn apply(machine: &mut Machine, sequence: u64, command: Command) -> Vec<Verdict> {
        let batch = Batch {
            writer: 1,
            sequence,
            commands: vec![command],
        };
        let replies = machine.apply(batch, |_| {});
        replies.into_iter().filter_map(Reply::verdict).collect()
    }

    #[test]
    fn a_batch_counts_once_however_often_and_however_late_it_is_written() {
        let mut machine = Machine::default();
        assert_eq!(
            apply(&mut machine, 1, Command::Admit(call("acme", "s"))),
            [Verdict::Admitted]
        );
        let mut machine: Machine =
            postcard::from_bytes(&postcard::to_stdvec(&machine).unwrap()).unwrap();
        assert_eq!(
            apply(&mut machine, 1, Command::Admit(call("acme", "s"))),
            [Verdict::Admitted]
        );
        assert!(matches!(
            apply(&mut machine, 2, Command::Admit(call("acme", "s")))[..],
            [Verdict::Loop(_)]
        ));

        apply(&mut machine, 1, Command::Admit(call("acme", "late")));
        assert_eq!(
            apply(&mut machine, 3, Command::Admit(call("acme", "late"))),
            [Verdict::Admitted]
        );
    }

    #[test]
    fn a_pause_refuses_its_caller_until_a_resumption() {
        let pause = AutoKill::pausing("acme".into(), "billing", 0, String::new(), String::new());
        let mut machine = Machine::default();
        machine.run(Command::Kill(pause.clone()));
        let mut call_in = |generation| {
            let calls = CallerEvent::Calls {
                tool: 0,
                per_minute: None,
            };
            machine.run(Command::Caller(report(generation, calls)))
        };
        assert_eq!(
            call_in(0),
            Reply::Caller(CallerVerdict::Paused(pause.into()))
        );
        assert_eq!(call_in(1), Reply::Caller(CallerVerdict::Noted { count: 0 }));
    }

    #[test]
    fn an_empty_state_is_encoded_as_the_first_release_had_it() {
        assert_eq!(postcard::to_stdvec(&Machine::default()).unwrap(), [0; 5]);
    }

    #[test]
    fn a_kill_holds_until_it_expires_or_the_session_is_revived() {
        let kill = kill("s");
        for later in [
            Admission {
                generation: 1,
                ..call("acme", "s")
            },
            Admission {
                now_ms: 500,
                ..call("acme", "s")
            },
        ] {
            let mut machine = Machine::default();
            apply(&mut machine, 1, Command::Kill(kill.clone()));
            assert_eq!(
                apply(&mut machine, 2, Command::Admit(call("acme", "s"))),
                [Verdict::Killed(kill.clone().into())]
            );
            assert_eq!(
                apply(&mut machine, 3, Command::Admit(call("globex", "s"))),
                [Verdict::Admitted]
            );
            assert_eq!(
                apply(&mut machine, 4, Command::Admit(later)),
                [Verdict::Admitted]
            );
        }
    }
}
