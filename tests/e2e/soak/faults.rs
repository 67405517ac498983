//! What goes wrong, two faults at a time.

use std::sync::atomic::Ordering;

use chrono::Utc;
use fastrand::Rng;

use super::agents;
use super::crew::{Crew, Fate};
use super::history::{Answer, Errand, Phase, Route};
use super::site::{Backend, FLIGHTDECKS, Node, Site};
use super::world::World;
use crate::harness::{PATIENCE, Reply, Signal, until};

/// Longer than an approval lasts, and than a lone gateway waits before it founds a cluster.
const LONGEST_STORM_MS: u64 = 8000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    // These need servers that work, so in a storm they strike first.
    BreakLogs,
    BusyFlightdeck,
    SkewClock,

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
    ReadOnlyFailover,
    KillRedis,
    FreezeRedis,
}

impl Fault {
    const ON_ANY_BACKEND: [Self; 16] = [
        Self::BreakLogs,
        Self::BusyFlightdeck,
        Self::SkewClock,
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
        Self::ReadOnlyFailover,
    ];

    /// The first storm. Neither fault is an outage, so it shows whether one is taken for that.
    pub const OPENING: [Self; 2] = [Self::BusyFlightdeck, Self::SkewClock];

    pub fn all(backend: Backend) -> Vec<Self> {
        let mut all = Vec::from(Self::ON_ANY_BACKEND);
        if backend == Backend::Redis {
            all.extend([Self::KillRedis, Self::FreezeRedis]);
        }
        all
    }

    /// Every fault comes once before any comes again.
    pub fn endless(backend: Backend, mut random: Rng) -> impl Iterator<Item = Self> {
        let mut shuffled = move || {
            let mut all = Self::all(backend);
            random.shuffle(&mut all);
            all
        };
        let rest = shuffled()
            .into_iter()
            .filter(|fault| !Self::OPENING.contains(fault));
        Self::OPENING
            .into_iter()
            .chain(rest)
            .chain(std::iter::repeat_with(shuffled).flatten())
    }
}

/// `unstopped` is a crew that no operator reaches.
pub async fn storm(
    site: &mut Site,
    world: &World,
    mut faults: [Fault; 2],
    unstopped: Crew,
    random: &mut Rng,
) {
    faults.sort();
    if faults != Fault::OPENING {
        world.history().outages_from.get_or_insert_with(Utc::now);
    }
    // Each fault has a gateway to itself, so that neither keeps the other from happening.
    let mut gateways = [0, 1, 2];
    random.shuffle(&mut gateways);
    for (fault, number) in faults.into_iter().zip(gateways) {
        let (gateway, flightdeck) = (
            Node::Gateway(number),
            Node::Flightdeck(random.usize(..FLIGHTDECKS)),
        );
        match fault {
            Fault::BreakLogs => {
                site.break_log(gateway).await;
                site.break_log(flightdeck).await;
            }
            Fault::BusyFlightdeck => keep_busy(site, world, number, unstopped).await,
            Fault::SkewClock => {
                site.clocks[number].set(random.choice([20, 600]).unwrap());
                site.await_skew(number).await;
            }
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
            Fault::CutFlightdeckFromPostgres => {
                site.cut(flightdeck, |other| other == Node::Postgres)
            }
            Fault::RestartGatewayInBlackout => {
                restart_in_blackout(site, world, number, unstopped).await
            }
            Fault::CrashPostgres => site.postgres().crash(),
            Fault::IsolatePostgres => site.cut(Node::Postgres, |_| true),
            Fault::ReadOnlyFailover => site.point_to_standby(),
            Fault::KillRedis => site.redis.as_mut().unwrap().process.kill(),
            Fault::FreezeRedis => site.redis.as_mut().unwrap().process.signal(Signal::STOP),
        }
        world.pause(random, 500).await;
    }
    world.pause(random, LONGEST_STORM_MS).await;
    site.heal().await;
    world.pause(random, 3000).await;
}

/// Gives each Flightdeck more slow reads than it has connections, and then asks it for an approval.
async fn keep_busy(site: &mut Site, world: &World, gateway: usize, crew: Crew) {
    site.blocker = Some(site.postgres().hold("LOCK TABLE usage").await);
    for admin in world.admins.iter().cycle().take(15 * FLIGHTDECKS) {
        tokio::spawn(Reply::try_to(admin.request(reqwest::Method::GET, "usage")));
    }
    site.postgres()
        .await_blocked("FROM usage", 3 * FLIGHTDECKS as i64)
        .await;
    let lenient = Crew {
        is_bystander: true,
        ..crew
    };
    let errand = Errand {
        needs_approval: true,
        ..agents::safe_errand(world, lenient, Route::Rest)
    };
    agents::attempt(world, errand, gateway, Phase::Storm, PATIENCE).await;
}

async fn fill_spool(world: &World, gateway: usize, crew: Crew) {
    let is_full = async || {
        let flood =
            (0..8).map(|_| agents::call_once(world, crew, Route::Native, gateway, Phase::Storm));
        futures_util::future::join_all(flood)
            .await
            .contains(&Answer::Refused("audit_spool_full".into()))
    };
    until("a full spool", is_full).await;
}

async fn restart_in_blackout(site: &mut Site, world: &World, gateway: usize, unstopped: Crew) {
    (0..FLIGHTDECKS).for_each(|number| site.server(Node::Flightdeck(number)).process.kill());
    site.restart(Node::Gateway(gateway));
    site.server(Node::Gateway(gateway))
        .await_status("/healthz", 200)
        .await;
    let current = world.current_crew.load(Ordering::Relaxed);
    for crew in (current.saturating_sub(Fate::ALL.len())..current)
        .map(Crew::target)
        .chain([unstopped])
    {
        agents::probe(world, crew, gateway, Phase::Blackout).await;
    }
}
