//! The MCP plane: a REST route, each server's protocol passed through, and all servers' tools behind one endpoint.

mod catalogue;
mod client;
mod continuation;
pub mod endpoint;
mod headers;
mod hop;
mod merged;
mod meta;
mod names;
mod native;
mod progress;
pub mod rest;
mod rpc;
mod said;
mod server;

use std::sync::Arc;

use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::text::excerpt;
use http::HeaderName;
pub use server::Server;

use crate::snapshot::Caller;

const SESSION_HEADER: HeaderName = HeaderName::from_static("mcp-session-id");
const VERSION_HEADER: HeaderName = HeaderName::from_static("mcp-protocol-version");
const METHOD_HEADER: HeaderName = HeaderName::from_static("mcp-method");
const NAME_HEADER: HeaderName = HeaderName::from_static("mcp-name");

const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
const CAPABILITIES_KEY: &str = "io.modelcontextprotocol/clientCapabilities";

/// Members that hold tokens, which the content rules must leave whole.
const OPAQUE: [&str; 6] = [
    "requestState",
    "cursor",
    "nextCursor",
    "taskId",
    "progressToken",
    "uri",
];

/// The first revision without a handshake. Revisions are dates, so they compare as text.
const STATELESS_REVISION: &str = "2026-07-28";
const HANDSHAKE_REVISION: &str = "2025-11-25";
const REVISIONS: [&str; 4] = [
    STATELESS_REVISION,
    HANDSHAKE_REVISION,
    "2025-06-18",
    "2025-03-26",
];
/// How the gateway introduces itself, as a client and as a server.
const IMPLEMENTATION: &str = concat!(
    r#"{"name":"arrestor","version":""#,
    env!("CARGO_PKG_VERSION"),
    r#""}"#
);

fn find_server<'a>(caller: &'a Caller, id: &str) -> Result<&'a Arc<Server>, Refusal> {
    caller.workspace.servers.get(id).ok_or_else(|| {
        let (workspace, id) = (&caller.workspace.id, excerpt(id));
        Cause::UnknownServer.saying(format_args!(
            "Workspace '{workspace}' has no MCP server '{id}'"
        ))
    })
}
