//! What each page shows.

use std::time::Duration;

use arrestor_rules::audit::kind;
use arrestor_rules::json::legible;
use arrestor_rules::roles::Need;
use arrestor_rules::settings::WorkspaceSettings;
use arrestor_rules::text::excerpt;
use askama::Template;
use axum::response::Html;
use chrono::{TimeDelta, Utc};
use serde_json::{Value, json};
use uuid::Uuid;

use super::item::{Item, dollars, query};
use super::visit::{Problem, Visit, render};
use crate::error::Error;
use crate::store::calls::Filter;
use crate::store::listing::{Direction, Paging};

const PRECEDING_CALLS_WAIT: Duration = Duration::from_secs(1);
/// More than an excerpt has room for.
const EXCERPT_WORDS: usize = 200;

type Page = Result<Html<String>, Problem>;

macro_rules! page {
    ($template:literal, $visit:expr, $data:tt) => {{
        #[derive(Template)]
        #[template(path = $template)]
        struct Page<'a> {
            visit: &'a Visit,
            data: Item,
        }
        Ok(render(&Page {
            data: Item(json!($data)),
            visit: &$visit,
        }))
    }};
}

/// Bars in a box of 100 by 40.
fn chart(title: &str, figure: String, period: &str, points: &[(String, f64)]) -> Value {
    let (highest, step) = (
        points
            .iter()
            .map(|point| point.1)
            .fold(f64::MIN_POSITIVE, f64::max),
        100.0 / points.len() as f64,
    );
    let bar = |((label, value), place): (&(String, f64), u32)| {
        let height = (value / highest * 40.0).max(0.6);
        json!({ "x": f64::from(place) * step, "width": step * 0.7, "y": 40.0 - height, "height": height, "label": format!("{label}: {value}"), "isEmpty": *value == 0.0 })
    };
    json!({ "title": title, "figure": figure, "period": period, "bars": Vec::from_iter(points.iter().zip(0..).map(bar)) })
}

pub async fn overview(visit: Visit) -> Page {
    let minutes = Item(visit.get_with("activity?", &[]).await?).list("items");
    let series = |name| {
        Vec::from_iter(
            minutes
                .iter()
                .map(|it| (it.time("minute"), it.get(name).as_f64().unwrap_or_default())),
        )
    };
    let total = |points: &[(String, f64)]| points.iter().fold(0.0, |sum, point| sum + point.1);
    let hourly = |title, name| {
        chart(
            title,
            total(&series(name)).to_string(),
            "in the last hour, by the minute",
            &series(name),
        )
    };

    let days = Vec::from_iter(
        (0..14)
            .rev()
            .map(|ago| (Utc::now() - TimeDelta::days(ago)).date_naive().to_string()),
    );
    let usage = Item(
        visit
            .get_with(
                &format!("usage?group_by=day&limit=1000&from={}", days[0]),
                &[],
            )
            .await?,
    )
    .list("items");
    let spent = |day: &str| {
        usage
            .iter()
            .filter(|it| it.is("day", day))
            .filter_map(|it| it.get("costUsd").as_f64())
            .fold(0.0, |sum, cost| sum + cost)
    };
    let spend = Vec::from_iter(days.iter().map(|day| (day.clone(), spent(day))));
    let unpriced = if usage.iter().any(|it| it.has("unpricedCalls")) {
        ", plus unpriced calls"
    } else {
        ""
    };
    let chosen = Some(visit.param("workspace_id")).filter(|id| !id.is_empty());
    let pending = if chosen.is_some() {
        visit.app.store.count_pending_approvals(chosen).await?
    } else {
        visit.pending
    };
    let charts = [
        hourly("Calls", "calls"),
        hourly("Refusals", "refused"),
        hourly("Untracked calls", "untracked"),
        chart(
            "Spend",
            dollars(total(&spend)),
            &format!("in 14 days{unpriced}"),
            &spend,
        ),
        chart(
            "Pending approvals",
            pending.to_string(),
            "now, with the last hour",
            &series("pendingApprovals"),
        ),
    ];
    let since = query([("since", &*(Utc::now() - TimeDelta::hours(1)).to_rfc3339())]);
    let sessions = visit
        .get_with(&format!("sessions?sort=errors&limit=5&{since}"), &[])
        .await?;
    let fleet = visit.get("fleet?limit=1000").await?;
    page!("overview.html", visit, { "charts": charts, "sessions": sessions, "fleet": fleet })
}

