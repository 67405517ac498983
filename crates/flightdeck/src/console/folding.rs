//! Finds the loops in a session's calls, so that a timeline can show each as one block.

use std::ops::Range;

/// The most calls in one round of a loop. An agent's model calls come between its tool calls, so
/// this is twice the length of the longest cycle that is likely.
const MAX_PERIOD: usize = 8;
/// How often the same calls must come before they count as a loop, if no rule has said so.
const MIN_ROUNDS: usize = 3;

/// What folding needs to know of a call.
#[derive(Clone, Copy)]
pub enum Step<T, A> {
    Call {
        /// What was called.
        target: T,
        /// `None` for a model call, whose growing conversation differs even in a loop.
        arguments: Option<A>,
        /// Whether a loop rule has fired on it.
        is_flagged: bool,
    },
    /// Refusals of which only the number is known, and whether a loop rule has made them.
    Counted { is_flagged: bool },
    /// A call that must stay in sight, such as one that waits for approval.
    Apart,
}

/// Finds the loops among steps that are in the order in which they happened.
///
/// Exact repeats are found first, so that an earlier call with other arguments does not blur them.
pub fn find_loops<T: PartialEq, A: PartialEq>(steps: &[Step<T, A>]) -> Vec<Range<usize>> {
    let mut loops = Vec::new();
    let mut gap_start = 0;
    for exact in loops_from(steps, 0, true) {
        loops.extend(loops_from(&steps[..exact.start], gap_start, false));
        gap_start = exact.end;
        loops.push(exact);
    }
    loops.extend(loops_from(steps, gap_start, false));

    for stretch in counted_stretches(steps) {
        let touches =
            |other: &mut Range<usize>| other.start <= stretch.end && stretch.start <= other.end;
        let joined = loops
            .extract_if(.., touches)
            .fold(stretch.clone(), |joined, other| {
                joined.start.min(other.start)..joined.end.max(other.end)
            });
        loops.push(joined);
    }
    loops.sort_by_key(|found| found.start);
    loops
}

/// Once a loop's refusals are only counted, its rounds cannot be seen any more. All that is left is
/// a stretch of counts, a few refusals, and the model calls between them.
fn counted_stretches<T, A>(steps: &[Step<T, A>]) -> Vec<Range<usize>> {
    let can_be_left = |step: &Step<T, A>| match step {
        Step::Call {
            arguments,
            is_flagged,
            ..
        } => *is_flagged || arguments.is_none(),
        Step::Counted { is_flagged } => *is_flagged,
        Step::Apart => false,
    };
    let is_count = |step: &Step<T, A>| matches!(step, Step::Counted { is_flagged: true });

    let mut stretches = Vec::new();
    let mut start = 0;
    for run in steps.chunk_by(|left, right| can_be_left(left) == can_be_left(right)) {
        if run.iter().any(is_count) {
            stretches.push(start..start + run.len());
        }
        start += run.len();
    }
    stretches
}

fn loops_from<T: PartialEq, A: PartialEq>(
    steps: &[Step<T, A>],
    mut start: usize,
    needs_same_arguments: bool,
) -> Vec<Range<usize>> {
    let mut loops = Vec::new();
    while start < steps.len() {
        let lengths = (1..=MAX_PERIOD)
            .filter_map(|period| loop_length(&steps[start..], period, needs_same_arguments));
        let Some(length) = lengths.max() else {
            start += 1;
            continue;
        };
        loops.push(start..start + length);
        start += length;
    }
    loops
}

/// If the steps begin with a loop of this period, returns how many of them it takes up.
fn loop_length<T: PartialEq, A: PartialEq>(
    steps: &[Step<T, A>],
    period: usize,
    needs_same_arguments: bool,
) -> Option<usize> {
    let mut calls: Vec<(&T, &Option<A>)> = Vec::new();
    let mut length = 0;
    let mut is_flagged = false;
    for step in steps {
        match step {
            Step::Counted { .. } if calls.len() > period => {}
            Step::Counted { .. } | Step::Apart => break,
            Step::Call {
                target,
                arguments,
                is_flagged: is_this_flagged,
            } => {
                if let Some(round_before) = calls.len().checked_sub(period) {
                    let (earlier_target, earlier_arguments) = calls[round_before];
                    let has_moved_on = needs_same_arguments && earlier_arguments != arguments;
                    if earlier_target != target || has_moved_on {
                        break;
                    }
                }
                is_flagged |= is_this_flagged;
                calls.push((target, arguments));
            }
        }
        length += 1;
    }

    let rounds = calls.len() / period;
    let is_loop = if needs_same_arguments {
        let has_arguments = calls.iter().any(|(_, arguments)| arguments.is_some());
        has_arguments && rounds >= MIN_ROUNDS
    } else {
        is_flagged && rounds >= 2
    };
    is_loop.then_some(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A word is a tool's letter and its arguments, with `!` if it is flagged. `m` is a model call,
    /// `+` stands for counted refusals, and `?` for a held call.
    fn loops(timeline: &str) -> Vec<(usize, usize)> {
        let mut steps = Vec::new();
        for word in timeline.split(' ') {
            let (target, rest) = word.split_at(1);
            steps.push(match target {
                "+" => Step::Counted {
                    is_flagged: rest == "!",
                },
                "?" => Step::Apart,
                _ => Step::Call {
                    target,
                    arguments: (target != "m").then(|| rest.trim_end_matches('!')),
                    is_flagged: rest.ends_with('!'),
                },
            });
        }
        let describe = |found: Range<usize>| (found.start, found.end);
        find_loops(&steps).into_iter().map(describe).collect()
    }

    #[test]
    fn identical_calls_fold_with_their_counted_refusals() {
        assert_eq!(loops("b1 a1 a1 a1 a1! + + a1! c1"), [(1, 8)]);
        assert_eq!(loops("a0 a1 a1 a1 a1!"), [(1, 5)]);
    }

    #[test]
    fn a_cycle_folds_with_the_model_calls_between() {
        assert_eq!(loops("m a1 m b1 m a1 m b1 m a1 m b1 c1"), [(0, 12)]);
    }

    #[test]
    fn work_that_moves_on_stays_unfolded() {
        assert_eq!(loops("m a1 m a2 m a3 m a4"), []);
        assert_eq!(loops("m m m m m"), []);
        assert_eq!(loops("a1 a1 b1 +"), []);
    }

    #[test]
    fn a_flagged_loop_folds_although_its_arguments_differ() {
        assert_eq!(loops("a1 a2 a3 a4!"), [(0, 4)]);
    }

    #[test]
    fn a_loop_stays_one_block_when_its_refusals_are_only_counted() {
        assert_eq!(
            loops("b1 m a1 m a1 m a1! m m m +! m m a1! m +! m c1"),
            [(1, 17)]
        );
        assert_eq!(loops("m m +! m m +! m"), [(0, 7)]);
    }

    #[test]
    fn a_held_call_stays_in_sight() {
        assert_eq!(loops("a1 a1 a1 ? a1 a1 a1"), [(0, 3), (4, 7)]);
    }
}
