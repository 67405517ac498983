//! What a batch of events says about local calls, beside their rows.
//!
//! A local call's intent, its result and the MCP call that carries it out may come from three gateways,
//! in any order. So nothing here depends on that order.

use std::borrow::Cow;
use std::collections::HashMap;

use arrestor_rules::audit::{CallData, Event};
use arrestor_rules::call::Plane;
use sqlx::PgConnection;
use uuid::Uuid;

use super::activity;
use crate::error::Result;
use crate::store::indexable;

/// The `boot` under which a gateway run's local calls are stored.
///
/// They do not end with that run, since their results may reach another gateway. And a replica of the
/// first release, which closes the calls of a run that has ended, could not read them.
pub fn local_boot(boot: Uuid) -> Uuid {
    Uuid::from_u128(!boot.as_u128())
}

#[derive(Default)]
pub struct LocalCalls<'a> {
    /// What the batch adds to the count of each workspace's sessions.
    counts: HashMap<(&'a str, Cow<'a, str>), i64>,
    carried_out: Vec<Uuid>,
}

impl<'a> LocalCalls<'a> {
    pub fn add(&mut self, event: &'a Event<CallData>) {
        let (calls, _refused) = activity::count(event);
        let change = match (event.data.plane, event.data.local_call_id) {
            _ if calls == 0 => return,
            (Some(Plane::Local), _) => calls,
            (_, Some(local_call_id)) => {
                self.carried_out.push(local_call_id);
                -1
            }
            _ => return,
        };
        if let Some(session_id) = event.session_id.as_deref() {
            let session = (&*event.workspace_id, indexable(session_id));
            *self.counts.entry(session).or_default() += change;
        }
    }

    pub async fn write(&self, sql: &mut PgConnection) -> Result<()> {
        if self.counts.is_empty() && self.carried_out.is_empty() {
            return Ok(());
        }
        let (sessions, counts): (Vec<_>, Vec<&i64>) = self.counts.iter().unzip();
        let (workspace_ids, session_ids): (Vec<_>, Vec<_>) = sessions.into_iter().cloned().unzip();
        let upsert = sqlx::query(
            "WITH carried_out AS (
                 INSERT INTO carried_out_calls SELECT unnest($4::uuid[]) ON CONFLICT DO NOTHING
             )
             INSERT INTO local_call_counts AS known
             SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[])
             ON CONFLICT (session_id, workspace_id) DO UPDATE SET count = known.count + excluded.count",
        );
        upsert
            .bind(workspace_ids)
            .bind(session_ids)
            .bind(counts)
            .bind(&self.carried_out)
            .execute(sql)
            .await?;
        Ok(())
    }
}