pub async fn sessions(visit: Visit) -> Page {
    let sessions = visit
        .get_with(
            "sessions?limit=50",
            &["active", "plane", "since", "sort", "cursor"],
        )
        .await?;
    page!("sessions.html", visit, { "sessions": sessions })
}

/// The list with only this session. The script reads it when a row has left the list's page.
pub async fn session_row(visit: Visit) -> Page {
    let session = visit.get_with("sessions/-?", &["session_id"]).await?;
    page!("sessions.html", visit, { "sessions": { "items": [session] } })
}

/// A session's calls on all planes, newest first. Only for a session that the API has just shown to this visitor.
async fn timeline(visit: &Visit, of: &Item, before: &str, paging: Paging) -> Result<Value, Error> {
    let (workspace_id, session_id) = (Some(of.raw("workspaceId")), Some(of.raw("sessionId")));
    let filter = Filter {
        workspace_id,
        session_id,
        before: before.parse().ok(),
        ..Filter::default()
    };
    Ok(json!(
        visit
            .app
            .store
            .calls(filter, Direction::Descending, &paging)
            .await?
    ))
}

pub async fn session(visit: Visit) -> Page {
    let session = Item(visit.get_with("sessions/-?", &["session_id"]).await?);
    let cursor = Some(visit.param("cursor").to_owned()).filter(|cursor| !cursor.is_empty());
    let calls = timeline(&visit, &session, "", Paging { limit: 100, cursor }).await?;
    page!("session.html", visit, { "sessions": [session.0], "calls": calls })
}

/// Adds all that the call would send, as a card shows it.
async fn add_what_is_sent(visit: &Visit, approval: &mut Value) -> Result<(), Error> {
    let item = Item(approval.clone());
    // Read again as it was sent, since a `Value` would round a long number.
    let stored = visit.app.store.approval(None, &item.raw("id")).await?;
    let lay_out = move || (legible(stored.arguments.0.get()), stored.legible_extras());
    let (arguments, extras) = tokio::task::spawn_blocking(lay_out)
        .await
        .unwrap_or_default();
    let words = Vec::from_iter(arguments.split_whitespace().take(EXCERPT_WORDS));
    approval["excerpt"] = excerpt(&words.join(" ")).into();
    approval["shown"] = arguments.into();
    approval["shownExtras"] = extras.into();
    Ok(())
}

/// Adds the calls that came before each approval. Reviewers can decide without them, so they wait only briefly.
async fn add_preceding_calls(visit: &Visit, approvals: &mut [Value]) {
    let search = async {
        for approval in approvals {
            let item = Item(approval.clone());
            let paging = Paging {
                limit: 5,
                cursor: None,
            };
            let calls = timeline(visit, &item, &item.raw("requestedAt"), paging).await;
            approval["preceding"] = calls.unwrap_or_default();
        }
    };
    tokio::time::timeout(PRECEDING_CALLS_WAIT, search)
        .await
        .ok();
}

pub async fn approvals(visit: Visit) -> Page {
    let mut queue = visit
        .get_with("approvals?status=pending&limit=20", &["cursor"])
        .await?;
    if let Some(approvals) = queue["items"].as_array_mut() {
        for approval in approvals.iter_mut() {
            add_what_is_sent(&visit, approval).await?;
        }
        add_preceding_calls(&visit, approvals).await;
    }
    page!("approvals.html", visit, { "queue": queue })
}

