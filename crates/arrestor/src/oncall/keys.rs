//! `arrestor keys`: manages a workspace's keys, and pauses and resumes its callers.

use std::process::ExitCode;

use reqwest::{Method, RequestBuilder};
use serde_json::json;

use super::{Client, Options, Stop, encode_path};
use crate::table::cell;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a key, and print its secret this once
    Create {
        name: String,
        /// The A2A agent that will call with it
        #[arg(long)]
        agent: Option<String>,
        /// As 2030-01-01T00:00:00Z
        #[arg(long, value_name = "TIME")]
        expires_at: Option<String>,
    },
    /// List a workspace's keys
    List,
    /// Revoke a key for good
    Revoke {
        name: String,
        /// Why, for the record
        #[arg(long)]
        reason: Option<String>,
    },
    /// Stop a caller in all its sessions. Exits 3 if a live gateway has not confirmed it
    Pause {
        /// A key's name, or ISSUER:NAME for a caller with tokens
        name: String,
        /// How long the pause lasts [default: until it is resumed]
        #[arg(long, value_name = "SECONDS")]
        ttl_seconds: Option<u32>,
        #[command(flatten)]
        stop: Stop,
    },
    /// Lift a pause, and clear the caller's counts of loops and failures
    Resume {
        name: String,
        #[arg(long)]
        reason: Option<String>,
    },
}

const COLUMNS: [(&str, &str); 6] = [
    ("NAME", "name"),
    ("AGENT", "agent"),
    ("CREATED", "createdAt"),
    ("EXPIRES", "expiresAt"),
    ("REVOKED", "revokedAt"),
    ("PAUSED", "pause"),
];

pub async fn run(options: Options<Command>) -> anyhow::Result<ExitCode> {
    let client = Client::connect(options.common)?;
    let workspace = client.only_workspace().await?;
    let keys_route = encode_path(&["workspaces", &workspace, "keys"]);

    // A URL's path cannot hold `.` or `..`. Other names stay in the path, as the first release needs.
    let key_request = |method, name: &str, action: &str| match name {
        "." | ".." => client
            .admin
            .request(method, &format!("{keys_route}/-{action}"))
            .query(&[("key_name", name)]),
        _ => {
            let route = format!("{keys_route}/{}{action}", encode_path(&[name]));
            client.admin.request(method, &route)
        }
    };

    match options.command {
        Command::Create {
            name,
            agent,
            expires_at,
        } => {
            let body = json!({ "name": name, "agent": agent, "expiresAt": expires_at });
            let request = client.admin.request(Method::POST, &keys_route).json(&body);
            client
                .show(request, |key| cell(key.member("secret")) + "\n")
                .await
        }
        Command::List => {
            let route = format!("{keys_route}?limit=1000");
            let request = client.admin.request(Method::GET, &route);
            client
                .show_table(request, COLUMNS, "There is no key yet.")
                .await
        }
        Command::Revoke { name, reason } => {
            let request = key_request(Method::DELETE, &name, "").query(&[("reason", reason)]);
            client
                .show(request, |key| {
                    format!("Revoked {}.\n", cell(key.member("name")))
                })
                .await
        }
        Command::Pause {
            name,
            ttl_seconds,
            stop,
        } => {
            let request = key_request(Method::POST, &name, "/pause");
            change(
                &client,
                request.json(&stop.into_body(ttl_seconds)),
                "Paused",
            )
            .await
        }
        Command::Resume { name, reason } => {
            let request = key_request(Method::POST, &name, "/resume");
            change(
                &client,
                request.json(&json!({ "reason": reason })),
                "Resumed",
            )
            .await
        }
    }
}

/// Sends a pause or a resumption. `verb` is what the output calls that.
async fn change(client: &Client, request: RequestBuilder, verb: &str) -> anyhow::Result<ExitCode> {
    client
        .show(request, |key| {
            let name = cell(key.member("name"));
            let workspace_id = cell(key.member("workspaceId"));
            let note = match key.member("notes") {
                Some(notes) => format!("Note: {}\n", cell(Some(notes))),
                None => String::new(),
            };
            format!("{verb} {name} in workspace {workspace_id}.\n{note}")
        })
        .await
}
