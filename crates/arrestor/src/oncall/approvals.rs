//! `arrestor approvals`: lists and decides held calls.

use std::process::ExitCode;

use arrestor_rules::json::{Object, legible};
use arrestor_rules::quorum::Progress;
use arrestor_rules::text::visible;
use reqwest::Method;
use serde_json::json;
use serde_json::value::RawValue;

use super::{Client, Options, encode_path};
use crate::table::{cell, member_lines};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List approvals
    List {
        #[arg(long, default_value = "pending", value_parser = ["pending", "approved", "denied", "timed_out", "voided", "all"])]
        status: String,
        /// Any part of the tool, the server, the session, the caller or who decided
        #[arg(long, value_name = "TEXT")]
        search: Option<String>,
        #[arg(long, default_value_t = 100)]
        limit: u32,
    },
    /// Show one, with all of its arguments
    Show { id: String },
    /// Let a held call run, once
    Approve(Decision),
    /// Refuse a held call
    Deny(Decision),
}

#[derive(clap::Args)]
pub struct Decision {
    id: String,
    #[arg(long)]
    reason: Option<String>,
}

const COLUMNS: [(&str, &str); 6] = [
    ("ID", "id"),
    ("STATUS", "status"),
    ("SESSION", "sessionId"),
    ("CALL", "tool"),
    ("EXPIRES", "expiresAt"),
    ("ARGUMENTS", "arguments"),
];

pub async fn run(options: Options<Command>) -> anyhow::Result<ExitCode> {
    let client = Client::connect(options.common)?;
    match options.command {
        Command::Approve(decision) => decide(&client, "approve", decision).await,
        Command::Deny(decision) => decide(&client, "deny", decision).await,
        Command::Show { id } => {
            let request = client.request(Method::GET, &encode_path(&["approvals", &id]));
            client.show(request, describe_approval).await
        }
        Command::List {
            status,
            search,
            limit,
        } => {
            let status = if status == "all" { None } else { Some(status) };
            let request = client.request(Method::GET, "approvals").query(&(
                ("status", status),
                ("search", search),
                ("limit", limit),
            ));
            client
                .show_table(request, COLUMNS, "No approval matches.")
                .await
        }
    }
}

/// Approves or denies a held call.
async fn decide(client: &Client, action: &str, decision: Decision) -> anyhow::Result<ExitCode> {
    let route = encode_path(&["approvals", &decision.id, "resolve"]);
    let request = client
        .request(Method::POST, &route)
        .query(&[("action", action)])
        .json(&json!({ "reason": decision.reason }));
    client
        .show(request, |approval| {
            let tool = cell(approval.member("tool"));
            let status = cell(approval.member("status"));
            if status == "pending" {
                let votes = describe_votes(approval);
                return format!("Your vote is counted. The call to {tool} still waits.\n{votes}");
            }
            format!("The call to {tool} is {status}.\n")
        })
        .await
}

/// Says who has agreed to an approval that needs votes, and who still can.
fn describe_votes(approval: &Object) -> String {
    let json_of = |name| approval.member(name).map_or("[]", RawValue::get);
    let votes: Vec<&RawValue> = serde_json::from_str(json_of("votes")).unwrap_or_default();
    let mut text = String::new();
    for vote in votes {
        let vote = Object::parse(vote.get()).unwrap_or_default();
        text += &format!("agreed: {}\n", cell(vote.member("by")));
    }
    if cell(approval.member("status")) == "pending" {
        let requirements: Vec<Progress> =
            serde_json::from_str(json_of("requirements")).unwrap_or_default();
        for progress in requirements.iter().filter(|it| it.missing > 0) {
            text += &format!("waits for: {}\n", visible(&progress.in_words()));
        }
    }
    text
}

fn describe_approval(approval: &Object) -> String {
    let names = [
        "status",
        "workspaceId",
        "keyName",
        "sessionId",
        "serverId",
        "tool",
        "rule",
        "expiresAt",
        "decidedBy",
        "decidedAt",
        "reason",
        "voiding",
        "claimedAt",
        "callId",
        "outcome",
    ];
    let mut text = member_lines(approval, &names) + &describe_votes(approval);
    if cell(approval.member("argumentsErased")) == "true" {
        return text + "arguments: expired, or erased\n";
    }
    let arguments = approval.member("arguments").map_or("null", RawValue::get);
    text += &format!("arguments: {}\n", legible(arguments));
    if let Some(extras) = approval.member("extras") {
        text += &format!("also sent: {}\n", legible(extras.get()));
    }
    text
}
