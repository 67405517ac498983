//! Checks that a connection pooler in front of Postgres, such as PgBouncer, can be worked through.

use anyhow::bail;
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, PgConnection};

/// Postgres's codes for a prepared statement that exists already, and for one that does not exist.
const MIXED_UP_STATEMENTS: [&str; 2] = ["42P05", "26000"];
const ADVICE: &str = "Use session mode, or transaction mode on PgBouncer 1.21 or later with \
    `max_prepared_statements` above 0";

/// Fails if a pooler does not keep prepared statements apart, because it would bind one query's
/// values to another.
///
/// Two clients prepare a statement under the same name, one after the other. Such a pooler lets
/// them share a server, where the names collide, or moves one to a server that does not know its
/// statement.
pub async fn check(first: PgConnection, options: &PgConnectOptions) -> anyhow::Result<()> {
    try_as_client(first, 1).await?;
    try_as_client(options.connect().await?, 2).await
}

/// Runs a prepared statement that should return `number`, and then opens a transaction.
async fn try_as_client(mut connection: PgConnection, number: i32) -> anyhow::Result<()> {
    let query = sqlx::query_scalar(AssertSqlSafe(format!("SELECT {number}")));
    let is_mixed_up = match query.fetch_one(&mut connection).await {
        Ok::<i32, _>(returned) => returned != number,
        Err(sqlx::Error::Database(refusal)) if is_mix_up_code(refusal.code().as_deref()) => true,
        Err(other) => bail!("{other}"),
    };
    if is_mixed_up {
        bail!("a connection pooler there mixes up prepared statements. {ADVICE}");
    }

    match connection.begin().await {
        Ok(transaction) => transaction.rollback().await?,
        Err(refusal) => {
            bail!("a connection pooler there allows no transaction ({refusal}). {ADVICE}")
        }
    }
    Ok(connection.close().await?)
}

fn is_mix_up_code(code: Option<&str>) -> bool {
    code.is_some_and(|code| MIXED_UP_STATEMENTS.contains(&code))
}

/// Whether PgBouncer says that it cannot reach Postgres. Only the message tells, because it gives
/// all of its errors one code.
pub fn has_no_server(message: &str) -> bool {
    ["server login has been failing", "cannot connect to server"]
        .iter()
        .any(|words| message.contains(words))
}
