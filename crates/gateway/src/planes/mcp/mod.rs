//! The MCP plane: a REST route, and the protocol itself passed through.

mod client;
mod message;
pub mod native;
mod param_headers;
mod relay;
mod reply;
pub mod rest;
mod server;

use std::sync::Arc;

use arrestor_rules::call::{Call, Plane, SessionId};
use arrestor_rules::digest::Digest;
use arrestor_rules::json::excerpt;
use arrestor_rules::refusal::{Cause, Refusal};
use http::HeaderName;
use message::ToolCall;
pub use server::Server;
use uuid::{NoContext, Timestamp, Uuid};

use super::Exchange;
use crate::pipeline::{self, Permit, Proposal};
use crate::snapshot::Caller;

const SESSION_HEADER: HeaderName = HeaderName::from_static("mcp-session-id");
const VERSION_HEADER: HeaderName = HeaderName::from_static("mcp-protocol-version");
const METHOD_HEADER: HeaderName = HeaderName::from_static("mcp-method");
const NAME_HEADER: HeaderName = HeaderName::from_static("mcp-name");

/// The first revision without a handshake. Revisions are dates, so they compare as text.
const STATELESS_REVISION: &str = "2026-07-28";

fn find_server<'a>(caller: &'a Caller, id: &str) -> Result<&'a Arc<Server>, Refusal> {
    caller.workspace.servers.get(id).ok_or_else(|| {
        let (workspace, id) = (&caller.workspace.id, excerpt(id));
        Cause::UnknownServer.saying(format_args!("Workspace '{workspace}' has no MCP server '{id}'"))
    })
}

async fn govern(
    exchange: &Exchange<'_>,
    caller: Arc<Caller>,
    server: &str,
    session: Option<SessionId>,
    tool: &ToolCall<'_>,
    cancel_handle: Option<Digest>,
) -> Result<Permit, Refusal> {
    let at = exchange.received_at;
    let call = Call {
        id: Uuid::new_v7(Timestamp::from_unix(NoContext, at.timestamp() as u64, at.timestamp_subsec_nanos())),
        trace_id: exchange.trace_id,
        received_at: at,
        plane: Plane::Mcp,
        session,
        target: find_server(&caller, server)?.id.clone(),
        operation: tool.name.to_string(),
        arguments_digest: tool.arguments_digest,
    };
    let proposal = Proposal { call, arguments: tool.arguments, cancel_handle };
    pipeline::govern(&exchange.worker.shared, caller, proposal).await
}
