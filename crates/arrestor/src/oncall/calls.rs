//! `arrestor calls`: finds calls on every plane, and explains one.

use std::process::ExitCode;

use arrestor_rules::json::{self, Object};
use arrestor_rules::text::visible;
use reqwest::Method;
use serde::Serialize;

use super::{Client, Options, Period, encode_path};
use crate::table::{cell, member_lines};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List calls, newest first
    List {
        #[command(flatten)]
        filter: Box<Filter>,
        #[command(flatten)]
        period: Period,
    },
    /// Show why a call was refused or held, by which rule, and any captured content
    Show { id: String },
}

/// The fields are named as the API's parameters are.
#[derive(clap::Args, Serialize)]
pub struct Filter {
    /// Any part of the tool, server, session, caller, code, id or trace id, in any letter case. Captured content is not searched
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Any of success, error, refused, blocked, not_sent, unknown, held and running, with commas
    #[arg(long)]
    outcome: Option<String>,
    /// The code of a refusal, such as mcp_policy_denied
    #[arg(long)]
    code: Option<String>,
    /// Only the calls of this caller
    #[arg(long = "key", visible_alias = "key-name", value_name = "NAME")]
    key_name: Option<String>,
    #[arg(long = "session", value_name = "ID")]
    session_id: Option<String>,
    #[arg(long, value_parser = ["mcp", "llm", "a2a", "local"])]
    plane: Option<String>,
    #[arg(long, default_value_t = 100)]
    limit: u32,
}

const COLUMNS: [(&str, &str); 8] = [
    ("ID", "id"),
    ("TIME", "timestamp"),
    ("SESSION", "sessionId"),
    ("PLANE", "plane"),
    ("TARGET", "serverId"),
    ("CALL", "toolName"),
    ("OUTCOME", "outcome"),
    ("CODE", "code"),
];

pub async fn run(options: Options<Command>) -> anyhow::Result<ExitCode> {
    let client = Client::connect(options.common)?;
    match options.command {
        Command::List { filter, period } => {
            let request = client
                .request(Method::GET, "calls")
                .query(&filter)
                .query(&period);
            client
                .show_table(request, COLUMNS, "No call matches.")
                .await
        }
        Command::Show { id } => {
            let request = client.request(Method::GET, &encode_path(&["calls", &id]));
            client.show(request, describe_call).await
        }
    }
}

fn describe_call(call: &Object) -> String {
    let names = [
        "timestamp",
        "workspaceId",
        "keyName",
        "sessionId",
        "plane",
        "serverId",
        "toolName",
        "outcome",
        "status",
        "code",
        "count",
        "reason",
        "rule",
        "observations",
        "approvalId",
        "repetition",
        "costUsd",
        "traceId",
    ];
    let mut text = member_lines(call, &names);
    if cell(call.member("hasContent")) == "true" && call.member("content").is_none() {
        text += "Its content was captured. Only a role that may approve or kill can read it.\n";
    }
    let content = call.object("content").unwrap_or_default();
    for part in ["arguments", "result"] {
        let captured = content.object(part).unwrap_or_default();
        let Some(shown) = captured.member("text") else {
            continue;
        };
        text += &format!("{part}: {}\n", visible(&json::unquoted(shown.get())));
        if cell(captured.member("truncated")) == "true" {
            text += &format!("(cut from {} bytes)\n", cell(captured.member("bytes")));
        }
    }
    text
}
