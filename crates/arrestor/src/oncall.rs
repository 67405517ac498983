//! `arrestor sessions`, `approvals` and `keys`: the admin API for a person at a terminal.

use std::process::ExitCode;

use anyhow::{Context, bail};
use arrestor_rules::json::{Object, legible};
use reqwest::{Method, RequestBuilder, Url};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::admin::{self, Admin};
use crate::process::{print, remark};
use crate::table::{cell, facts, tabulate};

/// A change is saved, but some live gateway has not confirmed it.
const UNCONFIRMED: u8 = 3;

#[derive(clap::Args)]
pub struct Options<T: clap::Subcommand> {
    #[command(subcommand)]
    command: T,
    /// The workspace, if the token may see several
    #[arg(long, global = true, env = "ARRESTOR_WORKSPACE", value_name = "ID")]
    workspace: Option<String>,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    admin: admin::Options,
}

#[derive(clap::Subcommand)]
pub enum Sessions {
    /// List sessions
    List {
        #[arg(long, default_value = "lastSeen", value_parser = ["lastSeen", "calls", "errors", "cost"])]
        sort: String,
        /// Leave out those that are killed
        #[arg(long)]
        active: bool,
        #[arg(long, default_value_t = 100)]
        limit: u32,
    },
    /// Show a session with its timeline
    Show { id: String },
    /// Stop a session on every plane. Exits 3 if a live gateway has not confirmed it
    Kill {
        id: String,
        #[arg(long)]
        reason: Option<String>,
        /// How long the kill lasts; 0 for until it is revived [default: a day]
        #[arg(long, value_name = "SECONDS")]
        ttl_seconds: Option<u32>,
    },
    /// Lift a kill, and clear the session's loop history
    Revive {
        id: String,
        #[arg(long)]
        reason: Option<String>,
    },
}

#[derive(clap::Subcommand)]
pub enum Approvals {
    /// List approvals
    List {
        #[arg(long, default_value = "pending", value_parser = ["pending", "approved", "denied", "timed_out", "voided", "all"])]
        status: String,
        #[arg(long, default_value_t = 100)]
        limit: u32,
    },
    /// Show one, with all of its arguments
    Show { id: String },
    /// Let a held call run, once
    Approve(Decision),
    /// Refuse a held call
    Deny(Decision),
}

#[derive(clap::Args)]
pub struct Decision {
    id: String,
    #[arg(long)]
    reason: Option<String>,
}

#[derive(clap::Subcommand)]
pub enum Keys {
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
    Revoke { name: String },
}

struct Desk {
    admin: Admin,
    workspace: Option<String>,
    json: bool,
}

fn path(segments: &[&str]) -> String {
    let mut url = Url::parse("x:/").expect("it is a URL");
    url.path_segments_mut()
        .expect("it has a path")
        .clear()
        .extend(segments);
    url.path()[1..].into()
}

impl Desk {
    fn open<T: clap::Subcommand>(
        Options {
            command,
            workspace,
            json,
            admin,
        }: Options<T>,
    ) -> anyhow::Result<(Self, T)> {
        Ok((
            Self {
                admin: admin.connect()?,
                workspace,
                json,
            },
            command,
        ))
    }

    fn request(&self, method: Method, route: &str) -> RequestBuilder {
        self.admin
            .request(method, route)
            .query(&[("workspace_id", &self.workspace)])
    }

    async fn show(
        &self,
        request: RequestBuilder,
        describe: impl FnOnce(&Object) -> String,
    ) -> anyhow::Result<ExitCode> {
        let text = self.admin.send(request).await?.text().await?;
        let answer = Object::parse(&text).context("the answer is not that of Flightdeck")?;
        let [confirmed, unconfirmed, silent] =
            ["confirmed", "unconfirmed", "silent"].map(|name| cell(answer.member(name)));
        if self.json {
            print(format_args!("{text}\n"))?;
        } else {
            print(describe(&answer))?;
            for (words, gateways) in [
                ("Confirmed by", &confirmed),
                ("NOT confirmed by", &unconfirmed),
                ("No word from", &silent),
            ] {
                if !gateways.is_empty() {
                    remark(format_args!("{words}: {gateways}\n"));
                }
            }
        }
        Ok(if unconfirmed.is_empty() {
            ExitCode::SUCCESS
        } else {
            UNCONFIRMED.into()
        })
    }

    async fn only_workspace(&self) -> anyhow::Result<String> {
        if let Some(named) = &self.workspace {
            return Ok(named.clone());
        }
        let all = self.admin.list("workspaces").await?;
        match &Vec::from_iter(all.iter().filter_map(|workspace| workspace["id"].as_str()))[..] {
            [only] => Ok((*only).into()),
            several => bail!(
                "say which workspace with --workspace: {}",
                several.join(", ")
            ),
        }
    }
}

