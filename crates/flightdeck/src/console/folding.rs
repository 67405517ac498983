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
    /// Refusals of which only the number is known.
    Counted,
    /// A call that must stay in sight, such as one that waits for approval.
    Apart,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Loop {
    pub steps: Range<usize>,
    pub has_same_arguments: bool,
}

/// Finds the loops among steps that are in the order in which they happened.
pub fn find_loops<T: PartialEq, A: PartialEq>(steps: &[Step<T, A>]) -> Vec<Loop> {
    let mut loops = Vec::new();
    let mut start = 0;
    while start < steps.len() {
        // Of two that are equally long, the last is taken, which has the shorter period.
        let periods = (1..=MAX_PERIOD).rev();
        let candidates = periods.filter_map(|period| loop_at(steps, start, period));
        match candidates.max_by_key(|found| found.steps.len()) {
            Some(found) => {
                start = found.steps.end;
                loops.push(found);
            }
            None => start += 1,
        }
    }
    loops
}

/// Returns the loop with this period that begins at `start`, if there is one.
fn loop_at<T: PartialEq, A: PartialEq>(
    steps: &[Step<T, A>],
    start: usize,
    period: usize,
) -> Option<Loop> {
    let mut calls: Vec<(&T, &Option<A>)> = Vec::new();
    let mut end = start;
    let mut is_flagged = false;
    let mut has_same_arguments = true;
    for step in &steps[start..] {
        match step {
            Step::Counted if calls.len() > period => is_flagged = true,
            Step::Counted | Step::Apart => break,
            Step::Call {
                target,
                arguments,
                is_flagged: is_this_flagged,
            } => {
                if let Some(round_before) = calls.len().checked_sub(period) {
                    let (earlier_target, earlier_arguments) = calls[round_before];
                    if earlier_target != target {
                        break;
                    }
                    has_same_arguments &= earlier_arguments == arguments;
                }
                is_flagged |= is_this_flagged;
                calls.push((target, arguments));
            }
        }
        end += 1;
    }

    has_same_arguments &= calls.iter().any(|(_, arguments)| arguments.is_some());
    let rounds = calls.len() / period;
    let is_loop = (is_flagged && rounds >= 2) || (has_same_arguments && rounds >= MIN_ROUNDS);
    is_loop.then_some(Loop {
        steps: start..end,
        has_same_arguments,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A word is a tool's letter and its arguments, with `!` if it is flagged. `m` is a model call,
    /// `+` stands for counted refusals, and `?` for a held call.
    fn loops(timeline: &str) -> Vec<(usize, usize, bool)> {
        let mut steps = Vec::new();
        for word in timeline.split(' ') {
            let (target, rest) = word.split_at(1);
            steps.push(match target {
                "+" => Step::Counted,
                "?" => Step::Apart,
                _ => Step::Call {
                    target,
                    arguments: (target != "m").then(|| rest.trim_end_matches('!')),
                    is_flagged: rest.ends_with('!'),
                },
            });
        }
        let describe = |it: Loop| (it.steps.start, it.steps.end, it.has_same_arguments);
        find_loops(&steps).into_iter().map(describe).collect()
    }

    #[test]
    fn identical_calls_fold_with_their_counted_refusals() {
        assert_eq!(loops("b1 a1 a1 a1 a1! + + a1! c1"), [(1, 8, true)]);
    }

    #[test]
    fn a_cycle_folds_with_the_model_calls_between() {
        assert_eq!(loops("m a1 m b1 m a1 m b1 m a1 m b1 c1"), [(0, 12, true)]);
    }

    #[test]
    fn work_that_moves_on_stays_unfolded() {
        assert_eq!(loops("m a1 m a2 m a3 m a4"), []);
        assert_eq!(loops("m m m m m"), []);
        assert_eq!(loops("a1 a1 b1 +"), []);
    }

    #[test]
    fn a_flagged_loop_folds_although_its_arguments_differ() {
        assert_eq!(loops("a1 a2 a3 a4!"), [(0, 4, false)]);
    }

    #[test]
    fn a_held_call_stays_in_sight() {
        assert_eq!(loops("a1 a1 a1 ? a1 a1 a1"), [(0, 3, true), (4, 7, true)]);
    }
}
