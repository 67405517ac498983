//! `arrestor dev`: a whole deployment in one process, on loopback.

mod database;
pub mod demo;
mod home;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use arrestor_flightdeck::Flightdeck;
use arrestor_gateway::{ClusterOptions, Gateway};
use arrestor_net::channel::TlsOptions;
use arrestor_net::listen_address;
use arrestor_net::metrics::MetricsOptions;
use arrestor_net::outbound::TrustOptions;
use arrestor_rules::signing::SigningKeys;
use database::Database;
use home::Home;
use serde_json::Value;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::admin::Admin;
use crate::apply;
use crate::process::{self, print};

#[derive(clap::Args)]
pub struct Options {
    /// Where the database, the keys and the gateways' files are kept
    #[arg(
        long,
        env = "ARRESTOR_DATA_DIR",
        value_name = "DIR",
        default_value = ".arrestor/dev"
    )]
    data_dir: PathBuf,
    /// How many gateways to run, as one cluster on consecutive ports
    #[arg(long, env = "ARRESTOR_GATEWAYS", value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=9))]
    gateways: u16,
    /// Address of the first gateway
    #[arg(long, env = "ARRESTOR_LISTEN", default_value = "127.0.0.1:8080", value_parser = listen_address)]
    listen: SocketAddr,
    /// Address of the console and the admin API
    #[arg(long, env = "ARRESTOR_FLIGHTDECK_LISTEN", default_value = "127.0.0.1:8090", value_parser = listen_address)]
    flightdeck_listen: SocketAddr,
    /// A fleet file to apply in place of the demo workspace
    #[arg(long, env = "ARRESTOR_FLEET", value_name = "FILE")]
    fleet: Option<PathBuf>,
    /// Install-wide settings (YAML)
    #[arg(long, env = "ARRESTOR_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// A Postgres to use in place of the embedded one
    #[arg(
        long,
        env = "ARRESTOR_DATABASE_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    database_url: Option<String>,
    #[command(flatten)]
    trust: TrustOptions,
    #[command(flatten)]
    metrics: MetricsOptions,
}

/// Servers that stop together.
#[derive(Default)]
struct ServerGroup {
    stopping: CancellationToken,
    running: JoinSet<anyhow::Result<()>>,
}

impl ServerGroup {
    /// Resolves only if a server ends unasked.
    async fn failure(&mut self) -> anyhow::Result<()> {
        self.running
            .join_next()
            .await
            .context("no server is running")??
    }

    async fn stop(self) -> anyhow::Result<()> {
        self.stopping.cancel();
        self.running.join_all().await.into_iter().collect()
    }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let interrupted = process::become_server("warn")?;
    let fleet = options
        .fleet
        .as_deref()
        .map(crate::fleet_file::read)
        .transpose()?;
    let home = Home::open(&options.data_dir)?;
    let database = Database::start(
        options.database_url.clone(),
        &options.data_dir.join("postgres"),
    )
    .await?;

    let mut control = ServerGroup::default();
    let mut gateways = ServerGroup::default();
    let served = async {
        let welcome = start(
            &options,
            &home,
            &database,
            fleet,
            &mut control,
            &mut gateways,
        )
        .await?;
        print(welcome)?;
        tokio::select! {
            () = interrupted.cancelled() => Ok(()),
            ended = control.failure() => ended,
            ended = gateways.failure() => ended,
        }
    };
    // Gateways go first, because they ship their last events as they stop.
    let outcomes = [
        served.await,
        gateways.stop().await,
        control.stop().await,
        database.stop().await,
    ];
    outcomes.into_iter().collect()
}

