//! The people who vote on hops to the bank, which need two of them. Their votes race, also with
//! their own, through both Flightdecks.

use chrono::Utc;
use fastrand::Rng;
use futures_util::future::join_all;
use reqwest::Method;

use super::agents::{attempt, safe_errand};
use super::crew::Crew;
use super::history::{Answer, Decision, Errand, Phase, Route, Vote};
use super::operators::accepted;
use super::world::World;
use crate::harness::*;

pub const APPROVERS: [&str; 3] = [
    "user:first@example.com",
    "user:second@example.com",
    "user:third@example.com",
];
pub const QUORUM: usize = 2;

/// Makes a user of each approver, and returns their tokens.
pub async fn enrol(owner: &Admin) -> Vec<String> {
    let mut tokens = Vec::new();
    for approver in APPROVERS {
        let user = json!({ "name": approver.trim_start_matches("user:"), "role": "policy-admin" });
        let created = owner.post("users", user).await.ok();
        tokens.push(created["token"].as_str().unwrap().into());
    }
    tokens
}

/// Has one hop of this crew released by two people, each of whom votes twice at once.
pub async fn rehearse(world: &World, crew: Crew) {
    until("a release by two people", async || {
        let errand = Errand {
            needs_approval: true,
            ..safe_errand(world, crew, Route::Hop)
        };
        let find_approval = async || {
            let pending = world.admins[0].get("approvals?status=pending").await.ok();
            let is_of_errand =
                |it: &&Value| Errand::named_in(&it["arguments"].to_string()) == Some(errand.number);
            let approval = pending["items"].as_array()?.iter().find(is_of_errand)?;
            Some(approval["id"].as_str()?.to_owned())
        };
        let agree = async {
            let id = eventually("the approval", find_approval).await;
            race(world, &id, &[(0, true), (0, true), (1, true), (1, true)]).await;
        };
        let (answer, ()) = tokio::join!(attempt(world, errand, 0, Phase::Storm, PATIENCE), agree);
        answer == Answer::Served
    })
    .await;
}

pub async fn vote_on(world: &World, id: &str, random: &mut Rng) {
    let races: [&[(usize, bool)]; 5] = [
        &[(0, true), (0, true), (0, true)],
        &[(0, true), (1, true)],
        &[(1, true), (1, true), (2, true), (2, true)],
        &[(0, true), (1, true), (2, true)],
        &[(0, true), (1, true), (2, false)],
    ];
    race(world, id, random.choice(races).unwrap()).await;
}

/// Casts all these votes at once. Each is an approver's number, and whether they approve.
async fn race(world: &World, id: &str, votes: &[(usize, bool)]) {
    let replicas = world.flightdeck_urls.iter().cycle();
    let cast = async |(&(person, approves), url): (&(usize, bool), &String)| {
        let action = if approves { "approve" } else { "deny" };
        let route = format!("approvals/{id}/resolve?action={action}");
        let request = Admin::new(url, &world.voter_tokens[person]).request(Method::POST, &route);
        let began = Utc::now();
        let answer = accepted(request).await;

        let mut history = world.history();
        if approves && answer.is_some() {
            history.votes.push(Vote {
                approval_id: id.into(),
                by: APPROVERS[person],
            });
        }
        history.decisions.push(Decision {
            approval_id: id.into(),
            approves,
            by_link: false,
            began,
            was_accepted: answer.is_some_and(|approval| approval["status"] != "pending"),
        });
    };
    let mut casting = Vec::new();
    for vote_and_replica in votes.iter().zip(replicas) {
        casting.push(cast(vote_and_replica));
    }
    join_all(casting).await;
}
