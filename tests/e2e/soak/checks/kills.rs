use super::{Check, first, report};
use crate::soak::crew::Fate;
use crate::soak::history::{Answer, Arrival, Attempt, Ending, History, Phase, Stop};

const FIRST_EPOCH: u64 = 1;

pub const CHECKS: &[Check] = &[
    Check {
        promise: "K1: a gateway that has confirmed a stop forwards nothing of it, on any plane",
        violations: |history| {
            report(history.forwarded().filter(|(attempt, arrival)| {
                history
                    .stop_of(attempt.errand.crew)
                    .is_some_and(|stop| forbids(stop, attempt, arrival))
            }))
        },
        forge: |history| {
            let is_confirmed =
                |it: &Stop| it.ending == Ending::Never && it.confirmed_by.contains(&0);
            let crew = first(&mut history.stops, is_confirmed).crew;
            let is_late =
                |it: &Attempt| (it.errand.crew, it.phase, it.gateway) == (crew, Phase::Settled, 0);
            let Attempt {
                id: attempt,
                errand,
                ended: at,
                ..
            } = *first(&mut history.attempts, is_late);
            history.arrivals.push(Arrival {
                attempt,
                errand: errand.number,
                at,
                was_redirected: false,
            });
        },
    },
    Check {
        promise: "K1: an acknowledged stop is in every later list, from either Flightdeck",
        violations: |history| {
            let pairs = history
                .listings
                .iter()
                .flat_map(|list| history.stops.iter().map(move |stop| (list, stop)));
            let missing = pairs.filter(|(list, stop)| {
                !stop.fate().is_automatic()
                    && stop.acknowledged < list.began
                    && stop.lasts_until(list.ended)
                    && !list.stopped.contains(&stop.crew.number)
            });
            report(missing.map(|(list, stop)| (list.position, stop)))
        },
        forge: |history| history.listings.last_mut().unwrap().stopped.clear(),
    },
    Check {
        promise: "K1: a stop reaches no other workspace",
        violations: |history| {
            let is_stopped =
                |it: &Attempt| Fate::ALL.iter().any(|fate| it.was_refused(fate.refusal()));
            report(
                history
                    .attempts
                    .iter()
                    .filter(|it| it.errand.crew.is_bystander && is_stopped(it)),
            )
        },
        forge: |history| {
            first(&mut history.attempts, |it| it.errand.crew.is_bystander).answer =
                Answer::Refused("session_killed".into());
        },
    },
    Check {
        promise: "K2: every gateway comes to enforce every stop, whichever Flightdeck took it",
        violations: |history| unenforced(history, Phase::Settled, |fate| !fate.is_automatic()),
        forge: |history| answer_probe(history, Phase::Settled, Fate::KeyRevoked, Answer::Served),
    },
    Check {
        promise: "K3: each list is signed, and none is older than one read before it",
        violations: |history| {
            let unsigned = history.listings.iter().filter(|list| !list.is_signed);
            let older = history
                .listings
                .windows(2)
                .filter(|pair| pair[1].position < pair[0].position);
            report(
                unsigned
                    .chain(older.map(|pair| &pair[1]))
                    .map(|list| (list.began, list.position)),
            )
        },
        forge: |history| history.listings.last_mut().unwrap().position = (0, 0),
    },
    Check {
        promise: "K4: a gateway that restarts without Flightdeck has its list and its configuration",
        violations: |history| {
            report(
                history
                    .attempts
                    .iter()
                    .filter(|it| it.phase == Phase::Blackout)
                    .filter(|probe| {
                        let stop = probe.errand.crew.fate().unwrap().refusal();
                        !passes_containment(probe) && !probe.was_refused(stop)
                    }),
            )
        },
        forge: |history| {
            first(&mut history.attempts, |it| it.phase == Phase::Blackout).answer =
                Answer::Refused("gateway_not_ready".into());
        },
    },
    Check {
        promise: "K5: an automatic kill or pause comes to be stored, and enforced everywhere",
        violations: |history| {
            let stored = &history
                .listings
                .iter()
                .rfind(|list| list.position.0 == FIRST_EPOCH)
                .unwrap()
                .stopped;
            let lasting = history
                .stops
                .iter()
                .filter(|stop| stop.fate().is_automatic() && stop.ending == Ending::Never);
            let lost = lasting.filter(|stop| !stored.contains(&stop.crew.number));
            [
                report(lost),
                unenforced(history, Phase::Settled, Fate::is_automatic),
            ]
            .concat()
        },
        forge: |history| answer_probe(history, Phase::Settled, Fate::RunsAway, Answer::Served),
    },
    Check {
        promise: "K5: an expiry, a revival or a resumption ends a stop, and no late report undoes that",
        violations: |history| still_refused(history, Phase::Settled),
        forge: |history| {
            answer_probe(
                history,
                Phase::Settled,
                Fate::KilledBriefly,
                Answer::Refused("session_killed".into()),
            );
        },
    },
    Check {
        promise: "K6: a gateway keeps its own list when it is offered an older one",
        violations: |history| unenforced(history, Phase::Rewound, |_| true),
        forge: |history| answer_probe(history, Phase::Rewound, Fate::Killed, Answer::Served),
    },
    Check {
        promise: "K6: a restore lifts no stop, and brings back none that had ended",
        violations: |history| {
            [
                unenforced(history, Phase::Restored, |_| true),
                still_refused(history, Phase::Restored),
            ]
            .concat()
        },
        forge: |history| {
            answer_probe(
                history,
                Phase::Restored,
                Fate::WorkspaceDisabled,
                Answer::Served,
            )
        },
    },
    Check {
        promise: "K6: a pause is on record once, and after a restore it is on the list again",
        violations: unrecorded_pauses,
        forge: |history| {
            history
                .stored
                .events
                .retain(|event| !event.is("API_KEY_PAUSED"))
        },
    },
    Check {
        promise: "K6: a restore voids open approvals",
        violations: |history| {
            let open = history
                .restored
                .approvals
                .iter()
                .filter(|it| it.workspace_id == "initech");
            report(open.filter(|it| it.voided_by.as_deref() != Some("database_restored")))
        },
        forge: |history| history.restored.approvals = history.stored.approvals.clone(),
    },
    Check {
        promise: "K6: a restore is on record in each workspace",
        violations: |history| {
            let gaps = history.restored.events_of("AUDIT_GAP");
            let gaps = Vec::from_iter(
                gaps.filter(|gap| gap.data.reason.as_deref() == Some("database_restored")),
            );
            let workspaces = history
                .restored
                .events_of("WORKSPACE_CREATED")
                .map(|created| &created.place.0);
            report(workspaces.filter(|id| gaps.iter().all(|gap| gap.place.0 != **id)))
        },
        forge: |history| {
            history
                .restored
                .events
                .retain(|event| !event.is("AUDIT_GAP"))
        },
    },
];

