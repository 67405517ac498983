//! Two Flightdecks, three gateways and Postgres under traffic and faults, and then their history on trial.
//!
//! `SOAK_SEED` picks the faults and the traffic, though not their timing. `SOAK_ROUNDS` is the number of storms.

mod agents;
mod checks;
mod crew;
mod evidence;
mod faults;
mod history;
mod operators;
mod reviewers;
mod site;
mod voters;
mod witness;
mod world;

use std::sync::Arc;

use crew::{Crew, Fate};
use fastrand::Rng;
use faults::Fault;
use history::{History, Phase};
use site::{Backend, Site};
use tokio::task::JoinSet;
use world::World;

use crate::harness::*;

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().expect("a whole number"))
}

/// Begins in calm, so that every check has something to judge even if the faults let nothing more succeed.
async fn start_work(world: &Arc<World>, crews: usize, random: &mut Rng) -> JoinSet<()> {
    let mut work = JoinSet::new();
    work.spawn(operators::stop_crews(world.clone(), crews, random.fork()));
    work.spawn(operators::keep_watch(world.clone(), random.fork()));
    for approves in [true, false] {
        reviewers::rehearse(world, Crew::target(crews), approves).await;
    }
    voters::rehearse(world, Crew::target(crews)).await;
    for fate in Fate::ALL {
        until(&format!("{fate:?}"), async || {
            world.history().stops.iter().any(|stop| stop.fate() == fate)
        })
        .await;
    }
    for needs_approval in [[false; 4].as_slice(), &[true; 10]].concat() {
        work.spawn(agents::work(world.clone(), needs_approval, random.fork()));
    }
    work.spawn(reviewers::review(world.clone(), random.fork()));
    work
}

async fn probe(world: &World, phase: Phase) {
    let stopped = Vec::from_iter(world.history().stops.iter().map(|stop| stop.crew));
    for crew in stopped {
        for gateway in 0..site::GATEWAYS {
            agents::probe(world, crew, gateway, phase).await;
        }
    }
}

async fn probe_once_agreed(world: &World, phase: Phase) {
    operators::await_agreement(world).await;
    probe(world, phase).await;
    operators::read_list(world, &world.admins[0]).await.unwrap();
}

async fn soak(seed: u64, rounds: usize, backend: Backend) -> History {
    let (mut random, crews) = (Rng::with_seed(seed), Fate::ALL.len() * (rounds + 2));
    let (mut site, world) = Site::start(crews, seed.is_multiple_of(2), backend).await;
    agents::leave_an_approval_open(&world).await;
    // A backup from before every stop, so that the gateways must hand them all back.
    let dump = site.postgres().dump().await;
    let work = start_work(&world, crews, &mut random).await;

    let mut faults = Fault::endless(backend, random.fork());
    for round in 0..rounds {
        let storm = [faults.next().unwrap(), faults.next().unwrap()];
        eprintln!("round {round}: {storm:?}");
        faults::storm(&mut site, &world, storm, Crew::target(crews), &mut random).await;
    }
    world.closing.cancel();
    work.join_all().await;

    evidence::await_quiet(&world).await;
    probe_once_agreed(&world, Phase::Settled).await;
    agents::hammer(&world).await;
    site.stop_gateways().await;
    let before_restore = evidence::collect(&site, &world).await;

    site.restore(&dump).await;
    probe(&world, Phase::Rewound).await;
    world.admins[0].act("restored").await.ok();
    probe_once_agreed(&world, Phase::Restored).await;
    let after_restore = evidence::collect(&site, &world).await;
    History {
        stored: before_restore,
        restored: after_restore,
        ..world.history().clone()
    }
}

async fn assert_every_promise_holds(backend: Backend, usual_seed: usize) {
    let fault_count = Fault::all(backend).len();
    let seed = setting("SOAK_SEED", usual_seed);
    let rounds = setting("SOAK_ROUNDS", fault_count / 2);
    assert!(
        rounds * 2 >= fault_count,
        "SOAK_ROUNDS is too few for every fault to strike"
    );
    let history = soak(seed as u64, rounds, backend).await;
    eprintln!("seed {seed}: {history}");
    checks::assert_all_hold(&history);
    checks::assert_each_can_fail(&history);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_promise_holds_on_raft() {
    assert_every_promise_holds(Backend::Raft, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_promise_holds_on_redis() {
    assert_every_promise_holds(Backend::Redis, 2).await;
}
