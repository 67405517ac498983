//! `arrestor apply --check`: shows how a deployment differs from a fleet file.

use std::fmt;
use std::process::ExitCode;

use anyhow::Context;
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
    overrides: Vec<Override>,
    obstacles: Vec<String>,
    notes: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Override {
    workspace_id: String,
    setting: String,
    value: Value,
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
        || !drift.obstacles.is_empty()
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
        let change = |it: &Change| format!("{}: {}", it.workspace_id, it.summary);
        let setting =
            |it: &Override| format!("{}: {} is {}", it.workspace_id, it.setting, it.value);
        let sections: [(&str, Vec<String>); 4] = [
            (
                "Applying the file would change",
                self.changes.iter().map(change).collect(),
            ),
            (
                "The file cannot be applied as it is",
                self.obstacles.clone(),
            ),
            (
                "The file leaves these settings out, but the deployment overrides them",
                self.overrides.iter().map(setting).collect(),
            ),
            (
                "With --prune, it would also change",
                self.unlisted.iter().map(change).collect(),
            ),
        ];
        for (heading, lines) in sections {
            if !lines.is_empty() {
                writeln!(f, "{heading}:\n  {}", lines.join("\n  "))?;
            }
        }
        for note in &self.notes {
            writeln!(f, "Note: {note}")?;
        }
        Ok(())
    }
}
