//! `arrestor usage`: sums up the tokens and the cost of model calls.

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::{Client, Common, Period};
use crate::process::print;
use crate::table::{table, value_cell};

#[derive(clap::Args)]
pub struct Options {
    /// What each row is for, with commas. Rows are always for one workspace
    #[arg(
        long,
        visible_alias = "group-by",
        value_delimiter = ',',
        default_value = "key,model",
        value_parser = ["workspace", "key", "model", "day", "session"]
    )]
    by: Vec<String>,
    /// Only the calls of this caller
    #[arg(long, visible_alias = "key-name", value_name = "NAME")]
    key: Option<String>,
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    #[command(flatten)]
    period: Period,
    /// Print CSV, for spreadsheets
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    common: Common,
}

/// The columns that each group adds, as its name, a heading and a member.
const GROUP_COLUMNS: [(&str, &str, &str); 5] = [
    ("day", "DAY", "day"),
    ("key", "KEY", "keyName"),
    ("session", "SESSION", "sessionId"),
    ("model", "PROVIDER", "providerId"),
    ("model", "MODEL", "model"),
];

const SUM_COLUMNS: [(&str, &str); 5] = [
    ("CALLS", "calls"),
    ("UNPRICED", "unpricedCalls"),
    ("TOKENS IN", "inputTokens"),
    ("TOKENS OUT", "outputTokens"),
    ("USD", "costUsd"),
];

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = Client::connect(options.common)?;
    let request = |route: &str| -> RequestBuilder {
        client
            .request(Method::GET, route)
            .query(&[("group_by", options.by.join(","))])
            .query(&[("key_name", &options.key), ("session_id", &options.session)])
            .query(&options.period)
    };

    if options.csv {
        let response = client.admin.send(request("usage/export")).await?;
        return print(response.text().await?);
    }
    let sums = client
        .admin
        .pages(|| request("usage").query(&[("limit", 1000)]))
        .await?;
    if client.json {
        return print(format_args!("{}\n", json!({ "items": sums })));
    }
    print(describe(&sums, &options.by))
}

fn describe(sums: &[Value], groups: &[String]) -> String {
    if sums.is_empty() {
        return "No model call matches.\n".into();
    }
    let mut columns = vec![("WORKSPACE", "workspaceId")];
    for (group, heading, member) in GROUP_COLUMNS {
        if groups.iter().any(|chosen| chosen == group) {
            columns.push((heading, member));
        }
    }
    columns.extend(SUM_COLUMNS);

    let headings = Vec::from_iter(columns.iter().map(|(heading, _)| *heading));
    let row =
        |sum: &Value| Vec::from_iter(columns.iter().map(|(_, member)| value_cell(&sum[member])));
    let costs = sums.iter().filter_map(|sum| sum["costUsd"].as_f64());
    let total = costs.fold(0.0, |total, cost| total + cost);
    format!(
        "{}Total: ${total:.6}\n",
        table(headings, sums.iter().map(row))
    )
}
