//! Tests of loop detection, by example and against a naive model.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const BY_TOOL: Rule = Rule::Tool { arguments: 0 };

/// Judges a call and, if it is admitted, gives it its answer. Odd answers are errors.
fn run(history: &mut History, step: Step, answer: u8, now: i64, limits: &Thresholds) -> char {
    match history.admit(step, now, limits) {
        Ok(()) => {
            if let Some(answer) = step.answer(answer % 2 == 1, &Digest::of([answer])) {
                history.finish(step, answer);
            }
            '.'
        }
        Err(Detection::Repetition { .. }) => 'R',
        Err(Detection::RepeatedError) => 'E',
        Err(Detection::Cycle { .. }) => 'C',
        Err(Detection::Rate { .. }) => 'T',
        Err(Detection::Stall { .. } | Detection::NeedlessRepeats { .. }) => 'S',
    }
}

/// Judges one call for each letter, and returns one verdict for each.
fn by_tool(calls: &str) -> String {
    let mut history = History::default();
    let limits = Thresholds::default();
    calls
        .bytes()
        .map(|key| {
            let step = Step {
                key: key.into(),
                rule: BY_TOOL,
            };
            run(&mut history, step, 0, 0, &limits)
        })
        .collect()
}

/// Each call is a letter and its answer. Lower-case tools are read-only.
fn by_progress(calls: &str, pause_ms: i64) -> String {
    let mut history = History::default();
    let limits = Thresholds::default();
    let judge = |(call, number): (&str, i64)| {
        let &[key, answer] = call.as_bytes() else {
            panic!("{call}")
        };
        let step = Step {
            key: key.into(),
            rule: Rule::Progress {
                tool: key.into(),
                read_only: key.is_ascii_lowercase(),
            },
        };
        run(&mut history, step, answer, number * pause_ms, &limits)
    };
    calls.split(' ').zip(0..).map(judge).collect()
}

#[test]
fn the_fifth_call_in_a_row_stays_refused_until_another_tool_is_used() {
    assert_eq!(by_tool("aaaaaaabaaaaa"), "....RRR.....R");
}

#[test]
fn the_call_that_completes_a_third_round_is_refused_and_stays_refused() {
    assert_eq!(by_tool("abababbbc"), ".....CCC.");
    assert_eq!(by_tool("aabaabaab"), "........C");
    assert_eq!(by_tool("abcdabcdabcd"), "...........C");
    assert_eq!(by_tool("abcdeabcdeabcde"), "...............");
}

#[test]
fn a_read_may_repeat_while_its_result_changes_or_it_is_patient() {
    assert_eq!(
        by_progress("s0 s2 s4 s6 s8 s8 s8 s8 s8 s8", 1000),
        "........RR"
    );
    assert_eq!(by_progress("s0 s0 s0 s0 s0 s0 s0", 30_000), ".......");
    assert_eq!(by_progress("s0 s0 s0 s0 s0 s0 s0 s0", 9_000), "....RRR.");
    assert_eq!(by_progress("s0 t0 s2 t0 s4 t0 s6 t0", 1000), "........");
}

#[test]
fn a_changing_result_excuses_no_other_tool() {
    assert_eq!(by_progress("W0 W2 W4 W6 W8 W0", 60_000), "....RR");
    assert_eq!(by_progress("s0 W0 s2 W2 s4 W4", 1000), ".....C");
}

#[test]
fn a_third_call_after_two_identical_errors_is_refused_until_there_is_progress() {
    assert_eq!(
        by_progress("W1 a1 b1 W1 c1 W1 d1 W1 e0 W1", 1000),
        ".....E.E.."
    );
    assert_eq!(by_progress("W1 W3 W5 a1 W1 W0", 1000), ".....E");
    assert_eq!(by_progress("W1 W0 W1 W0", 1000), "....");
    assert_eq!(by_progress("s1 s1 s1", 30_000), "...");
}

#[test]
fn a_tool_refusal_knows_whether_the_arguments_all_differed() {
    for (arguments, differed) in [([1, 2, 3, 4, 5], true), ([1, 2, 3, 2, 5], false)] {
        let mut history = History::default();
        let limits = Thresholds::default();
        let verdicts = arguments.map(|arguments| {
            let step = Step {
                key: 1,
                rule: Rule::Tool { arguments },
            };
            history.admit(step, 0, &limits)
        });
        assert_eq!(verdicts[4].unwrap_err().arguments_differed(), differed);
    }
}

#[test]
fn backing_off_recovers_from_the_rate_limit_whatever_the_history_size() {
    let limits = Thresholds {
        history_size: 12,
        ..Thresholds::default()
    };
    let mut history = History::default();
    let mut admit = |key, now| history.admit(Step { key, rule: BY_TOOL }, now, &limits);
    for call in 0..60 {
        assert_eq!(admit(call, call as i64 * 100), Ok(()));
    }
    for _ in 0..10 {
        assert_eq!(
            admit(60, 10_500),
            Err(Detection::Rate {
                limit: 60,
                retry_after_seconds: 50
            })
        );
    }
    assert_eq!(admit(60, 60_000), Ok(()));
}