/// The queue with only this approval, decided or not. The script reads it when a card has left the queue's page.
pub async fn approval_card(visit: Visit) -> Page {
    let Ok(id) = visit.param("id").parse::<Uuid>() else {
        return Err(Error::NotFound("there is no such approval".into()).into());
    };
    let mut approval = visit.get_with(&format!("approvals/{id}?"), &[]).await?;
    add_what_is_sent(&visit, &mut approval).await?;
    add_preceding_calls(&visit, std::slice::from_mut(&mut approval)).await;
    page!("approvals.html", visit, { "queue": { "items": [approval] } })
}

pub async fn history(visit: Visit) -> Page {
    let approvals = visit
        .get_with("approvals?limit=50", &["status", "cursor"])
        .await?;
    page!("history.html", visit, { "approvals": approvals })
}

pub async fn calls(visit: Visit) -> Page {
    let (title, route, target, operation) = match visit.param("plane") {
        "llm" => ("Model Calls", "llm/calls", "Provider", "Model"),
        "a2a" => ("A2A Hops", "a2a/hops", "Agent", "Skill"),
        _ => ("MCP Tool Calls", "mcp/tool-calls", "Server", "Tool"),
    };
    let calls = visit
        .get_with(
            &format!("{route}?limit=50"),
            &["server_id", "tool_name", "session_id", "cursor"],
        )
        .await?;
    page!("calls.html", visit, { "title": title, "target": target, "operation": operation, "calls": calls })
}

pub async fn audit(visit: Visit) -> Page {
    let events = visit
        .get_with("audit/events?limit=50", &["type", "session_id", "cursor"])
        .await?;
    let (signed, fault) = match visit.get_with("audit/checkpoint?", &[]).await {
        Ok(signed) => (Item(signed).list("items"), None),
        Err(fault) => (Vec::new(), Some(fault.message)),
    };
    let chains = Vec::from_iter(
        signed
            .iter()
            .filter_map(|it| serde_json::from_str::<Value>(&it.raw("checkpoint")).ok()),
    );
    let types = Vec::from_iter(kind::ALL.iter().map(|name| json!({ "name": name })));
    page!("audit.html", visit, { "events": events, "chains": chains, "fault": fault, "types": types })
}

fn chosen_workspace(visit: &Visit) -> Result<String, Error> {
    let id = visit.workspace();
    arrestor_rules::fleet::check_id(&id)
        .map(|()| format!("workspaces/{id}"))
        .map_err(|_| {
            Error::NotFound(
                "there is no such workspace; `arrestor apply -f fleet.yaml` creates one".into(),
            )
        })
}

pub async fn settings(visit: Visit) -> Page {
    let workspace = visit.get(&chosen_workspace(&visit)?).await?;
    let keys = Vec::from_iter(WorkspaceSettings::keys());
    let group = |key: &str| {
        key.rsplit_once('.')
            .map_or("", |(group, _)| group)
            .to_owned()
    };
    let field = |key: &&str| {
        let (value, is_lines) = (&workspace["settings"][key], key.ends_with(".patterns"));
        let lines = value
            .as_array()
            .filter(|_| is_lines)
            .map(|all| Vec::from_iter(all.iter().filter_map(Value::as_str)).join("\n"));
        json!({ "key": key, "value": lines.map_or(value.clone(), Value::from), "isLines": is_lines })
    };
    let groups = keys.chunk_by(|a, b| group(a) == group(b)).map(
        |keys| json!({ "name": group(keys[0]), "fields": Vec::from_iter(keys.iter().map(field)) }),
    );
    page!("settings.html", visit, { "groups": Vec::from_iter(groups), "workspace": workspace })
}

pub async fn connections(visit: Visit) -> Page {
    let (workspace, mut lists) = (chosen_workspace(&visit)?, json!({}));
    for name in ["keys", "mcp-servers", "providers", "agents", "webhooks"] {
        lists[name] = visit.get(&format!("{workspace}/{name}?limit=1000")).await?["items"].take();
    }
    page!("connections.html", visit, lists)
}

pub async fn users(visit: Visit) -> Page {
    let (users, tokens) = (
        visit.get("users?limit=1000").await?,
        visit.get("tokens?limit=1000").await?,
    );
    page!("users.html", visit, { "users": users, "tokens": tokens })
}
