//! Acts on the rules of `membership`, so that the cluster needs no operator.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use chrono::Utc;
use openraft::{ChangeMembers, EmptyNode};
use tokio::time::{Instant, sleep, timeout};

use crate::membership::{self, Group, MemberChange, Move, Report, Sighting};
use crate::raft::Node;
use crate::{Member, News, Role};

const TICK: Duration = Duration::from_millis(50);
const CHANGE_TIMEOUT: Duration = Duration::from_secs(2);

impl Member {
    /// Describes this gateway to a peer that probes it.
    pub(crate) fn report(&self) -> Report {
        let node = self.node.load();
        let seat = node.as_ref().map(|node| node.seat());
        let roster = node.as_ref().and_then(|node| node.roster());
        Report {
            process: self.process,
            seat,
            leads: roster.map(|roster| roster.members),
            is_leaving: self.is_leaving.load(Ordering::Relaxed),
        }
    }

    /// Returns the id of the leader with the latest term. Raft hears of a new leader first, but a
    /// node that has not been let in yet knows one only from probes.
    pub(crate) fn leader(&self) -> Option<u64> {
        let from_raft = self.node.load().as_ref()?.leader();
        let from_probes = *self.probed_leader.lock();
        let (_term, id) = std::cmp::max(from_raft, from_probes)?;
        Some(id)
    }

    fn set_role(&self, role: Role) {
        self.has_joined
            .fetch_or(role != Role::Joining, Ordering::Relaxed);
        let previous = std::mem::replace(&mut *self.role.lock(), role);
        if previous != role {
            tracing::info!(role = role.name(), "cluster role changed");
            self.news.send(News::RoleChanged).ok();
        }
    }

    /// Starts a new Raft node in `group`, and shuts down the old one.
    async fn replace_node(&self, group: Group, is_founder: bool) {
        let started = Node::start(group, is_founder, self.peers.clone(), self.news.clone()).await;
        let node = match started {
            Ok(node) => node,
            Err(error) => {
                tracing::error!("cannot start a Raft node: {error:#}");
                return;
            }
        };
        tracing::info!(
            founded_at_ms = group.founded_at_ms,
            is_founder,
            "entering a cluster group"
        );

        *self.probed_leader.lock() = None;
        if let Some(old) = self.node.swap(Some(Arc::new(node))) {
            if old.seat().group != group {
                tracing::warn!(
                    "this gateway has changed its cluster group, \
                     and the old group's loop history is lost"
                );
            }
            old.raft.shutdown().await.ok();
        }
        self.news.send(News::Regrouped).ok();
    }
}

/// Keeps this gateway in a group, by joining or founding one, and keeps its role up to date.
pub async fn find_group(member: Arc<Member>) {
    // The wait restarts whenever the kind of trouble changes, since each kind has its own limit.
    let mut waiting_since = Instant::now();
    let mut had_leader = false;
    let mut was_listed = false;
    loop {
        let node = member.node.load_full();
        if node.as_ref().is_some_and(|node| node.has_died()) {
            tracing::error!("the Raft node has stopped, so this gateway starts another");
            member.node.store(None);
            continue;
        }

        let own = member.report();
        let others = member.peers.sightings(member.process);
        let leader = membership::own_leader(&own, &others);
        *member.probed_leader.lock() = leader.map(|(seat, _)| (seat.term, seat.id));
        let is_listed = match (leader, own.seat) {
            (Some((_, members)), Some(seat)) => members.contains(&seat.id),
            _ => false,
        };
        let role = match &node {
            Some(node) if is_listed => node.role(),
            _ => Role::Joining,
        };
        drop(node);
        member.set_role(role);

        let has_leader = leader.is_some();
        if is_listed || was_listed || has_leader != had_leader {
            had_leader = has_leader;
            was_listed = is_listed;
            waiting_since = Instant::now();
        }

        if own.is_leaving {
            if is_free_to_go(&own, &others, leader.map(|(_, members)| members)) {
                member.has_left.notify_one();
            }
        } else {
            match membership::next_move(&own, &others, waiting_since.elapsed()) {
                Move::Stay => {}
                Move::Join(group) => {
                    member.replace_node(group, false).await;
                    waiting_since = Instant::now();
                }
                Move::Found => {
                    let left = own.seat.map(|seat| seat.group);
                    let group = Group::found(member.process, Utc::now().timestamp_millis(), left);
                    member.replace_node(group, true).await;
                    waiting_since = Instant::now();
                }
            }
        }
        sleep(TICK).await;
    }
}

/// Whether a leaving gateway may stop: the group has let its node go, or nobody is left who could
/// miss it.
fn is_free_to_go(own: &Report, others: &[Sighting], members: Option<&BTreeSet<u64>>) -> bool {
    let Some(seat) = own.seat else { return true };
    let is_released = members.is_some_and(|members| !members.contains(&seat.id));
    let stays_in_group = |other: &Sighting| {
        let other_group = other.report.seat.map(|seat| seat.group);
        !other.report.is_leaving && other_group == Some(seat.group)
    };
    is_released || !others.iter().any(stays_in_group)
}

/// Adds, promotes and removes members while this gateway leads. It is a separate task from
/// `find_group`, because a change waits for a majority that may be gone.
pub async fn manage_members(member: Arc<Member>) {
    loop {
        change_members(&member).await;
        sleep(TICK).await;
    }
}

/// Makes the next change of members, if this node leads and one is due. Returns `None` unless a
/// change went through.
async fn change_members(member: &Member) -> Option<()> {
    let node = member.node.load_full()?;
    let own = member.report();
    let roster = if own.leads.is_some() && own.is_leaving {
        // A successor must answer right now: the group would die with one that has just frozen.
        timeout(CHANGE_TIMEOUT, node.roll_call()).await.ok()??
    } else {
        node.roster()?
    };
    // A leader that has handed over goes on leading until its successor's first message.
    if !roster.voters.contains(&node.id) {
        return None;
    }

    let others = member.peers.sightings(member.process);
    let step = membership::next_member_change(&own, &others, &roster)?;
    tracing::debug!(?step, "changing the cluster's members");
    let change = match step {
        MemberChange::SetVoters(ids) => ChangeMembers::ReplaceAllVoters(ids),
        MemberChange::Remove(ids) => ChangeMembers::RemoveNodes(ids),
        MemberChange::Add(ids) => {
            ChangeMembers::AddNodes(ids.into_iter().map(|id| (id, EmptyNode {})).collect())
        }
    };

    let changing = node.raft.change_membership(change, true);
    match timeout(CHANGE_TIMEOUT, changing).await {
        Ok(Ok(_)) => Some(()),
        Ok(Err(_)) | Err(_) => None,
    }
}
