//! The promises of approvals that need two people.

use std::collections::{HashMap, HashSet};

use super::{Check, first, report};
use crate::soak::evidence::Event;
use crate::soak::history::{History, Route, group_by};
use crate::soak::voters::{APPROVERS, QUORUM};

pub const CHECKS: &[Check] = &[
    Check {
        promise: "A hop to the bank is sent only after two of its approvers have agreed",
        violations: sent_without_quorum,
        forge: |History { stored, .. }| {
            for vote in stored.events.iter_mut().filter(|it| it.is("VOTED")) {
                vote.actor = Some(APPROVERS[0].into());
            }
        },
    },
    Check {
        promise: "No person's vote is counted twice, and none after the last that was needed",
        violations: |history| {
            let is_overcounted =
                |votes: &Vec<&Event>| votes.len() > QUORUM || approvers_among(votes) < votes.len();
            report(recorded_votes(history).into_values().filter(is_overcounted))
        },
        forge: |History { stored, .. }| {
            let again = first(&mut stored.events, |it| it.is("VOTED")).clone();
            stored.events.push(again);
        },
    },
    Check {
        promise: "Each vote that was accepted is on record, once",
        violations: |history| {
            let recorded = recorded_votes(history);
            let accepted = group_by(&history.votes, |it| Some((&it.approval_id, it.by)));
            report(accepted.into_iter().filter(|((id, by), times)| {
                let mut votes = recorded.get(*id).into_iter().flatten();
                times.len() > 1 || !votes.any(|it| it.actor.as_deref() == Some(by))
            }))
        },
        forge: |History { stored, .. }| stored.events.retain(|it| !it.is("VOTED")),
    },
];

/// The votes in the audit, by approval.
fn recorded_votes(history: &History) -> HashMap<String, Vec<&Event>> {
    group_by(history.stored.events_of("VOTED"), |it| {
        it.data.approval_id.clone()
    })
}

fn approvers_among(votes: &[&Event]) -> usize {
    let voters = votes.iter().filter_map(|it| it.actor.as_deref());
    let approvers: HashSet<_> = voters.filter(|it| APPROVERS.contains(it)).collect();
    approvers.len()
}

fn sent_without_quorum(history: &History) -> Vec<String> {
    let votes = recorded_votes(history);
    let intents = group_by(history.stored.events_of("INTENT"), |it| it.attempt());
    let had_quorum = |intent: &&Event| {
        let own_votes = intent
            .data
            .approval_id
            .as_ref()
            .and_then(|id| votes.get(id));
        intent.data.released_by.as_deref() == Some("granted")
            && own_votes.is_some_and(|votes| approvers_among(votes) >= QUORUM)
    };
    report(history.forwarded().filter(|(attempt, _)| {
        let needs_votes = attempt.errand.needs_approval && attempt.errand.route == Route::Hop;
        let own_intents = intents.get(&attempt.id);
        needs_votes && !own_intents.is_some_and(|all| all.iter().all(had_quorum))
    }))
}
