//! A registered MCP server, with what the gateway has learnt of it.

use arrestor_rules::digest::Digest;

use super::catalogue::Catalogue;
use super::client::Connections;
use crate::planes::Upstream;

pub struct Server {
    upstream: Upstream,
    /// Changes with the address, where sessions with the old one mean nothing.
    pub(super) identity: Digest,
    pub(super) connections: Connections,
    pub(super) catalogue: Catalogue,
}

impl Server {
    pub fn new(upstream: Upstream) -> Self {
        let identity =
            Digest::of_parts(&[upstream.id.as_bytes(), upstream.uri.to_string().as_bytes()]);
        Self {
            upstream,
            identity,
            connections: Connections::default(),
            catalogue: Catalogue::default(),
        }
    }
}

impl std::ops::Deref for Server {
    type Target = Upstream;

    fn deref(&self) -> &Upstream {
        &self.upstream
    }
}
