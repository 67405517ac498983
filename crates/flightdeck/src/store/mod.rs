//! The store holds all of Flightdeck's SQL.
//!
//! Locks are taken in one order: a workspace's projections, chains by name, rows of their
//! workspaces, and last the `deployment` row. No method takes a second connection while it holds one, because the embedded
//! database has only one. A statement names the columns that it returns, or is not kept prepared,
//! so that a migration can add one.

pub mod approval_lists;
pub mod approvals;
pub mod budgets;
mod call_search;
pub mod calls;
pub mod change;
mod configuration;
pub mod content;
pub mod credentials;
mod database;
pub mod decisions;
pub mod deliveries;
pub mod edit;
mod gaps;
pub mod gateways;
mod holds;
pub mod issuers;
pub mod keys;
pub mod kills;
pub mod ledger;
mod listed_tools;
pub mod listing;
mod lock_queues;
mod pauses;
pub mod predecessors;
pub mod prices;
pub mod principals;
pub mod projections;
pub mod receipts;
pub mod renewals;
pub mod restore;
pub mod retention;
mod revocations;
mod session_search;
pub mod sessions;
pub mod settings;
pub mod sign_ins;
mod spend;
pub mod tag;
mod trial;
pub mod troubles;
pub mod upstream_auth;
pub mod usage;
mod user_roles;
pub mod votes;
pub mod workspaces;

use std::borrow::Cow;

use arrestor_net::seal::KeyRing;
use arrestor_rules::audit::ChainKeys;
use database::Database;
use lock_queues::LockQueues;
use projections::queued_spend::QueuedSpend;
use tokio::sync::Notify;
use uuid::Uuid;

use crate::error::{Error, Result};

const MAX_INDEXED_CHARS: usize = 512;

/// Flightdeck's handle on its database, with the keys that protect what is stored there.
pub struct Store {
    database: Database,
    known_gaps: gaps::KnownGaps,
    queued_spend: QueuedSpend,
    /// The queues for changes that people ask for. Routine work has queues of its own, so that a
    /// kill never waits behind much of it.
    people_queues: LockQueues,
    /// The queues for work that is done for gateways and timers.
    routine_queues: LockQueues,
    chain_keys: ChainKeys,
    /// The keys that seal what is stored in the database: upstream credentials and the heads of
    /// chains.
    vault: KeyRing,
    /// The sealing keys that gateways get with their configuration.
    gateway_sealing: KeyRing,
    /// Signalled when this replica has committed a new version.
    pub changed: Notify,
    /// Signalled when this replica has committed a webhook delivery.
    pub queued: Notify,
    /// Signalled when this replica has stored blocks that are yet to be projected.
    pub shipped: Notify,
    /// Signalled when this replica has heard that an upstream needs a new token.
    pub token_refused: Notify,
    /// Signalled when a reader waits for the projections.
    pub projections_wanted: Notify,
}

/// The version numbers of the revocation list and of the configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, sqlx::FromRow)]
pub struct Versions {
    #[sqlx(rename = "list_version")]
    pub list: i64,
    #[sqlx(rename = "configuration_version")]
    pub configuration: i64,
}

impl Store {
    pub async fn open(url: &str, connections: u32, master_key: &KeyRing) -> anyhow::Result<Self> {
        let store = Self {
            database: Database::open(url, connections).await?,
            known_gaps: gaps::KnownGaps::default(),
            queued_spend: QueuedSpend::default(),
            people_queues: LockQueues::default(),
            routine_queues: LockQueues::default(),
            chain_keys: ChainKeys::new(master_key.for_purpose("audit-chain").keys()),
            vault: master_key.for_purpose("database"),
            gateway_sealing: master_key.for_purpose("gateways"),
            changed: Notify::new(),
            queued: Notify::new(),
            shipped: Notify::new(),
            token_refused: Notify::new(),
            projections_wanted: Notify::new(),
        };
        store.adopt_master_key().await?;
        Ok(store)
    }

    /// Seals everything under the first master key, so that the others can be dropped.
    async fn adopt_master_key(&self) -> Result<()> {
        let mut change = self.begin_in(&self.chained_workspaces().await?).await?;
        change.reseal_credentials().await?;
        change.reseal_heads().await?;
        change.reseal_cuts().await?;
        // Gateways get the new sealing keys with a new configuration.
        change.reconfigures = true;
        change.commit().await.map(drop)
    }

    pub async fn versions(&self) -> Result<Versions> {
        let query = sqlx::query_as("SELECT list_version, configuration_version FROM deployment");
        Ok(query.fetch_one(&self.database.urgent).await?)
    }

    /// Whether Postgres answers at all, however slowly.
    pub async fn is_reachable(&self) -> bool {
        self.database.is_reachable().await
    }

    pub async fn close(&self) {
        self.database.close().await;
    }
}

/// Makes text fit for a column and its index: cuts it to a bounded length, and replaces control
/// characters by their Unicode pictures.
fn indexable(text: &str) -> Cow<'_, str> {
    if text.len() <= MAX_INDEXED_CHARS && !text.bytes().any(|byte| byte < b' ') {
        return text.into();
    }
    text.chars()
        .take(MAX_INDEXED_CHARS)
        .map(printable)
        .collect()
}

/// Replaces a control character by its picture, such as `␀`, and leaves any other as it is.
fn printable(character: char) -> char {
    const FIRST_CONTROL_PICTURE: u32 = 0x2400;

    if character >= ' ' {
        return character;
    }
    char::from_u32(FIRST_CONTROL_PICTURE + character as u32).unwrap_or(character)
}

fn parse_id(text: &str) -> Result<Uuid> {
    text.parse()
        .map_err(|_| Error::Invalid(format!("`{text}` is not a UUID")))
}

/// Binds each named field of `rows` as one array, for a query that unnests them.
macro_rules! bind_columns {
    ($query:expr, $rows:expr, $($field:ident),+) => {
        $query$(.bind($rows.iter().map(|row| &row.$field).collect::<Vec<_>>()))+
    };
}
use bind_columns;
