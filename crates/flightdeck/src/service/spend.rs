//! What model calls have cost, and how that stands against the budgets.

use std::borrow::Cow;

use arrestor_rules::Time;
use chrono::NaiveTime;

use super::Service;
use crate::error::Result;
use crate::parameters::check_period;
use crate::store::budgets::BudgetUse;
use crate::store::listing::{List, Paging};
use crate::store::usage::{Filter, Sum};

const CSV_HEADINGS: [&str; 14] = [
    "workspaceId",
    "day",
    "sessionId",
    "keyName",
    "providerId",
    "model",
    "calls",
    "unpricedCalls",
    "estimatedCalls",
    "inputTokens",
    "outputTokens",
    "cacheReadTokens",
    "cacheWriteTokens",
    "costUsd",
];

impl Service {
    pub async fn usage(&self, mut filter: Filter, paging: &Paging) -> Result<List<Sum>> {
        filter.workspace_id = self.scope_of_history(filter.workspace_id).await?;
        // Only the days count.
        let day_of = |time: Time| time.with_time(NaiveTime::MIN).earliest();
        check_period(filter.from.and_then(day_of), filter.to.and_then(day_of))?;
        self.store().usage(filter, paging).await
    }

    /// Returns all the sums that match, as CSV.
    pub async fn usage_as_csv(&self, filter: Filter) -> Result<Vec<u8>> {
        let sums = self.usage(filter, &Paging::ALL).await?.items;
        Ok(as_csv(&sums).expect("memory can always be written"))
    }

    /// Lists the caps of a workspace's callers, with what counts against each.
    pub async fn caller_budgets(&self, workspace_id: &str) -> Result<Vec<BudgetUse>> {
        self.actor.enter(workspace_id)?;
        self.catch_up(Some(workspace_id)).await?;
        self.store().caller_budget_uses(workspace_id).await
    }

    /// Lists the caps of one workspace, or of all, with what counts against each.
    pub async fn budgets(&self, workspace_id: Option<String>) -> Result<Vec<BudgetUse>> {
        let workspace_id = self.scope_of_history(workspace_id).await?;
        self.store().budget_uses(workspace_id.as_deref()).await
    }
}

fn as_csv(sums: &[Sum]) -> anyhow::Result<Vec<u8>> {
    // Text is always quoted, since some spreadsheets also split at a semicolon.
    let mut writer = csv::WriterBuilder::new()
        .quote_style(csv::QuoteStyle::NonNumeric)
        .from_writer(Vec::new());
    writer.write_record(CSV_HEADINGS)?;
    for sum in sums {
        writer.serialize((
            &sum.workspace_id,
            sum.day,
            sum.session_id.as_deref().map(as_text_cell),
            sum.key_name.as_deref().map(as_text_cell),
            &sum.provider_id,
            sum.model.as_deref().map(as_text_cell),
            sum.calls,
            sum.unpriced_calls,
            sum.estimated_calls,
            sum.input_tokens,
            sum.output_tokens,
            sum.cache_read_tokens,
            sum.cache_write_tokens,
            sum.cost_usd.map(|dollars| dollars.to_string()),
        ))?;
    }
    Ok(writer.into_inner()?)
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula, or turn into a
/// number.
fn as_text_cell(text: &str) -> Cow<'_, str> {
    let formula_signs = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let is_number = text.trim().parse::<f64>().is_ok();
    if is_number || text.trim_start().starts_with(formula_signs) {
        return format!("'{text}").into();
    }
    text.into()
}
