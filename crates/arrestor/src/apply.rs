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
use crate::process::{print, print_stderr};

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

/// Flightdeck's response to an import.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Report {
    changes: Vec<Change>,
    pub notes: Vec<String>,
    #[serde(flatten)]
    gateways: Confirmation,
}

/// Which gateways have a change in force, which have not confirmed it, and which are silent.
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

/// Sends the contents of a fleet file to Flightdeck.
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

/// Reads a fleet file, and expands its variables. That happens after parsing, so that a value can
/// never change the file's structure.
pub fn read(path: &Path) -> anyhow::Result<Value> {
    let content = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let fleet = parse_and_expand(&content).with_context(|| path.display().to_string())?;
    // Flightdeck cannot give these notes, because it is not sent what is blank.
    for note in blank_rule_fields(&content) {
        print_stderr(format_args!("Note: {note}\n"));
    }
    Ok(fleet)
}

fn parse_and_expand(content: &[u8]) -> anyhow::Result<Value> {
    let parsed = yaml::parse::<Option<Fleet>>(content)?.context("it is empty")?;
    let mut fleet = serde_json::to_value(parsed)?;
    expand_all(&mut fleet)?;
    Ok(fleet)
}

/// Expands the variables in every string of the value.
fn expand_all(value: &mut Value) -> anyhow::Result<()> {
    match value {
        Value::String(text) => {
            *text = expand(text)?;
            Ok(())
        }
        Value::Array(items) => items.iter_mut().try_for_each(expand_all),
        Value::Object(members) => members.values_mut().try_for_each(expand_all),
        _ => Ok(()),
    }
}

/// Replaces each `${NAME}` by the value of that environment variable.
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
            .filter(|value| !value.trim().is_empty())
            .with_context(|| format!("the variable {name} is not set, or is empty"))?;
        expanded += value.trim();
        expanded += rest;
    }
    Ok(expanded)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let by_workspace = self
            .changes
            .chunk_by(|left, right| left.workspace_id == right.workspace_id);
        for changes in by_workspace {
            writeln!(f, "{}", changes[0].workspace_id)?;
            for change in changes {
                writeln!(f, "  {}", change.summary)?;
            }
        }
        if self.changes.is_empty() {
            writeln!(f, "No changes.")?;
        }
        for note in &self.notes {
            writeln!(f, "Note: {note}")?;
        }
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
