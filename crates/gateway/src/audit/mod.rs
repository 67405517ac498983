//! The record of every call: the recorder words it, and the spool keeps it for Flightdeck.

mod recorder;
mod refusals;
pub mod spool;

pub use recorder::{CallResult, Intent, Recorder};
