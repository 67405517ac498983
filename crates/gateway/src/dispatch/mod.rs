//! The one way out to an upstream, and the one way back.
//!
//! A governed call leaves through a [`Permit`], which only a clearance from admission can buy. The
//! flight, the relay and the client are private to this module, so a protocol can neither send nor
//! record by itself. It describes its request as a [`Draft`], and reads the reply as a [`Codec`].

mod client;
mod codec;
mod draft;
mod flight;
mod framing;
mod local;
mod outlet;
mod output_limit;
mod passage;
mod permit;
mod queries;
mod relay;

use std::sync::Arc;

use arrestor_net::outbound::Egress;
pub use client::McpCaller;
use client::{HttpClient, Keepers};
pub use codec::{
    Codec, Conclusion, Conduct, Delta, Position, Reading, ReplyContext, Sieve, StreamStart,
    StreamedTexts, WhenBlocked, WhenCallerLeaves, WhenStopped,
};
pub use draft::{Destination, Draft, Member, MessageDraft, ProviderRequest, ToolCallDraft};
pub use local::{AskingCall, ClearedCall};
pub use outlet::{Outlet, outlet};
pub use output_limit::OutputLimit;
pub use passage::Passage;
pub use permit::Permit;
pub use queries::ServerQueries;
use tokio_util::task::TaskTracker;

use crate::admission::Controls;
use crate::limits::{Buffers, Pool};
use crate::metrics::Metrics;
use crate::notes::Notes;

/// Sends the calls of one worker.
pub struct Dispatcher {
    http: Arc<HttpClient>,
    keepers: Keepers,
    controls: Arc<Controls>,
    notes: Notes,
    metrics: Arc<Metrics>,
    /// The work that a shutdown waits for.
    busy: TaskTracker,
}

/// What the dispatchers of all workers share.
#[derive(Clone)]
pub struct DispatcherParts {
    pub egress: Egress,
    pub controls: Arc<Controls>,
    pub buffers: Arc<Buffers>,
    /// Counts the streams on which the gateway listens to MCP servers.
    pub listening_streams: Arc<Pool>,
    pub notes: Notes,
    pub metrics: Arc<Metrics>,
    pub busy: TaskTracker,
}

impl Dispatcher {
    pub fn new(parts: DispatcherParts) -> Arc<Self> {
        Arc::new(Self {
            http: Arc::new(HttpClient::new(
                &parts.egress,
                parts.buffers,
                parts.controls.clone(),
            )),
            keepers: Keepers::new(parts.listening_streams),
            controls: parts.controls,
            notes: parts.notes,
            metrics: parts.metrics,
            busy: parts.busy,
        })
    }

    /// Ends the upstream sessions that would be forgotten with this process.
    pub async fn close(&self) {
        self.keepers.close().await;
    }
}
