//! The console's pages. Each one reads its data and renders its template.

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
use super::page_request::{PageRequest, Problem, render};
use crate::error::Error;
use crate::store::calls::Filter;
use crate::store::listing::{Direction, Paging};

const PRECEDING_CALLS_WAIT: Duration = Duration::from_secs(1);
/// How many words an excerpt is made from, which is more than it has room for.
const EXCERPT_WORDS: usize = 200;

type Page = Result<Html<String>, Problem>;

/// Renders a template, which reads the request as `visit` and the given JSON as `data`.
macro_rules! page {
    ($template:literal, $request:expr, $data:tt) => {{
        #[derive(Template)]
        #[template(path = $template)]
        struct Page<'a> {
            visit: &'a PageRequest,
            data: Item,
        }
        Ok(render(&Page {
            data: Item(json!($data)),
            visit: &$request,
        }))
    }};
}

/// Lays out a bar chart in a box of 100 by 40.
fn chart(title: &str, figure: String, period: &str, points: &[(String, f64)]) -> Value {
    let highest = points
        .iter()
        .map(|(_, value)| *value)
        .fold(f64::MIN_POSITIVE, f64::max);
    let step = 100.0 / points.len() as f64;

    let mut bars = Vec::new();
    for (index, (label, value)) in points.iter().enumerate() {
        let height = (value / highest * 40.0).max(0.6);
        bars.push(json!({
            "x": index as f64 * step,
            "width": step * 0.7,
            "y": 40.0 - height,
            "height": height,
            "label": format!("{label}: {value}"),
            "isEmpty": *value == 0.0,
        }));
    }
    json!({ "title": title, "figure": figure, "period": period, "bars": bars })
}

/// Adds up the values of a chart's points.
fn total(points: &[(String, f64)]) -> f64 {
    points.iter().fold(0.0, |sum, (_, value)| sum + value)
}

/// Returns one point for each minute, with the value of its member `name`.
fn series(minutes: &[Item], name: &str) -> Vec<(String, f64)> {
    let mut points = Vec::new();
    for minute in minutes {
        let value = minute.get(name).as_f64().unwrap_or_default();
        points.push((minute.time("minute"), value));
    }
    points
}

fn last_hour_chart(title: &str, minutes: &[Item], name: &str) -> Value {
    let points = series(minutes, name);
    let figure = total(&points).to_string();
    chart(title, figure, "in the last hour, by the minute", &points)
}

fn spend_chart(days: &[String], usage: &[Item]) -> Value {
    let mut points = Vec::new();
    for day in days {
        let spent = usage
            .iter()
            .filter(|row| row.is("day", day))
            .filter_map(|row| row.get("costUsd").as_f64())
            .fold(0.0, |sum, cost| sum + cost);
        points.push((day.clone(), spent));
    }

    let period = if usage.iter().any(|row| row.has("unpricedCalls")) {
        "in 14 days, plus unpriced calls"
    } else {
        "in 14 days"
    };
    chart("Spend", dollars(total(&points)), period, &points)
}

pub async fn overview(request: PageRequest) -> Page {
    let minutes = Item(request.get_with("activity?", &[]).await?).list("items");

    let days: Vec<_> = (0..14)
        .rev()
        .map(|ago| (Utc::now() - TimeDelta::days(ago)).date_naive().to_string())
        .collect();
    let usage_route = format!("usage?group_by=day&limit=1000&from={}", days[0]);
    let usage = Item(request.get_with(&usage_route, &[]).await?).list("items");

    let chosen = request.param("workspace_id");
    let pending = if chosen.is_empty() {
        request.pending
    } else {
        let store = &request.app.store;
        store.count_pending_approvals(Some(chosen)).await?
    };
    let charts = [
        last_hour_chart("Calls", &minutes, "calls"),
        last_hour_chart("Refusals", &minutes, "refused"),
        last_hour_chart("Untracked calls", &minutes, "untracked"),
        spend_chart(&days, &usage),
        chart(
            "Pending approvals",
            pending.to_string(),
            "now, with the last hour",
            &series(&minutes, "pendingApprovals"),
        ),
    ];

    let hour_ago = (Utc::now() - TimeDelta::hours(1)).to_rfc3339();
    let since = query([("since", hour_ago.as_str())]);
    let sessions = request
        .get_with(&format!("sessions?sort=errors&limit=5&{since}"), &[])
        .await?;
    let fleet = request.get("fleet?limit=1000").await?;
    page!("overview.html", request, { "charts": charts, "sessions": sessions, "fleet": fleet })
}

