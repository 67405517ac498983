//! The control plane: it keeps workspaces, kills, approvals and audit chains in Postgres.

mod access;
mod actor;
mod api;
mod console;
mod error;
mod links;
mod oauth;
mod options;
mod parameters;
mod rpc;
mod service;
mod settings_file;
mod store;
mod tasks;
mod webhooks;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use anyhow::{Context, ensure};
use arrestor_net::channel::RequireToken;
use arrestor_net::metrics::{Counters, Scrape, register, start_at_zero};
use arrestor_net::outbound::{Egress, Outbound};
use arrestor_net::seal::KeyRing;
use arrestor_net::secret::Tokens;
use arrestor_net::server::{Acceptor, serve_router};
use arrestor_net::site::PublicUrl;
use arrestor_net::tasks::first_failure;
use arrestor_rules::signing::SigningKeys;
use arrestor_rules::webhook::Format;
use axum::middleware::from_fn;
use axum::routing::get;
pub use options::{OidcOptions, Options};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use service::approvals::KeptOutlines;
use settings_file::SettingsFile;
use store::Store;
use tasks::storage;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::transport::server::{Router, TcpIncoming};

/// How long a shutdown waits for requests that are under way.
const DRAIN_TIME: Duration = Duration::from_secs(10);
/// The most connections to the console, the admin API and the links together.
const MAX_ADMIN_CONNECTIONS: usize = 4096;

/// The state that every request and background task shares.
struct Shared {
    store: Store,
    signing_keys: SigningKeys,
    link_keys: KeyRing,
    public_url: PublicUrl,
    gateway_url: Option<PublicUrl>,
    oidc: OidcOptions,
    kept_outlines: KeptOutlines,
    outbound: Outbound,
    owner_tokens: Tokens,
    fleet_tokens: Tokens,
    /// Signals whenever a gateway's poll would find something new.
    changes: watch::Sender<()>,
    sessions_killed: Counters<1>,
    events_stored: Counter,
    projection_backlog: Gauge,
    projection_lag: Gauge<f64, AtomicU64>,
    first_format: Gauge,
    /// Whether no replica of the first release is left, so that gateways may ship captured content.
    stores_content: AtomicBool,
    database_up: Gauge,
    /// The time since which the database has worked without a break, or `None` while it is down.
    database_up_since: watch::Sender<Option<Instant>>,
    webhook_attempts: Counters<2>,
    scrape: Scrape,
    stopping: CancellationToken,
}

/// A Flightdeck that has its ports and its database, and serves requests once it is run.
pub struct Flightdeck {
    shared: Arc<Shared>,
    settings_file: SettingsFile,
    admin: TcpListener,
    internal: TcpListener,
    internal_address: SocketAddr,
    rpc: Router,
    keeps_first_format: bool,
}

/// Builds the router for the admin listener: the API, the console and the links.
fn router(shared: &Arc<Shared>) -> axum::Router {
    api::router(shared)
        .route("/links/{token}", get(links::show).post(links::decide))
        .merge(console::router())
        .layer(from_fn(console::errors_as_pages))
        .with_state(shared.clone())
}

impl Shared {
    /// Asks whether Postgres answers. The probe runs to its end even if this caller leaves, since
    /// the next caller would otherwise have to start it again.
    async fn reaches_database(self: &Arc<Self>) -> bool {
        let shared = self.clone();
        let probe = tokio::spawn(async move { shared.store.is_reachable().await });
        probe.await.unwrap_or(true)
    }
}

/// Operations for the process that hosts Flightdeck. No caller of the API can reach them.
pub struct Maintenance(Arc<Shared>);

impl Maintenance {
    /// Moves a workspace's upstreams from the address `from` to the address `to`. Their credentials
    /// and everything else stay as they are.
    pub async fn move_upstreams(
        &self,
        workspace_id: &str,
        from: SocketAddr,
        to: SocketAddr,
    ) -> anyhow::Result<()> {
        let owner = actor::Actor::owner();
        let mut edit = self.0.store.edit_workspace(&owner, workspace_id).await?;
        let old_url = format!("http://{from}/");
        let new_url = format!("http://{to}/");
        edit.move_upstreams(workspace_id, &old_url, &new_url)
            .await?;
        edit.commit().await?;
        Ok(())
    }
}

