//! Which group a gateway belongs in, and whom a leader keeps. Pure: all that it knows is passed in.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Time for gateways that start together to see each other.
const COLD_START_WAIT: Duration = Duration::from_secs(1);
/// Longer than any election. With less, a leader's crash would often wipe the history.
const LEADERLESS_WAIT: Duration = Duration::from_secs(5);
const VOTERS: usize = 3;

/// The older of two groups is the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group {
    pub founded_at_ms: i64,
    pub founder: u64,
}

impl Group {
    /// It is younger than the group that its founder has left, even by a slow clock. Otherwise the whole fleet
    /// would give up its history to join one gateway that was cut off.
    pub fn found(founder: u64, now_ms: i64, left: Option<Self>) -> Self {
        let earliest_ms = left.map_or(i64::MIN, |left| left.founded_at_ms + 1);
        Self {
            founded_at_ms: now_ms.max(earliest_ms),
            founder,
        }
    }
}

/// A Raft node's place in its group.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Seat {
    pub group: Group,
    pub id: u64,
    pub term: u64,
    /// It has heard nothing from Raft yet.
    pub is_new: bool,
}

/// How a gateway stands, as it tells whoever probes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub process: u64,
    pub seat: Option<Seat>,
    /// The group's members, if this node leads it and a majority follows.
    pub leads: Option<BTreeSet<u64>>,
    pub is_leaving: bool,
}

#[derive(Clone)]
pub struct Sighting {
    pub report: Report,
    /// False from its first missed probe, well before it counts as gone.
    pub is_answering: bool,
}

/// Every working leader in sight, with its group's members.
pub fn leaders<'a>(
    own: &'a Report,
    others: &'a [Sighting],
) -> impl Iterator<Item = (Seat, &'a BTreeSet<u64>)> {
    let reports = others
        .iter()
        .filter(|other| other.is_answering)
        .map(|other| &other.report)
        .chain([own]);
    reports.filter_map(|report| report.seat.zip(report.leads.as_ref()))
}

pub fn own_leader<'a>(
    own: &'a Report,
    others: &'a [Sighting],
) -> Option<(Seat, &'a BTreeSet<u64>)> {
    let group = own.seat?.group;
    leaders(own, others)
        .filter(|(seat, _)| seat.group == group)
        .max_by_key(|(seat, _)| seat.term)
}

#[derive(Debug, PartialEq, Eq)]
pub enum Move {
    Stay,
    Join(Group),
    /// Always alone. Founding with whoever DNS names would split the brain.
    Found,
}

/// `adrift` is how long this gateway has had no leader, or one that does not list it.
pub fn next_move(own: &Report, others: &[Sighting], adrift: Duration) -> Move {
    let oldest = leaders(own, others).map(|(seat, _)| seat.group).min();
    let has_leader = own_leader(own, others).is_some();
    match (own.seat, oldest) {
        (None, Some(group)) => Move::Join(group),
        (Some(seat), Some(group)) if group < seat.group => Move::Join(group),
        // An evicted node may have raised its term meanwhile, so it comes back as a new one.
        (Some(seat), _) if has_leader && !seat.is_new && adrift >= COLD_START_WAIT => {
            Move::Join(seat.group)
        }
        _ if has_leader => Move::Stay,
        (_, Some(group)) if adrift >= LEADERLESS_WAIT => Move::Join(group),
        (_, Some(_)) => Move::Stay,
        (_, None) => {
            let staying = || {
                others
                    .iter()
                    .map(|other| &other.report)
                    .filter(|other| !other.is_leaving)
            };
            let is_cold =
                own.seat.is_none() && others.iter().all(|other| other.report.seat.is_none());
            let has_waited = adrift
                >= if is_cold {
                    COLD_START_WAIT
                } else {
                    LEADERLESS_WAIT
                };
            if has_waited && staying().all(|other| own.process < other.process) {
                Move::Found
            } else {
                Move::Stay
            }
        }
    }
}

/// A group as its leader has it.
pub struct Roster {
    pub members: BTreeSet<u64>,
    pub voters: BTreeSet<u64>,
    /// A change of voters was cut short, and must be made again.
    pub is_joint: bool,
    pub caught_up: BTreeSet<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    SetVoters(BTreeSet<u64>),
    Remove(BTreeSet<u64>),
    Add(BTreeSet<u64>),
}

