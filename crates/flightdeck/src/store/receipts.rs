//! Receipts for actions, by which a client learns what became of one whose answer it has lost.

use sqlx::PgExecutor;
use uuid::Uuid;

use super::Store;
use crate::error::{Error, Result};

tokio::task_local! {
    /// The id that the client has given to the action that this task carries out.
    static ACTION_ID: Uuid;
}

/// Runs an action. The change that it commits carries a receipt with this id.
pub async fn with_action_id<T>(id: Uuid, action: impl Future<Output = T>) -> T {
    ACTION_ID.scope(id, action).await
}

/// Writes the receipt for this task's action, if it has an id. It refuses an id that has one.
pub(super) async fn write_receipt(sql: impl PgExecutor<'_>) -> Result<()> {
    let Ok(id) = ACTION_ID.try_get() else {
        return Ok(());
    };
    let insert =
        sqlx::query("INSERT INTO action_receipts VALUES ($1, true) ON CONFLICT DO NOTHING");
    if insert.bind(id).execute(sql).await?.rows_affected() == 0 {
        return Err(Error::Conflict(format!(
            "action {id} was already carried out or called off"
        )));
    }
    Ok(())
}

impl Store {
    /// Returns whether an action was carried out. If it was not, it never will be.
    pub async fn settle_action(&self, id: Uuid) -> Result<bool> {
        let upsert = sqlx::query_scalar(
            "INSERT INTO action_receipts AS known VALUES ($1, false)
             ON CONFLICT (id) DO UPDATE SET happened = known.happened RETURNING happened",
        );
        Ok(upsert.bind(id).fetch_one(&self.database.urgent).await?)
    }
}