pub async fn sessions(request: PageRequest) -> Page {
    let sessions = request
        .get_with(
            "sessions?limit=50",
            &["active", "plane", "since", "sort", "cursor"],
        )
        .await?;
    page!("sessions.html", request, { "sessions": sessions })
}

/// Renders the list with only one session. The script reads it when a row has left the list's page.
pub async fn session_row(request: PageRequest) -> Page {
    let session = request.get_with("sessions/-?", &["session_id"]).await?;
    page!("sessions.html", request, { "sessions": { "items": [session] } })
}

/// Returns a session's calls on all planes, newest first. It reads the store directly, so use it
/// only for a session that the API has just shown to this actor.
async fn timeline(
    request: &PageRequest,
    item: &Item,
    before: &str,
    paging: Paging,
) -> Result<Value, Error> {
    let filter = Filter {
        workspace_id: Some(item.raw("workspaceId")),
        session_id: Some(item.raw("sessionId")),
        before: before.parse().ok(),
        ..Filter::default()
    };
    let store = &request.app.store;
    let calls = store.calls(filter, Direction::Descending, &paging).await?;
    Ok(json!(calls))
}

pub async fn session(request: PageRequest) -> Page {
    let session = Item(request.get_with("sessions/-?", &["session_id"]).await?);
    let cursor = match request.param("cursor") {
        "" => None,
        cursor => Some(cursor.to_owned()),
    };
    let calls = timeline(&request, &session, "", Paging { limit: 100, cursor }).await?;
    page!("session.html", request, { "sessions": [session.0], "calls": calls })
}

/// Adds all that the call would send, as a card shows it.
async fn add_what_is_sent(request: &PageRequest, approval: &mut Value) -> Result<(), Error> {
    let item = Item(approval.clone());
    // The call is read again as it was sent, since a `Value` would round a long number.
    let stored = request.app.store.approval(None, &item.raw("id")).await?;
    let lay_out = move || (legible(stored.arguments.0.get()), stored.legible_extras());
    let (arguments, extras) = tokio::task::spawn_blocking(lay_out)
        .await
        .unwrap_or_default();

    let words: Vec<_> = arguments.split_whitespace().take(EXCERPT_WORDS).collect();
    approval["excerpt"] = excerpt(&words.join(" ")).into();
    approval["shown"] = arguments.into();
    approval["shownExtras"] = extras.into();
    Ok(())
}

/// Adds the calls that came before each approval. Reviewers can decide without them, so the page
/// waits only briefly for them.
async fn add_preceding_calls(request: &PageRequest, approvals: &mut [Value]) {
    let search = async {
        for approval in approvals {
            let item = Item(approval.clone());
            let paging = Paging {
                limit: 5,
                cursor: None,
            };
            let calls = timeline(request, &item, &item.raw("requestedAt"), paging).await;
            approval["preceding"] = calls.unwrap_or_default();
        }
    };
    tokio::time::timeout(PRECEDING_CALLS_WAIT, search)
        .await
        .ok();
}

pub async fn approvals(request: PageRequest) -> Page {
    let mut queue = request
        .get_with("approvals?status=pending&limit=20", &["cursor"])
        .await?;
    if let Some(approvals) = queue["items"].as_array_mut() {
        for approval in approvals.iter_mut() {
            add_what_is_sent(&request, approval).await?;
        }
        add_preceding_calls(&request, approvals).await;
    }
    page!("approvals.html", request, { "queue": queue })
}

/// Renders the queue with only one approval, decided or not. The script reads it when a card has
/// left the queue's page.
pub async fn approval_card(request: PageRequest) -> Page {
    let Ok(id) = request.param("id").parse::<Uuid>() else {
        return Err(Error::NotFound("there is no such approval".into()).into());
    };
    let mut approval = request.get_with(&format!("approvals/{id}?"), &[]).await?;
    add_what_is_sent(&request, &mut approval).await?;
    add_preceding_calls(&request, std::slice::from_mut(&mut approval)).await;
    page!("approvals.html", request, { "queue": { "items": [approval] } })
}

