//! An MCP server, and the facts of MCP that both its callers' routes and its client need.

mod catalogue;
pub mod headers;
mod response;
mod sessions;

use std::sync::Arc;

use arrestor_rules::digest::Digest;
pub use catalogue::{Catalogue, Tool};
pub use response::{ResponseKind, ToolResponse};
pub use sessions::{SessionSlot, Sessions, SlotInUse, UpstreamSession};

use super::Upstream;

/// The first revision without a handshake. Revisions are dates, so they compare as text.
pub const STATELESS_REVISION: &str = "2026-07-28";
/// The last revision with a handshake.
pub const HANDSHAKE_REVISION: &str = "2025-11-25";

/// The keys of `_meta` that the stateless revision requires.
pub const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
pub const CAPABILITIES_KEY: &str = "io.modelcontextprotocol/clientCapabilities";
pub const PROTOCOL_KEY_PREFIX: &str = "io.modelcontextprotocol/";

/// How the gateway introduces itself, as a client and as a server.
pub const IMPLEMENTATION: &str = concat!(
    r#"{"name":"arrestor","version":""#,
    env!("CARGO_PKG_VERSION"),
    r#""}"#
);

pub struct Server {
    pub upstream: Upstream,
    /// Changes with the address, where sessions with the old one mean nothing.
    pub identity: Digest,
    pub sessions: Arc<Sessions>,
    pub catalogue: Catalogue,
}

impl Server {
    /// The server as a new configuration has it, with all that still holds of `previous`.
    pub fn succeeding(previous: Option<&Arc<Self>>, upstream: Upstream) -> Arc<Self> {
        let identity =
            Digest::of_parts(&[upstream.id.as_bytes(), upstream.uri.to_string().as_bytes()]);
        let catalogue = Catalogue::default();
        let sessions = match previous {
            Some(previous) if previous.upstream == upstream => return previous.clone(),
            Some(previous) if previous.identity == identity => {
                catalogue
                    .instructions
                    .store(previous.catalogue.instructions.load_full());
                previous.sessions.clone()
            }
            _ => Arc::default(),
        };
        Arc::new(Self {
            upstream,
            identity,
            sessions,
            catalogue,
        })
    }
}
