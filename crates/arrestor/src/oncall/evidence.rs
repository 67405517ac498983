//! `arrestor erase` and `arrestor rebuild`: what can be done to the evidence that is stored.

use std::process::ExitCode;

use anyhow::Context;
use arrestor_rules::json::Object;
use reqwest::Method;

use super::{Client, Common, encode_path};
use crate::table::cell;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct EraseOptions {
    /// Erase the content of this session
    #[arg(long, group = "what", value_name = "ID")]
    session: Option<String>,
    /// Erase all content of the workspace that --workspace names
    #[arg(long, group = "what")]
    all: bool,
    /// Why, for the record
    #[arg(long)]
    reason: Option<String>,
    #[command(flatten)]
    common: Common,
}

pub async fn erase(options: EraseOptions) -> anyhow::Result<ExitCode> {
    let client = Client::connect(options.common)?;
    let request = match &options.session {
        Some(id) => client
            .request(Method::DELETE, "sessions/-/content")
            .query(&[("session_id", id)]),
        None => {
            let id = client.workspace.as_deref();
            let id = id.context("say which workspace to erase with --workspace")?;
            let route = encode_path(&["workspaces", id, "content"]);
            client.admin.request(Method::DELETE, &route)
        }
    };
    let request = request.query(&[("reason", options.reason)]);
    client.show(request, describe_erasure).await
}

fn describe_erasure(erased: &Object) -> String {
    let calls = cell(erased.member("calls"));
    let approvals = cell(erased.member("approvals"));
    let mut text = format!("Erased. Calls: {calls}, approvals: {approvals}\n");
    let notes = cell(erased.member("notes"));
    if !notes.is_empty() {
        text += &format!("Note: {notes}\n");
    }
    text
}

pub async fn rebuild(options: Common) -> anyhow::Result<ExitCode> {
    let client = Client::connect(options)?;
    let id = client.only_workspace().await?;
    let route = encode_path(&["workspaces", &id, "rebuild"]);
    let request = client.admin.request(Method::POST, &route);
    let describe = |rebuilt: &Object| match cell(rebuilt.member("events")).as_str() {
        "" => "Still rebuilding. The event PROJECTIONS_REBUILT will say when it is done.\n".into(),
        events => format!("Rebuilt the calls, sessions and totals of {id}. Events: {events}\n"),
    };
    client.show(request, describe).await
}
