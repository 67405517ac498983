//! The data plane: it governs calls from its own copy of the configuration and the revocation list.
//!
//! Imports run one way, from `server` through `protocols`, `dispatch` and `admission` to the rest.
//! `layers.rs` has the whole order, and checks it.

mod admission;
mod audit;
mod auth;
mod background;
mod boxed;
mod clock;
mod containment;
mod data_dir;
mod dispatch;
mod heavy;
mod issuers;
#[cfg(test)]
mod layers;
mod limits;
mod link;
mod metrics;
mod notes;
mod options;
mod protocols;
mod response;
mod server;
mod snapshot;
#[cfg(test)]
mod test_rig;
mod trace;
mod upstream;
mod worker;
mod workspace;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use admission::{Approvals, AutoKills, Budgets, Callers, Controls, Gate, Loops};
use anyhow::{Context, ensure};
pub use arrestor_cluster::Options as ClusterOptions;
use arrestor_cluster::{Cluster, News, Role};
use arrestor_net::metrics::Scrape;
use arrestor_net::outbound::Egress;
use arrestor_net::server::Acceptor;
use arrestor_net::site::Site;
use arrestor_net::tasks::first_failure;
use audit::Recorder;
use audit::spool::{self, Spool};
use containment::Containment;
use data_dir::DataDir;
use dispatch::DispatcherParts;
use issuers::IssuerKeys;
use limits::{Buffers, Pool, Share};
use link::{FleetMember, Link};
use metrics::Metrics;
use notes::Notes;
pub use options::{
    DEFAULT_BUFFERED_SIZE, DEFAULT_HELD_SIZE, DEFAULT_MAX_CONNECTIONS, DEFAULT_SPOOL_SIZE, Options,
};
use prometheus_client::registry::Registry;
use protocols::{MAX_REQUEST_BYTES, Services};
use server::{Health, Server};
use snapshot::CurrentSnapshot;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use trace::Tracer;

/// For this many connections from callers, the gateway may have one on which it listens to a server.
const CONNECTIONS_PER_LISTENING_STREAM: usize = 4;

pub struct Gateway {
    member: Arc<FleetMember>,
    server: Server,
    address: SocketAddr,
    /// The tasks that the gateway cannot work without.
    tasks: JoinSet<()>,
}

