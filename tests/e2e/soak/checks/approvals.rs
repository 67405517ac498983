use std::collections::HashMap;

use arrestor_rules::Time;
use arrestor_rules::approval::MIN_DECISION_LIFETIME;
use chrono::TimeDelta;

use super::{Check, first, report};
use crate::soak::crew::{Crew, Fate};
use crate::soak::evidence::{Approval, Event};
use crate::soak::history::{Answer, Attempt, Decision, Ending, History, Stop, group_by};
use crate::soak::site::{MAX_OPEN_PER_KEY, gateway_name};

/// More than a gateway needs to notice that its caller has hung up.
const HANG_UP: TimeDelta = TimeDelta::seconds(2);

pub const CHECKS: &[Check] = &[
    Check {
        promise: "P1: an approval is decided once, in time, and as its reviewer was told",
        violations: decided_twice_or_otherwise,
        forge: |history| {
            let granted =
                first(&mut history.decisions, |it| it.was_accepted && it.approves).clone();
            history.decisions.push(Decision {
                approves: false,
                ..granted
            });
        },
    },
    Check {
        promise: "P1: a request and its outcome commit with their audit and webhook rows",
        violations: |History { stored, .. }| {
            let requests = group_by(stored.events_of("APPROVAL_REQUESTED"), |it| {
                it.data.approval_id.clone()
            });
            let endings = stored.endings();
            report(stored.approvals.iter().filter(|approval| {
                let [requests, endings] = [&requests, &endings]
                    .map(|it| it.get(&approval.id).cloned().unwrap_or_default());
                requests.len() != 1
                    || endings.is_empty() != (approval.status == "pending")
                    || requests
                        .iter()
                        .chain(&endings)
                        .any(|event| !stored.announced.contains(&event.place))
            }))
        },
        forge: |History { stored, .. }| {
            stored
                .announced
                .remove(&first(&mut stored.events, Event::ends_approval).place);
        },
    },
    Check {
        promise: "P2: a call that needs approval is sent only on a claim of its own approval",
        violations: sent_without_approval,
        forge: |history| {
            let claimed = |it: &Approval| it.status == "approved" && it.claimed_at.is_some();
            history
                .stored
                .approvals
                .iter_mut()
                .filter(|it| claimed(it))
                .for_each(|it| it.status = "denied".into());
        },
    },
    Check {
        promise: "P2: an approval releases one call",
        violations: |history| {
            let uses = group_by(history.stored.events_of("INTENT"), |intent| {
                intent.data.approval_id.clone()
            });
            report(uses.values().filter(|intents| intents.len() > 1))
        },
        forge: |History { stored, .. }| {
            let used = first(&mut stored.events, |it| {
                it.is("INTENT") && it.data.approval_id.is_some()
            })
            .clone();
            stored.events.push(used);
        },
    },
    Check {
        promise: "P2: no call is sent twice, and none that was refused",
        violations: |history| {
            let sent = group_by(history.forwarded(), |(attempt, _)| Some(attempt.id)).into_values();
            report(
                sent.filter(|sent| {
                    sent.len() > 1 || matches!(sent[0].0.answer, Answer::Refused(_))
                }),
            )
        },
        forge: |history| history.arrivals.push(history.arrivals[0].clone()),
    },
    Check {
        promise: "P2: nothing is sent for a caller who left before the grant",
        violations: |history| {
            let decisions = group_by(&history.decisions, |it| {
                it.approves.then_some(&it.approval_id)
            });
            report(released(history, "granted").filter(|(attempt, intent)| {
                let grants = decisions.get(intent.data.approval_id.as_ref().unwrap());
                attempt.answer == Answer::Abandoned
                    && grants
                        .is_some_and(|all| all.iter().all(|it| attempt.ended + HANG_UP < it.began))
            }))
        },
        forge: |history| {
            let id = released(history, "granted").next().unwrap().0.id;
            (history.attempts[id].answer, history.attempts[id].ended) =
                (Answer::Abandoned, Time::default());
        },
    },
    Check {
        promise: "P3: a retry opens no second approval while the first is open or its grant unused",
        violations: opened_twice,
        forge: |History { stored, .. }| {
            let twin = first(&mut stored.approvals, |it| it.errand().is_some()).clone();
            stored.approvals.push(twin);
        },
    },
    Check {
        promise: "P3: an outage releases only where that is asked for, and no call that this gateway has held",
        violations: released_by_outage,
        forge: |History { stored, .. }| {
            let is_strict = |it: &Event| {
                it.is("INTENT") && it.place.0 == "acme" && it.data.released_by.is_some()
            };
            first(&mut stored.events, is_strict).data.released_by = Some("outage".into());
        },
    },
    Check {
        promise: "P3: a Flightdeck that is only busy is no outage",
        violations: |history| {
            let is_early = |at: Time| history.outages_from.is_none_or(|from| at < from);
            report(released(history, "outage").filter(|(attempt, _)| is_early(attempt.ended)))
        },
        forge: |history| {
            history.outages_from = None;
            let is_released = |it: &Event| it.is("INTENT") && it.data.released_by.is_some();
            first(&mut history.stored.events, is_released)
                .data
                .released_by = Some("outage".into());
        },
    },
    Check {
        promise: "P4: no claim commits after a stop",
        violations: |history| {
            let by_session = group_by(&history.stored.approvals, |it| {
                Some((it.workspace_id.clone(), &it.session_id))
            });
            let ordered = history
                .stops
                .iter()
                .filter(|stop| !stop.fate().is_automatic());
            report(ordered.flat_map(|stop| {
                let approvals = by_session
                    .get(&(stop.crew.workspace(), &stop.crew.session()))
                    .cloned();
                approvals
                    .into_iter()
                    .flatten()
                    .filter(|it| was_claimed_after(it, stop))
                    .map(move |it| (stop, it))
            }))
        },
        forge: |history| {
            let crew = released_crew(history);
            history.stops = vec![stop_from_the_start(crew)];
        },
    },
    Check {
        promise: "P4: a gateway that has confirmed a stop gives no held call of it a permit",
        violations: |history| {
            report(
                released(history, "granted")
                    .chain(released(history, "timeout"))
                    .filter(|(attempt, intent)| {
                        history.stop_of(attempt.errand.crew).is_some_and(|stop| {
                            stop.confirmed_by.contains(&attempt.gateway)
                                && stop.acknowledged < intent.timestamp
                                && stop.lasts_until(intent.timestamp + HANG_UP)
                        })
                    }),
            )
        },
        forge: |history| {
            let crew = released_crew(history);
            history.stops = vec![stop_from_the_start(crew)];
        },
    },
    Check {
        promise: "P5: only a POST decides, though every link was opened",
        violations: |history| {
            let asked = group_by(&history.decisions, |it| {
                Some((&it.approval_id, it.approves, it.by_link))
            });
            let decided = history.stored.events.iter().filter(|it| is_reviewers(it));
            report(decided.filter(|event| {
                let by_link = event.actor.as_ref().unwrap().starts_with("link:");
                !asked.contains_key(&(
                    event.data.approval_id.as_ref().unwrap(),
                    event.is("GRANTED"),
                    by_link,
                ))
            }))
        },
        forge: |history| history.decisions.retain(|decision| !decision.by_link),
    },
    Check {
        promise: "P5: no link reaches an agent, a log or any record",
        violations: |history| {
            // Twenty stand for all, since a long run's records take long to search.
            let tokens = history
                .links
                .values()
                .flatten()
                .map(|link| link.rsplit('/').next().unwrap());
            report(
                tokens
                    .take(20)
                    .chain(["/links/"])
                    .flat_map(|text| history.places_with(text)),
            )
        },
        forge: |history| {
            history
                .told
                .extend(history.links.values().next().unwrap().clone())
        },
    },
    Check {
        promise: "P6: a key never has more approvals open than its cap",
        violations: over_the_cap,
        forge: |History { stored, .. }| {
            let approval = first(&mut stored.approvals, |it| it.errand().is_some()).clone();
            stored.approvals.extend(vec![approval; MAX_OPEN_PER_KEY]);
        },
    },
];

