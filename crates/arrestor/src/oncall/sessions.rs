//! `arrestor sessions`: finds, kills and revives sessions.

use std::process::ExitCode;

use arrestor_rules::json::Object;
use reqwest::{Method, RequestBuilder};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Client, Options, Stop};
use crate::table::{cell, member_lines, tabulate};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List sessions
    List {
        #[command(flatten)]
        filter: Filter,
        /// Leave out those that are killed
        #[arg(long)]
        active: bool,
    },
    /// Show a session with its timeline
    Show { id: String },
    /// Stop a session on every plane. Exits 3 if a live gateway has not confirmed it
    Kill {
        id: String,
        /// How long the kill lasts; 0 for until it is revived [default: a day]
        #[arg(long, value_name = "SECONDS")]
        ttl_seconds: Option<u32>,
        #[command(flatten)]
        stop: Stop,
    },
    /// Lift a kill, and clear the session's loop history
    Revive {
        id: String,
        #[arg(long)]
        reason: Option<String>,
    },
}

/// The fields are named as the API's parameters are.
#[derive(clap::Args, Serialize)]
pub struct Filter {
    /// Any part of an id, in any letter case
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Only the sessions of this caller
    #[arg(long = "key", visible_alias = "key-name", value_name = "NAME")]
    key_name: Option<String>,
    #[arg(long, value_parser = ["running", "idle", "looping", "waiting", "killed"])]
    state: Option<String>,
    #[arg(long, value_parser = ["mcp", "llm", "a2a", "local"])]
    plane: Option<String>,
    /// Only those seen since this day or moment
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    #[arg(long, default_value = "lastSeen", value_parser = ["lastSeen", "calls", "errors", "cost"])]
    sort: String,
    #[arg(long, default_value_t = 100)]
    limit: u32,
}

const COLUMNS: [(&str, &str); 8] = [
    ("SESSION", "sessionId"),
    ("WORKSPACE", "workspaceId"),
    ("ACTIVE", "active"),
    ("CALLS", "callCount"),
    ("ERRORS", "errorCount"),
    ("USD", "costUsd"),
    ("LAST SEEN", "lastSeen"),
    ("STATE", "state"),
];

pub async fn run(options: Options<Command>) -> anyhow::Result<ExitCode> {
    let client = Client::connect(options.common)?;
    match options.command {
        Command::List { filter, active } => {
            let request = client
                .request(Method::GET, "sessions")
                .query(&filter)
                .query(&[("active", active.then_some(true))]);
            client
                .show_table(request, COLUMNS, "No session matches.")
                .await
        }
        Command::Show { id } => {
            let mut request = session_request(&client, Method::GET, "export", &id);
            // A table shows no content, so no reading goes on record for it.
            if !client.json {
                request = request.query(&[("content", false)]);
            }
            client.show(request, describe_session).await
        }
        Command::Kill {
            id,
            ttl_seconds,
            stop,
        } => change(&client, "kill", &id, stop.into_body(ttl_seconds), "Killed").await,
        Command::Revive { id, reason } => {
            change(
                &client,
                "revive",
                &id,
                json!({ "reason": reason }),
                "Revived",
            )
            .await
        }
    }
}

fn session_request(client: &Client, method: Method, action: &str, id: &str) -> RequestBuilder {
    client
        .request(method, &format!("sessions/-/{action}"))
        .query(&[("session_id", id)])
}

/// Kills or revives a session, and waits for the gateways. `verb` is what the output calls that.
async fn change(
    client: &Client,
    action: &str,
    id: &str,
    body: Value,
    verb: &str,
) -> anyhow::Result<ExitCode> {
    let request = session_request(client, Method::POST, action, id)
        .query(&[("wait", true)])
        .json(&body);
    client
        .show(request, |session| describe_change(session, verb))
        .await
}

fn describe_session(session: &Object) -> String {
    let names = [
        "sessionId",
        "workspaceId",
        "keyNames",
        "active",
        "state",
        "kill",
        "callCount",
        "localToolCallCount",
        "errorCount",
        "costUsd",
    ];
    let columns = [
        ("TIME", "timestamp"),
        ("PLANE", "plane"),
        ("TARGET", "serverId"),
        ("CALL", "toolName"),
        ("OUTCOME", "outcome"),
        ("CODE", "code"),
        ("ID", "id"),
        ("REASON", "reason"),
    ];
    let details = member_lines(session, &names);
    let timeline = tabulate(session, "timeline", columns, "No call is on record.");
    format!("{details}\n{timeline}")
}

fn describe_change(session: &Object, verb: &str) -> String {
    let session_id = cell(session.member("sessionId"));
    let workspace_id = cell(session.member("workspaceId"));
    // Every call names its caller here, a held or a local one too.
    let has_no_calls = cell(session.member("keyNames")).is_empty();
    let hint = if has_no_calls {
        " No call is on record for this id, so check its spelling."
    } else {
        ""
    };
    format!("{verb} {session_id} in workspace {workspace_id}.{hint}\n")
}
