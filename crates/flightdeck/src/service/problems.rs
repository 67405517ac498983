//! Gathers what is going wrong now.

use arrestor_rules::Time;
use arrestor_rules::text::excerpt;
use chrono::{TimeDelta, Utc};
use schemars::JsonSchema;
use serde::Serialize;

use super::Service;
use crate::error::Result;
use crate::store::budgets::BudgetUse;
use crate::store::gateways::Gateway;
use crate::store::listing::Paging;
use crate::store::sessions::{self, Session, State};
use crate::store::troubles::Trouble;

const MAX_LOOPING_SESSIONS: usize = 20;
/// How long a session counts as looping. No older one need be looked at.
const LOOP_SHOWN_FOR: TimeDelta = TimeDelta::minutes(5);
/// How long a gateway that fell silent is taken to be missing, rather than gone for good.
const SILENCE_SHOWN_FOR: TimeDelta = TimeDelta::hours(1);

/// The most urgent comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ProblemKind")]
pub enum Kind {
    LoopingSession,
    WaitingApprovals,
    TroubledGateway,
    LaggingLists,
    UnconnectedUpstream,
    FailingUpstream,
    PausedCaller,
    UsedUpBudget,
    FailingWebhook,
    DisabledWorkspace,
    ExpiredKey,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Problem {
    pub kind: Kind,
    /// Null for a gateway.
    pub workspace_id: Option<String>,
    /// The session, upstream, caller, budget, webhook, workspace or gateway that it is about.
    pub subject: String,
    pub description: String,
    pub since: Option<Time>,
}

impl Problem {
    fn of_session(session: Session) -> Self {
        let calls = match (session.call_count, session.local_tool_call_count) {
            (calls, 0) => format!("{calls} calls"),
            (calls, local) => format!("{calls} calls and {local} local calls"),
        };
        let callers = excerpt(&session.key_names.join(", "));
        Self {
            kind: Kind::LoopingSession,
            description: format!("It keeps repeating itself, with {calls} by {callers} so far."),
            workspace_id: Some(session.workspace_id),
            subject: session.session_id,
            since: None,
        }
    }

    fn of_gateway(gateway: Gateway) -> Option<Self> {
        let is_missing = !gateway.live && !gateway.has_left;
        let description = if is_missing && gateway.seen_at > Utc::now() - SILENCE_SHOWN_FOR {
            "It has stopped polling, so it may be serving calls without the latest kills."
        } else if gateway.live && gateway.is_ahead {
            "It knows of kills that the database has lost. Run `arrestor restored`."
        } else {
            return None;
        };
        Some(Self {
            kind: Kind::TroubledGateway,
            workspace_id: None,
            subject: gateway.name,
            description: description.into(),
            since: is_missing.then_some(gateway.seen_at),
        })
    }

    fn of_budget(budget: BudgetUse) -> Self {
        let unit = if budget.meter.is_money() {
            "dollars"
        } else {
            "calls"
        };
        let subject = match budget.key_name.or(budget.session_id) {
            Some(spender) => format!("{} of {spender}", budget.budget),
            None => budget.budget.into(),
        };
        Self {
            kind: Kind::UsedUpBudget,
            workspace_id: Some(budget.workspace_id),
            subject,
            description: format!(
                "{} of {} {unit} are used, and calls that do not fit are refused.",
                budget.used, budget.limit
            ),
            since: None,
        }
    }

    fn of_trouble(kind: Kind, trouble: Trouble) -> Self {
        let cause = excerpt(&trouble.cause.unwrap_or_default());
        let description = match (kind, trouble.count) {
            (Kind::WaitingApprovals, 1) => "1 call waits for a decision.".into(),
            (Kind::WaitingApprovals, count) => format!("{count} calls wait for a decision."),
            (Kind::FailingUpstream, count) => {
                format!(
                    "{count} calls in the last five minutes got no answer from it, which is most of them."
                )
            }
            (Kind::UnconnectedUpstream, _) if cause.is_empty() => {
                "It serves no calls until an admin connects it.".into()
            }
            (Kind::UnconnectedUpstream, _) => format!("Its token cannot be renewed: {cause}"),
            (Kind::LaggingLists, count) => format!(
                "{count} events are stored, but not yet in its lists and totals. Flightdeck's log says why."
            ),
            (Kind::PausedCaller, _) => format!("Its calls are refused. Paused by {cause}"),
            (Kind::FailingWebhook, 1) => format!("1 delivery has not arrived: {cause}"),
            (Kind::FailingWebhook, count) => {
                format!("{count} deliveries have not arrived: {cause}")
            }
            _ => "Its calls are refused.".into(),
        };
        let subject = if trouble.name.is_empty() {
            trouble.workspace_id.clone()
        } else {
            trouble.name
        };
        Self {
            kind,
            workspace_id: Some(trouble.workspace_id),
            subject,
            description,
            since: trouble.since,
        }
    }
}

impl Service {
    /// Lists what is going wrong in one workspace or in all, the most urgent first.
    pub async fn problems(&self, workspace_id: Option<String>) -> Result<Vec<Problem>> {
        let scope = self.scope_of_history(workspace_id).await?;
        let store = self.store();
        let only = scope.as_deref();

        let looping = sessions::Filter {
            workspace_id: scope.clone(),
            state: Some(State::Looping),
            since: Some(Utc::now() - LOOP_SHOWN_FOR),
            ..sessions::Filter::default()
        };
        let paging = Paging::first(MAX_LOOPING_SESSIONS);
        let sessions = store.sessions(looping, &paging).await?.items;
        let mut problems = Vec::from_iter(sessions.into_iter().map(Problem::of_session));

        let gateways = store.gateways(only, &Paging::ALL).await?.items;
        problems.extend(gateways.into_iter().filter_map(Problem::of_gateway));

        let mut budgets = store.budget_uses(only).await?;
        budgets.retain(|budget| budget.used_up && !budget.is_of_idle_session);
        problems.extend(budgets.into_iter().map(Problem::of_budget));

        let troubles = [
            (Kind::WaitingApprovals, store.waiting_approvals(only).await?),
            (Kind::LaggingLists, store.lagging_workspaces(only).await?),
            (Kind::FailingUpstream, store.failing_upstreams(only).await?),
            (
                Kind::UnconnectedUpstream,
                store.unconnected_upstreams(only).await?,
            ),
            (Kind::PausedCaller, store.paused_callers(only).await?),
            (Kind::FailingWebhook, store.failing_webhooks(only).await?),
            (
                Kind::DisabledWorkspace,
                store.disabled_workspaces(only).await?,
            ),
            (Kind::ExpiredKey, store.expired_keys(only).await?),
        ];
        for (kind, found) in troubles {
            problems.extend(found.into_iter().map(|it| Problem::of_trouble(kind, it)));
        }
        problems.sort_by_key(|problem| problem.kind);
        Ok(problems)
    }

    /// The webhooks of a workspace whose deliveries do not arrive.
    pub async fn failing_webhooks(&self, workspace_id: &str) -> Result<Vec<Problem>> {
        self.actor.enter(workspace_id)?;
        let failing = self.store().failing_webhooks(Some(workspace_id)).await?;
        let describe = |trouble| Problem::of_trouble(Kind::FailingWebhook, trouble);
        Ok(failing.into_iter().map(describe).collect())
    }
}
