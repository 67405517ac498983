//! What goes wrong, two faults at a time.

use std::sync::atomic::Ordering;

use fastrand::Rng;

use super::agents;
use super::crew::{Crew, Fate};
use super::history::{Answer, Phase, Route};
use super::site::{FLIGHTDECKS, Node, Site};
use super::world::World;
use crate::harness::{Signal, until};

/// Longer than an approval lasts, and than a lone gateway waits before it founds a cluster.
const LONGEST_STORM_MS: u64 = 8000;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillGateway,
    KillTwoGateways,
    StopGateway,
    FreezeGateway,
    IsolateGateway,
    FillSpool,
    KillFlightdeck,
    FreezeFlightdeck,
    CutFlightdeckFromPostgres,
    RestartGatewayInBlackout,
    CrashPostgres,
    IsolatePostgres,
}

impl Fault {
    pub const ALL: [Self; 12] = [
        Self::KillGateway,
        Self::KillTwoGateways,
        Self::StopGateway,
        Self::FreezeGateway,
        Self::IsolateGateway,
        Self::FillSpool,
        Self::KillFlightdeck,
        Self::FreezeFlightdeck,
        Self::CutFlightdeckFromPostgres,
        Self::RestartGatewayInBlackout,
        Self::CrashPostgres,
        Self::IsolatePostgres,
    ];

    /// Every fault comes once before any comes again.
    pub fn endless(mut random: Rng) -> impl Iterator<Item = Self> {
        let shuffled = move || {
            let mut all = Self::ALL;
            random.shuffle(&mut all);
            all
        };
        std::iter::repeat_with(shuffled).flatten()
    }
}

/// `unstopped` is a crew that no operator reaches.
pub async fn storm(site: &mut Site, world: &World, faults: [Fault; 2], unstopped: Crew, random: &mut Rng) {
    // Each fault has a gateway to itself, so that neither keeps the other from happening.
    let mut gateways = [0, 1, 2];
    random.shuffle(&mut gateways);
    for (fault, number) in faults.into_iter().zip(gateways) {
        let (gateway, flightdeck) = (Node::Gateway(number), Node::Flightdeck(random.usize(..FLIGHTDECKS)));
        match fault {
            Fault::KillGateway => site.server(gateway).process.kill(),
            Fault::KillTwoGateways => {
                [gateway, Node::Gateway(gateways[2])]
                    .into_iter()
                    .for_each(|node| site.server(node).process.kill());
            }
            Fault::StopGateway => site.server(gateway).process.signal(Signal::TERM),
            Fault::FreezeGateway => site.server(gateway).process.signal(Signal::STOP),
            Fault::IsolateGateway => site.cut(gateway, |_| true),
            Fault::FillSpool => {
                site.cut(gateway, |other| matches!(other, Node::Flightdeck(_)));
                fill_spool(world, number, unstopped).await;
                world.history().spooled = site.files_of(number).into();
            }
            Fault::KillFlightdeck => site.server(flightdeck).process.kill(),
            Fault::FreezeFlightdeck => site.server(flightdeck).process.signal(Signal::STOP),
            Fault::CutFlightdeckFromPostgres => site.cut(flightdeck, |other| other == Node::Postgres),
            Fault::RestartGatewayInBlackout => restart_in_blackout(site, world, number, unstopped).await,
            Fault::CrashPostgres => site.postgres().crash(),
            Fault::IsolatePostgres => site.cut(Node::Postgres, |_| true),
        }
        world.pause(random, 500).await;
    }
    world.pause(random, LONGEST_STORM_MS).await;
    site.heal().await;
    world.pause(random, 3000).await;
}

async fn fill_spool(world: &World, gateway: usize, crew: Crew) {
    let is_full = async || {
        let flood = (0..8).map(|_| agents::call_once(world, crew, Route::Native, gateway, Phase::Storm));
        futures_util::future::join_all(flood).await.contains(&Answer::Refused("audit_spool_full".into()))
    };
    until("a full spool", is_full).await;
}

async fn restart_in_blackout(site: &mut Site, world: &World, gateway: usize, unstopped: Crew) {
    (0..FLIGHTDECKS).for_each(|number| site.server(Node::Flightdeck(number)).process.kill());
    site.restart(Node::Gateway(gateway));
    site.server(Node::Gateway(gateway)).await_status("/healthz", 200).await;
    let current = world.current_crew.load(Ordering::Relaxed);
    for crew in (current.saturating_sub(Fate::ALL.len())..current).map(Crew::target).chain([unstopped]) {
        agents::probe(world, crew, gateway, Phase::Blackout).await;
    }
}
