//! The admin API for a person at a terminal: what the commands of this folder share.

pub mod approvals;
pub mod calls;
pub mod events;
pub mod evidence;
pub mod keys;
pub mod sessions;
pub mod usage;

use std::process::ExitCode;

use anyhow::{Context, bail};
use arrestor_rules::json::Object;
use reqwest::{Method, RequestBuilder, Url};
use serde::Serialize;
use serde_json::{Value, json};

use crate::admin::{self, Admin};
use crate::process::{print, print_stderr};
use crate::table::{cell, tabulate};

/// The exit code for a change that is saved, but that some live gateway has not confirmed.
const UNCONFIRMED: u8 = 3;

#[derive(clap::Args)]
pub struct Options<T: clap::Subcommand> {
    #[command(subcommand)]
    command: T,
    #[command(flatten)]
    common: Common,
}

/// The flags that all of these commands have.
#[derive(clap::Args)]
pub struct Common {
    /// The workspace, if the token may see several
    #[arg(long, global = true, env = "ARRESTOR_WORKSPACE", value_name = "ID")]
    workspace: Option<String>,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    admin: admin::Options,
}

/// The flags that limit a list to a period. They are named as the API's parameters are.
#[derive(clap::Args, Serialize)]
pub struct Period {
    /// The first day (2026-03-01, in UTC) or moment (2026-03-01T09:00:00Z) to include
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// The last day or moment to include
    #[arg(long, value_name = "TIME")]
    to: Option<String>,
}

/// The flags that a kill and a pause share.
#[derive(clap::Args)]
pub struct Stop {
    /// Why, for the record. The caller is never shown it
    #[arg(long)]
    reason: Option<String>,
    /// What the caller is told, such as whom to ask
    #[arg(long)]
    message: Option<String>,
    /// Also end its running model streams, and cancel its running tool calls
    #[arg(long)]
    interrupt: bool,
}

impl Stop {
    fn into_body(self, ttl_seconds: Option<u32>) -> Value {
        let mut body = json!({ "reason": self.reason, "ttlSeconds": ttl_seconds });
        // A Flightdeck of the first release refuses a member that it does not know.
        if self.interrupt {
            body["interrupt"] = true.into();
        }
        if let Some(message) = self.message {
            body["message"] = message.into();
        }
        body
    }
}

/// The admin API, together with the flags that all of these commands share.
struct Client {
    admin: Admin,
    workspace: Option<String>,
    json: bool,
}

/// Joins the segments into a URL path, and percent-encodes each.
fn encode_path(segments: &[&str]) -> String {
    let mut url = Url::parse("x:/").expect("it is a URL");
    url.path_segments_mut()
        .expect("it has a path")
        .clear()
        .extend(segments);
    url.path()[1..].into()
}

impl Client {
    fn connect(flags: Common) -> anyhow::Result<Self> {
        Ok(Self {
            admin: flags.admin.connect()?,
            workspace: flags.workspace,
            json: flags.json,
        })
    }

    /// Starts a request that is limited to the workspace of `--workspace`, if there is one.
    fn request(&self, method: Method, route: &str) -> RequestBuilder {
        self.admin
            .request(method, route)
            .query(&[("workspace_id", &self.workspace)])
    }

    /// Sends the request and prints the response, as JSON or in the words of `describe`.
    async fn show(
        &self,
        request: RequestBuilder,
        describe: impl FnOnce(&Object) -> String,
    ) -> anyhow::Result<ExitCode> {
        let text = self.admin.send(request).await?.text().await?;
        let response = Object::parse(&text).context("the answer is not that of Flightdeck")?;
        let confirmed = cell(response.member("confirmed"));
        let unconfirmed = cell(response.member("unconfirmed"));
        let silent = cell(response.member("silent"));

        if self.json {
            print(format_args!("{text}\n"))?;
        } else {
            print(describe(&response))?;
            for (heading, gateways) in [
                ("Confirmed by", &confirmed),
                ("NOT confirmed by", &unconfirmed),
                ("No word from", &silent),
            ] {
                if !gateways.is_empty() {
                    print_stderr(format_args!("{heading}: {gateways}\n"));
                }
            }
        }

        if unconfirmed.is_empty() {
            Ok(ExitCode::SUCCESS)
        } else {
            Ok(UNCONFIRMED.into())
        }
    }

    /// Shows a page of a list. Each column is a heading and the name of the member that fills it.
    async fn show_table<const N: usize>(
        &self,
        request: RequestBuilder,
        columns: [(&str, &str); N],
        if_empty: &str,
    ) -> anyhow::Result<ExitCode> {
        self.show(request, |page| tabulate(page, "items", columns, if_empty))
            .await
    }

    /// The workspace that `--workspace` names, or else the only one that the token may see.
    async fn only_workspace(&self) -> anyhow::Result<String> {
        if let Some(named) = &self.workspace {
            return Ok(named.clone());
        }
        let workspaces = self.admin.list("workspaces").await?;
        let ids: Vec<&str> = workspaces
            .iter()
            .filter_map(|workspace| workspace["id"].as_str())
            .collect();
        match ids.as_slice() {
            [only] => Ok((*only).into()),
            several => bail!(
                "say which workspace with --workspace: {}",
                several.join(", ")
            ),
        }
    }
}
