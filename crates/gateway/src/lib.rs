//! The data plane: it governs calls from its own copy of the configuration and the revocation list.

mod clock;
mod containment;
mod data_dir;
mod link;
mod metrics;
mod options;
mod pipeline;
mod planes;
mod routes;
mod server;
mod snapshot;
mod spool;
mod trace;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwapOption;
pub use arrestor_cluster::Options as ClusterOptions;
use arrestor_cluster::{Cluster, News, Role};
use arrestor_net::metrics::Scrape;
use arrestor_net::outbound::Trust;
use arrestor_net::site::Site;
use arrestor_net::tasks::first_failure;
use arrestor_rules::settings::InstallSettings;
use clock::Clock;
use containment::Containment;
use data_dir::DataDir;
use link::Link;
use metrics::Metrics;
pub use options::{DEFAULT_HELD_SIZE, DEFAULT_SPOOL_SIZE, Options};
use pipeline::{Holds, Recorder, Totals};
use prometheus_client::registry::Registry;
use snapshot::Snapshot;
use spool::Spool;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// What every request and background task shares.
struct Shared {
    name: String,
    site: Site,
    snapshot: ArcSwapOption<Snapshot>,
    clock: Arc<Clock>,
    containment: Containment,
    cluster: Cluster,
    holds: Holds,
    totals: Totals,
    recorder: Recorder,
    link: Link,
    data_dir: DataDir,
    metrics: Metrics,
    tracer: trace::Tracer,
    scrape: Scrape,
    stopping: CancellationToken,
    /// Requests being judged and calls in flight, which a shutdown waits for.
    busy: TaskTracker,
}

impl Shared {
    fn settings(&self) -> InstallSettings {
        self.snapshot
            .load()
            .as_ref()
            .map(|snapshot| snapshot.settings.clone())
            .unwrap_or_default()
    }

    fn is_ready(&self) -> bool {
        self.snapshot.load().is_some() && self.containment.is_complete()
    }
}

pub struct Gateway {
    shared: Arc<Shared>,
    listener: TcpListener,
    trust: Trust,
    tasks: JoinSet<()>,
}

impl Gateway {
    /// Takes the port and the data directory, and restores what the last run left there.
    pub fn start(options: Options, stopping: CancellationToken) -> anyhow::Result<Self> {
        let (link, trust) = (Link::new(&options)?, options.trust.load()?);
        let listener = arrestor_net::listen(options.listen, "--listen")?;
        let address = listener.local_addr()?;
        let data_dir = DataDir::open(&options.data_dir, &options.fleet_token)?;
        let spool = Spool::open(&data_dir.spool(), options.spool_size.as_u64())
            .context("cannot open the audit spool")?;
        let name = options.name.unwrap_or_else(|| {
            format!(
                "{}-{}",
                gethostname::gethostname().display(),
                address.port()
            )
        });
        let (mut tasks, (tell, news)) = (JoinSet::new(), mpsc::unbounded_channel());
        let cluster = Cluster::start(
            &options.cluster,
            &options.tls,
            &options.fleet_token,
            tell,
            &mut tasks,
        )?;
        let containment = Containment::restore(&data_dir);
        let clock = containment.clock.clone();
        let mut registry = Registry::default();
        let shared = Shared {
            snapshot: ArcSwapOption::from_pointee(link::configuration::restore(&data_dir, &link)),
            site: Site::new(address, options.public_url),
            holds: Holds::new(options.max_held_size.as_u64() as usize),
            totals: Totals::default(),
            recorder: Recorder::new(spool, &name, clock.clone()),
            tracer: trace::Tracer::from_environment(&trust, &name)?,
            metrics: Metrics::register(&mut registry),
            scrape: Scrape {
                registry,
                options: options.metrics,
                listener: address,
            },
            busy: TaskTracker::new(),
            name,
            clock,
            containment,
            cluster,
            link,
            data_dir,
            stopping,
        };
        let shared = Arc::new(shared);
        if shared.cluster.role() != Role::Standalone {
            tasks.spawn(follow_cluster(shared.clone(), news));
        }
        Ok(Self {
            shared,
            listener,
            trust,
            tasks,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.shared.scrape.listener
    }

    /// Serves until it is told to stop, then finishes its calls, leaves the cluster and ships what it has recorded.
    pub async fn run(self) -> anyhow::Result<()> {
        let shared = &self.shared;
        tracing::info!(name = shared.name, address = %self.address(), "gateway listening");
        let mut tasks = self.tasks;
        tasks.spawn(link::poll::run(shared.clone()));
        tasks.spawn(link::poll::listen_for_pushes(shared.clone()));
        tasks.spawn(link::configuration::run(shared.clone()));
        tasks.spawn(link::ship::run(shared.clone()));
        tasks.spawn(link::ship::mark_ends(shared.clone()));
        tasks.spawn(pipeline::ask_about_holds(shared.clone()));
        tasks.spawn(tidy(shared.clone()));
        let serve = async {
            // Callers that connect meanwhile wait in the listener's queue.
            link::catch_up(shared).await;
            server::serve(shared, self.listener, &self.trust).await
        };
        tokio::select! {
            served = serve => served?,
            failure = first_failure(&mut tasks) => return Err(failure),
        }
        shared.cluster.leave().await;
        tasks.shutdown().await;
        shared.recorder.start_minute();
        tokio::join!(link::leave(shared), shared.tracer.stop());
        Ok(())
    }
}

async fn follow_cluster(shared: Arc<Shared>, mut news: mpsc::UnboundedReceiver<News>) {
    while let Some(news) = news.recv().await {
        match news {
            News::Kill(kill) => _ = shared.containment.auto_kill(kill),
            News::Regrouped => shared
                .cluster
                .propose_again(shared.containment.unreported(usize::MAX)),
            News::RoleChanged => shared.link.poll_now.notify_one(),
        }
    }
}

async fn tidy(shared: Arc<Shared>) {
    let mut ticks = tokio::time::interval(Duration::from_mins(1));
    loop {
        ticks.tick().await;
        shared.recorder.start_minute();
        shared
            .cluster
            .expire(shared.clock.earliest().timestamp_millis());
    }
}