pub async fn history(request: PageRequest) -> Page {
    let approvals = request
        .get_with("approvals?limit=50", &["status", "cursor"])
        .await?;
    page!("history.html", request, { "approvals": approvals })
}

pub async fn calls(request: PageRequest) -> Page {
    let (title, route, target, operation) = match request.param("plane") {
        "llm" => ("Model Calls", "llm/calls", "Provider", "Model"),
        "a2a" => ("A2A Hops", "a2a/hops", "Agent", "Skill"),
        "local" => ("Local Tool Calls", "local/tool-calls", "Runs on", "Tool"),
        _ => ("MCP Tool Calls", "mcp/tool-calls", "Server", "Tool"),
    };
    let calls = request
        .get_with(
            &format!("{route}?limit=50"),
            &["server_id", "tool_name", "session_id", "cursor"],
        )
        .await?;
    page!("calls.html", request, {
        "title": title,
        "target": target,
        "operation": operation,
        "calls": calls,
    })
}

pub async fn audit(request: PageRequest) -> Page {
    let events = request
        .get_with("audit/events?limit=50", &["type", "session_id", "cursor"])
        .await?;
    let (signed, fault) = match request.get_with("audit/checkpoint?", &[]).await {
        Ok(signed) => (Item(signed).list("items"), None),
        Err(fault) => (Vec::new(), Some(fault.message)),
    };
    let chains: Vec<Value> = signed
        .iter()
        .filter_map(|item| serde_json::from_str(&item.raw("checkpoint")).ok())
        .collect();
    let types: Vec<_> = kind::ALL
        .iter()
        .map(|name| json!({ "name": name }))
        .collect();
    page!("audit.html", request, {
        "events": events,
        "chains": chains,
        "fault": fault,
        "types": types,
    })
}

/// Returns the admin API's route for the workspace that the page is about.
fn chosen_workspace(request: &PageRequest) -> Result<String, Error> {
    let id = request.workspace();
    if arrestor_rules::fleet::check_id(&id).is_err() {
        return Err(Error::NotFound(
            "there is no such workspace; `arrestor apply -f fleet.yaml` creates one".into(),
        ));
    }
    Ok(format!("workspaces/{id}"))
}

/// Returns the group of a setting, which is the part of its key before the last dot.
fn setting_group(key: &str) -> &str {
    key.rsplit_once('.').map_or("", |(group, _)| group)
}

/// Describes the form field for a setting. A list of patterns is edited as lines of text.
fn setting_field(workspace: &Value, key: &str) -> Value {
    let stored = &workspace["settings"][key];
    let is_lines = key.ends_with(".patterns");
    let value = match stored.as_array() {
        Some(items) if is_lines => {
            let lines: Vec<_> = items.iter().filter_map(Value::as_str).collect();
            Value::from(lines.join("\n"))
        }
        _ => stored.clone(),
    };
    json!({ "key": key, "value": value, "isLines": is_lines })
}

pub async fn settings(request: PageRequest) -> Page {
    let route = chosen_workspace(&request)?;
    let workspace = request.get(&route).await?;
    let idle_rules = request.get(&format!("{route}/idle-rules")).await?;
    let all_keys: Vec<_> = WorkspaceSettings::keys().collect();

    let mut groups = Vec::new();
    for keys in all_keys.chunk_by(|left, right| setting_group(left) == setting_group(right)) {
        let fields: Vec<_> = keys
            .iter()
            .map(|key| setting_field(&workspace, key))
            .collect();
        groups.push(json!({ "name": setting_group(keys[0]), "fields": fields }));
    }
    page!("settings.html", request, { "groups": groups, "workspace": workspace, "idleRules": idle_rules })
}

pub async fn connections(request: PageRequest) -> Page {
    let workspace = chosen_workspace(&request)?;
    let mut lists = json!({});
    for name in ["keys", "mcp-servers", "providers", "agents", "webhooks"] {
        let route = format!("{workspace}/{name}?limit=1000");
        let mut list = request.get(&route).await?;
        lists[name] = list["items"].take();
    }
    page!("connections.html", request, lists)
}

pub async fn users(request: PageRequest) -> Page {
    let users = request.get("users?limit=1000").await?;
    let tokens = request.get("tokens?limit=1000").await?;
    page!("users.html", request, { "users": users, "tokens": tokens })
}