impl Gateway {
    /// Takes the port and the data directory, and restores what the last run left there.
    pub fn start(options: Options, stopping: CancellationToken) -> anyhow::Result<Self> {
        let max_buffered_bytes = options.max_buffered_size.as_u64() as usize;
        ensure!(
            max_buffered_bytes >= 2 * MAX_REQUEST_BYTES,
            "--max-buffered-size must be at least {}MiB, so that one key's half holds the largest request",
            (2 * MAX_REQUEST_BYTES) >> 20
        );
        let link = Link::new(&options)?;
        let egress = Egress::load(&options.trust)?;
        let listener = arrestor_net::listen(options.listen, "--listen")?;
        let address = listener.local_addr()?;

        let mut tasks = JoinSet::new();
        let mut registry = Registry::default();
        let metrics = Arc::new(Metrics::register(&mut registry));
        let member = join_fleet(&options, address, link, &egress, metrics, &mut tasks)?;
        let controls = Arc::new(controls(
            &member,
            options.max_held_size.as_u64() as usize,
            &stopping,
        ));

        let max_connections = options.max_connections as usize;
        let services = Arc::new(Services {
            controls,
            site: Site::new(address, options.public_url),
            tracer: Arc::new(Tracer::from_environment(&egress, &member.name)?),
            notes: notes(&member),
            metrics: member.metrics.clone(),
            buffers: Arc::new(Buffers::new(max_buffered_bytes)),
            open_requests: Pool::new(max_connections, Share::HalfOfTheRest),
            busy: TaskTracker::new(),
        });
        let dispatcher_parts = DispatcherParts {
            egress,
            controls: services.controls.clone(),
            buffers: services.buffers.clone(),
            listening_streams: Pool::new(
                max_connections / CONNECTIONS_PER_LISTENING_STREAM,
                Share::HalfOfTheRest,
            ),
            notes: services.notes.clone(),
            metrics: services.metrics.clone(),
            busy: services.busy.clone(),
        };
        let acceptor = Acceptor::new(listener, max_connections, stopping.clone());
        let health = Arc::new(Health {
            services: services.clone(),
            scrape: Scrape {
                registry,
                options: options.metrics,
                listener: address,
            },
            connections: acceptor.connections(),
            stopping,
        });
        let server = Server {
            acceptor,
            services,
            dispatcher_parts,
            health,
        };
        Ok(Self {
            member,
            server,
            address,
            tasks,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until it is told to stop. Then it finishes its calls, leaves the cluster, and ships
    /// what it has recorded.
    pub async fn run(self) -> anyhow::Result<()> {
        let Self {
            member,
            server,
            address,
            mut tasks,
        } = self;
        let services = server.services.clone();
        tracing::info!(name = member.name, %address, "gateway listening");

        tasks.spawn(spool::run_writer(member.spool.clone()));
        tasks.spawn(link::poll::run(member.clone()));
        tasks.spawn(link::poll::listen_for_pushes(member.clone()));
        tasks.spawn(link::configuration::run(member.clone()));
        tasks.spawn(link::issuers::run(member.clone()));
        tasks.spawn(link::ship::run(member.clone()));
        tasks.spawn(link::ship::mark_ends(member.clone()));
        tasks.spawn(follow_decisions(services.controls.clone()));
        tasks.spawn(tidy(services.clone()));
        tasks.spawn(report_counted_refusals(services.clone()));
        let serve = async {
            // Callers that connect meanwhile wait in the listener's queue.
            link::catch_up(&member).await;
            server.run().await
        };
        tokio::select! {
            served = serve => served?,
            failure = first_failure(&mut tasks) => return Err(failure),
        }

        member.cluster.leave().await;
        tasks.shutdown().await;
        services.controls.recorder.start_minute();
        tokio::join!(link::leave(&member), services.tracer.stop());
        Ok(())
    }
}

/// Opens the data directory, and starts this gateway's part in the cluster.
fn join_fleet(
    options: &Options,
    address: SocketAddr,
    link: Link,
    egress: &Egress,
    metrics: Arc<Metrics>,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<Arc<FleetMember>> {
    let data_dir = DataDir::open(&options.data_dir, &options.fleet_token)?;
    let spool = Spool::open(&data_dir.spool(), options.spool_size.as_u64())
        .context("cannot open the audit spool")?;
    let default_name = || {
        format!(
            "{}-{}",
            gethostname::gethostname().display(),
            address.port()
        )
    };
    let (news_sender, news) = mpsc::unbounded_channel();
    let cluster = Cluster::start(
        &options.cluster,
        &options.tls,
        &options.fleet_token,
        news_sender,
        tasks,
    )?;
    let containment = Arc::new(Containment::restore(&data_dir));
    let snapshot = link::configuration::restore(&data_dir, &link);

    let member = Arc::new(FleetMember {
        name: options.name.clone().unwrap_or_else(default_name),
        link: Arc::new(link),
        snapshot: Arc::new(CurrentSnapshot::from_pointee(snapshot)),
        issuer_keys: Arc::new(IssuerKeys::restore(&data_dir, egress)),
        clock: containment.clock.clone(),
        containment,
        cluster: Arc::new(cluster),
        spool: Arc::new(spool),
        data_dir,
        metrics,
    });
    if member.cluster.role() != Role::Standalone {
        tasks.spawn(follow_cluster(member.clone(), news));
    }
    Ok(member)
}

fn notes(member: &FleetMember) -> Notes {
    Notes {
        cluster: member.cluster.clone(),
        clock: member.clock.clone(),
    }
}

/// Gives each control the parts that it needs.
fn controls(member: &FleetMember, max_held_bytes: usize, stopping: &CancellationToken) -> Controls {
    let recorder = Arc::new(Recorder::new(
        member.spool.clone(),
        &member.name,
        member.containment.clone(),
        member.metrics.clone(),
    ));
    let auto_kills = Arc::new(AutoKills {
        gateway_name: member.name.clone(),
        cluster: member.cluster.clone(),
        containment: member.containment.clone(),
        link: member.link.clone(),
        metrics: member.metrics.clone(),
    });
    Controls {
        gate: Gate {
            snapshot: member.snapshot.clone(),
            containment: member.containment.clone(),
            issuer_keys: member.issuer_keys.clone(),
        },
        link: member.link.clone(),
        callers: Callers {
            cluster: member.cluster.clone(),
            containment: member.containment.clone(),
            auto_kills: auto_kills.clone(),
        },
        loops: Loops {
            cluster: member.cluster.clone(),
            containment: member.containment.clone(),
            auto_kills: auto_kills.clone(),
            recorder: recorder.clone(),
            metrics: member.metrics.clone(),
        },
        approvals: Approvals::new(
            member.link.clone(),
            notes(member),
            max_held_bytes,
            member.metrics.clone(),
            stopping.clone(),
        ),
        budgets: Budgets::new(
            member.cluster.clone(),
            member.clock.clone(),
            member.link.clone(),
            member.spool.boot,
        ),
        recorder,
    }
}

async fn follow_decisions(controls: Arc<Controls>) {
    controls.approvals.follow_decisions().await;
}

async fn follow_cluster(member: Arc<FleetMember>, mut news: mpsc::UnboundedReceiver<News>) {
    while let Some(news) = news.recv().await {
        match news {
            News::Kill(kill) => {
                member.containment.auto_kill(kill);
                // A slow disk must not delay the next one.
                let containment = member.containment.clone();
                tokio::spawn(async move { containment.write_changes_aside().await });
            }
            News::Regrouped => member
                .cluster
                .propose_again(member.containment.unreported(usize::MAX)),
            News::RoleChanged => member.link.poll_now.notify_one(),
        }
    }
}

async fn report_counted_refusals(services: Arc<Services>) {
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        services.controls.recorder.record_early_counts();
    }
}

/// Does what is due once a minute.
async fn tidy(services: Arc<Services>) {
    let mut ticks = tokio::time::interval(Duration::from_mins(1));
    loop {
        ticks.tick().await;
        services.controls.recorder.start_minute();
        let now_ms = services.notes.clock.earliest().timestamp_millis();
        services.notes.cluster.expire(now_ms);
    }
}
