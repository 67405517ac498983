//! Audit evidence: events, the hash chain that holds them, and its offline verification.

pub mod capture;
mod chain;
mod event;
pub mod kind;
mod throttle;
mod verify;

pub use chain::{ChainId, ChainKeys, Checkpoint, Head, Line, Link, Record, SignedCheckpoint};
pub use event::{CallData, Event, Outcome, Release};
pub use throttle::{Counted, RefusalThrottle};
pub use verify::{Broken, Summary, Verifier};

/// The workspace whose chain holds install-wide changes. No real id starts with an underscore.
pub const PLATFORM: &str = "_platform";
