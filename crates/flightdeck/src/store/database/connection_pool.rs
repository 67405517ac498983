//! A pool of connections for one kind of work. Every statement runs on a writable server, and
//! within a time limit.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use sqlx::pool::PoolConnection;
use sqlx::postgres::{
    PgConnectOptions, PgPoolOptions, PgQueryResult, PgRow, PgStatement, PgTypeInfo,
};
use sqlx::{AssertSqlSafe, Connection, Either, Execute, Executor, PgPool, Postgres, SqlStr};
use tokio::sync::watch;
use tokio::time::timeout;

/// How long a statement waits for a connection.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);
/// The longer wait for the embedded database, whose one connection takes long to open on a busy
/// machine.
const EMBEDDED_TIMEOUT: Duration = Duration::from_secs(30);
/// A server that says nothing for this long beyond a statement's limit has vanished, as in a
/// failover.
const SILENCE_LIMIT: Duration = Duration::from_secs(3);
/// How long one statement outside a transaction may take in the pool that writes.
const WRITE_LIMIT: Duration = Duration::from_secs(30);
/// Connections are replaced at this age, so that they follow a host name that now leads to another
/// server.
const MAX_CONNECTION_AGE: Duration = Duration::from_mins(10);

/// What a statement yields: its rows, and how many it has changed.
type Output = Either<PgQueryResult, PgRow>;

/// The connections that one kind of work may use, and the time limit for its statements.
#[derive(Debug)]
pub struct ConnectionPool {
    pool: PgPool,
    /// Whether Flightdeck has only this one connection, as with the embedded database.
    is_single: bool,
    /// The time after which Postgres cancels a statement. Only a pool for reading has one.
    read_limit: Option<Duration>,
    /// Signalled whenever a connection has passed its test.
    replies: Arc<watch::Sender<()>>,
}

impl ConnectionPool {
    /// Makes the pool for writing. `is_single` says that Flightdeck has only this one connection.
    pub(super) fn for_writing(
        options: &PgConnectOptions,
        connections: u32,
        is_single: bool,
        replies: Arc<watch::Sender<()>>,
    ) -> Self {
        let max_wait = if is_single {
            EMBEDDED_TIMEOUT
        } else {
            ACQUIRE_TIMEOUT
        };
        let max_age = if is_single {
            None
        } else {
            Some(MAX_CONNECTION_AGE)
        };
        let pool = pool_options(connections, max_wait).max_lifetime(max_age);
        Self {
            pool: pool.connect_lazy_with(options.clone()),
            is_single,
            read_limit: None,
            replies,
        }
    }

    /// Makes a pool for reading. If it gets no connections of its own, it shares those of `self`.
    pub(super) fn for_reading(&self, connections: u32, read_limit: Duration) -> Self {
        let pool = if connections > 0 {
            let options = PgConnectOptions::clone(&self.pool.connect_options());
            pool_options(connections, read_limit)
                .max_lifetime(MAX_CONNECTION_AGE)
                .connect_lazy_with(options)
        } else {
            self.pool.clone()
        };
        Self {
            pool,
            is_single: self.is_single,
            read_limit: Some(read_limit),
            replies: self.replies.clone(),
        }
    }

    pub(super) async fn close(&self) {
        self.pool.close().await;
    }

    /// Returns a connection that has just shown that it works, and that its server takes writes.
    pub async fn connection(&self) -> sqlx::Result<PoolConnection<Postgres>> {
        let tested = self.test_next_connection().await?;
        if tested.is_ok() {
            return tested;
        }
        // After a restart or a failover, the idle connections are broken too, so drop them all.
        while let Some(idle) = self.pool.try_acquire() {
            drop(idle.detach());
        }
        self.test_next_connection().await?
    }