/// Starts Flightdeck, applies the fleet file, and starts the gateways. Returns what to tell the
/// user, once every gateway serves.
async fn start(
    options: &Options,
    home: &Home,
    database: &Database,
    fleet: Option<Value>,
    control: &mut ServerGroup,
    gateways: &mut ServerGroup,
) -> anyhow::Result<String> {
    let signing_key: SigningKeys = home.secret("ARRESTOR_SIGNING_KEY")?;
    let flightdeck = arrestor_flightdeck::Options {
        listen: options.flightdeck_listen,
        public_url: None,
        gateway_url: (options.listen.port() != 0).then(|| options.listen.into()),
        internal_listen: ([127, 0, 0, 1], 0).into(),
        database_url: database.url.clone(),
        database_connections: database.connections,
        keep_first_format: false,
        is_only_replica: database.connections == 1,
        config: options.config.clone(),
        signing_key: signing_key.clone(),
        master_key: home.secret("ARRESTOR_MASTER_KEY")?,
        fleet_token: home.secret("ARRESTOR_FLEET_TOKEN")?,
        owner_token: home.secret("ARRESTOR_OWNER_TOKEN")?,
        oidc: Default::default(),
        tls: TlsOptions::default(),
        trust: options.trust.clone(),
        metrics: options.metrics.clone(),
    };
    let fleet_token = flightdeck.fleet_token.clone();
    let owner_token = flightdeck.owner_token.clone();
    let flightdeck = Flightdeck::start(flightdeck, control.stopping.clone()).await?;
    let admin_url = format!("http://{}", flightdeck.address());
    let internal_address = flightdeck.internal_address();
    let sign_in = flightdeck.sign_in_link().await?;
    let maintenance = flightdeck.maintenance();
    control.running.spawn(flightdeck.run());

    let admin = Admin::new(&admin_url, owner_token.clone())?;
    let demo_key: String = home.secret(home::DEMO_KEY)?;
    let fleet = match fleet {
        Some(own) => own,
        None => demo::workspace::start(&admin, &maintenance, &options.data_dir, &demo_key).await?,
    };
    let report = apply::import(&admin, &fleet, apply::Mode::default()).await?;
    let notes: String = report
        .notes
        .iter()
        .map(|note| format!("Note: {note}\n"))
        .collect();

    let cluster_addresses = free_addresses(options.gateways)?;
    // A single gateway has no peers.
    let peers: Vec<String> = if cluster_addresses.len() > 1 {
        cluster_addresses.iter().map(ToString::to_string).collect()
    } else {
        Vec::new()
    };
    let mut urls = Vec::new();
    for (index, cluster_listen) in (0_u16..).zip(cluster_addresses) {
        let name = format!("gateway-{}", index + 1);
        let first_port = options.listen.port();
        let port = if first_port == 0 {
            0
        } else {
            first_port
                .checked_add(index)
                .context("--listen leaves too few ports")?
        };
        let gateway = arrestor_gateway::Options {
            listen: SocketAddr::new(options.listen.ip(), port),
            public_url: None,
            flightdeck: vec![format!("http://{internal_address}")],
            data_dir: options.data_dir.join(&name),
            name: Some(name),
            spool_size: arrestor_gateway::DEFAULT_SPOOL_SIZE,
            max_held_size: arrestor_gateway::DEFAULT_HELD_SIZE,
            max_buffered_size: arrestor_gateway::DEFAULT_BUFFERED_SIZE,
            max_connections: arrestor_gateway::DEFAULT_MAX_CONNECTIONS,
            verify_key: signing_key.verify_keys(),
            fleet_token: fleet_token.clone(),
            cluster: ClusterOptions {
                cluster_listen,
                cluster_peers: peers.clone(),
                redis_url: None,
                redis_ca: None,
            },
            tls: TlsOptions::default(),
            trust: options.trust.clone(),
            metrics: options.metrics.clone(),
        };
        let gateway = Gateway::start(gateway, gateways.stopping.clone())?;
        urls.push(format!("http://{}", gateway.address()));
        gateways.running.spawn(gateway.run());
    }
    await_gateways(&admin, urls.len()).await?;

    let mut welcome = format!(
        "Arrestor is running. Ctrl-C stops it, and its data stays in {data_dir}.\n\n  \
         Gateway     {gateways}\n  \
         Flightdeck  {admin_url}\n  \
         Sign in     {sign_in}\n\n\
         {notes}In another terminal:\n\n  \
         export ARRESTOR_URL={admin_url}\n  \
         export ARRESTOR_TOKEN={token}\n  \
         export ARRESTOR_VERIFY_KEY={verify_key}\n",
        data_dir = options.data_dir.display(),
        gateways = urls.join("  "),
        token = owner_token.current(),
        verify_key = signing_key.verify_keys(),
    );
    if options.fleet.is_none() {
        welcome += &demo::tour(&urls[0], &demo_key);
    }
    Ok(welcome + "\nReady.\n")
}

/// Finds loopback addresses that are free. All are bound at once, so that they differ.
fn free_addresses(count: u16) -> std::io::Result<Vec<SocketAddr>> {
    let listeners: Vec<_> = (0..count)
        .map(|_| TcpListener::bind("127.0.0.1:0"))
        .collect::<Result<_, _>>()?;
    listeners.iter().map(TcpListener::local_addr).collect()
}

/// Waits until this many gateways are live, have joined their cluster, and lag in nothing.
async fn await_gateways(admin: &Admin, count: usize) -> anyhow::Result<()> {
    let is_current = |gateway: &&Value| {
        let lags = gateway["listLag"] != 0 || gateway["configurationLag"] != 0;
        gateway["live"] == true && gateway["clusterRole"] != "joining" && !lags
    };
    let all_current = async {
        loop {
            let gateways = admin.list("fleet").await?;
            if gateways.iter().filter(is_current).count() >= count {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let waited = tokio::time::timeout(Duration::from_secs(20), all_current).await;
    waited.context("the gateways did not become ready; their warnings above say why")?
}
