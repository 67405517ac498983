//! Brings the schema up to date, while replicas of the release before go on working.

use std::time::Duration;

use anyhow::anyhow;
use sqlx::migrate::MigrateError;
use sqlx::{Connection, Executor};
use tokio::time::sleep;

use super::ConnectionPool;

/// Postgres's code for a lock that did not come within `lock_timeout`.
const LOCK_NOT_AVAILABLE: &str = "55P03";
const MAX_ATTEMPTS: u32 = 60;

/// Applies the migrations that are missing. While a migration waits for a lock, kills wait behind
/// it, so it soon gives way and tries again.
pub async fn run(pool: &ConnectionPool) -> anyhow::Result<()> {
    for _ in 0..MAX_ATTEMPTS {
        match attempt(pool).await {
            Err(MigrateError::ExecuteMigration(error, version)) if is_lock_timeout(&error) => {
                tracing::warn!(
                    "migration {version} needs a lock that another session holds, and tries again"
                );
                sleep(Duration::from_secs(1)).await;
            }
            outcome => return outcome.map_err(|error| anyhow!(error.to_string())),
        }
    }
    Err(anyhow!(
        "another session keeps a lock that it needs; look in pg_stat_activity"
    ))
}

fn is_lock_timeout(error: &sqlx::Error) -> bool {
    error
        .as_database_error()
        .and_then(|database_error| database_error.code())
        .is_some_and(|code| code == LOCK_NOT_AVAILABLE)
}

/// Tries once to apply the migrations. Each is committed alone, so that the locks which it has
/// taken are not held while the next one runs.
async fn attempt(pool: &ConnectionPool) -> Result<(), MigrateError> {
    let mut migrator = sqlx::migrate!("../../migrations");
    // Migrations only add, so a replica of this release can run beside one of the next.
    migrator.set_locking(false).set_ignore_missing(true);

    let mut connection = pool.connection().await?;
    for migration in migrator.iter() {
        let mut transaction = connection.begin().await?;
        // The lock belongs to the transaction, because a session's lock does not survive PgBouncer.
        transaction
            .execute("SELECT pg_advisory_xact_lock(hashtext('arrestor migrations'))")
            .await?;
        transaction
            .execute("SET LOCAL lock_timeout = '200ms'")
            .await?;
        migrator
            .run_direct(Some(migration.version), &mut *transaction, false)
            .await?;
        transaction.commit().await?;
    }
    Ok(())
}