fn forbids(stop: &Stop, attempt: &Attempt, arrival: &Arrival) -> bool {
    stop.confirmed_by.contains(&attempt.gateway)
        && stop.acknowledged < attempt.began
        && stop.lasts_until(arrival.at)
}

fn unrecorded_pauses(history: &History) -> Vec<String> {
    let last_list = &history.listings.last().unwrap().stopped;
    let pauses = history.stops.iter().filter(|stop| stop.fate().is_pause());
    report(pauses.filter(|stop| {
        let name = Some(stop.crew.key_name());
        let records = history.stored.events_of("API_KEY_PAUSED");
        let is_lost = stop.ending == Ending::Never && !last_list.contains(&stop.crew.number);
        is_lost || records.filter(|event| event.key_name == name).count() != 1
    }))
}

/// Served, or refused by a later step of the pipeline.
fn passes_containment(probe: &Attempt) -> bool {
    probe.answer == Answer::Served
        || ["session_rate_limited", "audit_spool_full"]
            .iter()
            .any(|it| probe.was_refused(it))
}

fn probes(history: &History, phase: Phase) -> impl Iterator<Item = (&Attempt, &Stop)> {
    let probes = history
        .attempts
        .iter()
        .filter(move |attempt| attempt.phase == phase);
    probes.map(|probe| (probe, history.stop_of(probe.errand.crew).unwrap()))
}

fn unenforced(history: &History, phase: Phase, applies: fn(Fate) -> bool) -> Vec<String> {
    let lasting = probes(history, phase)
        .filter(|(_, stop)| stop.ending == Ending::Never && applies(stop.fate()));
    report(lasting.filter(|(probe, stop)| !probe.was_refused(stop.fate().refusal())))
}

fn still_refused(history: &History, phase: Phase) -> Vec<String> {
    let ended = probes(history, phase).filter(|(_, stop)| matches!(stop.ending, Ending::Surely(_)));
    report(ended.filter(|(probe, _)| !passes_containment(probe)))
}

fn answer_probe(history: &mut History, phase: Phase, fate: Fate, answer: Answer) {
    first(&mut history.attempts, |it| {
        it.phase == phase && it.errand.crew.fate() == Some(fate)
    })
    .answer = answer;
}
