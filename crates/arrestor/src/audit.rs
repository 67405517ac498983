//! `arrestor audit`: takes evidence out of Flightdeck, and checks it without Flightdeck.

use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Read, Write, stderr, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use arrestor_net::secret;
use arrestor_rules::audit::{Broken, SignedCheckpoint, Summary, Verifier};
use arrestor_rules::signing::VerifyKeys;
use reqwest::Method;
use serde::Deserialize;

use crate::admin;
use crate::process::{print, print_stderr};

/// The longest line that is read at once. It is far above any real record, and keeps memory
/// constant whatever the file holds.
const MAX_LINE_BYTES: u64 = 16 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List events, newest first, with a sentence about each
    Events(crate::oncall::events::Options),
    /// Write audit records, and signed checkpoints that cover them, as JSON Lines
    Export(ExportOptions),
    /// Check an export offline. Exits 0 if it is verified, 1 if it is broken, 2 if nothing was checked
    Verify(VerifyOptions),
}

#[derive(clap::Args)]
pub struct ExportOptions {
    /// Only this workspace
    #[arg(long, env = "ARRESTOR_WORKSPACE", value_name = "ID")]
    workspace: Option<String>,
    /// The first day (2026-03-01, in UTC) or moment (2026-03-01T09:00:00Z) to include
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// The last day or moment to include
    #[arg(long, value_name = "TIME")]
    to: Option<String>,
    #[command(flatten)]
    admin: admin::Options,
}

#[derive(clap::Args)]
pub struct VerifyOptions {
    /// The export
    file: PathBuf,
    /// Flightdeck's public signing key
    #[arg(long, env = "ARRESTOR_VERIFY_KEY", hide_env_values = true, value_name = "KEY", value_parser = secret::flag::<VerifyKeys>())]
    verify_key: VerifyKeys,
    /// Checkpoints kept from earlier, which the export must reach and agree with
    #[arg(long, value_name = "FILE")]
    checkpoint: Vec<PathBuf>,
}

pub async fn export(options: ExportOptions) -> anyhow::Result<ExitCode> {
    let admin = options.admin.connect()?;
    let scope = [
        ("workspace_id", options.workspace),
        ("from", options.from),
        ("to", options.to),
    ];
    let mut query = Vec::new();
    for (name, value) in scope {
        if let Some(value) = value {
            query.push((name, value));
        }
    }
    let request = admin.request(Method::GET, "audit/export").query(&query);
    let mut response = admin.send(request).await?;

    let mut lines = 0;
    let shows_progress = stderr().is_terminal() && !stdout().is_terminal();
    while let Some(chunk) = response
        .chunk()
        .await
        .context("the export broke off, and is incomplete")?
    {
        stdout()
            .write_all(&chunk)
            .context("cannot write the export")?;
        lines += chunk.iter().filter(|byte| **byte == b'\n').count();
        if shows_progress {
            print_stderr(format_args!("\rExported {lines} lines"));
        }
    }

    if lines > 0 && shows_progress {
        print_stderr(".\n");
    } else if lines == 0 {
        print_stderr("No audit record matches, so the export is empty.\n");
    }
    // A job that archives too late must not pass unnoticed.
    if let Some(time) = response.headers().get("x-expired-before") {
        print_stderr(format_args!(
            "Retention has removed records from before {}, so some of this period may be missing.\n",
            time.to_str()?
        ));
        return Ok(ExitCode::from(3));
    }
    Ok(ExitCode::SUCCESS)
}

pub fn verify(options: &VerifyOptions) -> ExitCode {
    match check(options) {
        Ok(Summary {
            records,
            chains,
            held_checkpoints,
            expired_checkpoints,
            cuts,
        }) => {
            print(format_args!(
                "Verified. Records: {records}, chains: {chains}, \
                 held checkpoints: {held_checkpoints}\n"
            ))
            .ok();
            for (id, position) in cuts {
                print(format_args!(
                    "Retention has removed {id} up to record {position}.\n"
                ))
                .ok();
            }
            if expired_checkpoints > 0 {
                print(format_args!(
                    "Held checkpoints from before that, which cannot be checked: {expired_checkpoints}\n"
                ))
                .ok();
            }
            ExitCode::SUCCESS
        }
        Err(error) if error.is::<Broken>() => {
            print_stderr(format_args!("Not verified: {error:#}\n"));
            ExitCode::from(1)
        }
        Err(error) => {
            print_stderr(format_args!("Nothing was checked: {error:#}\n"));
            ExitCode::from(2)
        }
    }
}

/// Verifies the export. The error is a [`Broken`] only if the evidence itself is at fault.
fn check(options: &VerifyOptions) -> anyhow::Result<Summary> {
    let mut verifier = Verifier::new(options.verify_key.clone());
    for path in &options.checkpoint {
        let checkpoints =
            read_checkpoints(path).with_context(|| format!("{} (--checkpoint)", path.display()))?;
        for checkpoint in checkpoints {
            verifier.hold(checkpoint)?;
        }
    }

    let unreadable = || format!("cannot read {}", options.file.display());
    let file = File::open(&options.file).with_context(unreadable)?;
    let mut export = BufReader::with_capacity(1 << 16, file);
    let mut line = Vec::new();
    loop {
        let length = export
            .by_ref()
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)
            .with_context(unreadable)?;
        if length == 0 {
            break;
        }
        if let Err(broken) = verifier.read(&line) {
            let error = anyhow::Error::new(broken);
            if str::from_utf8(&line).is_err() {
                return Err(error.context("it is not in UTF-8, as it was exported"));
            }
            return Err(error);
        }
        line.clear();
    }

    let summary = verifier.finish()?;
    ensure!(
        summary.records > 0,
        "{} holds no records",
        options.file.display()
    );
    ensure!(
        summary.held_checkpoints > 0 || summary.expired_checkpoints == 0,
        "retention has removed the records of all held checkpoints; hold newer ones"
    );
    ensure!(
        options.checkpoint.is_empty() || summary.held_checkpoints > 0,
        "the held checkpoints are all for other workspaces than the export's"
    );
    Ok(summary)
}

/// Reads a file of checkpoints. It may hold saved responses of `GET audit/checkpoint`, bodies of
/// webhooks, or the checkpoint lines of an export.
fn read_checkpoints(path: &Path) -> anyhow::Result<Vec<SignedCheckpoint>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "it holds something other than checkpoints")]
    enum Saved {
        Page { items: Vec<SignedCheckpoint> },
        Webhook { data: SignedCheckpoint },
        Line(SignedCheckpoint),
    }

    let text = std::fs::read_to_string(path)?;
    let json = text.trim_start_matches('\u{feff}');
    let mut checkpoints = Vec::new();
    for saved in serde_json::Deserializer::from_str(json).into_iter::<Saved>() {
        match saved? {
            Saved::Page { items } => checkpoints.extend(items),
            Saved::Webhook { data: checkpoint } | Saved::Line(checkpoint) => {
                checkpoints.push(checkpoint)
            }
        }
    }
    ensure!(!checkpoints.is_empty(), "it holds no checkpoint");
    Ok(checkpoints)
}