impl Flightdeck {
    /// Checks its settings and takes its ports, and only then migrates the database.
    pub async fn start(options: Options, stopping: CancellationToken) -> anyhow::Result<Self> {
        let Options {
            owner_token: owner_tokens,
            fleet_token: fleet_tokens,
            ..
        } = options;
        ensure!(
            !owner_tokens.all().any(|token| fleet_tokens.contains(token)),
            "the owner token must differ from the fleet token, which every gateway holds"
        );
        let settings_file = SettingsFile::open(options.config)?;
        let egress = Egress::load(&options.trust)?;
        let mut server = options.tls.server(options.internal_listen)?;
        let admin = arrestor_net::listen(options.listen, "--listen")?;
        let internal = arrestor_net::listen(options.internal_listen, "--internal-listen")?;

        let store = Store::open(
            &options.database_url,
            options.database_connections,
            &options.master_key,
        )
        .await?;
        settings_file.apply(&store).await?;
        if options.keep_first_format {
            store.keep_first_format().await?;
            store.warn_of_obstacles_to_rollback().await?;
        } else if options.is_only_replica {
            store.leave_first_format_at_once().await?;
        }
        let stores_content = AtomicBool::new(!store.keeps_first_format().await?);

        if options.public_url.is_none() && !admin.local_addr()?.ip().is_loopback() {
            tracing::warn!("without --public-url, links in webhooks name the listening address");
        }

        let mut registry = Registry::default();
        let shared = Arc::new(Shared {
            store,
            signing_keys: options.signing_key,
            link_keys: options.master_key.for_purpose("approval-links"),
            public_url: options.public_url.unwrap_or(admin.local_addr()?.into()),
            gateway_url: options.gateway_url,
            oidc: options.oidc,
            kept_outlines: KeptOutlines::default(),
            outbound: Outbound::new(egress),
            changes: watch::Sender::new(()),
            database_up_since: watch::Sender::new(Some(Instant::now())),
            sessions_killed: register(
                &mut registry,
                "mcp_agent_sessions_killed",
                "Sessions killed",
            ),
            events_stored: register(
                &mut registry,
                "arrestor_audit_events_stored",
                "Gateway events stored",
            ),
            projection_backlog: register(
                &mut registry,
                "arrestor_projection_backlog",
                "Blocks of events that are not yet in the lists and totals",
            ),
            projection_lag: register(
                &mut registry,
                "arrestor_projection_lag_seconds",
                "How long the oldest of those blocks has waited",
            ),
            first_format: register(
                &mut registry,
                "arrestor_storage_first_format",
                "1 while events are stored as the first release can read them",
            ),
            stores_content,
            database_up: register(
                &mut registry,
                "arrestor_database_up",
                "1 while Postgres answers and takes writes",
            ),
            webhook_attempts: register(
                &mut registry,
                "arrestor_webhook_attempts",
                "Webhook requests",
            ),
            scrape: Scrape {
                registry,
                options: options.metrics,
                listener: admin.local_addr()?,
            },
            owner_tokens,
            fleet_tokens,
            stopping,
        });

        start_at_zero(&shared.sessions_killed, [("source", &["operator"])]);
        start_at_zero(
            &shared.webhook_attempts,
            [
                ("format", &Format::ALL.map(Format::name)),
                ("outcome", &["delivered", "failed"]),
            ],
        );

        let guard = RequireToken(shared.fleet_tokens.clone());
        let rpc = server.add_service(rpc::service(&shared, guard));
        Ok(Self {
            internal_address: internal.local_addr()?,
            shared,
            settings_file,
            admin,
            internal,
            rpc,
            keeps_first_format: options.keep_first_format,
        })
    }

    /// Returns the address of the console and the admin API.
    pub fn address(&self) -> SocketAddr {
        self.shared.scrape.listener
    }

    /// Returns the address on which gateways call.
    pub fn internal_address(&self) -> SocketAddr {
        self.internal_address
    }

    pub fn maintenance(&self) -> Maintenance {
        Maintenance(self.shared.clone())
    }

    /// Creates a link that signs one browser in as the owner.
    pub async fn sign_in_link(&self) -> anyhow::Result<String> {
        let owner = actor::Actor::owner();
        let secret = self.shared.store.sign_in(&owner, true).await?;
        Ok(format!("{}/sign-in/link/{secret}", self.shared.public_url))
    }

    /// Serves requests and runs the background tasks, until it is stopped or one of them fails.
    pub async fn run(self) -> anyhow::Result<()> {
        tracing::info!(
            address = %self.address(),
            internal = %self.internal_address,
            "Flightdeck listening"
        );

        let shared = &self.shared;
        let mut tasks = JoinSet::new();
        tasks.spawn(tasks::announce_changes(shared.clone()));
        tasks.spawn(tasks::expire_approvals(shared.clone()));
        tasks.spawn(tasks::close_abandoned_calls(shared.clone()));
        tasks.spawn(tasks::queue_checkpoints(shared.clone()));
        let projector_ended = CancellationToken::new();
        tasks.spawn(storage::project(
            shared.clone(),
            projector_ended.clone().drop_guard(),
        ));
        tasks.spawn(storage::watch_storage(
            shared.clone(),
            self.keeps_first_format,
        ));
        tasks.spawn(storage::keep_lists_quick(shared.clone()));
        tasks.spawn(storage::apply_retention(shared.clone()));
        tasks.spawn(storage::forget_old_rows(shared.clone()));
        tasks.spawn(storage::vacuum(shared.clone()));
        tasks.spawn(webhooks::run(shared.clone()));
        let renewals = tokio::spawn(oauth::renew_tokens(shared.clone()));
        if self.settings_file.exists() {
            tasks.spawn(self.settings_file.follow(shared.clone()));
        }

        let acceptor = Acceptor::new(self.admin, MAX_ADMIN_CONNECTIONS, shared.stopping.clone());
        let admin = async {
            serve_router(acceptor, router(shared)).await;
            Ok(())
        };
        let internal = TcpIncoming::from(self.internal).with_nodelay(Some(true));
        let internal = self
            .rpc
            .serve_with_incoming_shutdown(internal, shared.stopping.cancelled());
        let serve = async {
            tokio::try_join!(admin, async {
                internal.await.context("the internal listener failed")
            },)
        };
        let drain_deadline = async {
            shared.stopping.cancelled().await;
            tokio::time::sleep(DRAIN_TIME).await;
        };
        tokio::select! {
            served = serve => {
                served?;
            }
            () = drain_deadline => {}
            failure = first_failure(&mut tasks) => return Err(failure),
        }

        // A renewal that was cut short would lose a refresh token that its server has rotated.
        renewals.await.context("renewing tokens has failed")?;
        tasks.shutdown().await;
        projector_ended.cancelled().await;
        shared.store.close().await;
        Ok(())
    }
}