fn is_reviewers(event: &Event) -> bool {
    event.ends_approval() && !event.is("TIMEOUT") && event.data.voided_by.is_none()
}

/// The calls that went ahead on this ground, each with its intent.
fn released<'a>(
    history: &'a History,
    ground: &str,
) -> impl Iterator<Item = (&'a Attempt, &'a Event)> {
    let intents = history
        .stored
        .events_of("INTENT")
        .filter(move |it| it.data.released_by.as_deref() == Some(ground));
    intents.map(|intent| (&history.attempts[intent.attempt().unwrap()], intent))
}

fn released_crew(history: &History) -> Crew {
    let mut crews = released(history, "granted").map(|(attempt, _)| attempt.errand.crew);
    crews
        .find(|crew| crew.fate().is_some_and(Fate::is_ordered_kill))
        .unwrap()
}

fn stop_from_the_start(crew: Crew) -> Stop {
    let (began, acknowledged) = Default::default();
    Stop {
        crew,
        began,
        acknowledged,
        confirmed_by: vec![0, 1, 2],
        ending: Ending::Never,
    }
}

/// What a stop has voided stays void, even after a revival.
fn was_claimed_after(approval: &Approval, stop: &Stop) -> bool {
    let is_covered = |claimed| approval.requested_at < stop.began || stop.lasts_until(claimed);
    approval
        .claimed_at
        .is_some_and(|claimed| stop.acknowledged < claimed && is_covered(claimed))
}

fn decided_twice_or_otherwise(history: &History) -> Vec<String> {
    let accepted = group_by(&history.decisions, |it| {
        it.was_accepted.then_some(&it.approval_id)
    });
    let endings = history.stored.endings();
    report(history.stored.approvals.iter().filter(|approval| {
        let endings = endings.get(&approval.id).map_or(&[][..], Vec::as_slice);
        let is_recorded = |decision: &Decision| {
            decision.began < approval.expires_at
                && endings
                    .first()
                    .is_some_and(|it| is_reviewers(it) && it.is("GRANTED") == decision.approves)
        };
        endings
            .iter()
            .skip(1)
            .any(|later| later.data.voided_by.is_none())
            || accepted
                .get(&approval.id)
                .is_some_and(|all| all.len() > 1 || !is_recorded(all[0]))
    }))
}

