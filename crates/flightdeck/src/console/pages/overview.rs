//! The first page: what is going wrong now, and how the last hour went.

use chrono::{TimeDelta, Utc};

use super::prelude::*;
use crate::console::charts::{Chart, bars};
use crate::console::page_request::url;
use crate::console::states::Badge;
use crate::console::text::dollars;
use crate::error::Result;
use crate::service::problems::{Kind, Problem};
use crate::store::gateways::Gateway;
use crate::store::projections::activity::Minute;
use crate::store::sessions::{self, Session, Sort};
use crate::store::usage::{self, Group};

const SPEND_DAYS: i64 = 14;
const SESSIONS_SHOWN: usize = 5;

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview<'a> {
    request: &'a PageRequest,
    problems: Vec<Problem>,
    charts: [Chart; 5],
    sessions: List<Session>,
    gateways: Vec<Gateway>,
}

pub async fn page(request: PageRequest) -> Page {
    let service = &request.service;
    let minutes = service.activity(request.chosen_id()).await?;
    let pending_count = match request.chosen_id() {
        Some(id) => request.pending_in(&id),
        None => request.pending(),
    };
    let pending = Chart {
        figure: pending_count.to_string(),
        period: "now, with the last hour",
        ..last_hour("Pending approvals", &minutes, |it| it.pending_approvals)
    };
    let charts = [
        last_hour("Calls", &minutes, |it| it.calls),
        last_hour("Refusals", &minutes, |it| it.refused),
        last_hour("Untracked calls", &minutes, |it| it.untracked),
        spend_chart(&request).await?,
        pending,
    ];

    let most_errors = sessions::Filter {
        workspace_id: request.chosen_id(),
        since: Some(Utc::now() - TimeDelta::hours(1)),
        sort: Some(Sort::Errors),
        ..sessions::Filter::default()
    };
    let sessions = service
        .sessions(most_errors, &Paging::first(SESSIONS_SHOWN))
        .await?;
    Ok(render(&Overview {
        request: &request,
        problems: service.problems(request.chosen_id()).await?,
        charts,
        sessions: sessions.items.into(),
        gateways: service
            .gateways(request.chosen_id(), &Paging::ALL)
            .await?
            .items,
    }))
}

fn last_hour(title: &'static str, minutes: &[Minute], count: fn(&Minute) -> i64) -> Chart {
    let point = |minute: &Minute| {
        let label = format!("{}: {}", minute.minute.format("%R UTC"), count(minute));
        (label, count(minute) as f64)
    };
    Chart {
        title,
        figure: minutes.iter().map(count).sum::<i64>().to_string(),
        period: "in the last hour, by the minute",
        bars: bars(minutes.iter().map(point).collect()),
    }
}

async fn spend_chart(request: &PageRequest) -> Result<Chart> {
    let start = Utc::now() - TimeDelta::days(SPEND_DAYS - 1);
    let by_day = usage::Filter {
        workspace_id: request.chosen_id(),
        from: Some(start),
        group_by: Some(vec![Group::Day]),
        ..usage::Filter::default()
    };
    let sums = request.service.usage(by_day, &Paging::ALL).await?.items;

    let mut points = Vec::new();
    for day in start.date_naive().iter_days().take(SPEND_DAYS as usize) {
        let of_day = sums.iter().filter(|sum| sum.day == Some(day));
        let cost = of_day.filter_map(|sum| sum.cost_usd).sum();
        points.push((format!("{day}: {}", dollars(cost)), cost));
    }
    let period = if sums.iter().any(|sum| sum.unpriced_calls > 0) {
        "in 14 days, plus unpriced calls"
    } else {
        "in 14 days"
    };
    Ok(Chart {
        title: "Spend",
        figure: dollars(points.iter().map(|(_, cost)| cost).sum()),
        period,
        bars: bars(points),
    })
}

impl Problem {
    fn badge(&self) -> Badge {
        match self.kind {
            Kind::LoopingSession => Badge("bad", "looping session"),
            Kind::WaitingApprovals => Badge("warn", "waiting for approval"),
            Kind::TroubledGateway => Badge("bad", "gateway"),
            Kind::LaggingLists => Badge("bad", "lists are behind"),
            Kind::UnconnectedUpstream => Badge("bad", "unconnected upstream"),
            Kind::FailingUpstream => Badge("bad", "failing upstream"),
            Kind::PausedCaller => Badge("warn", "paused caller"),
            Kind::UsedUpBudget => Badge("bad", "budget used up"),
            Kind::FailingWebhook => Badge("bad", "failing webhook"),
            Kind::DisabledWorkspace => Badge("warn", "disabled workspace"),
            Kind::ExpiredKey => Badge("warn", "expired key"),
        }
    }

    /// The page on which it can be looked into.
    fn link(&self) -> String {
        let (path, parameter) = match self.kind {
            Kind::TroubledGateway => return "#gateways".into(),
            Kind::LoopingSession => ("/session", Some("session_id")),
            Kind::WaitingApprovals => ("/approvals", None),
            Kind::PausedCaller | Kind::ExpiredKey => ("/caller", Some("key_name")),
            Kind::UnconnectedUpstream => ("/connections", None),
            Kind::FailingUpstream => ("/calls", Some("server_id")),
            Kind::LaggingLists => ("/audit", None),
            Kind::UsedUpBudget => ("/spend", None),
            Kind::FailingWebhook => ("/webhook/deliveries", Some("id")),
            Kind::DisabledWorkspace => ("/workspaces", None),
        };
        let workspace = self.workspace_id.as_deref().map(|id| ("workspace_id", id));
        let subject = parameter.map(|name| (name, self.subject.as_str()));
        url(path, workspace.into_iter().chain(subject))
    }
}
