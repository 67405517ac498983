//! The connections to Postgres, divided so that no kind of work can starve a more urgent one.

mod connection_pool;
mod migrate;
mod pooler;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use arrestor_net::root_cause;
use arrestor_net::single_flight::SingleFlight;
pub use connection_pool::ConnectionPool;
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Connection, Executor, PgConnection};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};

/// How long a start keeps trying a database that refuses connections.
const START_RETRY_TIME: Duration = Duration::from_secs(5);
/// How long a start waits for a database that is slow to answer.
const START_TIMEOUT: Duration = Duration::from_secs(30);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

const LOOKUP_LIMIT: Duration = Duration::from_secs(5);
const SEARCH_LIMIT: Duration = Duration::from_secs(15);
const EXPORT_LIMIT: Duration = Duration::from_mins(10);

/// The connection pools, one for each kind of work.
pub struct Database {
    /// The pool for kills, polls, approvals, and all else that writes.
    pub urgent: ConnectionPool,
    /// The pool for reads that an index keeps short: budget totals, the queue of approvals, one
    /// session.
    pub lookups: ConnectionPool,
    /// The pool for reads that grow with the history: calls, sessions, events and usage.
    pub searches: ConnectionPool,
    /// The pool for reads that may have to go through a whole audit chain. It shares the
    /// connections of `searches`.
    pub exports: ConnectionPool,
    /// Limits the open transactions. They may wait for locks, so they leave one urgent connection
    /// to polls and claims.
    pub transaction_permits: Semaphore,
    /// Limits work for gateways and timers to half of the urgent connections, so that a kill finds
    /// one.
    pub routine_permits: Semaphore,
    options: PgConnectOptions,
    connections: u32,
    /// Changes whenever Postgres has answered on any connection.
    replies: Arc<watch::Sender<()>>,
    probe: SingleFlight<bool>,
}

/// How many connections each pool has. A pool with none uses those of the next more urgent one.
#[derive(Debug, PartialEq, Eq)]
struct Shares {
    urgent: u32,
    lookups: u32,
    searches: u32,
}

impl Shares {
    fn of(connections: u32) -> Self {
        let (lookups, searches) = match connections {
            ..=1 => (0, 0),
            2..=3 => (1, 0),
            _ => ((connections / 5).max(1), connections * 3 / 10),
        };
        Self {
            urgent: connections - lookups - searches,
            lookups,
            searches,
        }
    }
}

impl Database {
    /// Connects, checks that Flightdeck can work through any pooler in between, and migrates.
    pub async fn open(url: &str, connections: u32) -> anyhow::Result<Self> {
        ensure!(
            url.starts_with("postgres://") || url.starts_with("postgresql://"),
            "--database-url must start with postgres://"
        );
        let options: PgConnectOptions = url.parse().context("--database-url is invalid")?;
        // PgBouncer refuses `extra_float_digits`, which only text results need.
        let options = options
            .application_name("arrestor")
            .extra_float_digits(None)
            .disable_statement_logging();

        let address = format!("{}:{}", options.get_host(), options.get_port());
        let first = connect_at_start(&options).await;
        let first = first.with_context(|| {
            format!("cannot connect to the database at {address} (--database-url)")
        })?;
        pooler::check(first, &options)
            .await
            .with_context(|| format!("cannot use {address} (--database-url)"))?;

        let database = Self::divide(options, connections);
        migrate::run(&database.urgent)
            .await
            .context("cannot migrate the database")?;
        Ok(database)
    }

