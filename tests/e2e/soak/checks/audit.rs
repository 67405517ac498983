use std::collections::HashSet;

use arrestor_rules::audit::{Broken, SignedCheckpoint, Verifier};

use chrono::TimeDelta;

use super::{Check, first, report};
use crate::harness::{ACME_KEY, PROVIDER_KEY};
use crate::soak::evidence::{Event, Stored};
use crate::soak::history::{Answer, Errand, History, Phase, group_by};

/// Ten a minute, in the two minutes that a burst can touch.
const MOST_RECORDED_REFUSALS: usize = 20;

/// A gateway learns the time to within one poll's round trip.
const CLOCK_TOLERANCE: TimeDelta = TimeDelta::seconds(5);

pub const CHECKS: &[Check] = &[
    Check {
        promise: "A1: an intent has the true time, whatever its gateway's clock says",
        violations: |history| {
            // A call may go on after its caller has left, so only the upstream's own record bounds its time.
            let intents = group_by(history.stored.events_of("INTENT"), |intent| {
                intent.attempt()
            });
            report(history.forwarded().filter(|(attempt, arrival)| {
                let span = attempt.began - CLOCK_TOLERANCE..arrival.at + CLOCK_TOLERANCE;
                intents
                    .get(&attempt.id)
                    .into_iter()
                    .flatten()
                    .any(|intent| !span.contains(&intent.timestamp))
            }))
        },
        forge: |history| {
            for event in &mut history.stored.events {
                event.timestamp += TimeDelta::seconds(20);
            }
        },
    },
    Check {
        promise: "A1: every call that an upstream saw has one intent",
        violations: |history| {
            let intents = group_by(history.stored.events_of("INTENT"), |intent| {
                intent.attempt()
            });
            report(
                history.forwarded().filter(|(attempt, _)| {
                    intents.get(&attempt.id).is_none_or(|all| all.len() != 1)
                }),
            )
        },
        forge: |history| {
            let forwarded = Some(history.arrivals[0].attempt);
            history
                .stored
                .events
                .retain(|event| event.attempt() != forwarded);
        },
    },
    Check {
        promise: "A1: every intent has one result",
        violations: |history| {
            let steps = history
                .stored
                .events
                .iter()
                .filter(|event| event.is("INTENT") || event.is("RESULT"));
            let calls = group_by(steps, |event| event.data.call_id.clone()).into_values();
            report(calls.filter(
                |steps| !matches!(steps[..], [intent, result] if intent.is("INTENT") && result.is("RESULT")),
            ))
        },
        forge: |history| {
            first(&mut history.stored.events, |event| event.is("RESULT"))
                .kind
                .clear()
        },
    },
    Check {
        promise: "A1: a result agrees with what the upstream saw and what the agent heard",
        violations: |history| {
            let forwarded: HashSet<_> = history
                .arrivals
                .iter()
                .map(|arrival| arrival.attempt)
                .collect();
            let untrue = history.stored.events_of("RESULT").filter(|result| {
                let was_forwarded = forwarded.contains(&result.attempt().unwrap());
                match result.data.outcome.as_deref().unwrap() {
                    "unknown" => false,
                    "not_sent" => was_forwarded,
                    _ => !was_forwarded,
                }
            });
            let invented = history
                .attempts
                .iter()
                .filter(|it| it.answer == Answer::Served && !forwarded.contains(&it.id));
            [report(untrue), report(invented)].concat()
        },
        forge: |history| {
            let succeeded = |event: &Event| event.data.outcome.as_deref() == Some("success");
            first(&mut history.stored.events, succeeded).data.outcome = Some("not_sent".into());
        },
    },
    Check {
        promise: "A1: a full spool admits no call",
        violations: |history| {
            let refused = history
                .attempts
                .iter()
                .filter(|attempt| attempt.was_refused("audit_spool_full"));
            let refused: HashSet<_> = refused.map(|attempt| Some(attempt.id)).collect();
            report(
                history
                    .stored
                    .events_of("INTENT")
                    .filter(|intent| refused.contains(&intent.attempt())),
            )
        },
        forge: |history| {
            let refusal = first(&mut history.attempts, |it| {
                it.was_refused("audit_spool_full")
            })
            .answer
            .clone();
            history.attempts[history.arrivals[0].attempt].answer = refusal;
        },
    },
    Check {
        promise: "A1: a flood of refusals is recorded as a few and a count",
        violations: |history| {
            let blows = Vec::from_iter(
                history
                    .attempts
                    .iter()
                    .filter(|it| it.phase == Phase::Hammer),
            );
            let is_blow =
                |event: &&Event| blows.iter().any(|blow| Some(blow.id) == event.attempt());
            let recorded = history.stored.events.iter().filter(is_blow).count();
            let counts = history
                .stored
                .events_of("REFUSALS_COUNTED")
                .filter(|it| it.timestamp > blows[0].began);
            let counts = counts.filter(|it| it.session_id == Some(blows[0].errand.crew.session()));
            let counted: usize = counts.filter_map(|it| it.data.count).sum();
            let is_wrong = recorded > MOST_RECORDED_REFUSALS || recorded + counted < blows.len();
            report(is_wrong.then_some((blows.len(), recorded, counted)))
        },
        forge: |history| {
            history
                .stored
                .events
                .retain(|event| !event.is("REFUSALS_COUNTED"))
        },
    },
    Check {
        promise: "A2: each event is stored once, and no stretch of a spool is missing",
        violations: |History { stored, .. }| {
            let of_calls = group_by(&stored.events, |it| {
                Some((it.data.call_id.as_ref()?, &it.kind, it.timestamp))
            });
            let damage = stored
                .events_of("AUDIT_GAP")
                .chain(stored.events_of("AUDIT_RECORD_UNREADABLE"));
            [
                report(of_calls.values().filter(|same| same.len() > 1)),
                report(damage),
            ]
            .concat()
        },
        forge: |History { stored, .. }| {
            let refusal = first(&mut stored.events, |event| {
                event.data.code.is_some() && event.data.call_id.is_some()
            })
            .clone();
            stored.events.push(refusal);
        },
    },
    Check {
        promise: "A3: the export verifies, and agrees with every checkpoint taken on the way",
        violations: |history| {
            let verdicts = [
                verify(&history.stored, &history.held_checkpoints),
                verify(&history.restored, &[]),
            ];
            report(verdicts.into_iter().filter_map(Result::err))
        },
        forge: |History { stored, .. }| {
            stored.export = stored.export.replacen("success", "unknown", 1).into()
        },
    },
    Check {
        promise: "A4: no secret is in the export, Postgres, a log or a gateway's files, and no argument is in the audit",
        violations: |history| {
            // Postgres keeps the arguments of held calls, for their reviewers.
            let arguments = history
                .places_with(Errand::MARK)
                .into_iter()
                .filter(|place| *place != "Postgres");
            report(
                history
                    .stored
                    .secrets
                    .iter()
                    .flat_map(|secret| history.places_with(secret))
                    .chain(arguments),
            )
        },
        forge: |History { stored, .. }| stored.dump = format!("{ACME_KEY} {PROVIDER_KEY}").into(),
    },
    Check {
        promise: "Outbound: no redirect is followed",
        violations: |history| {
            report(
                history
                    .arrivals
                    .iter()
                    .filter(|arrival| arrival.was_redirected),
            )
        },
        forge: |history| history.arrivals[0].was_redirected = true,
    },
];

fn verify(stored: &Stored, held: &[SignedCheckpoint]) -> Result<(), Broken> {
    let mut verifier = Verifier::new(stored.verify_key.parse().unwrap());
    held.iter()
        .try_for_each(|checkpoint| verifier.hold(checkpoint.clone()))?;
    stored
        .export
        .lines()
        .try_for_each(|line| verifier.read(line.as_bytes()))?;
    verifier.finish().map(drop)
}