    /// Takes a connection and tests it. The outer error says that there is no connection, and the
    /// inner one why the connection was dropped.
    async fn test_next_connection(&self) -> sqlx::Result<sqlx::Result<PoolConnection<Postgres>>> {
        let mut connection = self.pool.acquire().await.map_err(|error| match error {
            sqlx::Error::PoolTimedOut => {
                io_error("no connection came free in time; it is busy, or cannot be reached")
            }
            other => other,
        })?;

        let max_wait = if self.is_single {
            EMBEDDED_TIMEOUT
        } else {
            SILENCE_LIMIT
        };
        let test = sqlx::query_scalar("SELECT current_setting('transaction_read_only') = 'on'");
        let error = match timeout(max_wait, test.fetch_one(&mut *connection)).await {
            Ok(Ok(false)) => {
                self.replies.send_replace(());
                return Ok(Ok(connection));
            }
            Ok(Ok(true)) => io_error(
                "the server is read-only, as a standby is; Flightdeck needs the one that writes",
            ),
            Ok(Err(error)) => error,
            Err(_) => no_reply_error(),
        };
        drop(connection.detach());
        Ok(Err(error))
    }

    /// Runs one statement on a tested connection, within this pool's time limit.
    async fn run<'q>(&self, query: impl Execute<'q, Postgres> + 'q) -> sqlx::Result<Vec<Output>> {
        let mut connection = self.connection().await?;
        let begin = match self.read_limit {
            // Postgres overrates the cost of a page of a list, and compiling takes longer than the page.
            Some(limit) => Some(format!(
                "BEGIN READ ONLY; SET LOCAL jit = off; SET LOCAL statement_timeout = {}",
                limit.as_millis()
            )),
            // A statement that is not kept prepared is parsed and run in two steps. Outside a
            // transaction, a pooler could send the second to another server, which would run some
            // other client's statement.
            None if !query.persistent() => Some("BEGIN".into()),
            None => None,
        };

        let run = async {
            let Some(begin) = begin else {
                return connection.fetch_many(query).try_collect().await;
            };
            let mut transaction = connection.begin_with(AssertSqlSafe(begin)).await?;
            let outputs = transaction.fetch_many(query).try_collect().await?;
            transaction.commit().await?;
            Ok(outputs)
        };
        let limit = self.read_limit.unwrap_or(WRITE_LIMIT) + SILENCE_LIMIT;
        timeout(limit, run).await.map_err(|_| no_reply_error())?
    }
}

/// Returns the options that all pools have in common. `max_wait` is how long a statement waits for
/// a connection, and a connection for an abandoned statement.
fn pool_options(connections: u32, max_wait: Duration) -> PgPoolOptions {
    PgPoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(max_wait)
        .acquire_slow_threshold(max_wait)
        // `ConnectionPool::connection` has a stricter test.
        .test_before_acquire(false)
        // The pool itself would wait for ever on a server that has vanished.
        .after_release(move |connection, _| {
            Box::pin(async move {
                timeout(max_wait + SILENCE_LIMIT, connection.ping())
                    .await
                    .map_err(|_| no_reply_error())??;
                Ok(true)
            })
        })
}

fn io_error(why: &str) -> sqlx::Error {
    io::Error::other(why).into()
}

fn no_reply_error() -> sqlx::Error {
    io_error("it has not answered in time")
}

/// Lets a query run on a `ConnectionPool` as it would on sqlx's own pool.
impl<'c> Executor<'c> for &'c ConnectionPool {
    type Database = Postgres;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Output>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        self.run(query)
            .map_ok(|outputs| stream::iter(outputs).map(Ok))
            .try_flatten_stream()
            .boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<PgRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        self.run(query)
            .map_ok(|outputs| outputs.into_iter().find_map(Either::right))
            .boxed()
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [PgTypeInfo],
    ) -> BoxFuture<'e, sqlx::Result<PgStatement>>
    where
        'c: 'e,
    {
        self.pool.prepare_with(sql, parameters)
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<sqlx::Describe<Postgres>>>
    where
        'c: 'e,
    {
        self.pool.describe(sql)
    }
}