fn sent_without_approval(history: &History) -> Vec<String> {
    let approvals: HashMap<_, _> = history
        .stored
        .approvals
        .iter()
        .map(|it| (&it.id, it))
        .collect();
    let intents = group_by(history.stored.events_of("INTENT"), |intent| {
        intent.attempt()
    });
    let covers = |approval: &Approval, intent: &Event| {
        let is_released = match intent.data.released_by.as_deref() {
            Some("granted") => approval.status == "approved",
            _ => approval.status == "timed_out" && approval.default_action == "approve",
        };
        let Event {
            key_name,
            session_id,
            data,
            ..
        } = intent;
        let bound = [
            &approval.key_name,
            &approval.session_id,
            &approval.server_id,
            &approval.tool,
            &approval.arguments_digest,
        ];
        let sent = [
            key_name,
            session_id,
            &data.server_id,
            &data.tool_name,
            &data.arguments_digest,
        ];
        is_released
            && approval.claimed_at.is_some()
            && approval.workspace_id == intent.place.0
            && bound.map(Some) == sent.map(Option::as_ref)
    };
    report(history.forwarded().filter(|(attempt, arrival)| {
        let is_allowed = |intent: &&Event| match &intent.data.approval_id {
            Some(id) => approvals
                .get(id)
                .is_some_and(|it| it.errand() == Some(arrival.errand) && covers(it, intent)),
            None => intent.data.released_by.as_deref() == Some("outage"),
        };
        attempt.errand.needs_approval
            && !intents
                .get(&attempt.id)
                .is_some_and(|all| all.iter().all(is_allowed))
    }))
}

fn grant_lifetime(approval: &Approval) -> TimeDelta {
    let timeout = approval.expires_at - approval.requested_at;
    timeout.max(TimeDelta::from_std(MIN_DECISION_LIFETIME).unwrap())
}

/// Until when a retry would have joined it.
fn joinable_until(approval: &Approval) -> Time {
    let decided = approval.decided_at;
    match approval.status.as_str() {
        "approved" => approval
            .claimed_at
            .unwrap_or(decided.unwrap() + grant_lifetime(approval)),
        _ => decided
            .unwrap_or(approval.expires_at)
            .min(approval.expires_at),
    }
}

fn opened_twice(history: &History) -> Vec<String> {
    report(
        group_by(&history.stored.approvals, |approval| approval.errand())
            .into_values()
            .filter_map(|mut all| {
                all.sort_by_key(|approval| approval.requested_at);
                all.windows(2)
                    .any(|pair| pair[1].requested_at < joinable_until(pair[0]))
                    .then_some(all)
            }),
    )
}

/// Another gateway's hold is known only through the cluster, and so not in every partition.
fn released_by_outage(history: &History) -> Vec<String> {
    let approvals = group_by(&history.stored.approvals, |approval| approval.errand());
    let requests = group_by(history.stored.events_of("APPROVAL_REQUESTED"), |it| {
        it.data.approval_id.clone()
    });
    report(released(history, "outage").filter(|(attempt, intent)| {
        let was_held_here = |approval: &&Approval| {
            let opener = &history.attempts[requests[&approval.id][0].attempt().unwrap()];
            let has_restarted = |(gateway, at): &(usize, Time)| {
                *gateway == opener.gateway && (opener.began..intent.timestamp).contains(at)
            };
            let timeout = approval.expires_at - approval.requested_at;
            let remembered_until = opener.began + timeout + grant_lifetime(approval);
            intent.gateway == Some(gateway_name(opener.gateway))
                && (approval.requested_at..joinable_until(approval)).contains(&attempt.began)
                && intent.timestamp < approval.claimed_at.unwrap_or(remembered_until)
                && !history.restarts.iter().any(has_restarted)
        };
        !attempt.errand.crew.is_bystander
            || approvals
                .get(&attempt.errand.number)
                .is_some_and(|all| all.iter().any(was_held_here))
    }))
}

fn over_the_cap(history: &History) -> Vec<String> {
    let endings = history.stored.endings();
    let open_until = |it: &Approval| {
        endings
            .get(&it.id)
            .map_or(it.expires_at, |all| all[0].timestamp.min(it.expires_at))
    };
    let by_key = group_by(&history.stored.approvals, |it| {
        Some((&it.workspace_id, &it.key_name))
    });
    report(by_key.into_iter().filter_map(|(key, approvals)| {
        let mut changes = Vec::from_iter(
            approvals
                .iter()
                .flat_map(|it| [(it.requested_at, 1), (open_until(it), -1)]),
        );
        changes.sort();
        let mut open = 0;
        let (at, _) = changes.into_iter().find(|(_, change)| {
            open += change;
            open > MAX_OPEN_PER_KEY as i32
        })?;
        Some((key, at))
    }))
}
