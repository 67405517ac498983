//! `arrestor replay`: what proposed settings would have done to recorded calls.

use std::path::{Path, PathBuf};

use anyhow::{Context, Error};
use arrestor_rules::replay::{self, Report};
use arrestor_rules::settings::{InstallSettings, WorkspaceSettings};
use arrestor_rules::text::visible;
use reqwest::Method;
use serde_json::{Map, Value, json};

use crate::admin;
use crate::process::print;
use crate::table::table;

#[derive(clap::Args)]
pub struct Options {
    /// A loop or approval setting to try. Repeat it for several
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_setting)]
    set: Vec<(String, Value)>,
    /// Replay these runs (JSON Lines) on top of the default settings, with no Flightdeck
    #[arg(long, value_name = "FILE", conflicts_with = "since")]
    traces: Option<PathBuf>,
    /// Replay the calls since this date or time [default: the last 7 days]
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The workspace, if there are several
    #[arg(long, env = "ARRESTOR_WORKSPACE")]
    workspace: Option<String>,
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    admin: admin::Options,
}

fn parse_setting(text: &str) -> Result<(String, Value), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().into(), value.into()))
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let changes = Map::from_iter(options.set);
    let report = match &options.traces {
        Some(path) => replay_offline(path, &changes)?,
        None => {
            let admin = options.admin.connect()?;
            let query = [
                ("workspace_id", options.workspace),
                ("since", options.since),
            ];
            let request = admin
                .request(Method::POST, "replay")
                .query(&query)
                .json(&json!({ "settings": changes }));
            admin.send(request).await?.json().await?
        }
    };
    if options.json {
        print(format_args!("{:#}\n", json!(report)))
    } else {
        print(describe(&report))
    }
}

/// Replays a file of traces in this process, on top of the default settings.
fn replay_offline(path: &Path, changes: &Map<String, Value>) -> anyhow::Result<Report> {
    let changes = WorkspaceSettings::read(changes)?;
    replay::check_settings(&changes).map_err(Error::msg)?;
    let settings = WorkspaceSettings::resolve(&InstallSettings::default(), &changes)?;
    let traces =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Report::of_traces(&settings, &traces)
        .map_err(Error::msg)
        .with_context(|| format!("{} (--traces)", path.display()))
}

/// Lays out the report for a terminal.
fn describe(report: &Report) -> String {
    let Report {
        items,
        held,
        sessions,
        calls,
        runs,
    } = report;
    let mut text = String::new();
    if !items.is_empty() {
        let rows = items.iter().map(|session| {
            [
                visible(&session.session_id),
                session.refused_at.to_string(),
                visible(&session.reason),
            ]
        });
        text += &(table(["SESSION", "REFUSED AT", "REASON"], rows) + "\n");
    }
    if !held.is_empty() {
        let rows = held.iter().map(|session| {
            let call_numbers: Vec<_> = session.held_at.iter().map(usize::to_string).collect();
            [
                visible(&session.session_id),
                call_numbers.join(", "),
                session.rule.clone(),
            ]
        });
        text += &(table(["SESSION", "HELD AT", "RULE"], rows) + "\n");
    }

    text += &format!(
        "Sessions: {sessions}, calls: {calls}. Refused: {}, held: {}.\n",
        items.len(),
        held.len()
    );
    for (ending, share) in runs {
        text += &format!(
            "Refused of the {ending} runs: {} of {}.\n",
            share.refused, share.total
        );
    }
    text
}
