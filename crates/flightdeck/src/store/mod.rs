//! All SQL.
//!
//! Locks are taken in one order: chains by name, then rows of their workspaces, and last the `deployment` row.
//! No method takes a second connection while it holds one, because the embedded database has only one.

pub mod activity;
pub mod approvals;
pub mod calls;
mod chains;
pub mod change;
mod checkpoints;
mod configuration;
pub mod credentials;
pub mod deliveries;
pub mod edit;
pub mod events;
pub mod export;
pub mod gateways;
mod holds;
mod ingest;
pub mod kills;
pub mod listing;
mod outbox;
pub mod principals;
mod replay;
pub mod restore;
mod revocations;
pub mod sessions;
mod spend;
mod tally;
mod totals;
pub mod usage;
pub mod workspaces;

use std::borrow::Cow;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use arrestor_net::root_cause;
use arrestor_net::seal::KeyRing;
use arrestor_rules::audit::ChainKeys;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{ConnectOptions, PgPool};
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;
use uuid::Uuid;

use crate::error::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const START_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_INDEXED_CHARS: usize = 512;

pub struct Store {
    pool: PgPool,
    routine_turns: Semaphore,
    chain_keys: ChainKeys,
    /// Seals what rests in the database: upstream credentials and the heads of chains.
    vault: KeyRing,
    gateway_sealing: KeyRing,
    /// Signalled when this replica has committed a new version.
    pub changed: Notify,
    /// Signalled when it has committed a webhook delivery.
    pub queued: Notify,
}

/// How far the revocation list and the configuration have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, sqlx::FromRow)]
pub struct Versions {
    #[sqlx(rename = "list_version")]
    pub list: i64,
    #[sqlx(rename = "configuration_version")]
    pub configuration: i64,
}

impl Store {
    pub async fn open(url: &str, connections: u32, master_key: &KeyRing) -> anyhow::Result<Self> {
        ensure!(
            url.starts_with("postgres://") || url.starts_with("postgresql://"),
            "--database-url must start with postgres://"
        );
        let options: PgConnectOptions = url.parse().context("--database-url is invalid")?;
        let options = options.application_name("arrestor").disable_statement_logging();

        let place = format!("{}:{}", options.get_host(), options.get_port());
        let pool = connect(options, connections).await;
        let pool =
            pool.with_context(|| format!("cannot connect to the database at {place} (--database-url)"))?;
        migrate(&pool).await.context("cannot migrate the database")?;

        let store = Self {
            pool,
            routine_turns: Semaphore::new(connections.div_ceil(2) as usize),
            chain_keys: ChainKeys::new(master_key.for_purpose("audit-chain").keys()),
            vault: master_key.for_purpose("database"),
            gateway_sealing: master_key.for_purpose("gateways"),
            changed: Notify::new(),
            queued: Notify::new(),
        };
        store.adopt_master_key().await?;
        Ok(store)
    }

    /// Seals everything under the first master key, so that the others can be dropped.
    async fn adopt_master_key(&self) -> Result<()> {
        let mut change = self.begin_in(&self.chained_workspaces().await?).await?;
        change.reseal_credentials().await?;
        change.reseal_heads().await?;
        // Gateways get the new sealing keys with a new configuration.
        change.reconfigures = true;
        change.commit().await.map(drop)
    }

    pub async fn versions(&self) -> Result<Versions> {
        Ok(sqlx::query_as("SELECT list_version, configuration_version FROM deployment")
            .fetch_one(&self.pool)
            .await?)
    }

    pub async fn close(&self) {
        timeout(CONNECT_TIMEOUT, self.pool.close()).await.ok();
    }
}

async fn connect(options: PgConnectOptions, connections: u32) -> anyhow::Result<PgPool> {
    // The embedded database has one connection, which takes long to open on a busy machine.
    let patience = if connections == 1 { START_TIMEOUT } else { CONNECT_TIMEOUT };
    let pool = PgPoolOptions::new().max_connections(connections).acquire_timeout(patience).max_lifetime(None);
    let pool = pool.acquire_slow_threshold(patience);
    match pool.clone().connect_with(options.clone()).await {
        // A pool does not say why it timed out, and a database that is only slow to start is no error.
        Err(sqlx::Error::PoolTimedOut) => {
            let again = timeout(START_TIMEOUT, options.connect()).await.context("it does not answer")?;
            sqlx::Connection::close(again.map_err(|error| anyhow!(root_cause(&error)))?).await?;
            Ok(pool.connect_lazy_with(options))
        }
        pool => pool.map_err(|error| anyhow!(error.to_string())),
    }
}

/// The lock belongs to the transaction, because a session's lock does not survive PgBouncer.
async fn migrate(pool: &PgPool) -> anyhow::Result<()> {
    let mut transaction = pool.begin().await?;
    sqlx::query("SELECT pg_advisory_xact_lock(hashtext('arrestor migrations'))")
        .execute(&mut *transaction)
        .await?;
    let mut migrator = sqlx::migrate!("../../migrations");
    // Migrations only add, so a replica of this release can run beside one of the next.
    migrator.set_locking(false).set_ignore_missing(true).run_direct(None, &mut *transaction, false).await?;
    Ok(transaction.commit().await?)
}

/// Text that a column and its index can hold: bounded, and with control characters as their pictures.
fn indexable(text: &str) -> Cow<'_, str> {
    if text.len() <= MAX_INDEXED_CHARS && !text.bytes().any(|byte| byte < b' ') {
        return text.into();
    }
    let picture = |c: char| char::from_u32(0x2400 + c as u32).filter(|_| c < ' ').unwrap_or(c);
    text.chars().take(MAX_INDEXED_CHARS).map(picture).collect()
}

fn parse_id(text: &str) -> Result<Uuid> {
    text.parse().map_err(|_| Error::Invalid(format!("`{text}` is not a UUID")))
}

/// Binds each named field of `rows` as one array, for a query that unnests them.
macro_rules! bind_columns {
    ($query:expr, $rows:expr, $($field:ident),+) => {
        $query$(.bind($rows.iter().map(|row| &row.$field).collect::<Vec<_>>()))+
    };
}
use bind_columns;
