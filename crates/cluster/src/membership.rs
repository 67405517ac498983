//! Decides which group a gateway belongs in, and which members a leader keeps. It does no I/O: all
//! that it knows is passed in.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The time that gateways which start together get to see each other.
const COLD_START_WAIT: Duration = Duration::from_secs(1);
/// How long a gateway waits for a leader before it gives up its group. It is longer than any
/// election. With less, a leader's crash would often wipe the history.
const LEADERLESS_WAIT: Duration = Duration::from_secs(5);
const VOTERS: usize = 3;

/// The identity of a Raft group. The older of two groups compares as the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group {
    pub founded_at_ms: i64,
    pub founder: u64,
}

impl Group {
    /// Makes a new group, which is younger than the one that its founder has left, even by a slow
    /// clock. Otherwise the whole fleet would give up its history to join one gateway that was cut
    /// off.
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
    /// Whether the node has heard nothing from Raft yet.
    pub is_new: bool,
}

/// A gateway's status, which it tells whoever probes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub process: u64,
    pub seat: Option<Seat>,
    /// The group's members, if this node leads it and a majority follows.
    pub leads: Option<BTreeSet<u64>>,
    pub is_leaving: bool,
}

/// Another gateway's last report, and whether it still answers.
#[derive(Clone)]
pub struct Sighting {
    pub report: Report,
    /// This is false from its first missed probe, well before it counts as gone.
    pub is_answering: bool,
}

/// Returns every working leader in sight, with its group's members.
pub fn leaders<'a>(
    own: &'a Report,
    others: &'a [Sighting],
) -> impl Iterator<Item = (Seat, &'a BTreeSet<u64>)> {
    let reports = others
        .iter()
        .filter(|other| other.is_answering)
        .map(|other| &other.report)
        .chain([own]);
    reports.filter_map(|report| {
        let seat = report.seat?;
        let members = report.leads.as_ref()?;
        Some((seat, members))
    })
}

/// Returns the leader of this gateway's group that has the latest term, with the group's members.
pub fn own_leader<'a>(
    own: &'a Report,
    others: &'a [Sighting],
) -> Option<(Seat, &'a BTreeSet<u64>)> {
    let group = own.seat?.group;
    leaders(own, others)
        .filter(|(seat, _)| seat.group == group)
        .max_by_key(|(seat, _)| seat.term)
}

/// What a gateway should do about its group.
#[derive(Debug, PartialEq, Eq)]
pub enum Move {
    Stay,
    Join(Group),
    /// Start a new group, always alone. Founding with whoever DNS names would split the brain.
    Found,
}

/// Decides whether to stay, join a group or found one. `waited` is how long this gateway has had no
/// leader, or one that does not list it.
pub fn next_move(own: &Report, others: &[Sighting], waited: Duration) -> Move {
    let oldest = leaders(own, others).map(|(seat, _)| seat.group).min();
    let has_leader = own_leader(own, others).is_some();
    match (own.seat, oldest) {
        (None, Some(group)) => Move::Join(group),
        (Some(seat), Some(group)) if group < seat.group => Move::Join(group),
        // An evicted node may have raised its term meanwhile, so it comes back as a new one.
        (Some(seat), _) if has_leader && !seat.is_new && waited >= COLD_START_WAIT => {
            Move::Join(seat.group)
        }
        _ if has_leader => Move::Stay,
        (_, Some(group)) if waited >= LEADERLESS_WAIT => Move::Join(group),
        (_, Some(_)) => Move::Stay,
        (_, None) if should_found(own, others, waited) => Move::Found,
        (_, None) => Move::Stay,
    }
}

/// Whether this gateway, with no leader in sight, founds the next group. That falls to the lowest
/// process id among those that stay.
fn should_found(own: &Report, others: &[Sighting], waited: Duration) -> bool {
    let is_cold_start =
        own.seat.is_none() && others.iter().all(|other| other.report.seat.is_none());
    let required_wait = if is_cold_start {
        COLD_START_WAIT
    } else {
        LEADERLESS_WAIT
    };
    let has_lowest_id = others
        .iter()
        .filter(|other| !other.report.is_leaving)
        .all(|other| own.process < other.report.process);
    waited >= required_wait && has_lowest_id
}

