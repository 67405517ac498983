//! `arrestor sessions`, `approvals` and `keys`: the admin API for a person at a terminal.

use std::process::ExitCode;

use anyhow::{Context, bail};
use arrestor_rules::json::{Object, legible};
use reqwest::{Method, RequestBuilder, Url};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::admin::{self, Admin};
use crate::process::{print, print_stderr};
use crate::table::{cell, member_lines, tabulate};

/// The exit code for a change that is saved, but that some live gateway has not confirmed.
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
        /// How long the kill lasts; 0 for until it is revived [default: a day]
        #[arg(long, value_name = "SECONDS")]
        ttl_seconds: Option<u32>,
        #[command(flatten)]
        stop: Stop,
    },
    /// Lift a kill, and clear the session's loop history
    Revive {
        id: String,
        #[arg(long)]
        reason: Option<String>,
    },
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
    /// Returns the client, and the subcommand that it is to run.
    fn connect<T: clap::Subcommand>(options: Options<T>) -> anyhow::Result<(Self, T)> {
        let client = Self {
            admin: options.admin.connect()?,
            workspace: options.workspace,
            json: options.json,
        };
        Ok((client, options.command))
    }

    /// Starts a request that is limited to the workspace of `--workspace`, if there is one.
    fn request(&self, method: Method, route: &str) -> RequestBuilder {
        self.admin
            .request(method, route)
            .query(&[("workspace_id", &self.workspace)])
    }

    /// Starts a request about one session.
    fn session_request(&self, method: Method, action: &str, id: &str) -> RequestBuilder {
        self.request(method, &format!("sessions/-/{action}"))
            .query(&[("session_id", id)])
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

    /// Kills or revives a session, and waits for the gateways. `verb` is what the output calls that.
    async fn change_session(
        &self,
        action: &str,
        id: &str,
        body: Value,
        verb: &str,
    ) -> anyhow::Result<ExitCode> {
        let request = self
            .session_request(Method::POST, action, id)
            .query(&[("wait", true)])
            .json(&body);
        self.show(request, |session| describe_change(session, verb))
            .await
    }

    /// Pauses or resumes a caller, and waits for the gateways. `verb` is what the output calls that.
    async fn change_key(&self, route: &str, body: Value, verb: &str) -> anyhow::Result<ExitCode> {
        let request = self.admin.request(Method::POST, route).json(&body);
        self.show(request, |key| {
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

pub async fn sessions(options: Options<Sessions>) -> anyhow::Result<ExitCode> {
    let (client, command) = Client::connect(options)?;
    match command {
        Sessions::List {
            sort,
            active,
            limit,
        } => {
            let request = client.request(Method::GET, "sessions").query(&(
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
            client
                .show(request, |page| {
                    tabulate(page, "items", columns, "No session matches.")
                })
                .await
        }
        Sessions::Show { id } => {
            let request = client.session_request(Method::GET, "export", &id);
            client.show(request, describe_session).await
        }
        Sessions::Kill {
            id,
            ttl_seconds,
            stop,
        } => {
            let body = stop.into_body(ttl_seconds);
            client.change_session("kill", &id, body, "Killed").await
        }
        Sessions::Revive { id, reason } => {
            let body = json!({ "reason": reason });
            client.change_session("revive", &id, body, "Revived").await
        }
    }
}

fn describe_session(session: &Object) -> String {
    let names = [
        "sessionId",
        "workspaceId",
        "keyNames",
        "active",
        "kill",
        "callCount",
        "localToolCallCount",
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
    let details = member_lines(session, &names);
    let timeline = tabulate(session, "timeline", columns, "No call is on record.");
    format!("{details}\n{timeline}")
}

fn describe_change(session: &Object, verb: &str) -> String {
    let session_id = cell(session.member("sessionId"));
    let workspace_id = cell(session.member("workspaceId"));
    let has_no_calls = cell(session.member("callCount")) == "0";
    let hint = if has_no_calls {
        " No call is on record for this id, so check its spelling."
    } else {
        ""
    };
    format!("{verb} {session_id} in workspace {workspace_id}.{hint}\n")
}

pub async fn approvals(options: Options<Approvals>) -> anyhow::Result<ExitCode> {
    let (client, command) = Client::connect(options)?;
    match command {
        Approvals::Approve(decision) => decide(&client, "approve", decision).await,
        Approvals::Deny(decision) => decide(&client, "deny", decision).await,
        Approvals::Show { id } => {
            let request = client.request(Method::GET, &encode_path(&["approvals", &id]));
            client.show(request, describe_approval).await
        }
        Approvals::List { status, limit } => {
            let status = if status == "all" { None } else { Some(status) };
            let request = client
                .request(Method::GET, "approvals")
                .query(&(("status", status), ("limit", limit)));
            let columns = [
                ("ID", "id"),
                ("STATUS", "status"),
                ("SESSION", "sessionId"),
                ("CALL", "tool"),
                ("EXPIRES", "expiresAt"),
                ("ARGUMENTS", "arguments"),
            ];
            client
                .show(request, |page| {
                    tabulate(page, "items", columns, "No approval matches.")
                })
                .await
        }
    }
}

/// Approves or denies a held call.
async fn decide(client: &Client, action: &str, decision: Decision) -> anyhow::Result<ExitCode> {
    let route = encode_path(&["approvals", &decision.id, "resolve"]);
    let request = client
        .request(Method::POST, &route)
        .query(&[("action", action)])
        .json(&json!({ "reason": decision.reason }));
    client
        .show(request, |approval| {
            let tool = cell(approval.member("tool"));
            let status = cell(approval.member("status"));
            format!("The call to {tool} is {status}.\n")
        })
        .await
}

fn describe_approval(approval: &Object) -> String {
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
    let mut text = member_lines(approval, &names);
    let arguments = approval.member("arguments").map_or("null", RawValue::get);
    text += &format!("arguments: {}\n", legible(arguments));
    if let Some(extras) = approval.member("extras") {
        text += &format!("also sent: {}\n", legible(extras.get()));
    }
    text
}

pub async fn keys(options: Options<Keys>) -> anyhow::Result<ExitCode> {
    let (client, command) = Client::connect(options)?;
    let workspace = client.only_workspace().await?;
    let keys_route = encode_path(&["workspaces", &workspace, "keys"]);
    match command {
        Keys::Create {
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
        Keys::List => {
            let columns = [
                ("NAME", "name"),
                ("AGENT", "agent"),
                ("CREATED", "createdAt"),
                ("EXPIRES", "expiresAt"),
                ("REVOKED", "revokedAt"),
                ("PAUSED", "pause"),
            ];
            let route = format!("{keys_route}?limit=1000");
            let request = client.admin.request(Method::GET, &route);
            client
                .show(request, |page| {
                    tabulate(page, "items", columns, "There is no key yet.")
                })
                .await
        }
        Keys::Revoke { name } => {
            let route = format!("{keys_route}/{}", encode_path(&[&name]));
            let request = client.admin.request(Method::DELETE, &route);
            client
                .show(request, |key| {
                    format!("Revoked {}.\n", cell(key.member("name")))
                })
                .await
        }
        Keys::Pause {
            name,
            ttl_seconds,
            stop,
        } => {
            let route = format!("{keys_route}/{}", encode_path(&[&name, "pause"]));
            client
                .change_key(&route, stop.into_body(ttl_seconds), "Paused")
                .await
        }
        Keys::Resume { name, reason } => {
            let route = format!("{keys_route}/{}", encode_path(&[&name, "resume"]));
            client
                .change_key(&route, json!({ "reason": reason }), "Resumed")
                .await
        }
    }
}