#[test]
fn hops_count_as_one_while_they_overlap_or_do_other_work_for_one_chain() {
    let admitted = |chain: u32, messages: &[u32], overlap: bool| {
        let mut history = History::default();
        let verdicts = messages.iter().zip(0..).map(|(&message, id)| {
            let step = Step {
                key: 1,
                rule: Rule::Hop(HopMark {
                    id,
                    chain: NonZeroU32::new(chain),
                    message,
                }),
            };
            if overlap {
                history.admit(step, 0, &Thresholds::default()).is_ok()
            } else {
                run(&mut history, step, 0, 0, &Thresholds::default()) == '.'
            }
        });
        verdicts.filter(|is_admitted| *is_admitted).count()
    };
    let same = [7; 70];
    let different = Vec::from_iter(0..70);
    // Hops that count as one are still subject to the rate limit.
    assert_eq!(
        [
            admitted(0, &same, true),
            admitted(1, &same, true),
            admitted(1, &different, false)
        ],
        [60; 3]
    );
    assert_eq!(
        [admitted(1, &same, false), admitted(0, &different, false)],
        [4; 2]
    );
    assert_eq!(admitted(1, &[1, 2, 2, 2, 2, 2, 2], false), 5);
}

/// A call in the model's log. One that was refused has no answer.
#[derive(Clone, Copy)]
struct Logged {
    key: u64,
    at: i64,
    answer: Option<u8>,
}

/// The rules but the stall rule, as the manual words them, over a log that forgets nothing. Keys below 2 are read-only.
fn naive(log: &mut Vec<Logged>, call: Logged, progress: bool, limits: &Thresholds) -> char {
    let mut before = log.clone();
    before.pop_if(|last| last.key == call.key && last.answer.is_none());
    let keys: Vec<u64> = before.iter().chain([&call]).map(|call| call.key).collect();
    let may_poll = progress && call.key < 2;

    let is_loop = |length: usize, rounds: u32| {
        let span = length * rounds as usize;
        if span > keys.len()
            || !keys.ends_with(&keys[keys.len() - length..].repeat(rounds as usize))
        {
            return false;
        }
        let polls = |place: usize| {
            let same = before[keys.len() - span..]
                .iter()
                .skip(place)
                .step_by(length);
            let sent: Vec<_> = same.filter(|call| call.answer.is_some()).collect();
            let answers: Vec<_> = sent.iter().map(|call| call.answer).collect();
            let mut times: Vec<_> = sent.iter().map(|call| call.at).collect();
            if place == length - 1 {
                times.push(call.at);
            }
            answers.windows(2).any(|pair| pair[0] != pair[1])
                || times.windows(2).any(|pair| pair[1] - pair[0] >= 30_000)
        };
        !(may_poll && (0..length).any(polls))
    };
    let has_two_keys = |length: usize| keys.iter().rev().take(length).any(|key| *key != call.key);
    let cycle = (2..=limits.cycle_max_length as usize)
        .any(|length| has_two_keys(length) && is_loop(length, limits.cycle_repetitions));

    let is_progress = |position: &usize| {
        let this = before[*position];
        let Some(answer) = this.answer else {
            return false;
        };
        let mut twins = before[..*position].to_vec();
        twins.retain(|other| other.key == this.key && other.answer.is_some());
        let is_patient =
            this.key < 2 && twins.last().is_some_and(|twin| this.at - twin.at >= 30_000);
        is_patient || (answer % 2 == 0 && twins.iter().all(|twin| twin.answer != this.answer))
    };
    let after_progress = (0..before.len())
        .rfind(is_progress)
        .map_or(0, |position| position + 1);
    let sent: Vec<_> = before[after_progress..]
        .iter()
        .filter(|other| other.key == call.key && other.answer.is_some())
        .collect();
    let errors = sent
        .rsplit(|call| call.answer.unwrap() % 2 == 0)
        .next()
        .unwrap();
    let failed_twice = errors.split_last().is_some_and(|(last, others)| {
        others.iter().any(|other| other.answer == last.answer)
            && !(may_poll && call.at - last.at >= 30_000)
    });

    let recent = before
        .iter()
        .filter(|other| other.answer.is_some() && call.at - other.at < 60_000)
        .count();
    let verdict = if is_loop(1, limits.repetitions) {
        'R'
    } else if progress && failed_twice {
        'E'
    } else if cycle {
        'C'
    } else if recent >= limits.calls_per_minute as usize {
        return 'T';
    } else {
        '.'
    };

    before.push(Logged {
        answer: if verdict == '.' { call.answer } else { None },
        ..call
    });
    *log = before;
    verdict
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 600,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_detector_agrees_with_a_naive_model(
        calls in prop::collection::vec(
            (
                0u64..3,
                prop::sample::select(vec![0u8, 0, 0, 0, 0, 2, 1, 3]),
                prop_oneof![9 => 0i64..9000, 1 => 29_000i64..31_000],
            ),
            0..120,
        ),
        (repetitions, cycle_max_length, cycle_repetitions) in (2u32..8, 2u32..5, 2u32..4),
        calls_per_minute in 1u32..20,
        progress: bool,
    ) {
        // The error rule looks through all of the history, so the model's must not be longer.
        let history_size = if progress { 120 } else { 12 };
        let limits = Thresholds {
            repetitions,
            cycle_max_length,
            cycle_repetitions,
            calls_per_minute,
            history_size,
            stall: 0,
        };
        let mut history = History::default();
        let mut log = Vec::new();
        let mut at = 0;
        for (key, answer, pause) in calls {
            at += pause;
            let rule = if progress { Rule::Progress { tool: 0, read_only: key < 2 } } else { BY_TOOL };
            let verdict = run(&mut history, Step { key, rule }, answer, at, &limits);
            let logged = Logged { key, at, answer: Some(answer) };
            prop_assert_eq!(verdict, naive(&mut log, logged, progress, &limits));
        }
    }
}