/// The leader's next change of membership, if one is due.
pub fn next_step(own: &Report, others: &[Sighting], roster: &Roster) -> Option<Step> {
    let leader = own.seat?;
    let staying = others.iter().filter(|other| !other.report.is_leaving);
    let staying: Vec<_> = staying
        .filter_map(|other| {
            Some((
                other
                    .report
                    .seat
                    .filter(|seat| seat.group == leader.group)?,
                other.is_answering,
            ))
        })
        .collect();
    let ids = |chosen: &dyn Fn(&Seat, bool) -> bool| -> BTreeSet<u64> {
        staying
            .iter()
            .filter(|(seat, answers)| chosen(seat, *answers))
            .map(|(seat, _)| seat.id)
            .collect()
    };
    let fit = ids(&|seat, answers| answers && roster.caught_up.contains(&seat.id));
    let sitting = ids(&|seat, _| roster.voters.contains(&seat.id));

    let voters: BTreeSet<u64> = if own.is_leaving {
        // Raft has no transfer here, but a sole voter elects itself at once.
        let successor = fit.intersection(&sitting).chain(&fit).next();
        successor.map_or_else(|| roster.voters.clone(), |id| [*id].into())
    } else {
        let candidates: Vec<_> = [&leader.id]
            .into_iter()
            .chain(&sitting)
            .chain(fit.difference(&sitting))
            .collect();
        // Two voters survive no more faults than one does, and can suffer twice as many.
        candidates
            .iter()
            .take(if candidates.len() < VOTERS { 1 } else { VOTERS })
            .map(|id| **id)
            .collect()
    };
    let present = ids(&|_, _| true);
    let gone = &(&roster.members - &present) - &voters;
    let new = &ids(&|seat, answers| answers && seat.is_new) - &roster.members;
    if voters != roster.voters || roster.is_joint {
        Some(Step::SetVoters(voters))
    } else if !new.is_empty() {
        Some(Step::Add(new))
    } else {
        (!gone.is_empty()).then_some(Step::Remove(gone))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: Group = Group {
        founded_at_ms: 1,
        founder: 9,
    };
    const YOUNG: Group = Group {
        founded_at_ms: 2,
        founder: 1,
    };

    #[test]
    fn a_group_that_a_slow_clock_has_founded_is_younger_than_the_one_it_left() {
        assert!(Group::found(0, OLD.founded_at_ms - 600_000, Some(OLD)) > OLD);
        assert_eq!(
            Group::found(YOUNG.founder, YOUNG.founded_at_ms, None),
            YOUNG
        );
    }

    fn gateway(id: u64, group: Option<Group>) -> Report {
        let seat = group.map(|group| Seat {
            group,
            id,
            term: 1,
            is_new: false,
        });
        Report {
            process: id,
            seat,
            leads: None,
            is_leaving: false,
        }
    }

    fn leader(id: u64, group: Group) -> Report {
        Report {
            leads: Some([id].into()),
            ..gateway(id, Some(group))
        }
    }

    fn seen(reports: impl IntoIterator<Item = Report>) -> Vec<Sighting> {
        reports
            .into_iter()
            .map(|report| Sighting {
                report,
                is_answering: true,
            })
            .collect()
    }

    #[test]
    fn a_group_is_founded_by_one_gateway_and_never_during_an_election() {
        let cases = [
            (gateway(1, None), gateway(2, None), 0, Move::Stay),
            (gateway(1, None), gateway(2, None), 1, Move::Found),
            (gateway(3, None), gateway(2, None), 9, Move::Stay),
            (gateway(1, None), gateway(2, Some(OLD)), 4, Move::Stay),
            (gateway(1, Some(OLD)), gateway(2, Some(OLD)), 4, Move::Stay),
            (gateway(1, Some(OLD)), gateway(2, Some(OLD)), 5, Move::Found),
            (gateway(1, None), leader(2, YOUNG), 0, Move::Join(YOUNG)),
            (leader(1, YOUNG), leader(2, OLD), 0, Move::Join(OLD)),
            (leader(1, OLD), leader(2, YOUNG), 0, Move::Stay),
            (gateway(1, Some(OLD)), leader(2, YOUNG), 4, Move::Stay),
            (
                gateway(1, Some(OLD)),
                leader(2, YOUNG),
                5,
                Move::Join(YOUNG),
            ),
            (gateway(1, Some(OLD)), leader(2, OLD), 1, Move::Join(OLD)),
        ];
        for (own, other, seconds, expected) in cases {
            let decided = next_move(&own, &seen([other.clone()]), Duration::from_secs(seconds));
            assert_eq!(
                decided, expected,
                "{own:?} sees {other:?} after {seconds} s"
            );
        }
    }

    #[test]
    fn a_leader_keeps_one_or_three_voters_and_hands_over_before_it_leaves() {
        let step = |own: &Report, present: &[u64], members: &[u64], voters: &[u64]| {
            let set = |ids: &[u64]| ids.iter().copied().collect();
            let roster = Roster {
                members: set(members),
                voters: set(voters),
                is_joint: false,
                caught_up: set(members),
            };
            next_step(
                own,
                &seen(present.iter().map(|id| gateway(*id, Some(OLD)))),
                &roster,
            )
        };
        let staying = leader(1, OLD);
        assert_eq!(step(&staying, &[2], &[1, 2], &[1]), None);
        assert_eq!(
            step(&staying, &[2, 3, 4], &[1, 2, 3, 4], &[1]),
            Some(Step::SetVoters([1, 2, 3].into()))
        );
        assert_eq!(
            step(&staying, &[2, 4], &[1, 2, 3, 4], &[1, 3, 4]),
            Some(Step::SetVoters([1, 2, 4].into()))
        );
        assert_eq!(
            step(&staying, &[2, 4], &[1, 2, 3, 4], &[1, 2, 4]),
            Some(Step::Remove([3].into()))
        );

        let leaving = Report {
            is_leaving: true,
            ..staying
        };
        assert_eq!(
            step(&leaving, &[2, 3, 4], &[1, 2, 3, 4], &[1, 3, 4]),
            Some(Step::SetVoters([3].into()))
        );
        assert_eq!(step(&leaving, &[], &[1], &[1]), None);
    }
}
