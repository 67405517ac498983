//! The connections for one kind of work. Every statement runs on a writable server, and within a time limit.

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
/// The embedded database has one connection, which takes long to open on a busy machine.
const EMBEDDED_TIMEOUT: Duration = Duration::from_secs(30);
/// A server that says nothing for this long beyond a statement's limit has vanished, as in a failover.
const SILENCE: Duration = Duration::from_secs(3);
/// How long one statement outside a transaction may take in the lane that writes.
const WRITE_LIMIT: Duration = Duration::from_secs(30);
/// So that connections follow a name that leads to another server now.
const MAX_CONNECTION_AGE: Duration = Duration::from_mins(10);

/// What a statement yields: its rows, and how many it has changed.
type Output = Either<PgQueryResult, PgRow>;

#[derive(Debug)]
pub struct Lane {
    pool: PgPool,
    is_single: bool,
    /// For a lane that reads: Postgres cancels a statement that takes longer.
    read_limit: Option<Duration>,
    answers: Arc<watch::Sender<()>>,
}

impl Lane {
    /// `is_single` says that Flightdeck has only this one connection, as with the embedded database.
    pub(super) fn for_writing(
        options: &PgConnectOptions,
        connections: u32,
        is_single: bool,
        answers: Arc<watch::Sender<()>>,
    ) -> Self {
        let patience = if is_single {
            EMBEDDED_TIMEOUT
        } else {
            ACQUIRE_TIMEOUT
        };
        let pool =
            pool(connections, patience).max_lifetime((!is_single).then_some(MAX_CONNECTION_AGE));
        Self {
            pool: pool.connect_lazy_with(options.clone()),
            is_single,
            read_limit: None,
            answers,
        }
    }

    /// A lane for reading. Without connections of its own, it uses those of this one.
    pub(super) fn beside(&self, connections: u32, read_limit: Duration) -> Self {
        let mut lane = Self {
            pool: self.pool.clone(),
            is_single: self.is_single,
            read_limit: Some(read_limit),
            answers: self.answers.clone(),
        };
        if connections > 0 {
            let options = PgConnectOptions::clone(&self.pool.connect_options());
            lane.pool = pool(connections, read_limit)
                .max_lifetime(MAX_CONNECTION_AGE)
                .connect_lazy_with(options);
        }
        lane
    }

    pub(super) async fn close(&self) {
        self.pool.close().await;
    }

    /// A connection that has just shown that it works, and that its server takes writes.
    pub async fn connection(&self) -> sqlx::Result<PoolConnection<Postgres>> {
        let tested = self.test_next_connection().await?;
        if tested.is_ok() {
            return tested;
        }
        // After a restart or a failover, the idle connections are no better.
        while let Some(idle) = self.pool.try_acquire() {
            drop(idle.detach());
        }
        self.test_next_connection().await?
    }

    /// The outer error says that there is no connection, and the inner one why it was dropped.
    async fn test_next_connection(&self) -> sqlx::Result<sqlx::Result<PoolConnection<Postgres>>> {
        let mut connection = self.pool.acquire().await.map_err(|error| match error {
            sqlx::Error::PoolTimedOut => {
                failure("no connection came free in time; it is busy, or cannot be reached")
            }
            other => other,
        })?;
        let patience = if self.is_single {
            EMBEDDED_TIMEOUT
        } else {
            SILENCE
        };
        let test = sqlx::query_scalar("SELECT current_setting('transaction_read_only') = 'on'");
        let fault = match timeout(patience, test.fetch_one(&mut *connection)).await {
            Ok(Ok(false)) => {
                self.answers.send_replace(());
                return Ok(Ok(connection));
            }
            Ok(Ok(true)) => failure(
                "the server is read-only, as a standby is; Flightdeck needs the one that writes",
            ),
            Ok(Err(error)) => error,
            Err(_) => silent(),
        };
        drop(connection.detach());
        Ok(Err(fault))
    }

    async fn run<'q>(&self, query: impl Execute<'q, Postgres> + 'q) -> sqlx::Result<Vec<Output>> {
        let mut connection = self.connection().await?;
        let begin = match self.read_limit {
            Some(limit) => Some(format!(
                "BEGIN READ ONLY; SET LOCAL statement_timeout = {}",
                limit.as_millis()
            )),
            // Such a statement is parsed and run in two steps. Outside a transaction, a pooler could send
            // the second to another server, which would run some other client's statement.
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
        let limit = self.read_limit.unwrap_or(WRITE_LIMIT) + SILENCE;
        timeout(limit, run).await.map_err(|_| silent())?
    }
}

/// `patience` is how long a statement waits for a connection, and a connection for an abandoned statement.
fn pool(connections: u32, patience: Duration) -> PgPoolOptions {
    PgPoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(patience)
        .acquire_slow_threshold(patience)
        // `Lane::connection` has a stricter test.
        .test_before_acquire(false)
        // The pool itself would wait for ever on a server that has vanished.
        .after_release(move |connection, _| {
            Box::pin(async move {
                timeout(patience + SILENCE, connection.ping())
                    .await
                    .map_err(|_| silent())??;
                Ok(true)
            })
        })
}

fn failure(why: &str) -> sqlx::Error {
    io::Error::other(why).into()
}

fn silent() -> sqlx::Error {
    failure("it has not answered in time")
}

/// Lets a query run on a lane as it would on a pool.
impl<'c> Executor<'c> for &'c Lane {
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
