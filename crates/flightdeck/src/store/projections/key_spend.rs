//! Adds a batch of events to what each caller's budgets count.

use std::borrow::Cow;
use std::collections::HashMap;

use arrestor_rules::audit::{CallData, Event, Outcome};
use arrestor_rules::call::Plane;
use chrono::NaiveDate;
use sqlx::PgConnection;

use super::totals::day_of;
use crate::error::Result;
use crate::store::{bind_columns, indexable};

/// The primary key of a row of the `key_spend` table.
#[derive(PartialEq, Eq, Hash)]
pub struct KeyDay<'a> {
    pub workspace_id: &'a str,
    pub name: Cow<'a, str>,
    pub day: NaiveDate,
}

impl<'a> KeyDay<'a> {
    fn of(event: &'a Event<CallData>) -> Option<Self> {
        Some(Self {
            workspace_id: &event.workspace_id,
            name: indexable(event.key_name.as_deref()?),
            day: day_of(event),
        })
    }
}

#[derive(Clone, Copy, Default)]
pub struct Added {
    pub calls: i64,
    pub cost: i64,
}

/// What one batch of events adds, by caller and day.
#[derive(Default)]
pub struct KeySpend<'a>(pub HashMap<KeyDay<'a>, Added>);

impl<'a> KeySpend<'a> {
    pub fn add(&mut self, event: &'a Event<CallData>) {
        let data = &event.data;
        let was_sent = data
            .outcome
            .is_some_and(|outcome| outcome != Outcome::NotSent);
        if !was_sent || data.plane == Some(Plane::Local) {
            return;
        }
        let Some(key_day) = KeyDay::of(event) else {
            return;
        };
        let cost = data.usage.and_then(|usage| usage.cost_usd);
        let added = self.0.entry(key_day).or_default();
        added.calls += 1;
        added.cost += cost.unwrap_or_default().0 as i64;
    }

    /// Takes back the call of a result that has been added, because it was counted before.
    pub fn take_back_call(&mut self, result: &'a Event<CallData>) {
        if let Some(key_day) = KeyDay::of(result) {
            self.0.entry(key_day).or_default().calls -= 1;
        }
    }

    pub async fn write(&self, sql: &mut PgConnection) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let (key_days, added): (Vec<_>, Vec<&Added>) = self.0.iter().unzip();
        let upsert = sqlx::query(
            "INSERT INTO key_spend AS known
             SELECT * FROM unnest($1::text[], $2::text[], $3::date[], $4::bigint[], $5::bigint[])
             ON CONFLICT (workspace_id, name, day) DO UPDATE
             SET calls = known.calls + excluded.calls, cost = known.cost + excluded.cost",
        );
        let upsert = bind_columns!(upsert, key_days, workspace_id, name, day);
        bind_columns!(upsert, added, calls, cost)
            .execute(sql)
            .await?;
        Ok(())
    }
}
