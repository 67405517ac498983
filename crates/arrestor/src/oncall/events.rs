//! `arrestor audit events`: lists what happened, with a sentence about each event.

use std::process::ExitCode;

use reqwest::Method;
use serde::Serialize;

use super::{Client, Common, Period};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    period: Period,
    #[command(flatten)]
    common: Common,
}

/// The fields are named as the API's parameters are.
#[derive(clap::Args, Serialize)]
struct Filter {
    /// Any of kills, approvals, changes, access, loops, refusals, budgets, content, calls and
    /// integrity, with commas
    #[arg(long)]
    kind: Option<String>,
    /// Exact types of event, with commas
    #[arg(long = "type", value_name = "TYPE")]
    r#type: Option<String>,
    /// Who acted, such as a user's email address
    #[arg(long)]
    actor: Option<String>,
    #[arg(long = "session", value_name = "ID")]
    session_id: Option<String>,
    #[arg(long, default_value_t = 100)]
    limit: u32,
}

const COLUMNS: [(&str, &str); 5] = [
    ("TIME", "timestamp"),
    ("WORKSPACE", "workspaceId"),
    ("TYPE", "type"),
    ("ACTOR", "actor"),
    ("SUMMARY", "summary"),
];

pub async fn run(options: Options) -> anyhow::Result<ExitCode> {
    let client = Client::connect(options.common)?;
    let request = client
        .request(Method::GET, "audit/events")
        .query(&options.filter)
        .query(&options.period);
    client
        .show_table(request, COLUMNS, "No event matches.")
        .await
}
