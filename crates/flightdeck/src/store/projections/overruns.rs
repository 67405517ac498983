//! Announces the first call that each budget refuses, whichever gateway has refused it.

use std::collections::HashSet;

use arrestor_rules::audit::{CallData, Event, kind};
use arrestor_rules::budget::Scope;
use serde_json::json;

use crate::error::Result;
use crate::store::change::{Change, event};

impl Change<'_> {
    /// Records `BUDGET_EXCEEDED` for each of these refusals that is the first of its cap and period.
    pub async fn announce_overruns(&mut self, refusals: &[&Event<'_, CallData<'_>>]) -> Result<()> {
        let mut overruns = Vec::new();
        let mut workspace_ids = Vec::new();
        let mut topics = Vec::new();
        for refusal in refusals {
            let Some(overrun) = &refusal.data.overrun else {
                continue;
            };
            let key_name = refusal.key_name.as_deref().unwrap_or_default();
            let session_id = refusal.session_id.as_deref().unwrap_or_default();
            let topic = overrun.topic(key_name, session_id).0;
            overruns.push((refusal, overrun, topic));
            workspace_ids.push(&*refusal.workspace_id);
            topics.push(topic);
        }
        if overruns.is_empty() {
            return Ok(());
        }

        let insert = sqlx::query_as(
            "INSERT INTO exceeded_budgets SELECT unnest($1::text[]), unnest($2::bytea[])
             ON CONFLICT DO NOTHING RETURNING workspace_id, topic",
        );
        let insert = insert.bind(workspace_ids).bind(topics);
        let inserted: Vec<(String, [u8; 32])> = insert.fetch_all(&mut *self.sql).await?;
        let mut unannounced: HashSet<_> = inserted.into_iter().collect();

        for (refusal, overrun, topic) in overruns {
            if !unannounced.remove(&(refusal.workspace_id.to_string(), topic)) {
                continue;
            }
            let mut data = json!(overrun);
            data["reason"] = json!(refusal.data.reason);
            let mut exceeded = event(kind::BUDGET_EXCEEDED, &refusal.workspace_id, data);
            exceeded.key_name.clone_from(&refusal.key_name);
            exceeded.trace_id = refusal.trace_id;
            if overrun.scope() == Scope::Session {
                exceeded.session_id.clone_from(&refusal.session_id);
            }
            self.record(&exceeded);
        }
        Ok(())
    }
}