    /// Divides the allowed connections among the pools.
    fn divide(options: PgConnectOptions, connections: u32) -> Self {
        let shares = Shares::of(connections);
        let replies = Arc::new(watch::Sender::new(()));
        let urgent =
            ConnectionPool::for_writing(&options, shares.urgent, connections == 1, replies.clone());
        let lookups = urgent.for_reading(shares.lookups, LOOKUP_LIMIT);
        let searches = lookups.for_reading(shares.searches, SEARCH_LIMIT);
        let exports = searches.for_reading(0, EXPORT_LIMIT);
        Self {
            urgent,
            lookups,
            searches,
            exports,
            transaction_permits: Semaphore::new((shares.urgent as usize - 1).max(1)),
            routine_permits: Semaphore::new(shares.urgent.div_ceil(2) as usize),
            options,
            connections,
            replies,
            probe: SingleFlight::default(),
        }
    }

    /// Whether this is the embedded database, or is used as sparingly.
    pub fn has_one_connection(&self) -> bool {
        self.connections == 1
    }

    /// Whether Postgres answers at all. One that is slow, full or read-only does, and is no outage.
    pub async fn is_reachable(&self) -> bool {
        self.probe.ask(self.probe_with_new_connection()).await
    }

    async fn probe_with_new_connection(&self) -> bool {
        let replies = self.replies.subscribe();
        let mut connection = match timeout(PROBE_TIMEOUT, self.options.connect()).await {
            Ok(Ok(connection)) => connection,
            Ok(Err(error)) if comes_from_running_server(&error) => return true,
            // The fault may be this process's own, such as having no file handle left.
            Ok(Err(_)) => {
                timeout(PROBE_TIMEOUT / 6, self.urgent.connection())
                    .await
                    .ok();
                return replies.has_changed().unwrap_or(false);
            }
            // The embedded database lets a second connection wait until the first is closed.
            Err(_) if self.connections == 1 => return true,
            // A server under load may be slow to take a connection, while it works on those that it
            // has.
            Err(_) => return replies.has_changed().unwrap_or(false),
        };

        // A pooler lets clients in by itself, and shows only now whether it has a server. If all of
        // its servers are taken, it makes the query wait.
        match timeout(PROBE_TIMEOUT / 6, connection.execute("SELECT 1")).await {
            Ok(Err(error)) => comes_from_running_server(&error),
            Ok(Ok(_)) => {
                connection.close().await.ok();
                true
            }
            Err(_) => true,
        }
    }

    pub async fn close(&self) {
        let all = async {
            tokio::join!(
                self.urgent.close(),
                self.lookups.close(),
                self.searches.close()
            )
        };
        timeout(CLOSE_TIMEOUT, all).await.ok();
    }
}

/// Whether the error was sent by a Postgres server that is up.
fn comes_from_running_server(error: &sqlx::Error) -> bool {
    let Some(refusal) = error.as_database_error() else {
        return false;
    };
    // Class 57P is a server that is stopping, starting or recovering from a crash.
    let is_down = refusal.code().is_some_and(|code| code.starts_with("57P"));
    !is_down && !pooler::has_no_server(refusal.message())
}

/// Makes the first connection. It retries for a moment, because the database may be starting
/// together with Flightdeck.
async fn connect_at_start(options: &PgConnectOptions) -> anyhow::Result<PgConnection> {
    let started = Instant::now();
    loop {
        let attempt = timeout(START_TIMEOUT, options.connect())
            .await
            .context("it does not answer")?;
        let error = match attempt {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        if comes_from_running_server(&error) {
            return Err(anyhow!(error.to_string()));
        }
        if started.elapsed() > START_RETRY_TIME {
            return Err(anyhow!(root_cause(&error)));
        }
        sleep(Duration::from_millis(100)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pools_share_out_exactly_the_connections_that_are_allowed() {
        assert_eq!(
            Shares::of(10),
            Shares {
                urgent: 5,
                lookups: 2,
                searches: 3
            }
        );
        for connections in 1..=1000 {
            let Shares {
                urgent,
                lookups,
                searches,
            } = Shares::of(connections);
            assert_eq!(urgent + lookups + searches, connections);
            assert!(urgent >= lookups + searches, "{connections}");
            assert_eq!(lookups == 0, connections == 1);
        }
    }
}
