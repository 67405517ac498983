//! The control plane: it keeps workspaces, kills, approvals and audit chains in Postgres.

mod access;
mod api;
mod console;
mod error;
mod links;
mod options;
mod rpc;
mod settings_file;
mod store;
mod tasks;
mod webhooks;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use arrestor_net::channel::RequireToken;
use arrestor_net::metrics::{Counters, Scrape, register, start_at_zero};
use arrestor_net::outbound::Outbound;
use arrestor_net::seal::KeyRing;
use arrestor_net::secret::Tokens;
use arrestor_net::site::PublicUrl;
use arrestor_net::tasks::first_failure;
use arrestor_rules::signing::SigningKeys;
use arrestor_rules::webhook::Format;
use axum::serve::ListenerExt;
pub use options::{OidcOptions, Options};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use settings_file::SettingsFile;
use store::Store;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::transport::server::{Router, TcpIncoming};

/// How long a shutdown waits for requests that are under way.
const DRAIN_TIME: Duration = Duration::from_secs(10);

/// What every request and background task shares.
struct Shared {
    store: Store,
    signing_keys: SigningKeys,
    link_keys: KeyRing,
    public_url: PublicUrl,
    oidc: OidcOptions,
    outbound: Outbound,
    owner_tokens: Tokens,
    fleet_tokens: Tokens,
    /// Changes whenever a gateway's poll would find something new.
    news: watch::Sender<()>,
    sessions_killed: Counters<1>,
    events_stored: Counter,
    database_up: Gauge,
    /// Since when the database has worked without a break. `None` while it does not.
    database_up_since: watch::Sender<Option<Instant>>,
    webhook_attempts: Counters<2>,
    scrape: Scrape,
    stopping: CancellationToken,
}

pub struct Flightdeck {
    shared: Arc<Shared>,
    settings_file: SettingsFile,
    admin: TcpListener,
    internal: TcpListener,
    internal_address: SocketAddr,
    rpc: Router,
}

impl Shared {
    /// The probe runs to its end, even if this caller leaves. Otherwise the next would have to start it again.
    async fn reaches_database(self: &Arc<Self>) -> bool {
        let shared = self.clone();
        tokio::spawn(async move { shared.store.is_reachable().await })
            .await
            .unwrap_or(true)
    }
}

/// What the process that hosts Flightdeck may do, and no caller of the API.
pub struct Maintenance(Arc<Shared>);

impl Maintenance {
    /// Points the workspace's upstreams at `from` to `to`, with their credentials and all else as they are.
    pub async fn move_upstreams(
        &self,
        workspace_id: &str,
        from: SocketAddr,
        to: SocketAddr,
    ) -> anyhow::Result<()> {
        let owner = access::Actor::owner();
        let mut edit = self.0.store.edit_workspace(&owner, workspace_id).await?;
        edit.move_upstreams(
            workspace_id,
            &format!("http://{from}/"),
            &format!("http://{to}/"),
        )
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
        let (settings_file, trust) = (SettingsFile::open(options.config)?, options.trust.load()?);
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

        if options.public_url.is_none() && !admin.local_addr()?.ip().is_loopback() {
            tracing::warn!("without --public-url, links in webhooks name the listening address");
        }

        let mut registry = Registry::default();
        let shared = Arc::new(Shared {
            store,
            signing_keys: options.signing_key,
            link_keys: options.master_key.for_purpose("approval-links"),
            public_url: options.public_url.unwrap_or(admin.local_addr()?.into()),
            oidc: options.oidc,
            outbound: Outbound::new(&trust),
            news: watch::Sender::new(()),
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
        let rpc = server.add_service(rpc::service(
            &shared,
            RequireToken(shared.fleet_tokens.clone()),
        ));
        Ok(Self {
            internal_address: internal.local_addr()?,
            shared,
            settings_file,
            admin,
            internal,
            rpc,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.shared.scrape.listener
    }

    pub fn internal_address(&self) -> SocketAddr {
        self.internal_address
    }

    pub fn maintenance(&self) -> Maintenance {
        Maintenance(self.shared.clone())
    }

    /// A link that signs one browser in as the owner.
    pub async fn sign_in_link(&self) -> anyhow::Result<String> {
        let secret = self
            .shared
            .store
            .sign_in(&access::Actor::owner(), true)
            .await?;
        Ok(format!("{}/sign-in/link/{secret}", self.shared.public_url))
    }

    pub async fn run(self) -> anyhow::Result<()> {
        tracing::info!(address = %self.address(), internal = %self.internal_address, "Flightdeck listening");
        let shared = &self.shared;
        let mut tasks = JoinSet::new();
        tasks.spawn(tasks::announce_changes(shared.clone()));
        tasks.spawn(tasks::expire_approvals(shared.clone()));
        tasks.spawn(tasks::close_abandoned_calls(shared.clone()));
        tasks.spawn(tasks::queue_checkpoints(shared.clone()));
        tasks.spawn(tasks::forget_old_rows(shared.clone()));
        tasks.spawn(webhooks::run(shared.clone()));
        if self.settings_file.exists() {
            tasks.spawn(self.settings_file.follow(shared.clone()));
        }

        let admin = self.admin.tap_io(|stream| _ = stream.set_nodelay(true));
        let admin = axum::serve(admin, api::router(shared))
            .with_graceful_shutdown(shared.stopping.clone().cancelled_owned());
        let internal = TcpIncoming::from(self.internal).with_nodelay(Some(true));
        let internal = self
            .rpc
            .serve_with_incoming_shutdown(internal, shared.stopping.cancelled());
        let serve = async {
            tokio::try_join!(
                async { admin.await.context("the admin API failed") },
                async { internal.await.context("the internal listener failed") },
            )
        };
        let drained = async {
            shared.stopping.cancelled().await;
            tokio::time::sleep(DRAIN_TIME).await;
        };
        tokio::select! {
            served = serve => served.map(drop)?,
            () = drained => {}
            failure = first_failure(&mut tasks) => return Err(failure),
        }
        tasks.shutdown().await;
        shared.store.close().await;
        Ok(())
    }
}
