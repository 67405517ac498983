//! Tests of the stall rule, and of what starts a history afresh.

use super::*;
use crate::local::Prompt;

/// A session whose calls are a second apart.
#[derive(Default)]
struct Session {
    history: History,
    limits: Thresholds,
    now_ms: i64,
}

impl Session {
    fn step(tool: &str, arguments: u32) -> Step {
        Step {
            key: Digest::of(format!("{tool} {arguments}")).short(),
            rule: Rule::Progress {
                tool: Digest::of(tool).short() as u32,
                read_only: false,
            },
        }
    }

    /// Returns the `loop_type` of a refusal. An answer that begins with `error` is one.
    fn call(&mut self, tool: &str, arguments: u32, answer: &str) -> Result<(), &'static str> {
        self.now_ms += 1100;
        let step = Self::step(tool, arguments);
        let verdict = self.history.admit(step, self.now_ms, &self.limits);
        verdict.map_err(Detection::loop_type)?;
        let answer = step.answer(answer.starts_with("error"), &Digest::of(answer));
        self.history.finish(step, answer.unwrap());
        Ok(())
    }

    fn stalled() -> Self {
        let mut session = Self::default();
        for key in 0..10 {
            assert_eq!(session.call("refund", key, &format!("error {key}")), Ok(()));
        }
        assert_eq!(session.call("refund", 10, "error"), Err("stall"));
        session
    }
}

#[test]
fn a_failing_call_with_fresh_arguments_stalls_until_another_tool_makes_progress() {
    let mut session = Session::stalled();
    assert_eq!(session.call("lookup", 0, "error"), Ok(()));
    assert_eq!(session.call("refund", 11, "error"), Err("stall"));
    assert_eq!(session.call("lookup", 1, "found"), Err("stall"));
    assert_eq!(session.call("search", 0, "found"), Ok(()));
    assert_eq!(session.call("refund", 12, "done"), Ok(()));
}

#[test]
fn a_stall_ends_after_five_minutes() {
    let mut session = Session::stalled();
    session.now_ms += 295_000;
    assert_eq!(session.call("refund", 11, "error"), Err("stall"));
    session.now_ms += 5000;
    assert_eq!(session.call("refund", 12, "error"), Ok(()));
    assert_eq!(session.call("refund", 13, "error"), Ok(()));
}

#[test]
fn a_threshold_of_zero_turns_the_rule_off() {
    let mut session = Session::default();
    session.limits.stall = 0;
    for key in 0..50 {
        assert_eq!(session.call("refund", key, "error"), Ok(()));
    }
}

#[test]
fn a_failing_test_may_be_run_again_after_each_new_edit() {
    let mut session = Session::default();
    for edit in 0..60 {
        assert_eq!(session.call("edit", edit, "ok"), Ok(()));
        assert_eq!(session.call("test", 0, "error: 1 failed"), Ok(()));
    }
    assert_eq!(session.call("test", 0, "error: 1 failed"), Ok(()));
    assert_eq!(
        session.call("test", 0, "error: 1 failed"),
        Err("repetition")
    );
}

#[test]
fn needless_repeats_add_up_across_progress_and_never_stop_a_new_call() {
    let mut session = Session::default();
    for file in 0..4 {
        assert_eq!(session.call("open", file, "text"), Ok(()));
        assert_eq!(session.call("open", file, "text"), Ok(()));
    }
    assert_eq!(session.call("open", 4, "text"), Ok(()));
    assert_eq!(session.call("open", 4, "text"), Err("stall"));
    assert_eq!(session.call("open", 5, "text"), Ok(()));
    assert_eq!(session.call("open", 4, "text"), Ok(()));
}

#[test]
fn a_raised_repetition_threshold_is_kept_to() {
    let mut session = Session::default();
    session.limits.repetitions = 9;
    for _ in 0..8 {
        assert_eq!(session.call("open", 0, "text"), Ok(()));
    }
    assert_eq!(session.call("open", 0, "text"), Err("repetition"));
}

#[test]
fn a_follow_up_clears_the_history_and_an_opening_only_that_of_a_stopped_session() {
    let mut stopped = Session::stalled();
    stopped.history.note_prompt(Prompt::Opening);
    assert_eq!(stopped.call("refund", 11, "error"), Ok(()));

    for (prompt, verdict) in [
        (Prompt::FollowUp, Ok(())),
        (Prompt::Opening, Err("repetition")),
    ] {
        let mut session = Session::default();
        for _ in 0..4 {
            session.call("ask", 0, "same").unwrap();
        }
        session.history.note_prompt(prompt);
        assert_eq!(session.call("ask", 0, "same"), verdict);
    }
}

#[test]
fn a_tool_that_turns_out_to_be_read_only_may_poll() {
    let mut session = Session::default();
    session.call("status", 0, "0%").unwrap();
    session.history.note_read_only(Session::step("status", 0));
    for percent in 1..20 {
        assert_eq!(session.call("status", 0, &format!("{percent}%")), Ok(()));
    }
}
