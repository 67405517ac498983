//! The people who decide approvals, often two at once, and the scanner that opens their links.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use fastrand::Rng;
use reqwest::{Method, RequestBuilder};
use tokio::task::JoinSet;

use super::agents::{attempt, safe_errand};
use super::crew::Crew;
use super::history::{Answer, Decision, Errand, Phase, Route};
use super::operators::accepted;
use super::site::APPROVAL_SECONDS;
use super::voters::vote_on;
use super::world::World;
use crate::harness::{PATIENCE, client, eventually, until};

/// Has one call of this crew decided through its link.
pub async fn rehearse(world: &World, crew: Crew, approves: bool) {
    until("a decision by link", async || {
        let (errand, earlier) = (
            safe_errand(world, crew, Route::Rest),
            world.history().links.clone(),
        );
        let new_links = async || {
            world
                .history()
                .links
                .clone()
                .into_iter()
                .find(|(id, _)| !earlier.contains_key(id))
        };
        let follow = async {
            let (id, [approve, deny]) = eventually("the links", new_links).await;
            decide(
                world,
                &id,
                (approves, true),
                client().post(if approves { approve } else { deny }),
            )
            .await;
        };
        let call = attempt(
            world,
            Errand {
                needs_approval: true,
                ..errand
            },
            0,
            Phase::Storm,
            PATIENCE,
        );
        let (answer, ()) = tokio::join!(call, follow);
        answer
            == if approves {
                Answer::Served
            } else {
                Answer::Refused("approval_denied".into())
            }
    })
    .await;
}

pub async fn review(world: Arc<World>, mut random: Rng) {
    let (mut seen, mut reviews) = (HashSet::new(), JoinSet::new());
    while world.pause(&mut random, 400).await {
        let request = world
            .any_admin(&mut random)
            .request(Method::GET, "approvals?status=pending");
        let Some(pending) = accepted(request.timeout(Duration::from_secs(1))).await else {
            continue;
        };
        for approval in pending["items"].as_array().unwrap() {
            let id = approval["id"].as_str().unwrap().to_owned();
            if approval["workspaceId"] != "initech" && seen.insert(id.clone()) {
                let needs_votes = approval["requirements"][0].is_object();
                reviews.spawn(review_one(world.clone(), id, needs_votes, random.fork()));
            }
        }
    }
    reviews.join_all().await;
}

async fn review_one(world: Arc<World>, id: String, needs_votes: bool, mut random: Rng) {
    // Some answer at once, and some around the expiry.
    let slowest_ms = random
        .choice([300, 1500, 1500, 1200 * APPROVAL_SECONDS])
        .unwrap();
    world.pause(&mut random, slowest_ms).await;
    let links = world.history().links.get(&id).cloned();
    for link in links.iter().flatten() {
        accepted(client().request(random.choice([Method::GET, Method::HEAD]).unwrap(), link)).await;
    }
    let by_api = |replica: usize, approves| {
        let route = format!(
            "approvals/{id}/resolve?action={}",
            if approves { "approve" } else { "deny" }
        );
        decide(
            &world,
            &id,
            (approves, false),
            world.admins[replica].request(Method::POST, &route),
        )
    };
    match (random.u8(..8), links) {
        (0, _) => {}
        (1, _) => by_api(random.usize(..2), false).await,
        (2, _) => _ = tokio::join!(by_api(0, true), by_api(1, false)),
        (3 | 4, Some([approve, _])) => {
            decide(&world, &id, (true, true), client().post(approve)).await
        }
        _ => _ = tokio::join!(by_api(0, true), by_api(1, true)),
    }
    // The owner's token and the anonymous link have just been tried on it, and must have failed.
    if needs_votes {
        vote_on(&world, &id, &mut random).await;
    }
}

async fn decide(
    world: &World,
    id: &str,
    (approves, by_link): (bool, bool),
    request: RequestBuilder,
) {
    let (began, was_accepted) = (Utc::now(), accepted(request).await.is_some());
    world.history().decisions.push(Decision {
        approval_id: id.into(),
        approves,
        by_link,
        began,
        was_accepted,
    });
}
