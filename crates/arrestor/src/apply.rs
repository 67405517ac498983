//! `arrestor apply`: sends a fleet file to Flightdeck, and shows what it changed.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use arrestor_rules::fleet::{Fleet, blank_rule_fields};
use arrestor_rules::yaml;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::admin::{self, Admin};
use crate::process::{print, remark};

#[derive(clap::Args)]
pub struct Options {
    /// The fleet file (YAML or JSON). `${NAME}` in a value is read from the environment
    #[arg(short, long)]
    file: PathBuf,
    #[command(flatten)]
    mode: Mode,
    #[command(flatten)]
    admin: admin::Options,
}

#[derive(Clone, Copy, Default, Serialize, clap::Args)]
pub struct Mode {
    /// Show the difference, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also revoke the keys and delete all else that the file's workspaces no longer list
    #[arg(long)]
    prune: bool,
    #[arg(skip = true)]
    wait: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Report {
    changes: Vec<Change>,
    pub notes: Vec<String>,
    #[serde(flatten)]
    gateways: Confirmation,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Confirmation {
    confirmed: Vec<String>,
    pub unconfirmed: Vec<String>,
    silent: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Change {
    workspace_id: String,
    summary: String,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let fleet = read(&options.file)?;
    let report = import(&options.admin.connect()?, &fleet, options.mode).await?;
    print(&report)?;
    if options.mode.dry_run {
        return print("Dry run: nothing was changed.\n");
    }
    ensure!(
        report.gateways.unconfirmed.is_empty(),
        "the change is saved, but these gateways have not confirmed it: {}",
        report.gateways.unconfirmed.join(", ")
    );
    Ok(())
}

pub async fn import(admin: &Admin, fleet: &Value, mode: Mode) -> anyhow::Result<Report> {
    let request = admin
        .request(Method::POST, "config/import")
        .query(&mode)
        .json(fleet);
    admin
        .send(request)
        .await?
        .json()
        .await
        .context("the answer is not that of Flightdeck")
}

/// Variables are expanded after parsing, so that a value can never change the file's structure.
pub fn read(path: &Path) -> anyhow::Result<Value> {
    let content = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let expanded = || {
        let mut fleet =
            serde_json::to_value(yaml::parse::<Option<Fleet>>(&content)?.context("it is empty")?)?;
        expand_all(&mut fleet).map(|()| fleet)
    };
    let fleet = expanded().with_context(|| path.display().to_string())?;
    // Flightdeck cannot say this, because it is not sent what is blank.
    blank_rule_fields(&content)
        .iter()
        .for_each(|note| remark(format_args!("Note: {note}\n")));
    Ok(fleet)
}

fn expand_all(value: &mut Value) -> anyhow::Result<()> {
    match value {
        Value::String(text) => expand(text).map(|expanded| *text = expanded),
        Value::Array(items) => items.iter_mut().try_for_each(expand_all),
        Value::Object(members) => members.values_mut().try_for_each(expand_all),
        _ => Ok(()),
    }
}

fn expand(text: &str) -> anyhow::Result<String> {
    let mut parts = text.split("${");
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let Some((name, rest)) = part.split_once('}').filter(|(name, _)| is_name(name)) else {
            bail!("a `${{` is not followed by a variable's name and `}}`");
        };
        let value = std::env::var(name)
            .ok()
            .filter(|value| !value.trim().is_empty());
        expanded += value
            .with_context(|| format!("the variable {name} is not set, or is empty"))?
            .trim();
        expanded += rest;
    }
    Ok(expanded)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for changes in self
            .changes
            .chunk_by(|a, b| a.workspace_id == b.workspace_id)
        {
            writeln!(f, "{}", changes[0].workspace_id)?;
            changes
                .iter()
                .try_for_each(|change| writeln!(f, "  {}", change.summary))?;
        }
        if self.changes.is_empty() {
            writeln!(f, "No changes.")?;
        }
        self.notes
            .iter()
            .try_for_each(|note| writeln!(f, "Note: {note}"))?;
        self.gateways.fmt(f)
    }
}

impl fmt::Display for Confirmation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (heading, names) in [
            ("In force on", &self.confirmed),
            ("Not heard from lately", &self.silent),
        ] {
            if !names.is_empty() {
                writeln!(f, "{heading}: {}", names.join(", "))?;
            }
        }
        Ok(())
    }
}