/// A group's members, as its leader knows them.
pub struct Roster {
    pub members: BTreeSet<u64>,
    pub voters: BTreeSet<u64>,
    /// A change of voters was cut short, and must be made again.
    pub is_joint: bool,
    /// The members whose log is recent enough for them to vote.
    pub caught_up: BTreeSet<u64>,
}

/// One change that a leader makes to its group, by node id.
#[derive(Debug, PartialEq, Eq)]
pub enum MemberChange {
    SetVoters(BTreeSet<u64>),
    Remove(BTreeSet<u64>),
    Add(BTreeSet<u64>),
}

/// Returns the leader's next change of membership, if one is due.
pub fn next_member_change(
    own: &Report,
    others: &[Sighting],
    roster: &Roster,
) -> Option<MemberChange> {
    let leader = own.seat?;

    // These sets hold the group's other nodes, apart from those that are leaving.
    let mut present = BTreeSet::new();
    let mut sitting_voters = BTreeSet::new();
    let mut fit_to_vote = BTreeSet::new();
    let mut newcomers = BTreeSet::new();
    for other in others {
        let Some(seat) = other.report.seat else {
            continue;
        };
        if other.report.is_leaving || seat.group != leader.group {
            continue;
        }
        present.insert(seat.id);
        if roster.voters.contains(&seat.id) {
            sitting_voters.insert(seat.id);
        }
        if other.is_answering && roster.caught_up.contains(&seat.id) {
            fit_to_vote.insert(seat.id);
        }
        if other.is_answering && seat.is_new && !roster.members.contains(&seat.id) {
            newcomers.insert(seat.id);
        }
    }

    let voters: BTreeSet<u64> = if own.is_leaving {
        // Raft has no transfer here, but a sole voter elects itself at once.
        let fit_voter = fit_to_vote.intersection(&sitting_voters).next();
        match fit_voter.or(fit_to_vote.first()) {
            Some(successor) => BTreeSet::from([*successor]),
            None => roster.voters.clone(),
        }
    } else {
        let mut candidates: Vec<u64> = vec![leader.id];
        candidates.extend(&sitting_voters);
        candidates.extend(fit_to_vote.difference(&sitting_voters));
        // Two voters survive no more faults than one does, and can suffer twice as many.
        let count = if candidates.len() < VOTERS { 1 } else { VOTERS };
        candidates.into_iter().take(count).collect()
    };

    let absent: BTreeSet<u64> = roster.members.difference(&present).copied().collect();
    let gone: BTreeSet<u64> = absent.difference(&voters).copied().collect();
    if voters != roster.voters || roster.is_joint {
        Some(MemberChange::SetVoters(voters))
    } else if !newcomers.is_empty() {
        Some(MemberChange::Add(newcomers))
    } else if !gone.is_empty() {
        Some(MemberChange::Remove(gone))
    } else {
        None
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
            next_member_change(
                own,
                &seen(present.iter().map(|id| gateway(*id, Some(OLD)))),
                &roster,
            )
        };
        let staying = leader(1, OLD);
        assert_eq!(step(&staying, &[2], &[1, 2], &[1]), None);
        assert_eq!(
            step(&staying, &[2, 3, 4], &[1, 2, 3, 4], &[1]),
            Some(MemberChange::SetVoters([1, 2, 3].into()))
        );
        assert_eq!(
            step(&staying, &[2, 4], &[1, 2, 3, 4], &[1, 3, 4]),
            Some(MemberChange::SetVoters([1, 2, 4].into()))
        );
        assert_eq!(
            step(&staying, &[2, 4], &[1, 2, 3, 4], &[1, 2, 4]),
            Some(MemberChange::Remove([3].into()))
        );

        let leaving = Report {
            is_leaving: true,
            ..staying
        };
        assert_eq!(
            step(&leaving, &[2, 3, 4], &[1, 2, 3, 4], &[1, 3, 4]),
            Some(MemberChange::SetVoters([3].into()))
        );
        assert_eq!(step(&leaving, &[], &[1], &[1]), None);
    }
}