pub async fn sessions(options: Options<Sessions>) -> anyhow::Result<ExitCode> {
    let (desk, command) = Desk::open(options)?;
    let about = |method, action: &str, id: &str| {
        desk.request(method, &format!("sessions/-/{action}"))
            .query(&[("session_id", id)])
    };
    let change = async |action, id: &str, body: Value, done: &str| {
        let request = about(Method::POST, action, id)
            .query(&[("wait", true)])
            .json(&body);
        desk.show(request, |it| {
            let is_unseen = cell(it.member("callCount")) == "0";
            let doubt = if is_unseen {
                " No call is on record for this id, so check its spelling."
            } else {
                ""
            };
            format!(
                "{done} {} in workspace {}.{doubt}\n",
                cell(it.member("sessionId")),
                cell(it.member("workspaceId"))
            )
        })
        .await
    };
    match command {
        Sessions::List {
            sort,
            active,
            limit,
        } => {
            let request = desk.request(Method::GET, "sessions").query(&(
                ("sort", sort),
                ("active", active.then_some(true)),
                ("limit", limit),
            ));
            let columns = [
                ("SESSION", "sessionId"),
                ("WORKSPACE", "workspaceId"),
                ("ACTIVE", "active"),
                ("CALLS", "callCount"),
                ("ERRORS", "errorCount"),
                ("USD", "costUsd"),
                ("LAST SEEN", "lastSeen"),
            ];
            desk.show(request, |it| {
                tabulate(it, "items", columns, "No session matches.")
            })
            .await
        }
        Sessions::Show { id } => {
            let describe = |it: &Object| {
                let names = [
                    "sessionId",
                    "workspaceId",
                    "keyNames",
                    "active",
                    "kill",
                    "callCount",
                    "errorCount",
                    "costUsd",
                ];
                let columns = [
                    ("TIME", "timestamp"),
                    ("PLANE", "plane"),
                    ("TARGET", "serverId"),
                    ("CALL", "toolName"),
                    ("OUTCOME", "outcome"),
                    ("CODE", "code"),
                ];
                format!(
                    "{}\n{}",
                    facts(it, &names),
                    tabulate(it, "timeline", columns, "No call is on record.")
                )
            };
            desk.show(about(Method::GET, "export", &id), describe).await
        }
        Sessions::Kill {
            id,
            reason,
            ttl_seconds,
        } => {
            change(
                "kill",
                &id,
                json!({ "reason": reason, "ttlSeconds": ttl_seconds }),
                "Killed",
            )
            .await
        }
        Sessions::Revive { id, reason } => {
            change("revive", &id, json!({ "reason": reason }), "Revived").await
        }
    }
}

pub async fn approvals(options: Options<Approvals>) -> anyhow::Result<ExitCode> {
    let (desk, command) = Desk::open(options)?;
    let (action, Decision { id, reason }) = match command {
        Approvals::Approve(decision) => ("approve", decision),
        Approvals::Deny(decision) => ("deny", decision),
        Approvals::Show { id } => {
            let describe = |it: &Object| {
                let names = [
                    "status",
                    "workspaceId",
                    "keyName",
                    "sessionId",
                    "serverId",
                    "tool",
                    "rule",
                    "expiresAt",
                    "decidedBy",
                    "decidedAt",
                    "reason",
                    "voiding",
                    "claimedAt",
                ];
                let arguments = legible(it.member("arguments").map_or("null", RawValue::get));
                let extras = it
                    .member("extras")
                    .map(|extras| format!("also sent: {}\n", legible(extras.get())));
                format!(
                    "{}arguments: {arguments}\n{}",
                    facts(it, &names),
                    extras.unwrap_or_default()
                )
            };
            return desk
                .show(
                    desk.request(Method::GET, &path(&["approvals", &id])),
                    describe,
                )
                .await;
        }
        Approvals::List { status, limit } => {
            let request = desk.request(Method::GET, "approvals").query(&(
                ("status", Some(status).filter(|it| it != "all")),
                ("limit", limit),
            ));
            let columns = [
                ("ID", "id"),
                ("STATUS", "status"),
                ("SESSION", "sessionId"),
                ("CALL", "tool"),
                ("EXPIRES", "expiresAt"),
                ("ARGUMENTS", "arguments"),
            ];
            return desk
                .show(request, |it| {
                    tabulate(it, "items", columns, "No approval matches.")
                })
                .await;
        }
    };
    let request = desk
        .request(Method::POST, &path(&["approvals", &id, "resolve"]))
        .query(&[("action", action)])
        .json(&json!({ "reason": reason }));
    desk.show(request, |it| {
        format!(
            "The call to {} is {}.\n",
            cell(it.member("tool")),
            cell(it.member("status"))
        )
    })
    .await
}

pub async fn keys(options: Options<Keys>) -> anyhow::Result<ExitCode> {
    let (desk, command) = Desk::open(options)?;
    let keys = path(&["workspaces", &desk.only_workspace().await?, "keys"]);
    match command {
        Keys::Create {
            name,
            agent,
            expires_at,
        } => {
            let request = desk
                .admin
                .request(Method::POST, &keys)
                .json(&json!({ "name": name, "agent": agent, "expiresAt": expires_at }));
            desk.show(request, |it| cell(it.member("secret")) + "\n")
                .await
        }
        Keys::List => {
            let columns = [
                ("NAME", "name"),
                ("AGENT", "agent"),
                ("CREATED", "createdAt"),
                ("EXPIRES", "expiresAt"),
                ("REVOKED", "revokedAt"),
            ];
            desk.show(
                desk.admin
                    .request(Method::GET, &format!("{keys}?limit=1000")),
                |it| tabulate(it, "items", columns, "There is no key yet."),
            )
            .await
        }
        Keys::Revoke { name } => {
            let request = desk
                .admin
                .request(Method::DELETE, &format!("{keys}/{}", path(&[&name])));
            desk.show(request, |it| {
                format!("Revoked {}.\n", cell(it.member("name")))
            })
            .await
        }
    }
}
