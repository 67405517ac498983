//! Acts on the rules of `membership`, so that the cluster needs no operator.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use chrono::Utc;
use openraft::{ChangeMembers, EmptyNode};
use tokio::time::{Instant, sleep, timeout};

use crate::membership::{self, Group, Move, Report, Sighting, Step};
use crate::raft::Node;
use crate::{Member, News, Role};

const TICK: Duration = Duration::from_millis(50);
const CHANGE_TIMEOUT: Duration = Duration::from_secs(2);

impl Member {
    pub(crate) fn report(&self) -> Report {
        let node = self.node.load();
        Report {
            process: self.process,
            seat: node.as_ref().map(|node| node.seat()),
            leads: node
                .as_ref()
                .and_then(|node| node.roster())
                .map(|roster| roster.members),
            is_leaving: self.is_leaving.load(Ordering::Relaxed),
        }
    }

    /// Raft hears of a new leader first, but a node that has not been let in yet knows one only from probes.
    pub(crate) fn leader(&self) -> Option<u64> {
        let known = self.node.load().as_ref()?.leader();
        known
            .into_iter()
            .chain(*self.probed_leader.lock())
            .max()
            .map(|(_, id)| id)
    }

    fn set_role(&self, role: Role) {
        self.has_joined
            .fetch_or(role != Role::Joining, Ordering::Relaxed);
        if std::mem::replace(&mut *self.role.lock(), role) != role {
            tracing::info!(role = role.name(), "cluster role changed");
            self.news.send(News::RoleChanged).ok();
        }
    }

    async fn replace_node(&self, group: Group, is_founder: bool) {
        let node = match Node::start(group, is_founder, self.peers.clone(), self.news.clone()).await
        {
            Ok(node) => node,
            Err(error) => return tracing::error!("cannot start a Raft node: {error:#}"),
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
                    "this gateway has changed its cluster group, and the old group's loop history is lost"
                );
            }
            old.raft.shutdown().await.ok();
        }
        self.news.send(News::Regrouped).ok();
    }
}

pub async fn find_group(member: Arc<Member>) {
    // Restarts whenever the kind of trouble changes, since each kind has its own patience.
    let (mut standing, mut since) = ((false, false), Instant::now());
    loop {
        let node = member.node.load_full();
        if node.as_ref().is_some_and(|node| node.has_died()) {
            tracing::error!("the Raft node has stopped, so this gateway starts another");
            member.node.store(None);
            continue;
        }
        let (own, others) = (member.report(), member.peers.sightings(member.process));
        let leader = membership::own_leader(&own, &others);
        *member.probed_leader.lock() = leader.map(|(seat, _)| (seat.term, seat.id));
        let is_listed = leader
            .zip(own.seat)
            .is_some_and(|((_, members), seat)| members.contains(&seat.id));
        member.set_role(
            node.filter(|_| is_listed)
                .map_or(Role::Joining, |node| node.role()),
        );
        if is_listed || standing != (leader.is_some(), is_listed) {
            (standing, since) = ((leader.is_some(), is_listed), Instant::now());
        }

        if own.is_leaving {
            if is_free_to_go(&own, &others, leader.map(|(_, members)| members)) {
                member.has_left.notify_one();
            }
        } else {
            match membership::next_move(&own, &others, since.elapsed()) {
                Move::Stay => {}
                Move::Join(group) => {
                    member.replace_node(group, false).await;
                    since = Instant::now();
                }
                Move::Found => {
                    let left = own.seat.map(|seat| seat.group);
                    let group = Group::found(member.process, Utc::now().timestamp_millis(), left);
                    member.replace_node(group, true).await;
                    since = Instant::now();
                }
            }
        }
        sleep(TICK).await;
    }
}

/// The group has let this node go, or nobody is left who could miss it.
fn is_free_to_go(own: &Report, others: &[Sighting], members: Option<&BTreeSet<u64>>) -> bool {
    let Some(seat) = own.seat else { return true };
    let stays = |other: &Sighting| {
        !other.report.is_leaving
            && other
                .report
                .seat
                .is_some_and(|other| other.group == seat.group)
    };
    members.is_some_and(|members| !members.contains(&seat.id)) || !others.iter().any(stays)
}

/// Apart from `find_group`, because a change waits for a majority that may be gone.
pub async fn manage_members(member: Arc<Member>) {
    loop {
        let step = async {
            let node = member.node.load_full()?;
            let own = member.report();
            // The group would die with a successor that has just frozen.
            let roster = match own.leads.is_some() && own.is_leaving {
                true => timeout(CHANGE_TIMEOUT, node.roll_call()).await.ok()??,
                false => node.roster()?,
            };
            // A leader that has handed over leads on until its successor's first message.
            roster.voters.contains(&node.id).then_some(())?;
            let step =
                membership::next_step(&own, &member.peers.sightings(member.process), &roster)?;
            tracing::debug!(?step, "changing the cluster's members");
            let change = match step {
                Step::SetVoters(ids) => ChangeMembers::ReplaceAllVoters(ids),
                Step::Remove(ids) => ChangeMembers::RemoveNodes(ids),
                Step::Add(ids) => {
                    ChangeMembers::AddNodes(ids.into_iter().map(|id| (id, EmptyNode {})).collect())
                }
            };
            timeout(CHANGE_TIMEOUT, node.raft.change_membership(change, true))
                .await
                .ok()?
                .ok()
        };
        step.await;
        sleep(TICK).await;
    }
}
