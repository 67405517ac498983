//! `arrestor apply --check`: shows how a deployment differs from a fleet file.

use std::fmt;
use std::process::ExitCode;

use anyhow::Context;
use arrestor_rules::text::visible;
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use crate::admin::Admin;
use crate::apply::Change;
use crate::process::print;

/// The exit code for a deployment that differs from the file.
const DIFFERS: u8 = 3;

#[derive(Deserialize)]
struct Drift {
    changes: Vec<Change>,
    unlisted: Vec<Change>,
    overrides: Vec<Change>,
    notes: Vec<String>,
}

/// With `prune`, what the deployment has beyond the file counts as a difference too.
pub async fn check(admin: &Admin, fleet: &Value, prune: bool) -> anyhow::Result<ExitCode> {
    let request = admin.request(Method::POST, "config/check").json(fleet);
    let response = admin.send(request).await?;
    let drift: Drift = response
        .json()
        .await
        .context("the answer is not that of Flightdeck")?;
    print(&drift)?;

    let differs = !drift.changes.is_empty()
        || !drift.overrides.is_empty()
        || (prune && !drift.unlisted.is_empty());
    if differs {
        print("The deployment differs from the file. Nothing was changed.\n")?;
        return Ok(DIFFERS.into());
    }
    print("The deployment has all that the file names.\n")?;
    Ok(ExitCode::SUCCESS)
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sections = [
            ("These differ from the file", &self.changes),
            (
                "The file leaves these settings out, but the deployment overrides them",
                &self.overrides,
            ),
            (
                "The file does not list these, so --prune would remove them",
                &self.unlisted,
            ),
        ];
        for (heading, changes) in sections {
            if !changes.is_empty() {
                writeln!(f, "{heading}:")?;
            }
            for change in changes {
                writeln!(f, "  {}: {}", change.workspace_id, visible(&change.summary))?;
            }
        }
        for note in &self.notes {
            writeln!(f, "Note: {note}")?;
        }
        Ok(())
    }
}
